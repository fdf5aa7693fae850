"""Reads the folders of a user's examples and queries, a few pictures at a time."""

import hashlib
import itertools
import logging
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from metasplit.data.filesystem import ClassFiles, class_folders, images_under, report_skipped
from metasplit.data.images import SUFFIXES, in_parallel, open_picture
from metasplit.data.unread_kinds import UNREAD_SUFFIXES
from metasplit.errors import MetasplitError
from metasplit.progress_bars import progress_bar
from metasplit.scoring.copies import copies_among, thumbnail

T = TypeVar("T")

logger = logging.getLogger(__name__)


class Examples(NamedTuple):
    classes: list[str]
    files: list[str]
    labels: Tensor


def example_files(support: Path) -> ClassFiles:
    if not support.is_dir():
        raise MetasplitError(f"support={support} is not a folder. Give one with a subfolder of images for each class.")
    classes = class_folders(support)
    if len(classes) < 2:
        raise MetasplitError(
            f"support={support} has {len(classes)} class folders. It needs one for each class, and at least two."
        )
    return classes


def distinct_examples(classes: ClassFiles) -> Examples:
    """Copies count once. Every file is read here, so that a damaged one stops the work before it is long."""
    files = [file for own in classes.values() for file in own]
    labels = torch.repeat_interleave(torch.tensor([len(own) for own in classes.values()]))
    thumbnails = np.concatenate([np.stack(some) for some in in_batches(_thumbnail_of, files, 64, "reading")])
    is_kept = ~copies_among(torch.from_numpy(thumbnails), labels)
    if copies := list(itertools.compress(files, ~is_kept)):
        logger.warning(
            "%d examples, such as %s, repeat another of their class, and count once.", len(copies), copies[0]
        )
    files, first_seen = list(itertools.compress(files, is_kept)), dict[bytes, str]()
    for file, pixels in zip(files, thumbnails[is_kept.numpy()], strict=True):
        if (first := first_seen.setdefault(hashlib.sha256(pixels).digest(), file)) != file:
            logger.warning("%s and %s are one picture in two classes. Remove one of them.", first, file)
    return Examples(list(classes), files, labels[is_kept])


def query_files(query: Path) -> list[str]:
    if not query.exists():
        raise MetasplitError(f"query={query} does not exist. Give an image, or a folder of them.")
    skipped: list[str] = []
    files = images_under(query, skipped, broken=skipped) if query.is_dir() else [str(query)]
    # A picture that cannot be read is still a query, and its want of a label is an error.
    pictures = [
        file for file in skipped if file.lower().endswith((*SUFFIXES, *UNREAD_SUFFIXES)) and not Path(file).is_fifo()
    ]
    files += pictures
    report_skipped(sorted(set(skipped) - set(pictures)))
    if not files:
        raise MetasplitError(f"query={query} holds no images. Give an image, or a folder of them.")
    return files


def in_batches(read: Callable[[str], T], files: Sequence[str], batch: int, action: str) -> Iterator[list[T]]:
    with progress_bar(total=len(files), desc=action, unit="picture", leave=False, delay=0.5) as bar:
        results = in_parallel(read, files, ahead=2 * batch)
        while some := list(itertools.islice(results, batch)):
            yield some
            bar.update(len(some))


def _thumbnail_of(file: str) -> np.ndarray:
    return thumbnail(open_picture(file))

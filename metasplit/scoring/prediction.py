"""Classifies a user's images with a run and a few examples of each class."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from metasplit.data.images import SUFFIXES, ImageShape, decode, in_parallel
from metasplit.data.readers.base import ClassFiles, class_folders, images_under, report_skipped
from metasplit.data.unread_kinds import UNREAD_SUFFIXES
from metasplit.errors import MetasplitError
from metasplit.runs.folder import RunFolder
from metasplit.scoring.adaptation import IMAGES_AT_ONCE, Adapter

logger = logging.getLogger(__name__)


class Prediction(NamedTuple):
    path: str
    label: str
    confidence: float
    """The softmax probability of `label`. It is not calibrated."""


class UnreadQueries(MetasplitError):
    """Some queries gave no picture. `unread` says why for each, and `predictions` has the labels of all the others."""

    def __init__(self, predictions: list[Prediction], unread: dict[str, str]) -> None:
        super().__init__(predictions, unread)
        self.predictions, self.unread = predictions, unread

    def __str__(self) -> str:
        causes = "".join(f"\n  {cause}" for cause in self.unread.values())
        return f"{len(self.unread)} of {len(self.unread) + len(self.predictions)} queries have no label:{causes}"


def classify(folder: RunFolder, support: Path, query: Path, overrides: Mapping[str, Any]) -> list[Prediction]:
    adapter = Adapter(folder, overrides)
    if adapter.data.name == "taskset":
        logger.warning("This run was trained on Tasksets, whose image transforms `predict` cannot apply.")
    classes, queries = _support_classes(support), _query_files(query)
    shape = ImageShape(adapter.data.size, adapter.data.channels)

    def pixels(file: str) -> np.ndarray:
        return decode(file, shape).pixels

    def pixels_or_fault(file: str) -> np.ndarray | str:
        try:
            return pixels(file)
        except MetasplitError as error:
            return str(error)

    names, counts = list(classes), torch.tensor([len(files) for files in classes.values()])
    examples = list(in_parallel(pixels, [file for files in classes.values() for file in files]))
    adapter.fit(torch.from_numpy(np.stack(examples)), torch.repeat_interleave(counts))
    predictions: list[Prediction] = []
    unread: dict[str, str] = {}
    for start in range(0, len(queries), IMAGES_AT_ONCE):
        files = queries[start : start + IMAGES_AT_ONCE]
        loaded = dict(zip(files, in_parallel(pixels_or_fault, files), strict=True))
        unread |= {file: fault for file, fault in loaded.items() if isinstance(fault, str)}
        if sound := {file: image for file, image in loaded.items() if not isinstance(image, str)}:
            logits = adapter.logits(torch.from_numpy(np.stack(list(sound.values()))))
            confidences, best = (values.tolist() for values in logits.softmax(1).max(1))
            predictions += map(Prediction, sound, (names[index] for index in best), confidences)
    if unread:
        raise UnreadQueries(predictions, unread)
    return predictions


def _support_classes(support: Path) -> ClassFiles:
    if not support.is_dir():
        raise MetasplitError(f"support={support} is not a folder. Give one with a subfolder of images for each class.")
    classes = class_folders(support)
    if len(classes) < 2:
        raise MetasplitError(
            f"support={support} has {len(classes)} class folders. It needs one for each class, and at least two."
        )
    return classes


def _query_files(query: Path) -> list[str]:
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

"""What every reader gives: rows of an example, its class and, if the data has one, its split."""

import functools
import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import numpy as np
from PIL import Image

from metasplit.data.images import in_parallel, open_picture
from metasplit.data.store import SPLITS, Classes

Example = Image.Image | np.ndarray
"""An upright RGB picture at its source's size, or an array of float32."""
T = TypeVar("T")


class Row(NamedTuple):
    origin: str
    """A picture's path, or a file and a row of it."""
    label: str
    split: str | None
    load: Callable[[], Example]


def file_row(path: str, label: str, split: str | None = None) -> Row:
    return Row(path, label, split, functools.partial(open_picture, path))


def class_sizes(rows: Sequence[Row]) -> Classes:
    return {split: dict(Counter(row.label for row in rows if row.split == split)) for split in SPLITS}


def loaded(rows: Sequence[Row], convert: Callable[[Row, Example], T], ahead: int = 1024) -> Iterator[T]:
    """On threads, and split by split, so that only one split's pickle is in memory at a time."""
    for _, own in itertools.groupby(rows, lambda row: row.split):
        yield from in_parallel(lambda row: convert(row, row.load()), list(own), ahead)

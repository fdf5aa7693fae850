"""What every reader gives: rows of an example, its class and, if the data has one, its split."""

import functools
import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
from PIL import Image

from metasplit.data.images import in_parallel, open_picture
from metasplit.data.store import SPLITS, Classes
from metasplit.errors import MetasplitError

Example = Image.Image | np.ndarray
"""An upright RGB picture at its source's size, or an array of float32."""
T = TypeVar("T")


class Row(NamedTuple):
    origin: str
    """A picture's path, or a file and a row of it."""
    label: str
    split: str | None
    load: Callable[[], Example]


@dataclass(frozen=True)
class Source:
    """A data set as a reader has recognised it."""

    form: str
    where: str
    """What gives the split or, if there is none, the classes."""
    rows: Callable[[], list[Row]]
    """Those of one class are stored in this order."""
    files: Sequence[Path] = ()
    """Those that were read, apart from pictures that have files of their own."""
    is_packed: bool = False
    """Whether `files` hold the examples, and so are opened only to make a store."""
    version: int | None = None
    """Of the reader of packed files. A new one has their stores made again."""
    by_alphabet: bool = False
    """Whether the classes are named `alphabet/character`, and a random split keeps each alphabet whole."""


def file_rows(classes: Mapping[str, Sequence[str]], split: str | None = None) -> list[Row]:
    """From the picture files of each class."""
    if empty := [name for name, files in classes.items() if not files]:
        raise MetasplitError(f"The folder of the class {empty[0]!r} holds no images. Fill or remove it.")
    return [Row(file, name, split, functools.partial(open_picture, file)) for name in classes for file in classes[name]]


def class_sizes(rows: Sequence[Row]) -> Classes:
    return {split: dict(Counter(row.label for row in rows if row.split == split)) for split in SPLITS}


def loaded(rows: Sequence[Row], convert: Callable[[Row, Example], T], ahead: int = 1024) -> Iterator[T]:
    """On threads, and split by split, so that only one split's pickle is in memory at a time."""
    for _, own in itertools.groupby(rows, lambda row: row.split):
        yield from in_parallel(lambda row: convert(row, row.load()), list(own), ahead)

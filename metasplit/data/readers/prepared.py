"""The folder that `metasplit.prepare` writes.

`examples.bin` has each example as it came: a picture as its file or as a PNG, and an array as an npy file. So the
size, the split and the encoder can all be chosen later. `examples.json` has their labels and lengths.
"""

import functools
import io
import itertools
import zlib
from pathlib import Path
from typing import Annotated, NamedTuple

import numpy as np
from pydantic import BaseModel, Field, PositiveInt, ValidationError

from metasplit.data.images import open_picture
from metasplit.data.readers.examples import floats_of, picture_of
from metasplit.data.rows import Example, Row, Source
from metasplit.data.settings import DataSettings
from metasplit.data.unread_kinds import UnreadKind
from metasplit.errors import MetasplitError
from metasplit.files import read_versioned_json

INDEX, EXAMPLES = "examples.json", "examples.bin"
DARKEST_WHITE = 32  # fractions that stay below it are normalised values, and no pixels
AGAIN = "Delete its folder, and call metasplit.prepare again."


class Saved(NamedTuple):
    label: str
    split: Annotated[str, Field(pattern="^(train|val|test)$")] | None
    length: PositiveInt
    crc: int


class Index(BaseModel, defer_build=True):
    format_version: int = 1
    rows: list[Saved] = []
    highest: float = 0
    """Of all the values of arrays of floats. One dark picture alone would not show whether white is 1 or 255."""


def read_prepared(root: Path, settings: DataSettings) -> Source:
    def example(row: int, start: int, index: Index) -> Example:
        with (root / EXAMPLES).open("rb") as file:
            file.seek(start)
            content, where = file.read(index.rows[row].length), f"{root}, row {row},"
        if zlib.crc32(content) != index.rows[row].crc:
            raise MetasplitError(f"{root / EXAMPLES} is damaged. {AGAIN}")
        if not content.startswith(np.lib.format.MAGIC_PREFIX):
            picture = open_picture(io.BytesIO(content), where)
            return (
                floats_of(np.asarray(picture).transpose(2, 0, 1) / 255, where) if settings.name == "arrays" else picture
            )
        values = np.load(io.BytesIO(content))
        if settings.name == "arrays":
            return floats_of(values, where)
        try:
            return picture_of(_as_bytes(values, index.highest), where)
        except UnreadKind as error:
            raise MetasplitError(
                f"{where} is no picture: {error}. Give `prepare` pictures that are not normalised, or set data=arrays."
            ) from error

    def rows() -> list[Row]:
        try:
            index = Index.model_validate(read_versioned_json(root / INDEX, 1, AGAIN))
        except ValidationError as error:
            raise MetasplitError(f"{root / INDEX} is damaged. {AGAIN}") from error
        starts = list(itertools.accumulate((saved.length for saved in index.rows), initial=0))
        return [
            Row(f"row {row}", label, split, functools.partial(example, row, starts[row], index))
            for row, (label, split, _, _) in enumerate(index.rows)
        ]

    return Source("metasplit.prepare", f"the classes of {root}", rows, [root / INDEX, root / EXAMPLES], is_packed=True)


def _as_bytes(values: np.ndarray, highest: float) -> np.ndarray:
    """Where they plainly run from 0 to 1 or to 255. Resizing leaves fractions, and may overshoot by a rounding."""
    white = 1 if values.dtype.kind in "bf" and highest < 1.001 else 255
    scaled = np.rint(values.astype(np.float32) * (255 / white))
    is_plain = white == 1 or highest > DARKEST_WHITE or np.array_equal(scaled, values)
    return scaled.astype(np.uint8) if is_plain and scaled.min() >= 0 and scaled.max() <= 255 else values

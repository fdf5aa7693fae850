"""Turns pictures into the vectors of a frozen encoder, and never the same picture twice.

Each batch's vectors go into an SQLite file, by their picture's digest. So work that was cut short goes on where it
stopped, and new pictures or another split of the classes cost only what is new.
"""

import contextlib
import sqlite3
from collections.abc import Generator, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np
from PIL import Image

from metasplit.data.checksums import image_digest
from metasplit.data.rows import Example, Row, loaded
from metasplit.data.store import Item
from metasplit.errors import MetasplitError
from metasplit.locks import locked

LONGEST_WAIT = 4096  # rows that may queue behind a batch that is not yet full


class Encoder(Protocol):
    @property
    def key(self) -> str:
        """Its name, its size and its weights' fingerprint."""

    @property
    def batch(self) -> int:
        """How many pictures it takes at a time."""

    def preprocess(self, picture: Image.Image) -> np.ndarray:
        """From an upright RGB picture at its source's size. It is called on threads."""

    def __call__(self, batch: np.ndarray) -> np.ndarray:
        """Float32, as (pictures, features)."""


class _Waiting(NamedTuple):
    origin: str
    digest: bytes
    key: bytes
    """The digest with the picture's width, which its bytes do not show."""


def encoded(rows: Sequence[Row], encoder: Encoder, memory: Path) -> Generator[Item, None, None]:
    """Each row's vector. `memory` is the file of those that this encoder has already given."""
    try:
        with locked(memory.with_suffix(".lock")), contextlib.closing(sqlite3.connect(memory)) as database:
            database.execute("CREATE TABLE IF NOT EXISTS vectors (picture BLOB PRIMARY KEY, vector BLOB)")
            yield from _encoded(rows, encoder, database)
    except sqlite3.Error as error:
        raise MetasplitError(
            f"Cannot use {memory} ({error}). Free some space or, if the file is damaged, delete it."
        ) from error


def _encoded(rows: Sequence[Row], encoder: Encoder, database: sqlite3.Connection) -> Iterator[Item]:
    known = {key for (key,) in database.execute("SELECT picture FROM vectors")}
    waiting: list[_Waiting] = []
    batch: dict[bytes, np.ndarray] = {}

    def preprocess(row: Row, picture: Example) -> tuple[_Waiting, np.ndarray | None]:
        if not isinstance(picture, Image.Image):
            raise MetasplitError(f"An encoder takes pictures, and {row.origin} is an array. Set encoder=none.")
        digest = image_digest(picture.tobytes())
        key = digest + picture.width.to_bytes(4, "big")
        return _Waiting(row.origin, digest, key), None if key in known else encoder.preprocess(picture)

    def finish() -> Iterator[Item]:
        if batch:
            vectors = dict(zip(batch, np.asarray(encoder(np.stack(list(batch.values()))), np.float32), strict=True))
            for one in waiting:
                if one.key in vectors and not np.isfinite(vectors[one.key]).all():
                    raise MetasplitError(f"The encoder gives NaN or infinity for {one.origin}. Check its weights.")
            with database:
                database.executemany(
                    "INSERT INTO vectors VALUES (?, ?)", [(k, v.tobytes()) for k, v in vectors.items()]
                )
            known.update(batch)
        for one in waiting:
            (vector,) = database.execute("SELECT vector FROM vectors WHERE picture = ?", (one.key,)).fetchone()
            yield Item(one.origin, np.frombuffer(vector, np.float32), one.digest)
        batch.clear()
        waiting.clear()

    for one, inputs in loaded(rows, preprocess, ahead=2 * encoder.batch):
        waiting.append(one)
        if inputs is not None and one.key not in known:
            batch[one.key] = inputs
        if len(batch) in (0, encoder.batch) or len(waiting) == LONGEST_WAIT:
            yield from finish()
    yield from finish()

"""The record of the classes that weights have seen, which every checkpoint and export carries.

It holds digests alone, so it gives away neither a picture nor a list of names.
"""

import base64
import hashlib
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from metasplit.data.class_names import WORDNET_ID
from metasplit.data.episodes import DataClass
from metasplit.errors import MetasplitError
from metasplit.files import RUN_FORMAT_VERSION, read_versioned_json, write_json

DIGEST = np.dtype(">u4")  # of every picture, since a sample of them would miss a subset of the class
SAME_CLASS = 0.1  # the share of pictures in common. The benchmarks' own splits have a few


class SeenClass(NamedTuple):
    name: str
    """A digest."""
    size: int
    """How many different pictures it has."""
    pictures: str
    """Base64 of their digests, both as they are stored and from before resizing."""


@dataclass(frozen=True)
class Seen:
    trained: tuple[SeenClass, ...] = ()
    validated: tuple[SeenClass, ...] = ()
    """Those on which a checkpoint was chosen. They may choose another, but cannot test it."""
    unrecorded: tuple[str, ...] = ()
    """The fingerprints of data that it was trained on, whose classes are not known."""
    outside: tuple[str, ...] = ()
    """The kinds of weights from elsewhere that it began with."""

    def __or__(self, other: "Seen") -> "Seen":
        pairs = zip(vars(self).values(), vars(other).values(), strict=True)
        return Seen(*(tuple(dict.fromkeys(first + second)) for first, second in pairs))

    def stored(self) -> dict[str, Any]:
        lists = {key: [one._asdict() for one in getattr(self, key)] for key in ("trained", "validated")}
        return asdict(self) | lists

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> "Seen":
        """Raises a KeyError, TypeError or ValueError if it is malformed."""
        trained, validated = (tuple(map(_checked, stored[key])) for key in ("trained", "validated"))
        return cls(trained, validated, *(tuple(map(str, stored[key])) for key in ("unrecorded", "outside")))

    def write(self, path: Path) -> None:
        write_json(path, {"format_version": RUN_FORMAT_VERSION, **self.stored()})

    @classmethod
    def read(cls, path: Path) -> "Seen":
        remedy = "Restore it, or export the run again."
        try:
            return cls.from_stored(read_versioned_json(path, RUN_FORMAT_VERSION, remedy))
        except (KeyError, TypeError, ValueError, OverflowError) as error:
            raise MetasplitError(f"{path} is damaged. {remedy}") from error


def recorded(classes: Sequence[DataClass], place: str) -> tuple[SeenClass, ...]:
    """`place` tells their data set from others, since a name that is only a number holds within it alone."""

    def record(one: DataClass) -> SeenClass:
        digests = _digests(one)
        pictures = base64.b64encode(np.unique(digests).astype(DIGEST).tobytes()).decode()
        return SeenClass(_name_digest(one, place), len(digests), pictures)

    with ThreadPoolExecutor() as pool:
        return tuple(pool.map(record, classes))


def among(seen: Sequence[SeenClass], classes: Sequence[DataClass], place: str) -> list[str]:
    """The names of the `classes` that were `seen`, by their name or by their pictures."""
    if not seen:
        return []
    names, sizes, each = {one.name for one in seen}, np.array([one.size for one in seen]), list(map(_pictures, seen))
    known, first = np.unique(np.concatenate(each), return_index=True)
    owners = np.repeat(np.arange(len(seen)), list(map(len, each)))[first]

    def is_seen(one: DataClass) -> bool:
        if _name_digest(one, place) in names:
            return True
        digests = _digests(one)
        places = known.searchsorted(digests).clip(max=len(known) - 1)
        owner = np.where(known[places] == digests, owners[places], -1).max(1)
        shared = np.bincount(owner[owner >= 0], minlength=len(seen))
        # A good part of this class is old, or a good part of an old class is in it.
        return bool(shared.sum() >= _enough(len(digests)) or (shared >= _enough(sizes).clip(min=2)).any())

    with ThreadPoolExecutor() as pool:
        return [one.name for one, found in zip(classes, pool.map(is_seen, classes), strict=True) if found]


def share_a_name(seen: Sequence[SeenClass], classes: Sequence[DataClass], place: str) -> bool:
    return not {one.name for one in seen}.isdisjoint(_name_digest(one, place) for one in classes)


def _enough(size: Any) -> np.ndarray:
    """One picture in common is a stray copy, unless there is no other."""
    return np.maximum(SAME_CLASS * size, np.minimum(2, size))


def _digests(one: DataClass) -> np.ndarray:
    """(different pictures, kinds of digest)."""
    kinds = [_shortened(digests) for digests in (one.digests(), one.source_digests()) if digests]
    return np.unique(np.stack(kinds, axis=1), axis=0)


def _shortened(digests: Iterable[bytes]) -> np.ndarray:
    return np.frombuffer(b"".join(digest[: DIGEST.itemsize] for digest in digests), DIGEST).astype(np.uint32)


def _pictures(one: SeenClass) -> np.ndarray:
    return np.frombuffer(base64.b64decode(one.pictures, validate=True), DIGEST).astype(np.uint32)


def _name_digest(one: DataClass, place: str) -> str:
    name = unicodedata.normalize("NFC", one.name).casefold().replace("_", " ").replace("-", " ")
    if ids := re.findall(rf"\b{WORDNET_ID.pattern}\b", name):  # as in Stanford Dogs' n02091831-Saluki
        name = ids[-1]
    return hashlib.sha256(ascii((name, "" if ids or one.is_named else place)).encode()).hexdigest()[:16]


def _checked(stored: Mapping[str, Any]) -> SeenClass:
    one = SeenClass(str(stored["name"]), int(stored["size"]), stored["pictures"])
    if not len(_pictures(one)):
        raise ValueError("a class has pictures")
    return one

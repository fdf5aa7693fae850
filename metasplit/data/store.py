"""The prepared form of a data set: one typed array, class by class, and `store.json`, which describes it.

The array is `images.u8` for pictures, and `arrays.f32` for floats of any shape. `digests.bin` has a digest of each
example as it was before resizing or encoding. Older stores lack it.
"""

import contextlib
import itertools
import json
import math
import os
import re
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, BinaryIO, Literal, NamedTuple

import numpy as np
from pydantic import BaseModel, Field, NonNegativeInt, PositiveInt, StrictInt, ValidationError, field_validator

from metasplit.data.checksums import DIGEST_BYTES, Fingerprint, checksum_of, fingerprint_of, image_digest
from metasplit.data.generations import hold, make_way
from metasplit.errors import MetasplitError
from metasplit.files import check_version, unwritable, write_atomically, write_json
from metasplit.progress_bars import progress_bar

SPLITS = ("train", "val", "test")
MANIFEST, DIGESTS = "store.json", "digests.bin"
ARRAY_FILES = {"uint8": "images.u8", "float32": "arrays.f32"}
FORMAT_VERSIONS = {"uint8": 1, "float32": 2}  # so that a release without floats still opens a store of pictures

Classes = dict[str, dict[str, int]]
"""For each split, the number of examples in each of its classes, in the order of the store."""


class Item(NamedTuple):
    """One example on its way into a store."""

    origin: str
    values: np.ndarray
    source_digest: bytes


class Manifest(BaseModel, defer_build=True):
    format_version: StrictInt
    form: str
    split: str | None = None
    """Where the split came from."""
    split_from: str | None = None
    """The same in older stores, with their author's paths."""
    is_random: bool = Field(default=False, alias="is_dealt")
    warnings: list[str] = []
    signature: str | None = None
    """Of the source files."""
    crop: float | None = None
    encoder: str | None = None
    """The key of the one that made the vectors."""
    dtype: Literal["uint8", "float32"] = "uint8"
    shape: list[PositiveInt] = Field(alias="image_shape", min_length=1, strict=True)
    fingerprint: str = Field(pattern="^[0-9a-f]{16}$")
    classes: dict[str, dict[str, Annotated[NonNegativeInt, Field(strict=True)]]]
    duplicates: list[list[tuple[str, str]]]
    """Groups of copies that cross splits, each copy as its split and origin."""
    repeats: StrictInt
    """How many examples of val and test are copies of another in their class."""
    digests_checksum: str | None = None
    checksum: str | None = None

    @field_validator("classes")
    @classmethod
    def _has_all_splits(cls, classes: Classes) -> Classes:
        if set(classes) != set(SPLITS) or not all(any(sizes.values()) for sizes in classes.values()):
            raise ValueError("a split is missing or empty")
        return classes

    @property
    def sizes(self) -> dict[str, list[int]]:
        return {split: list(self.classes[split].values()) for split in SPLITS}

    def write(self, folder: Path) -> None:
        write_json(folder / MANIFEST, self.model_dump(by_alias=True, exclude_none=True))


class Store:
    def __init__(self, folder: Path, cache: Path | None = None) -> None:
        """Checks every byte. A store that has no checksum gets one under `cache`, for its next opening."""
        self.folder, self.manifest = folder, read_manifest(folder)
        self.fingerprint, self.classes = self.manifest.fingerprint, self.manifest.classes
        path, dtype = folder / ARRAY_FILES[self.manifest.dtype], np.dtype(self.manifest.dtype)
        shape = (sum(map(sum, self.manifest.sizes.values())), *self.manifest.shape)
        if not path.is_file() or path.stat().st_size != math.prod(shape) * dtype.itemsize:
            raise _damaged(path, "is missing or cut short")
        self.sizes = {split: np.array(sizes, dtype=np.int64) for split, sizes in self.manifest.sizes.items()}
        sizes = np.concatenate([self.sizes[split] for split in SPLITS])
        starts = np.split(np.cumsum(sizes) - sizes, np.cumsum([len(self.sizes[split]) for split in SPLITS[:-1]]))
        self.starts = dict(zip(SPLITS, starts, strict=True))
        try:
            with path.open("rb") as file:
                hold(file)
                self._verify(path, cache)
                self.examples: np.ndarray = np.asarray(np.memmap(file, dtype, "r", shape=shape))
        except OSError as error:
            raise _damaged(path, f"cannot be read ({error.strerror})") from error
        self._source_digests = self._read_source_digests()

    @property
    def has_pictures(self) -> bool:
        """They are uint8, as (rows, columns, channels). Anything else is float32."""
        return self.manifest.dtype == "uint8"

    @property
    def split_source(self) -> str:
        seed = re.search(r"at random by data.seed=\d+$", self.manifest.split_from or "")
        return self.manifest.split or "as in the prepared store" + (f", drawn {seed[0]}" if seed else "")

    def digests(self, rows: range) -> list[bytes]:
        """Of these examples as they are stored. An encoder's vectors differ between devices, so they go by source."""
        if self.manifest.encoder:
            return self.source_digests(rows)
        return [image_digest(self.examples[row].tobytes()) for row in rows]

    def source_digests(self, rows: range) -> list[bytes]:
        """Of these examples before resizing or encoding, or nothing if the store has no record of that."""
        known = self._source_digests
        return [known[row * DIGEST_BYTES : (row + 1) * DIGEST_BYTES] for row in rows] if known else []

    def _read_source_digests(self) -> bytes:
        if not self.manifest.digests_checksum and self.has_pictures:
            return b""
        try:
            digests = (self.folder / DIGESTS).read_bytes()
        except OSError as error:
            raise _damaged(self.folder / DIGESTS, f"cannot be read ({error.strerror})") from error
        if image_digest(digests).hex() != self.manifest.digests_checksum:
            raise _damaged(self.folder / DIGESTS, "is damaged")
        return digests

    def _verify(self, path: Path, cache: Path | None) -> None:
        checksum = _checksum(path, self.manifest)
        verified = cache and cache / "verified" / checksum
        if checksum == self.manifest.checksum or (verified and os.path.exists(verified)):
            return
        if not self.has_pictures or fingerprint_of(path, self.manifest.shape, self.manifest.sizes) != self.fingerprint:
            raise _damaged(path, f"is damaged: its contents are not those that {MANIFEST} describes")
        if verified:
            with contextlib.suppress(MetasplitError):  # a read-only cache still opens, only more slowly
                write_atomically(verified, b"")


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise _damaged(path, f"cannot be read ({error})") from error
    if not isinstance(content, dict) or type(content.get("format_version")) is not int:
        raise _damaged(path, "is damaged or is no store's manifest: it has no format_version")
    check_version(path, content, max(FORMAT_VERSIONS.values()))
    try:
        manifest = Manifest.model_validate(content)
    except ValidationError as error:
        raise _damaged(path, f"is damaged: its `{error.errors()[0]['loc'][0]}` is missing or malformed") from error
    if manifest.dtype == "uint8" and len(manifest.shape) != 3:
        raise _damaged(path, "is damaged: its `image_shape` is missing or malformed")
    return manifest


def write_store(folder: Path, classes: Classes, items: Iterable[Item], notes: Mapping[str, Any]) -> None:
    """Builds the store beside `folder`, and moves it there once it is whole. The caller holds the lock.

    The `items` come in the order of `classes`, and have one type and shape. `notes` are fields of the manifest.
    """
    partial, total = folder.with_suffix(".partial"), sum(sum(sizes.values()) for sizes in classes.values())
    action, path = "encoding" if notes.get("encoder") else "preparing", partial
    shutil.rmtree(partial, ignore_errors=True)
    try:
        partial.mkdir(parents=True)
        with progress_bar(items, desc=action, total=total, unit="example", leave=False, delay=0.5) as bar:
            first = next(rest := iter(bar))
            _refuse_too_large(partial, total, first.values)
            dtype = first.values.dtype.name
            path, head = partial / ARRAY_FILES[dtype], {"format_version": FORMAT_VERSIONS[dtype], "dtype": dtype}
            # Plain writes, not a memory map: there a full disk is a bus error instead of an exception.
            with path.open("wb", buffering=1 << 22) as file:
                contents, digests = _write_array(file, classes, first, rest, notes.get("encoder"))
                file.flush()
                os.fsync(file.fileno())
        write_atomically(partial / DIGESTS, digests)
        manifest = Manifest.model_validate({**head, **notes, **contents})
        manifest.digests_checksum, manifest.checksum = image_digest(digests).hex(), _checksum(path, manifest)
        manifest.write(partial)
        make_way(folder / path.name)
        partial.rename(folder)
    except OSError as error:
        raise unwritable(path, error) from error
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def refuse_shared_classes(classes: Mapping[str, Iterable[str]], where: object, or_else: str = "") -> None:
    first_seen: dict[str, str] = {}
    for split, names in classes.items():
        for name in names:
            if first_seen.setdefault(name, split) != split:
                raise MetasplitError(
                    f"The class {name!r:.200} is in both {first_seen[name]} and {split} of {where}. "
                    f"Few-shot splits must not share a class: keep each in one split{or_else and f', or {or_else}'}."
                )


def _write_array(
    file: BinaryIO, classes: Classes, first: Item, rest: Iterable[Item], encoder: str | None
) -> tuple[dict[str, Any], bytes]:
    """Returns what the manifest says of the examples, and the digests of their sources."""
    items, shape = itertools.chain([first], rest), first.values.shape
    fingerprint, source_digests = Fingerprint([encoder] if encoder else shape), bytearray()
    first_seen: dict[bytes, tuple[str, str]] = {}
    duplicates: dict[bytes, list[tuple[str, str]]] = {}
    repeats = 0
    for split in SPLITS:
        fingerprint.begin_split(split, classes[split].values())
        for size in classes[split].values():
            in_class = set()
            for origin, values, source_digest in itertools.islice(items, size):
                if values.shape != shape:
                    raise MetasplitError(
                        f"{origin} has the shape {values.shape}, and {first.origin} has {shape}. "
                        "Pad or crop the examples to one shape."
                    )
                file.write(content := values.tobytes())
                source_digests += source_digest
                fingerprint.add(digest := source_digest if encoder else image_digest(content))
                in_class.add(digest)
                if (earlier := first_seen.setdefault(digest, (split, origin)))[0] != split:
                    duplicates.setdefault(digest, [earlier]).append((split, origin))
            repeats += size - len(in_class) if split != "train" else 0
    next(items, None)  # lets the source close its files
    copies = {"duplicates": list(duplicates.values()), "repeats": repeats}
    contents = {"image_shape": list(shape), "fingerprint": str(fingerprint), "classes": classes}
    return contents | copies, bytes(source_digests)


def _refuse_too_large(folder: Path, count: int, example: np.ndarray) -> None:
    needed, disk = count * example.nbytes, shutil.disk_usage(folder)
    if disk.total and needed > disk.free:  # some network disks report no sizes
        raise MetasplitError(
            f"{count:,} examples of shape {example.shape} need {needed / 1e6:,.0f} MB, and the disk of "
            f"{folder.parent} has {disk.free / 1e6:,.0f} MB free. Free some space, lower data.size, or set data.cache "
            "elsewhere."
        )


def _checksum(path: Path, manifest: Manifest) -> str:
    return checksum_of(path, (manifest.fingerprint, manifest.shape, manifest.sizes))


def _damaged(path: Path, problem: str) -> MetasplitError:
    return MetasplitError(f"{path} {problem}. Copy the store again, or delete {path.parent} to have it prepared again.")

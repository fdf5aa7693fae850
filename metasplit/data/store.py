"""The prepared form of a data set: `images.u8`, raw pixels class by class, and `store.json`, which describes them.

`digests.bin` has a digest of each picture as it was before resizing. Older stores lack it.
"""

import contextlib
import json
import math
import os
import re
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from metasplit.data.checksums import DIGEST_BYTES, Fingerprint, checksum_of, fingerprint_of, image_digest
from metasplit.data.generations import hold, make_way
from metasplit.data.images import Picture
from metasplit.errors import MetasplitError
from metasplit.files import check_version, unwritable, write_atomically, write_json
from metasplit.progress_bars import progress_bar

FORMAT_VERSION = 1
SPLITS = ("train", "val", "test")
MANIFEST, PIXELS, DIGESTS = "store.json", "images.u8", "digests.bin"


@dataclass(frozen=True)
class SplitImages:
    """What a reader yields for one split."""

    name: str
    classes: dict[str, int]
    """The number of images in each class, in the order of `images`."""
    images: Iterator[tuple[str, Picture]]
    """Each with where it came from."""


class Store:
    def __init__(self, folder: Path, cache: Path | None = None) -> None:
        """Checks every byte. A store that has no checksum gets one under `cache`, for its next opening."""
        self.folder = folder
        self.manifest = read_manifest(folder)
        self.fingerprint: str = self.manifest["fingerprint"]
        self.classes: dict[str, dict[str, int]] = self.manifest["classes"]
        shape = (sum(map(sum, _sizes(self.manifest).values())), *self.manifest["image_shape"])
        if not (folder / PIXELS).is_file() or (folder / PIXELS).stat().st_size != math.prod(shape):
            raise _damaged(folder / PIXELS, "is missing or cut short")
        self.sizes = {split: np.array(sizes, dtype=np.int64) for split, sizes in _sizes(self.manifest).items()}
        sizes = np.concatenate([self.sizes[split] for split in SPLITS])
        starts = np.split(np.cumsum(sizes) - sizes, np.cumsum([len(self.sizes[split]) for split in SPLITS[:-1]]))
        self.starts = dict(zip(SPLITS, starts, strict=True))
        try:
            with (folder / PIXELS).open("rb") as file:
                hold(file)
                self._verify(cache)
                self.images: np.ndarray = np.asarray(np.memmap(file, np.uint8, "r", shape=shape))
        except OSError as error:
            raise _damaged(folder / PIXELS, f"cannot be read ({error.strerror})") from error
        self._source_digests = self._read_source_digests()

    @property
    def split_source(self) -> str:
        """Where the split came from. What older stores say of it has their author's paths."""
        dealt = re.search(r"dealt at random by data.seed=\d+$", str(self.manifest.get("split_from")))
        return self.manifest.get("split") or "as in the prepared store" + (f", {dealt[0]}" if dealt else "")

    @property
    def warnings(self) -> list[str]:
        """What the readers remarked on."""
        return self.manifest.get("warnings") or []

    def digests(self, rows: range) -> list[bytes]:
        """Of these images' pixels as they are stored."""
        return [image_digest(self.images[row].tobytes()) for row in rows]

    def source_digests(self, rows: range) -> list[bytes]:
        """Of these pictures before resizing, or nothing if the store has no record of that."""
        known = self._source_digests
        return [known[row * DIGEST_BYTES : (row + 1) * DIGEST_BYTES] for row in rows] if known else []

    def _read_source_digests(self) -> bytes:
        if "digests_checksum" not in self.manifest:
            return b""
        try:
            digests = (self.folder / DIGESTS).read_bytes()
        except OSError as error:
            raise _damaged(self.folder / DIGESTS, f"cannot be read ({error.strerror})") from error
        if image_digest(digests).hex() != self.manifest["digests_checksum"]:
            raise _damaged(self.folder / DIGESTS, "is damaged")
        return digests

    def _verify(self, cache: Path | None) -> None:
        pixels = self.folder / PIXELS
        checksum = _checksum(pixels, self.manifest)
        verified = cache and cache / "verified" / checksum
        if checksum == self.manifest.get("checksum") or (verified and os.path.exists(verified)):
            return
        if fingerprint_of(pixels, self.manifest["image_shape"], _sizes(self.manifest)) != self.fingerprint:
            raise _damaged(pixels, f"is damaged: its pixels are not those that {MANIFEST} describes")
        if verified:
            with contextlib.suppress(MetasplitError):  # a read-only cache still opens, only more slowly
                write_atomically(verified, b"")


def read_manifest(folder: Path) -> dict[str, Any]:
    path = folder / MANIFEST
    try:
        manifest = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise _damaged(path, f"cannot be read ({error})") from error
    if not isinstance(manifest, dict) or type(manifest.get("format_version")) is not int:
        raise _damaged(path, "is damaged or is no store's manifest: it has no format_version")
    check_version(path, manifest, FORMAT_VERSION)
    for key, is_sound in _MANIFEST_FIELDS.items():
        if not is_sound(manifest.get(key)):
            raise _damaged(path, f"is damaged: its `{key}` is missing or malformed")
    return manifest


def write_store(
    folder: Path, splits: Iterable[SplitImages], shape: tuple[int, int, int], notes: Mapping[str, Any]
) -> None:
    """Builds the store beside `folder`, and moves it there once it is whole. The caller holds the lock."""
    partial = folder.with_suffix(".partial")
    shutil.rmtree(partial, ignore_errors=True)
    try:
        partial.mkdir(parents=True)
        # Plain writes, not a memory map: there a full disk is a bus error instead of an exception.
        with (partial / PIXELS).open("wb", buffering=1 << 22) as file:
            contents, digests = _write_pixels(file, splits, shape)
            file.flush()
            os.fsync(file.fileno())
        write_atomically(partial / DIGESTS, digests)
        manifest = {"format_version": FORMAT_VERSION, **notes, "image_shape": shape, **contents}
        manifest["digests_checksum"] = image_digest(digests).hex()
        write_json(partial / MANIFEST, manifest | {"checksum": _checksum(partial / PIXELS, manifest)})
        make_way(folder / PIXELS)
        partial.rename(folder)
    except OSError as error:
        raise unwritable(partial / PIXELS, error) from error
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def refuse_shared_classes(classes: Mapping[str, Iterable[str]], where: object) -> None:
    first_seen: dict[str, str] = {}
    for split, names in classes.items():
        for name in names:
            if first_seen.setdefault(name, split) != split:
                raise MetasplitError(
                    f"The class {name!r:.200} is in both {first_seen[name]} and {split} of {where}. "
                    "Few-shot splits must not share a class: keep each in one split."
                )


def _write_pixels(
    file: BinaryIO, splits: Iterable[SplitImages], shape: tuple[int, int, int]
) -> tuple[dict[str, Any], bytes]:
    """Returns what the manifest says of them, and the digests of their sources."""
    fingerprint, source_digests = Fingerprint(shape), bytearray()
    classes = {}
    first_seen: dict[bytes, tuple[str, str]] = {}
    duplicates: dict[bytes, list[tuple[str, str]]] = {}
    repeats = 0
    for split in splits:
        classes[split.name] = split.classes
        fingerprint.begin_split(split.name, split.classes.values())
        total = sum(split.classes.values())
        _refuse_too_large(Path(file.name).parent, total, shape)
        labels, in_class = iter(np.repeat(np.arange(len(split.classes)), list(split.classes.values()))), set()
        for origin, picture in progress_bar(
            split.images, desc=f"preparing {split.name}", total=total, unit="image", leave=False, delay=0.5
        ):
            content = picture.pixels.tobytes()
            source_digests += picture.source_digest
            file.write(content)
            digest = image_digest(content)
            fingerprint.add(digest)
            in_class.add((int(next(labels)), digest))
            first = first_seen.setdefault(digest, (split.name, origin))
            if first[0] != split.name:
                duplicates.setdefault(digest, [first]).append((split.name, origin))
        repeats += total - len(in_class) if split.name != "train" else 0
    copies = {"duplicates": list(duplicates.values()), "repeats": repeats}
    return {"fingerprint": str(fingerprint), "classes": classes, **copies}, bytes(source_digests)


def _refuse_too_large(folder: Path, images: int, shape: tuple[int, int, int]) -> None:
    needed, disk = images * math.prod(shape), shutil.disk_usage(folder)
    if disk.total and needed > disk.free:  # some network disks report no sizes
        raise MetasplitError(
            f"{images:,} images at data.size={shape[0]} need {needed / 1e6:,.0f} MB, and the disk of {folder.parent} "
            f"has {disk.free / 1e6:,.0f} MB free. Free some space, lower data.size, or set data.cache elsewhere."
        )


def _sizes(manifest: Mapping[str, Any]) -> dict[str, list[int]]:
    return {split: list(manifest["classes"][split].values()) for split in SPLITS}


def _checksum(pixels: Path, manifest: Mapping[str, Any]) -> str:
    return checksum_of(pixels, (manifest["fingerprint"], list(manifest["image_shape"]), _sizes(manifest)))


def _damaged(path: Path, problem: str) -> MetasplitError:
    return MetasplitError(f"{path} {problem}. Copy the store again, or delete {path.parent} to have it prepared again.")


def _are_counts(values: Iterable[Any]) -> bool:
    return all(type(value) is int and value >= 0 for value in values) and any(values)


def _is_list_of(value: Any, kind: type) -> bool:
    return isinstance(value, list) and all(isinstance(item, kind) for item in value)


_MANIFEST_FIELDS: dict[str, Callable[[Any], object]] = {
    "form": lambda form: isinstance(form, str),
    "fingerprint": lambda digest: isinstance(digest, str) and re.fullmatch("[0-9a-f]{16}", digest),
    "image_shape": lambda shape: isinstance(shape, list) and len(shape) == 3 and _are_counts(shape) and all(shape),
    "classes": lambda classes: (
        isinstance(classes, dict)
        and set(classes) == set(SPLITS)
        and all(isinstance(sizes, dict) and _are_counts(sizes.values()) for sizes in classes.values())
    ),
    "duplicates": lambda groups: (
        _is_list_of(groups, list) and all(_is_list_of(copy, str) and len(copy) == 2 for each in groups for copy in each)
    ),
    "split": lambda source: isinstance(source, str | None),
    "warnings": lambda warnings: warnings is None or _is_list_of(warnings, str),
    "repeats": lambda count: type(count) is int,
}

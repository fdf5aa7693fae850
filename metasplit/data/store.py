"""The prepared form of a data set: `images.u8`, raw pixels class by class, and `store.json`, which describes them."""

import hashlib
import math
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from tqdm import tqdm

from metasplit.errors import MetasplitError
from metasplit.files import read_versioned_json, unwritable, write_json

FORMAT_VERSION = 1
SPLITS = ("train", "val", "test")
MANIFEST, PIXELS = "store.json", "images.u8"


@dataclass(frozen=True)
class SplitImages:
    """What a reader yields for one split."""

    name: str
    classes: dict[str, int]
    """The number of images in each class, in the order of `images`."""
    images: Iterator[tuple[str, np.ndarray]]
    """Where each image came from, and its pixels as (rows, columns, channels)."""


class Store:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.manifest = read_versioned_json(folder / MANIFEST, FORMAT_VERSION)
        self.fingerprint: str = self.manifest["fingerprint"]
        self.classes: dict[str, dict[str, int]] = self.manifest["classes"]
        self.sizes = {split: np.array(list(self.classes[split].values()), dtype=np.int64) for split in SPLITS}
        sizes = np.concatenate([self.sizes[split] for split in SPLITS])
        starts = np.split(np.cumsum(sizes) - sizes, np.cumsum([len(self.sizes[split]) for split in SPLITS[:-1]]))
        self.starts = dict(zip(SPLITS, starts, strict=True))
        shape = (int(sizes.sum()), *self.manifest["image_shape"])
        if not (folder / PIXELS).is_file() or (folder / PIXELS).stat().st_size != math.prod(shape):
            raise MetasplitError(
                f"{folder / PIXELS} is missing or cut short. Delete {folder} to have it prepared again."
            )
        self.images: np.ndarray = np.asarray(np.memmap(folder / PIXELS, np.uint8, "r", shape=shape))


def write_store(
    folder: Path, splits: Iterable[SplitImages], shape: tuple[int, int, int], notes: Mapping[str, Any]
) -> None:
    """Builds the store beside `folder` and moves it into place when it is whole. The caller holds the lock."""
    partial = folder.with_name(folder.name + ".partial")
    shutil.rmtree(partial, ignore_errors=True)
    try:
        partial.mkdir(parents=True)
        # Plain writes, not a memory map: there a full disk is a bus error instead of an exception.
        with (partial / PIXELS).open("wb", buffering=1 << 22) as file:
            contents = _write_pixels(file, splits, shape)
            file.flush()
            os.fsync(file.fileno())
        write_json(partial / MANIFEST, {"format_version": FORMAT_VERSION, **notes, "image_shape": shape, **contents})
        (folder / MANIFEST).unlink(missing_ok=True)
        shutil.rmtree(folder, ignore_errors=True)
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
                    f"The class {name!r} is in both {first_seen[name]} and {split} of {where}. "
                    "Few-shot splits must not share a class: keep each in one split."
                )


def _write_pixels(file: BinaryIO, splits: Iterable[SplitImages], shape: tuple[int, int, int]) -> dict[str, Any]:
    # Names stay out of the fingerprint: the same pictures in the same order are the same data in any form.
    fingerprint = hashlib.sha256(repr(shape).encode())
    classes = {}
    first_seen: dict[bytes, tuple[str, str]] = {}
    duplicates: dict[bytes, list[tuple[str, str]]] = {}
    repeats = 0
    for split in splits:
        classes[split.name] = split.classes
        fingerprint.update(repr((split.name, list(split.classes.values()))).encode())
        total = sum(split.classes.values())
        labels, in_class = iter(np.repeat(np.arange(len(split.classes)), list(split.classes.values()))), set()
        for origin, pixels in tqdm(
            split.images, f"preparing {split.name}", total, unit="image", leave=False, delay=0.5
        ):
            content = pixels.tobytes()
            file.write(content)
            digest = hashlib.sha256(content).digest()[:16]
            fingerprint.update(digest)
            in_class.add((int(next(labels)), digest))
            first = first_seen.setdefault(digest, (split.name, origin))
            if first[0] != split.name:
                duplicates.setdefault(digest, [first]).append((split.name, origin))
        repeats += total - len(in_class) if split.name != "train" else 0
    copies = {"duplicates": list(duplicates.values()), "repeats": repeats}
    return {"fingerprint": fingerprint.hexdigest()[:16], "classes": classes, **copies}

"""The two digests of a store: the fingerprint, which says what it holds, and a checksum that is quick to check."""

import functools
import hashlib
import io
import math
import os
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

BLOCK = 1 << 24  # what one thread takes at a time
READ = 1 << 18  # small enough to stay in a core's cache
DIGEST_BYTES = 16
T = TypeVar("T")


class Fingerprint:
    """Names stay out of it: the same pictures in the same order are the same data in any form."""

    def __init__(self, kind: Iterable[int | str]) -> None:
        """`kind` is the shape of an example, or the key of the encoder that the pictures go through."""
        self._digest = hashlib.sha256(repr(tuple(kind)).encode())

    def begin_split(self, name: str, sizes: Iterable[int]) -> None:
        self._digest.update(repr((name, list(sizes))).encode())

    def add(self, image_digests: bytes) -> None:
        self._digest.update(image_digests)

    def __str__(self) -> str:
        return self._digest.hexdigest()[:16]


def image_digest(pixels: bytes) -> bytes:
    return hashlib.sha256(pixels).digest()[:DIGEST_BYTES]


def fingerprint_of(pixels: Path, shape: Sequence[int], sizes: Mapping[str, list[int]]) -> str:
    image_bytes = math.prod(shape)
    block = max(1, BLOCK // image_bytes) * image_bytes
    digests = io.BytesIO(
        b"".join(_by_block(pixels, block, image_bytes, lambda each: b"".join(map(image_digest, each))))
    )
    fingerprint = Fingerprint(shape)
    for split, counts in sizes.items():
        fingerprint.begin_split(split, counts)
        fingerprint.add(digests.read(DIGEST_BYTES * sum(counts)))
    return str(fingerprint)


def checksum_of(pixels: Path, described: Any) -> str:
    """Of every byte, by a CRC-32 for each block, and of what the manifest says about them."""

    def crc(pieces: Iterator[bytes]) -> int:
        return functools.reduce(lambda so_far, piece: zlib.crc32(piece, so_far), pieces, 0)

    return hashlib.sha256(repr((described, _by_block(pixels, BLOCK, READ, crc))).encode()).hexdigest()[:16]


def _by_block(path: Path, block: int, piece: int, digest: Callable[[Iterator[bytes]], T]) -> list[T]:
    size = path.stat().st_size

    def one(start: int) -> T:
        with path.open("rb") as file:  # not the map, where a disk's error is a bus error
            file.seek(start)
            return digest(file.read(piece) for _ in range(start, min(start + block, size), piece))

    with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
        return list(pool.map(one, range(0, size, block)))

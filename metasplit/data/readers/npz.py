"""Reads single images from an npz or npy file, which NumPy would load whole."""

import contextlib
import io
import math
import os
import shutil
import struct
import tempfile
import threading
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np

from metasplit.data.readers.pickles import refuse_failed_download
from metasplit.data.unread_kinds import UnreadKind
from metasplit.errors import MetasplitError
from metasplit.files import unwritable

LONGEST_HEADER = 1 << 14


class NpyRows:
    """An array that stays in its file, which is positioned at the array's header. Nothing is mapped."""

    def __init__(self, file: IO[bytes], size: int) -> None:
        start, header = file.tell(), io.BytesIO(file.read(LONGEST_HEADER))  # NumPy would read any stated length
        version = np.lib.format.read_magic(header)
        read_header = np.lib.format.read_array_header_1_0 if version == (1, 0) else np.lib.format.read_array_header_2_0
        self.shape, self._fortran, self.dtype = read_header(header)
        self._file, self._start, self._lock = file, start + header.tell(), threading.Lock()
        needed = math.prod(self.shape) * self.dtype.itemsize
        if not self.dtype.hasobject and (min(self.shape, default=0) < 0 or header.tell() + needed > size):
            raise ValueError(f"an array of the shape {self.shape} does not fit in it")

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: int | tuple[int, ...]) -> np.ndarray:
        if self.dtype.kind not in "biufSU" or not self.dtype.itemsize:
            raise UnreadKind(f"it holds an array of type {self.dtype}")
        if self._fortran:
            raise UnreadKind("its arrays are in Fortran order, which np.ascontiguousarray changes")
        index = index if isinstance(index, tuple) else (index,)
        rest = self.shape[len(index) :]
        size = math.prod(rest) * self.dtype.itemsize
        position = int(np.ravel_multi_index(index, self.shape[: len(index)])) if index else 0
        with self._lock:
            self._file.seek(self._start + position * size)
            return np.frombuffer(self._file.read(size), self.dtype).reshape(rest)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[()], dtype)


@contextlib.contextmanager
def open_arrays(path: Path, scratch: Path) -> Iterator[NpyRows | dict[str, NpyRows]]:
    """What is compressed is unpacked under `scratch` first. An npz file's checksums are verified either way."""
    refuse_failed_download(path)
    with contextlib.ExitStack() as stack:
        arrays: NpyRows | dict[str, NpyRows]
        try:
            if path.suffix.lower() == ".npy":
                arrays = NpyRows(stack.enter_context(path.open("rb")), path.stat().st_size)
            else:
                with zipfile.ZipFile(path) as archive:
                    arrays = {
                        info.filename.removesuffix(".npy"): _member(path, archive, info, scratch, stack)
                        for info in archive.infolist()
                    }
        except MetasplitError:
            raise
        except Exception as error:  # zipfile and NumPy's parser of headers raise a dozen kinds
            raise MetasplitError(
                f"{path} is cut short, damaged, or no NumPy file ({str(error)[:200]}). Download it again."
            ) from error
        yield arrays


def _member(
    path: Path, archive: zipfile.ZipFile, info: zipfile.ZipInfo, scratch: Path, stack: contextlib.ExitStack
) -> NpyRows:
    file: IO[bytes]
    with archive.open(info) as member:
        if info.compress_type == zipfile.ZIP_STORED:
            while member.read(1 << 22):
                pass
            size = member.tell()
            file = stack.enter_context(path.open("rb"))
            file.seek(info.header_offset + 26)  # the lengths of the name and of the extra field
            file.seek(sum(struct.unpack("<HH", file.read(4))), os.SEEK_CUR)
        else:
            try:
                file = stack.enter_context(tempfile.TemporaryFile(dir=scratch))  # noqa: SIM115
                shutil.copyfileobj(member, file)
            except OSError as error:
                if error.errno is None:  # a decompressor's, not the disk's
                    raise
                raise unwritable(scratch, error) from error
            size = file.tell()
            file.seek(0)
    return NpyRows(file, size)

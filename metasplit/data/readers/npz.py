"""Reads single images from an npz file, which NumPy would load whole."""

import contextlib
import math
import shutil
import struct
import tempfile
import threading
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import numpy as np

from metasplit.data.readers.pickles import refuse_failed_download
from metasplit.errors import MetasplitError

MEMBER = "images.npy"


class NpyRows:
    def __init__(self, file: IO[bytes]) -> None:
        version = np.lib.format.read_magic(file)
        read_header = np.lib.format.read_array_header_1_0 if version == (1, 0) else np.lib.format.read_array_header_2_0
        self.shape, fortran, self.dtype = read_header(file)
        if fortran:
            raise ValueError("its images are in Fortran order")
        self._file, self._start, self._lock = file, file.tell(), threading.Lock()

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, row: int) -> np.ndarray:
        size = math.prod(self.shape[1:])
        with self._lock:
            self._file.seek(self._start + row * size)
            return np.frombuffer(self._file.read(size), np.uint8).reshape(self.shape[1:])


@contextlib.contextmanager
def open_npz_images(path: Path, scratch: Path) -> Iterator[NpyRows]:
    """A compressed file is unpacked under `scratch` first. Either way its checksum is verified."""
    refuse_failed_download(path)
    with contextlib.ExitStack() as stack:
        file: IO[bytes]
        try:
            with zipfile.ZipFile(path) as archive, archive.open(MEMBER) as member:
                info = archive.getinfo(MEMBER)
                if info.compress_type == zipfile.ZIP_STORED:
                    while member.read(1 << 22):
                        pass
                    file = stack.enter_context(path.open("rb"))
                    file.seek(info.header_offset + 26)  # the lengths of the name and of the extra field
                    file.seek(sum(struct.unpack("<HH", file.read(4))), 1)
                else:
                    file = stack.enter_context(tempfile.TemporaryFile(dir=scratch))
                    shutil.copyfileobj(member, file)
                    file.seek(0)
            rows = NpyRows(file)
        except (zipfile.BadZipFile, zlib.error, EOFError, KeyError, ValueError) as error:
            raise MetasplitError(
                f"{path} is cut short, damaged, or has no array `images` ({error}). Download it again."
            ) from error
        yield rows

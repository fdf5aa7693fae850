"""Maps the arrays of an npz or npy file into memory. NumPy would load those of an npz file whole."""

import errno
import io
import os
import shutil
import struct
import tempfile
import zipfile
from pathlib import Path
from typing import IO, Any

import numpy as np

from metasplit.data.filesystem import refuse_failed_download
from metasplit.data.readers.pickles import unpickle
from metasplit.errors import MetasplitError
from metasplit.files import unwritable

LONGEST_HEADER = 1 << 14


def open_arrays(path: Path, scratch: Path) -> Any:
    """What is compressed is unpacked under `scratch` first. An npz file's checksums are verified either way."""
    refuse_failed_download(path)
    try:
        with path.open("rb") as file:
            if path.suffix.lower() == ".npy":
                return _mapped(file)
            with zipfile.ZipFile(path) as archive:
                members = archive.infolist()
                return {info.filename.removesuffix(".npy"): _member(file, archive, info, scratch) for info in members}
    except Exception as error:  # zipfile and NumPy's parser of headers raise a dozen kinds
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EROFS):
            raise unwritable(scratch, error) from error
        raise MetasplitError(
            f"{path} is cut short, damaged, or no NumPy file ({str(error)[:200]}). Get or save it again."
        ) from error


def _member(file: IO[bytes], archive: zipfile.ZipFile, info: zipfile.ZipInfo, scratch: Path) -> np.ndarray:
    with archive.open(info) as member:
        if info.compress_type != zipfile.ZIP_STORED:
            scratch.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryFile(dir=scratch) as unpacked:
                shutil.copyfileobj(member, unpacked)
                unpacked.seek(0)
                return _mapped(unpacked)
        while member.read(1 << 22):
            pass
    file.seek(info.header_offset + 26)  # the lengths of the name and of the extra field
    file.seek(sum(struct.unpack("<HH", file.read(4))), os.SEEK_CUR)
    return _mapped(file)


def _mapped(file: IO[bytes]) -> np.ndarray:
    start, header = file.tell(), io.BytesIO(file.read(LONGEST_HEADER))  # NumPy would read any stated length
    is_first = np.lib.format.read_magic(header) == (1, 0)
    read_header = np.lib.format.read_array_header_1_0 if is_first else np.lib.format.read_array_header_2_0
    shape, is_fortran, dtype = read_header(header)
    offset = file.seek(start + header.tell())
    if dtype.hasobject:  # as text from pandas is, or arrays of different lengths
        return np.asarray(unpickle(file))
    if not dtype.itemsize or 0 in shape:
        return np.empty(0)
    return np.asarray(np.memmap(file, dtype, "r", offset, shape, "F" if is_fortran else "C"))

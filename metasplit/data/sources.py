"""Notices when the files behind a store change, from their names, sizes and modification times."""

import hashlib
import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from metasplit.data.images import is_image
from metasplit.errors import MetasplitError
from metasplit.files import write_atomically

WATCHED = "sources-3.txt"  # under a new name, every store's files are recognised afresh, and it is kept if none differs
TIFF_DECODING = 2  # raise it with any change to the pixels that a TIFF file gives


def signature(files: Sequence[str | Path], form: str, layout: object) -> str:
    """A store is made again when this changes."""
    has_tiff = any(str(file).lower().endswith((".tif", ".tiff")) for file in files)
    try:
        return _stamp(map(os.fsencode, files), ascii((form, layout, *[TIFF_DECODING] * has_tiff)))
    except OSError as error:
        raise MetasplitError(
            f"Cannot read {os.fsdecode(error.filename)}: {error.strerror}. Restore or remove it."
        ) from error


def watch_list(files: Sequence[str | Path], consulted: Sequence[Path], root: Path) -> bytes:
    """The source files and their folders, whose times change when a file is added, led by their joint stamp.

    A change to what was `consulted` could change how the data is read, so it is then recognised again.
    """
    folders = {Path(folder) for folder in {os.path.dirname(file) for file in files}}
    with_images = {os.path.dirname(file) for file in files if is_image(os.path.basename(file))}
    folders |= {Path(inner) for folder in with_images for inner, _, _ in os.walk(folder)}  # some may be empty so far
    folders |= {parent for folder in folders for parent in folder.parents if parent.is_relative_to(root)}
    consulted = [path for path in consulted if os.path.exists(path)]
    paths = [os.fsencode(os.path.abspath(path)) for path in (*sorted(folders), *consulted, *files)]
    return b"\0".join([_stamp(paths).encode(), *paths])


def watch(store_folder: Path, paths: bytes) -> None:
    write_atomically(store_folder / WATCHED, paths)


def untouched(store_folder: Path) -> bool:
    """True saves listing the folders and parsing the split lists again."""
    try:
        stamp, *paths = (store_folder / WATCHED).read_bytes().split(b"\0")
        return _stamp(paths).encode() == stamp
    except OSError:
        return False


def _stamp(paths: Iterable[bytes], salt: str = "") -> str:
    digest = hashlib.sha256(salt.encode())
    for path in paths:
        status = os.stat(path)
        digest.update(b"%b\0%d\0%d\0" % (path, status.st_size, status.st_mtime_ns))
    return digest.hexdigest()[:16]

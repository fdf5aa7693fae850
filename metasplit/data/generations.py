"""A store that is made again goes into a new folder, NAME.2 after NAME, because a running job may have mapped the old.

On a network disk, deleting a mapped file kills that job. So an open store holds a shared lock on its pixels, and an
old folder is deleted only when nobody holds one.
"""

import contextlib
import shutil
import sys
import tempfile
from pathlib import Path
from typing import BinaryIO

if sys.platform != "win32":  # there, a mapped file cannot be deleted in the first place
    import fcntl


def generations(first: Path) -> list[Path]:
    """Those that exist, oldest first."""
    later = [path for path in first.parent.glob(f"{first.name}.*") if path.suffix[1:].isdecimal()]
    return [first] * first.is_dir() + sorted(later, key=_number)


def newest(first: Path) -> Path:
    return max(generations(first), key=_number, default=first)


def next_generation(first: Path) -> Path:
    return first.with_suffix(f".{_number(newest(first)) + 1}") if generations(first) else first


def hold(pixels: BinaryIO) -> None:
    """Lasts as long as any map of the file does."""
    if sys.platform != "win32":
        with contextlib.suppress(OSError):  # where a disk has no locks, `discard` cannot take one either
            fcntl.flock(pixels, fcntl.LOCK_SH | fcntl.LOCK_NB)


def discard(pixels: Path) -> None:
    """Deletes the folder of `pixels`, unless somebody holds them."""
    with contextlib.suppress(OSError):
        if pixels.exists():
            with pixels.open("r+b") as file:
                if sys.platform != "win32":
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            pixels.unlink()
        shutil.rmtree(pixels.parent)


def make_way(pixels: Path) -> None:
    """For a caller that needs this very folder: what is there is deleted or, if held, moved aside."""
    discard(pixels)
    if pixels.parent.exists():
        pixels.parent.rename(Path(tempfile.mkdtemp(prefix="held-", dir=pixels.parent.parent), pixels.parent.name))


def _number(folder: Path) -> int:
    return int(folder.suffix[1:] or 1)

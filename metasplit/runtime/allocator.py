"""glibc hands a freed tensor's memory back to the system, and the next tensor then pays a fault for every page."""

import contextlib
import ctypes
import platform
from collections.abc import Iterator

import torch

M_TRIM_THRESHOLD, M_TOP_PAD, M_MMAP_THRESHOLD, M_MMAP_MAX = -1, -2, -3, -4  # of malloc.h
USUAL = {M_TRIM_THRESHOLD: 1 << 30, M_TOP_PAD: 64 << 20, M_MMAP_THRESHOLD: 32 << 20}


def keep_freed_memory() -> None:
    """That of tensors up to 32 MB, such as Conv-4's feature maps, for the rest of the process."""
    if _is_glibc():
        _set(USUAL)


@contextlib.contextmanager
def all_memory_kept(device: torch.device) -> Iterator[None]:
    """Also that of larger ones, such as ResNet-12's weights. It raises the peak, so it is given back at the end."""
    if device.type != "cpu" or not _is_glibc():
        yield
        return
    _set({M_MMAP_MAX: 0, M_TRIM_THRESHOLD: -1})
    try:
        yield
    finally:
        _set(USUAL | {M_MMAP_MAX: 65536})  # glibc's default
        give_back_freed_memory()


def give_back_freed_memory() -> None:
    if _is_glibc():
        ctypes.CDLL(None).malloc_trim(0)


def _is_glibc() -> bool:
    return platform.libc_ver()[0] == "glibc"


def _set(options: dict[int, int]) -> None:
    for option, value in options.items():
        ctypes.CDLL(None).mallopt(option, value)

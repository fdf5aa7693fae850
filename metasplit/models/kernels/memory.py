"""The C kernels' working memory. Taken afresh for each call, its page faults cost a fifth of a gradient."""

import numpy as np
import torch
from torch import Tensor

ALIGNMENT, HUGE = 64, 4 << 20


def allocate(size: int) -> Tensor:
    """Through NumPy, which asks Linux for huge pages from HUGE bytes on."""
    memory = torch.from_numpy(np.empty(max(size + ALIGNMENT, HUGE), np.uint8))
    return memory[-memory.data_ptr() % ALIGNMENT :]


def dense(feature_map: Tensor) -> Tensor:
    return feature_map.contiguous(memory_format=torch.channels_last)


class Spares:
    """One thread takes from these, and any may give back. There are never more than were once in use together."""

    def __init__(self) -> None:
        self._free: list[Tensor] = []

    def take(self, size: int) -> Tensor:
        """The smallest that is large enough, or else a new one in the place of one that is not."""
        free = sorted((self._free.pop() for _ in range(len(self._free))), key=len)
        fitting = next((index for index, memory in enumerate(free) if len(memory) >= size), None)
        memory = allocate(size) if fitting is None else free.pop(fitting)
        self._free += free[:-1] if fitting is None else free
        return memory

    def give_back(self, memory: Tensor) -> None:
        self._free.append(memory)

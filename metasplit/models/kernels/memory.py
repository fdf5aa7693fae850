"""The C kernels' working memory. Taken afresh for each call, its page faults cost a fifth of a gradient."""

import numpy as np
import torch
from torch import Tensor

ALIGNMENT, HUGE = 64, 4 << 20


def allocate(size: int) -> Tensor:
    """Through NumPy, which asks Linux for huge pages from HUGE bytes on."""
    memory = torch.from_numpy(np.empty(max(size + ALIGNMENT, HUGE), np.uint8))
    return memory[-memory.data_ptr() % ALIGNMENT :]


class Spares:
    """One thread takes from these, and any may give back. There are never more than were once in use together."""

    def __init__(self) -> None:
        self._free: list[Tensor] = []

    def take(self, size: int) -> Tensor:
        memory = self._free.pop() if self._free else None
        return memory if memory is not None and len(memory) >= size else allocate(size)

    def give_back(self, memory: Tensor) -> None:
        self._free.append(memory)

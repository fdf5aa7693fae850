"""The processes that `torchrun` started, or just this one."""

import atexit
import os
import sys
from collections.abc import Sequence
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from metasplit.errors import command_failed

T = TypeVar("T")


def is_one_of_several() -> bool:
    """Then a process that fails must not go on to other work: the others would take its next message for this one's."""
    return "RANK" in os.environ and int(os.environ.get("WORLD_SIZE", 1)) > 1


def is_first_process() -> bool:
    """Known before the processes have met."""
    return os.environ.get("RANK", "0") == "0"


class Processes:
    def __init__(self, device: torch.device) -> None:
        launched = is_one_of_several()
        if launched and not dist.is_initialized():
            # Flags and scores travel by gloo, so agreeing on them never waits for a GPU.
            backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
            dist.init_process_group(backend, timeout=timedelta(days=1))  # the first may be waiting for a lock
            atexit.register(_leave_the_group)
        self.device = device
        self.count = dist.get_world_size() if launched else 1
        self.rank = dist.get_rank() if launched else 0

    @property
    def is_rank_zero(self) -> bool:
        return self.rank == 0

    def share(self, items: Sequence[T]) -> Sequence[T]:
        """This process's part, which may be empty. The parts of all, in rank order, make up `items`."""
        return items[len(items) * self.rank // self.count : len(items) * (self.rank + 1) // self.count]

    def sum(self, tensor: Tensor) -> Tensor:
        if self.count > 1:
            dist.all_reduce(tensor)
        return tensor

    def any(self, flag: bool) -> bool:
        return flag if self.count == 1 else bool(self.sum(torch.tensor(int(flag))))

    def from_rank_zero(self, value: T) -> T:
        return self.gather(value)[0]

    def wait_for_all(self) -> None:
        self.gather(None)

    def gather(self, value: T) -> list[T]:
        """Every process's value, in rank order."""
        values: list[Any] = [value] * self.count
        if self.count > 1:
            dist.all_gather_object(values, value)
        return values


def _leave_the_group() -> None:
    """NCCL's shutdown and its abort both wait for the other processes, which after a failure are waiting for this."""
    if command_failed.is_set() or hasattr(sys, "last_value"):  # which an uncaught exception leaves
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(1)
    if dist.is_initialized():
        dist.destroy_process_group()

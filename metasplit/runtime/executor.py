"""Runs a function over tasks: one task to each CPU core, or many at once on a GPU."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch
from torch import Tensor

from metasplit.data.episodes import Batch
from metasplit.device_errors import is_out_of_memory
from metasplit.errors import MetasplitError
from metasplit.runtime.graphs import Function, Graphs, Outputs
from metasplit.runtime.settings import ComputeSettings
from metasplit.runtime.signals import interruptible

GPU_CHUNK = 32
Draw = Callable[[Sequence[int]], Batch]
Part = TypeVar("Part")

logger = logging.getLogger(__name__)


class Executor:
    def __init__(self, compute: ComputeSettings, device: torch.device, usual_chunk: int | None = None) -> None:
        on_cpu = device.type == "cpu"
        self.chunk = compute.chunk or usual_chunk or (1 if on_cpu else GPU_CHUNK)
        self.workers = (compute.workers or torch.get_num_threads()) if on_cpu else 1
        self.pool = ThreadPoolExecutor(self.workers, initializer=torch.set_num_threads, initargs=(1,))
        graphed = device.type == "cuda" and compute.cuda_graph
        self._graphs = Graphs() if graphed else None
        self._updates = Graphs(exact=True) if graphed else None
        self._last_failure = ""

    def map(self, function: Function, w0: Tensor, draw: Draw, indices: Sequence[int]) -> Iterator[Outputs]:
        """`function(w0, inputs, targets)` for each chunk of the episodes, in order."""
        if self.workers > 1 and len(indices) > self.chunk:
            chunks = [indices[start : start + self.chunk] for start in range(0, len(indices), self.chunk)]
            with interruptible(lambda chunk: function(w0, *draw(chunk))) as task:
                yield from self.pool.map(task, chunks)
            return
        while indices:
            chunk = indices[: self.chunk]
            if (outputs := self._attempt(function, w0, draw, chunk)) is None:
                self._shrink(len(chunk))
            else:
                indices = indices[len(chunk) :]
                yield outputs

    def update(self, function: Function, *inputs: Tensor) -> Outputs:
        """Runs an outer update. A GPU replays it as a graph, so it must read no value back."""
        return self._updates.run(function, *inputs) if self._updates else function(*inputs)

    def each(self, function: Callable[[Part], None], parts: Iterable[Part]) -> None:
        """Shares independent parts among the cores, and waits for them all."""
        list((self.pool.map if self.workers > 1 else map)(function, parts))

    @property
    def tasks_at_once(self) -> int:
        return self.chunk * self.workers

    def graph_states(self) -> list[str]:
        return sorted({state for graphs in (self._graphs, self._updates) if graphs for state in graphs.states()})

    def close(self) -> None:
        self.pool.shutdown(cancel_futures=True)
        for graphs in filter(None, (self._graphs, self._updates)):
            graphs.clear()

    def _attempt(self, function: Function, w0: Tensor, draw: Draw, chunk: Sequence[int]) -> Outputs | None:
        """None if memory ran out. Returning first lets go of the tensors that the exception holds."""
        try:
            batch = draw(chunk)
            return self._graphs.run(function, w0, *batch) if self._graphs else function(w0, *batch)
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            self._last_failure = str(error).partition("\n")[0].partition(". ")[0]
            return None

    def _shrink(self, failed: int) -> None:
        if failed > 1:
            self.chunk = (failed + 1) // 2
            logger.warning(
                "Out of GPU memory with %d tasks at once. Going on with compute.chunk=%d.", failed, self.chunk
            )
        elif self._graphs and not self._graphs.failed:
            self._graphs.give_up("memory ran out with one task at once")
        else:
            raise MetasplitError(
                f"One task does not fit in GPU memory ({self._last_failure}). Lower train_way, train_shot, "
                "eval.queries, data.size or model.filters; for maml and anil, inner.steps."
            )
        if self._graphs:
            self._graphs.clear()
        torch.cuda.empty_cache()

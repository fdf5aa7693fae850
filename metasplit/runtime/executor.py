"""Runs a function over tasks: one task to each CPU core, or many at once on a GPU."""

import logging
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from metasplit.data.episodes import Batch
from metasplit.errors import MetasplitError
from metasplit.runtime.graphs import CheckedReplay, Function, Outputs
from metasplit.runtime.settings import ComputeSettings

GPU_CHUNK = 32
Draw = Callable[[Sequence[int]], Batch]

logger = logging.getLogger(__name__)


class Executor:
    def __init__(self, compute: ComputeSettings, device: torch.device, usual_chunk: int | None = None) -> None:
        on_cpu = device.type == "cpu"
        self.chunk = compute.chunk or usual_chunk or (1 if on_cpu else GPU_CHUNK)
        self.workers = (compute.workers or torch.get_num_threads()) if on_cpu else 1
        self.pool = ThreadPoolExecutor(self.workers, initializer=torch.set_num_threads, initargs=(1,))
        self._graphed = device.type == "cuda" and compute.cuda_graph
        self._graphs: dict[tuple[Function, torch.Size], CheckedReplay] = {}

    def map(self, function: Function, w0: Tensor, draw: Draw, indices: Sequence[int]) -> Iterator[Outputs]:
        """`function(w0, inputs, targets)` for each chunk of the episodes, in order."""
        if self.workers > 1 and len(indices) > self.chunk:
            chunks = [indices[start : start + self.chunk] for start in range(0, len(indices), self.chunk)]
            yield from self.pool.map(lambda chunk: function(w0, *draw(chunk)), chunks)
            return
        while indices:
            chunk = indices[: self.chunk]
            if (outputs := self._attempt(function, w0, draw, chunk)) is None:
                self._shrink(len(chunk))
            else:
                indices = indices[len(chunk) :]
                yield outputs

    @property
    def tasks_at_once(self) -> int:
        return self.chunk * self.workers

    def graph_states(self) -> list[str]:
        return sorted({replay.state for replay in self._graphs.values()})

    def close(self) -> None:
        self.pool.shutdown(cancel_futures=True)
        self._graphs.clear()

    def _attempt(self, function: Function, w0: Tensor, draw: Draw, chunk: Sequence[int]) -> Outputs | None:
        """None if memory ran out. Returning first lets go of the tensors that the exception holds."""
        try:
            batch = draw(chunk)
            if self._graphed:
                function = self._graphs.setdefault((function, batch.inputs.shape), CheckedReplay(function))
            return function(w0, *batch)
        except torch.OutOfMemoryError:
            return None

    def _shrink(self, failed: int) -> None:
        if failed > 1:
            self.chunk = (failed + 1) // 2
            logger.warning(
                "Out of GPU memory with %d tasks at once. Going on with compute.chunk=%d.", failed, self.chunk
            )
        elif self._graphed:
            self._graphed = False
            logger.warning("Out of GPU memory with one task at once. Going on with compute.cuda_graph=false.")
        else:
            raise MetasplitError(
                "One task does not fit in GPU memory. Lower train_way, train_shot, eval.queries, data.size or "
                "model.filters; for maml and anil, inner.steps."
            )
        self._graphs.clear()
        torch.cuda.empty_cache()

"""Replays a function of tensors as a CUDA graph, once a replay on fresh inputs has matched the eager result."""

import contextlib
import logging
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from metasplit.device_errors import is_out_of_memory

Outputs = dict[str, Tensor]
Function = Callable[..., Outputs]
Capture = Callable[[Function, Sequence[Tensor]], Function]

# cuDNN sums in no fixed order, and a flipped ReLU enlarges the difference. So a replay may be as far from an eager
# run as a few times the distance between two of those, but never so far that a stale input could pass.
NOISE_FACTOR, LEAST_TOLERANCE, MOST_TOLERANCE = 4, 1e-4, 0.3
COMPARISONS = 3  # two eager runs can agree by luck; a stale input fails every time
COUNTS = ("accuracy", "inner_rose", "solver_fallback")  # these jump, so closeness says nothing about them

logger = logging.getLogger(__name__)


class CudaCapture:
    """Its graphs share their memory. That is safe because they run one at a time, and outputs are copied at once."""

    def __init__(self) -> None:
        self._stream, self._pool = torch.cuda.Stream(), torch.cuda.graph_pool_handle()

    def __call__(self, function: Function, inputs: Sequence[Tensor]) -> Function:
        static_inputs = [tensor.clone() for tensor in inputs]
        current = torch.cuda.current_stream()
        self._stream.wait_stream(current)
        try:
            with torch.cuda.stream(self._stream), _without_waiting():  # cuBLAS must have set itself up for this stream
                function(*static_inputs)
        finally:
            current.wait_stream(self._stream)
        graph = torch.cuda.CUDAGraph()
        try:
            with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
                static_outputs = function(*static_inputs)
        except RuntimeError:
            # A failed capture leaves its own stream current, and a generator that refuses to draw outside a capture.
            torch.cuda.set_stream(current)
            generator = torch.cuda.default_generators[current.device_index]
            generator.graphsafe_set_state(generator.clone_state())
            raise

        def replay(*fresh: Tensor) -> Outputs:
            for static, tensor in zip(static_inputs, fresh, strict=True):
                static.copy_(tensor)
            graph.replay()
            return {name: value.clone() for name, value in static_outputs.items()}

        return replay


@contextlib.contextmanager
def _without_waiting() -> Iterator[None]:
    """Reading a value back raises here, where that is harmless. In a capture it would spoil PyTorch's allocator."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # that this mode does not see every wait
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)


class GraphFailed(Exception):
    """Its message is the reason."""


class CheckedReplay:
    """The first call captures, the next ones compare, and after a match they replay."""

    def __init__(self, function: Function, capture: Capture, exact: bool) -> None:
        self._function, self._capture, self._exact = function, capture, exact
        self._replay: Any = None
        self._mismatches = 0
        self.state = "new"

    def __call__(self, *inputs: Tensor) -> Outputs:
        if self.state == "trusted":
            return self._replay(*inputs)
        eager = self._function(*inputs)
        try:
            if self.state == "new":
                self._replay, self.state = self._capture(self._function, inputs), "captured"
            elif all(value.isfinite().all() for value in eager.values()):
                self._compare(self._replay(*inputs), eager, self._function(*inputs))
        except RuntimeError as error:
            if is_out_of_memory(error) and not self._exact and len(inputs[-1]) > 1:
                raise  # a smaller chunk may fit
            raise GraphFailed(f"the capture failed: {str(error).partition(chr(10))[0]}") from error
        return eager

    def _compare(self, replayed: Outputs, eager: Outputs, again: Outputs) -> None:
        agree = _same if self._exact else _close
        differing = [
            name for name in eager if name not in COUNTS and not agree(replayed[name], eager[name], again[name])
        ]
        self._mismatches += bool(differing)
        if self._mismatches == COMPARISONS:
            raise GraphFailed(f"the replay's {differing[0]} differs from the eager one")
        self.state = "captured" if differing else "trusted"


class Graphs:
    """One graph for each function. After any failure there are none, since a failed capture can spoil the next."""

    def __init__(self, make_capture: Callable[[], Capture] = CudaCapture, exact: bool = False) -> None:
        """`exact` is for the outer update. Its step could hide in a tolerance, so a replay must have its very bits."""
        self._make_capture, self._exact = make_capture, exact
        self._capture: Capture | None = None
        self._replays: dict[Function, tuple[Hashable, CheckedReplay]] = {}
        self.failed = False

    def run(self, function: Function, *inputs: Tensor) -> Outputs:
        """A function's first shape gets the graph. A remainder chunk comes later, and runs eagerly."""
        if self.failed:
            return function(*inputs)
        shapes = [tensor.shape for tensor in inputs]
        if function not in self._replays:
            self._capture = self._capture or self._make_capture()
            self._replays[function] = tuple(shapes), CheckedReplay(function, self._capture, self._exact)
        captured, replay = self._replays[function]
        try:
            return (replay if captured == tuple(shapes) else function)(*inputs)
        except GraphFailed as error:
            self.give_up(str(error))
        return function(*inputs)

    def states(self) -> list[str]:
        return ["eager"] if self.failed else sorted({replay.state for _, replay in self._replays.values()})

    def give_up(self, reason: str) -> None:
        logger.warning(
            "No CUDA graphs%s: %s. Going on without them, which is slower and gives the same results.",
            " for the outer update" * self._exact,
            reason,
        )
        self.failed = True
        self.clear()

    def clear(self) -> None:
        self._replays.clear()
        self._capture = None  # a pool ends with its last graph


def _same(replayed: Tensor, eager: Tensor, again: Tensor) -> bool:
    return torch.equal(replayed, eager) and torch.equal(again, eager)


def _close(replayed: Tensor, eager: Tensor, again: Tensor) -> bool:
    size = eager.norm()
    allowed = (NOISE_FACTOR * (again - eager).norm()).clamp(LEAST_TOLERANCE * size, MOST_TOLERANCE * size)
    return bool((replayed - eager).norm() <= allowed)

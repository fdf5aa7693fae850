"""Replays a function of tensors as a CUDA graph, once a replay on fresh inputs has matched the eager result."""

import logging
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

Outputs = dict[str, Tensor]
Function = Callable[..., Outputs]
Capture = Callable[[Function, Sequence[Tensor]], Function]

# A GPU sums in no fixed order, and a flipped ReLU enlarges the difference. A stale input would give about 1.
TOLERANCE = 0.02
COUNTS = ("accuracy", "inner_rose", "solver_fallback")  # these jump, so closeness says nothing about them

logger = logging.getLogger(__name__)


def capture_cuda_graph(function: Function, inputs: Sequence[Tensor]) -> Function:
    static_inputs = [tensor.clone() for tensor in inputs]
    current, side = torch.cuda.current_stream(), torch.cuda.Stream()
    side.wait_stream(current)
    graph = torch.cuda.CUDAGraph()
    try:
        with torch.cuda.stream(side):  # cuDNN and cuBLAS must have set themselves up before the capture
            for _ in range(2):
                function(*static_inputs)
        current.wait_stream(side)
        with torch.cuda.graph(graph, stream=side, capture_error_mode="thread_local"):
            static_outputs = function(*static_inputs)
    finally:
        torch.cuda.set_stream(current)  # a failed capture leaves its own stream current

    def replay(*fresh: Tensor) -> Outputs:
        for static, tensor in zip(static_inputs, fresh, strict=True):
            static.copy_(tensor)
        graph.replay()
        return {name: value.clone() for name, value in static_outputs.items()}

    return replay


class CheckedReplay:
    """The first call captures, the second compares, and later ones replay. After any failure, all run eagerly."""

    def __init__(self, function: Function, capture: Capture = capture_cuda_graph) -> None:
        self._function, self._capture = function, capture
        self._replay: Function | None = None
        self.state = "new"

    def __call__(self, *inputs: Tensor) -> Outputs:
        if self.state == "trusted" and self._replay:
            return self._replay(*inputs)
        eager = self._function(*inputs)
        try:
            if self.state == "new":
                self._replay, self.state = self._capture(self._function, inputs), "captured"
            elif self._replay and all(value.isfinite().all() for value in eager.values()):
                self._compare(self._replay(*inputs), eager)
        except torch.OutOfMemoryError:
            if len(inputs[-1]) > 1:
                raise  # a smaller chunk may fit
            self._give_up("the capture ran out of memory")
        except RuntimeError as error:
            self._give_up(f"the capture failed: {str(error).splitlines()[0]}")
        return eager

    def _compare(self, replayed: Outputs, eager: Outputs) -> None:
        for name, value in eager.items():
            if name not in COUNTS and not (replayed[name] - value).norm() <= TOLERANCE * value.norm():
                self._give_up(f"the replay's {name} differs from the eager one")
                return
        self.state = "trusted"

    def _give_up(self, reason: str) -> None:
        logger.warning("No CUDA graph: %s. Going on without one, which is slower and gives the same results.", reason)
        self._replay, self.state = None, "eager"

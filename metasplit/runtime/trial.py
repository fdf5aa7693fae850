"""Tries a set of kernels against the portable one, on the device and at the image size of a run."""

import functools
import itertools
import statistics
import time
from collections.abc import Callable

import torch
from torch import Tensor

from metasplit.meta.solver import autograd_hessian_product
from metasplit.meta.update import Descent, Step, update
from metasplit.models.conv4 import Conv4, Conv4Shape
from metasplit.models.kernels.portable import PortableKernels
from metasplit.models.kernels.protocol import Kernels
from metasplit.models.layout import Layout
from metasplit.models.objective import ModelObjective, Network
from metasplit.runtime.graphs import CudaCapture

CONTINUOUS = ("output", "inductive output", "traced output", "loss", "inner update")
# A derivative jumps where rounding flips a ReLU or a pooling window. That strikes tasks at random, while a wrong
# kernel spoils them all, or some badly. So the best task must be close, and the worst not far.
CLOSE, BEST_TASK, WORST_TASK = 2e-4, 3e-3, 0.25


class Trial:
    """Random images and weights, which are the same for every set of kernels."""

    def __init__(
        self, shape: Conv4Shape, device: torch.device, tasks: int, images: int, way: int = 5, floats: bool = False
    ) -> None:
        self._shape, generator = shape, torch.Generator().manual_seed(0)
        initial = Conv4(*shape, torch.float32).initial_weights(way, 0)
        self._layout = Layout(initial)
        noise, direction = torch.randn(2, tasks, self._layout.size, generator=generator)
        weights = self._layout.flatten(initial) + 0.02 * noise
        for name, part in self._layout.unflatten(weights).items():
            part[:, ::3] *= -1 if name.startswith("norm") else 1  # a negative scale pools the smallest value
        size = tasks, images, shape.size, shape.size, shape.channels
        pixels = torch.randint(256, size, generator=generator, dtype=torch.uint8)
        self._inputs = (0.9 * pixels if floats else pixels).to(device)
        self._labels = torch.randint(way, size[:2], generator=generator).to(device)
        self._weights, self._direction = weights.to(device), direction.to(device)

    def disagreement(self, kernels: Kernels, gradient_only: bool = False) -> str | None:
        """What differs from the portable kernels' result, if anything does.

        That is found in float64, so that neither TF32 nor the rounding of cuDNN's algorithm counts against `kernels`.
        """
        with torch.enable_grad():
            found = self._results(kernels, torch.float32, gradient_only)
            expected = self._results(PortableKernels(), torch.float64, gradient_only)
        for name in expected:
            errors = self._errors(name, found[name], expected[name])
            best, worst = float(errors.min()), float(errors.max())
            if not (worst <= CLOSE if name in CONTINUOUS else best <= BEST_TASK and worst <= WORST_TASK):
                return f"their {name} is {worst:.2g} from the portable one"
        return None

    def seconds(self, kernels: Kernels, graphed: bool) -> float:
        """Of one gradient, launched as the run would launch it."""

        def gradient(weights: Tensor) -> dict[str, Tensor]:
            return {"gradient": objective.loss_and_gradient(weights)[1]}

        objective = self._objective(kernels, torch.float32)
        gradient(self._weights)
        function = CudaCapture()(gradient, [self._weights]) if graphed else gradient
        return statistics.median(
            seconds(functools.partial(function, self._weights), self._weights.device) for _ in range(5)
        )

    def _objective(self, kernels: Kernels, dtype: torch.dtype) -> ModelObjective:
        return ModelObjective(Network(Conv4(*self._shape, dtype, kernels), self._layout), self._inputs, self._labels)

    def _results(self, kernels: Kernels, dtype: torch.dtype, gradient_only: bool) -> dict[str, Tensor]:
        objective = self._objective(kernels, dtype)
        weights, direction = self._weights.to(dtype), self._direction.to(dtype)
        loss, gradient = objective.loss_and_gradient(weights)
        if gradient_only:
            return {"loss": loss, "gradient": gradient}
        traced, fused = autograd_hessian_product(objective, weights)(direction), objective.fused_hessian(weights)
        return {
            "output": objective.outputs(weights),
            "inductive output": objective.window(0, 1).outputs(weights, objective),
            "traced output": objective.outputs(weights.clone().requires_grad_()).detach(),  # through the primitives
            "loss": loss,
            "gradient": gradient,
            "Hessian-vector product": fused(direction) if fused else traced,
            "traced Hessian-vector product": traced,
            "inner update": _updates(kernels, weights, direction),
        }

    def _errors(self, name: str, found: Tensor, expected: Tensor) -> Tensor:
        """For each task. A derivative is judged by its worst layer, since a small one would hide in the whole."""
        pairs = [(found, expected)]
        if name not in CONTINUOUS:
            pairs = list(zip(*(self._layout.unflatten(one).values() for one in (found, expected)), strict=True))
        rows = [(a.reshape(len(a), -1), b.reshape(len(b), -1)) for a, b in pairs]
        return torch.stack([(a - b).norm(dim=1) / b.norm(dim=1) for a, b in rows]).amax(0)


def _updates(kernels: Kernels, w0: Tensor, direction: Tensor) -> Tensor:
    """Two steps of each optimiser, on a full batch and on minibatches. The safeguard caps the first pair's second."""
    results, carried = [], (direction.square(), torch.full_like(w0[:, 0], 700))
    starts = (None, None), (torch.zeros_like(w0), None), carried
    for (moment, earlier), loss in itertools.product(starts, (w0[:, 0], None)):
        descent = Descent(w0, moment)
        for number in range(2):
            gradient, step = direction.roll(number, 1), Step(number, 1.0, 0.5, loss is not None, earlier)
            descent = (kernels.update or update)(descent, w0, loss, gradient, step)
        results.append(descent.weights - w0)
    return torch.cat(results, dim=1)


def seconds(function: Callable[[], object], device: torch.device) -> float:
    _wait_for(device)
    start = time.perf_counter()
    function()
    _wait_for(device)
    return time.perf_counter() - start


def _wait_for(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)

"""Counts the Triton kernels' launches and bytes, and compiles each for real GPUs, on a machine without one."""

import itertools
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from metasplit.benchmark.workload import Workload, noise
from metasplit.config.components import build_components
from metasplit.config.composition import compose
from metasplit.meta.solver import autograd_hessian_product, hessian_product
from metasplit.meta.update import Descent, Step
from metasplit.models.conv4 import Conv4, Conv4Shape, conv4_kernels
from metasplit.models.kernels.triton.inspection import Launch, Resources, compile_for, launches_of, resources
from metasplit.models.layout import Layout
from metasplit.models.objective import ModelObjective, Network


class Compiled(NamedTuple):
    kernel: str
    variants: int
    most: Resources
    """The most that any of its variants takes."""


def objective_of(
    shape: Conv4Shape, images: int, way: int = 5, pixels: torch.dtype = torch.uint8
) -> tuple[ModelObjective, torch.Tensor]:
    model = Conv4(*shape, torch.float32, conv4_kernels("triton", shape.filters, shape.channels, torch.float32))
    layout = Layout(model.initial_weights(way, 0))
    inputs = torch.zeros(1, images, shape.size, shape.size, shape.channels, dtype=pixels)
    return ModelObjective(Network(model, layout), inputs, torch.zeros(1, images, dtype=torch.int64)), torch.zeros(
        1, layout.size
    )


def gradient_launches(shape: Conv4Shape, images: int) -> list[Launch]:
    """Of one task's gradient, on a batch that has been prepared."""
    objective, weights = objective_of(shape, images)
    launches_of(lambda: objective.backbone.prepared)
    return launches_of(lambda: objective.loss_and_gradient(weights))


def step_launches(method: str) -> int:
    """Of an unlogged step of the default recipe: the Triton kernels, and PyTorch's operations that touch data."""
    compute = {"kernels": "portable", "chunk": 4, "workers": 1}
    settings = compose(
        {"data": "mini-imagenet", "data.size": 16, "method": method, "device": "cpu", "compute": compute}
    )
    shape = settings.model.filters, settings.data.channels
    model = Conv4(*shape, settings.data.size, torch.float32, conv4_kernels("triton", *shape, torch.float32))
    with tempfile.TemporaryDirectory() as folder:
        step = Workload(replace(build_components(settings), model=model), noise(settings, Path(folder))).step
        state = step.initial_state()
        step.note_start(state.w0)
        with _Operations() as operations:
            kernels = launches_of(lambda: step(state, 0))
    return len(kernels) + operations.count


class _Operations(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__
        self.count += not (func.is_view or "empty" in name or name in ("_unsafe_view", "promote_types"))
        return func(*args, **(kwargs or {}))


def every_launch(shape: Conv4Shape) -> list[Launch]:
    """Every kernel, in every form that a run on such images can ask for."""

    def work() -> None:
        for way, pixels in ((5, torch.uint8), (20, torch.float32), (64, torch.uint8), (128, torch.uint8)):
            objective, weights = objective_of(shape, 2, way, pixels)
            loss, gradient = objective.loss_and_gradient(weights)
            for product in (hessian_product, autograd_hessian_product):
                product(objective, weights)(gradient)
            objective.outputs(weights, objective)
        update = conv4_kernels("triton", shape.filters, shape.channels, torch.float32).update
        assert update is not None
        starts = (None, None), (gradient, None), (gradient, loss)
        for (moment, earlier), known, guarded in itertools.product(starts, (None, loss), (False, True)):
            descent = Descent(weights, moment)
            for number in range(2):
                descent = update(descent, weights, known, gradient, Step(number, 0.1, 0.1, guarded, earlier))

    return launches_of(work)


def compile_all(launches: list[Launch], capability: int) -> Iterator[Compiled]:
    variants: dict[str, dict[str, Resources]] = {}
    for launch in launches:
        compiled, known = compile_for(launch, capability), variants.setdefault(launch.kernel.__name__, {})
        known[compiled.hash] = known.get(compiled.hash) or resources(compiled)
    for kernel, known in variants.items():
        yield Compiled(kernel, len(known), Resources(*map(max, zip(*known.values(), strict=True))))

"""Counts the Triton kernels' launches and bytes, and compiles each for real GPUs, on a machine without one."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import torch

from metasplit.meta.solver import hessian_product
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


def every_launch(shape: Conv4Shape) -> list[Launch]:
    """Every kernel, in every form that a run on such images can ask for."""

    def work() -> None:
        for way, pixels in ((5, torch.uint8), (20, torch.float32), (64, torch.uint8), (128, torch.uint8)):
            objective, weights = objective_of(shape, 2, way, pixels)
            loss, gradient = objective.loss_and_gradient(weights)
            hessian_product(objective, weights)(gradient)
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

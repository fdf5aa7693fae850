"""Joins the kernels' one-call backbone to autograd."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from metasplit.meta.solver import dot
from metasplit.meta.task import Curvature
from metasplit.models.base import Expansion
from metasplit.models.kernels.protocol import Body


class FusedBody(Function):
    """The features of a `body` that was run at `vector`. `again` serves where its backward needs a derivative."""

    @staticmethod
    def forward(ctx: Any, vector: Tensor, body: Body, again: Callable[[Tensor], Tensor]) -> Tensor:
        ctx.body, ctx.again = body, again
        ctx.save_for_backward(vector)
        return as_features(body.maps, len(vector))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        (vector,) = ctx.saved_tensors
        if torch.is_grad_enabled():
            vector = vector.view_as(vector)  # a node of its own, so that only this path is followed
            return torch.autograd.grad(ctx.again(vector), vector, grad, create_graph=True)[0], None, None
        gradient = vector.new_zeros(vector.shape)
        ctx.body.backward(_as_maps(grad, ctx.body.maps), gradient)
        return gradient, None, None


def hessian(body: Body, tasks: int, expand: Callable[[Tensor], Expansion]) -> Curvature:
    """The kernels differentiate the blocks twice. `expand` does so for the loss, at the features that it is given."""
    rest = expand(as_features(body.maps, tasks))
    blocks = body.tangents(_as_maps(rest.slope, body.maps))

    def product(direction: Tensor) -> Tensor:
        slope_change, result = rest.changes(as_features(blocks.forward(direction), tasks), direction)
        through_blocks = direction.new_zeros(direction.shape)
        blocks.backward(direction, _as_maps(slope_change, body.maps), through_blocks)
        return through_blocks + result

    def along(direction: Tensor) -> Tensor:
        assert blocks.along
        change = as_features(blocks.forward(direction), tasks)
        slope_change, result = rest.changes(change, direction)
        return blocks.along(direction) + dot(change.flatten(1), slope_change.flatten(1)) + dot(direction, result)

    return Curvature(product, along if blocks.along else None)


def as_features(maps: Tensor, tasks: int) -> Tensor:
    """A copy, as (tasks, images, features)."""
    return _by_task(maps, tasks).clone(memory_format=torch.contiguous_format).flatten(2)


def _as_maps(features: Tensor, like: Tensor) -> Tensor:
    maps = torch.empty_like(like)
    by_task = _by_task(maps, len(features))
    by_task.copy_(features.unflatten(2, by_task.shape[2:]))
    return maps


def _by_task(maps: Tensor, tasks: int) -> Tensor:
    return maps.unflatten(1, (tasks, -1)).transpose(0, 1)

"""Joins the kernels' one-call backbone to autograd."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from metasplit.meta.solver import dot
from metasplit.meta.task import Curvature
from metasplit.models.base import Expansion
from metasplit.models.kernels.protocol import Body, KeptPass


class FusedBody(Function):
    """`body` was run at `vector`. Its backward has no derivative, and may work only once: `again` serves the rest."""

    @staticmethod
    def forward(ctx: Any, vector: Tensor, body: Body, again: Callable[[Tensor], Tensor]) -> Tensor:
        ctx.fused, ctx.is_kept, ctx.again = body.backward, isinstance(body, KeptPass), again
        ctx.save_for_backward(vector)
        return body.maps.clone() if ctx.is_kept else body.maps.detach()  # autograd takes over what is returned

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        (vector,), with_graph = ctx.saved_tensors, torch.is_grad_enabled()
        if ctx.fused and not with_graph:
            gradient = vector.new_zeros(vector.shape)
            ctx.fused(grad, gradient)
            ctx.fused = ctx.fused if ctx.is_kept else None
            return gradient, None, None
        with torch.enable_grad():
            vector = vector.view_as(vector)  # a node of its own, so that only this path is followed
            return torch.autograd.grad(ctx.again(vector), vector, grad, create_graph=with_graph)[0], None, None


def hessian(body: Body, tasks: int, expand: Callable[[Tensor], Expansion]) -> Curvature:
    """The kernels differentiate the blocks twice. `expand` does so for the loss, at the features that it is given."""

    def as_maps(features: Tensor) -> Tensor:
        return features.transpose(0, 1).reshape(body.maps.shape)

    rest = expand(as_features(body.maps, tasks))
    blocks = body.tangents(as_maps(rest.slope))

    def product(direction: Tensor) -> Tensor:
        slope_change, result = rest.changes(as_features(blocks.forward(direction), tasks), direction)
        through_blocks = direction.new_zeros(direction.shape)
        blocks.backward(direction, as_maps(slope_change), through_blocks)
        return through_blocks + result

    def along(direction: Tensor) -> Tensor:
        assert blocks.along
        change = as_features(blocks.forward(direction), tasks)
        slope_change, result = rest.changes(change, direction)
        return blocks.along(direction) + dot(change.flatten(1), slope_change.flatten(1)) + dot(direction, result)

    return Curvature(product, along if blocks.along else None)


def as_features(maps: Tensor, tasks: int) -> Tensor:
    return maps.reshape(len(maps), tasks, -1).transpose(0, 1)

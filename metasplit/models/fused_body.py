"""Joins the kernels' one-call backbone to autograd."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from metasplit.meta.task import Product
from metasplit.models.kernels.protocol import Body, KeptPass


class FusedBody(Function):
    """`body` was run at `vector`. Its backward has no derivative, and may work only once: `again` serves the rest."""

    @staticmethod
    def forward(ctx: Any, vector: Tensor, body: Body | KeptPass, again: Callable[[Tensor], Tensor]) -> Tensor:
        ctx.fused, ctx.is_kept, ctx.again = body.backward, isinstance(body, KeptPass), again
        ctx.save_for_backward(vector)
        return body.maps.clone() if ctx.is_kept else body.maps  # autograd takes over what is returned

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


def hessian_product(body: KeptPass, vector: Tensor, loss: Callable[[Tensor, Tensor], Tensor]) -> Product:
    """v ↦ Hv for `loss(maps, vector)`. The kernels differentiate the blocks twice, and autograd what follows them."""
    leaves = body.maps.detach().requires_grad_(), vector.detach().requires_grad_()
    slopes = torch.autograd.grad(loss(*leaves).sum(), leaves, create_graph=True)
    curvature = body.curvature(slopes[0].detach())

    def product(direction: Tensor) -> Tensor:
        changes = curvature.forward(direction), direction
        grad_change, rest = torch.autograd.grad(slopes, leaves, changes, retain_graph=True)
        blocks = direction.new_zeros(direction.shape)
        curvature.backward(direction, grad_change, blocks)
        return blocks + rest

    return product

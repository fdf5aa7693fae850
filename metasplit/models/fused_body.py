"""Joins the kernels' one-call backbone to autograd."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from metasplit.models.kernels.protocol import Body


class FusedBody(Function):
    """`body` was run at `vector`. Its backward works once and has no derivative, so `again` serves any other use."""

    @staticmethod
    def forward(ctx: Any, vector: Tensor, body: Body, again: Callable[[Tensor], Tensor]) -> Tensor:
        ctx.once, ctx.again = [body.backward], again
        ctx.save_for_backward(vector)
        return body.maps

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        (vector,), with_graph = ctx.saved_tensors, torch.is_grad_enabled()
        if ctx.once and not with_graph:
            gradient = vector.new_zeros(vector.shape)
            ctx.once.pop()(grad, gradient)
            return gradient, None, None
        with torch.enable_grad():
            vector = vector.view_as(vector)  # a node of its own, so that only this path is followed
            return torch.autograd.grad(ctx.again(vector), vector, grad, create_graph=with_graph)[0], None, None

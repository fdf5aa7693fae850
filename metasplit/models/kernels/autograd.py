"""Derivatives of the kernels, written in terms of the same kernels.

PyTorch's own double backward of a convolution and of batch norm costs five to eight gradients. Here a
Hessian-vector product costs about two. The first argument of every function is the set of kernels to use.
"""

from typing import Any

from torch import Tensor
from torch.autograd import Function
from torch.autograd.function import once_differentiable

Grads = tuple[Tensor | None, ...]


class Conv(Function):
    @staticmethod
    def forward(ctx: Any, kernels: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.kernels = kernels
        ctx.save_for_backward(x, weight)
        return kernels.conv(x, weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Grads:
        x, weight = ctx.saved_tensors
        tasks = x.shape[1] // weight.shape[1]
        return (
            None,
            ConvInputGrad.apply(ctx.kernels, grad, weight) if ctx.needs_input_grad[1] else None,
            ConvWeightGrad.apply(ctx.kernels, x, grad, tasks) if ctx.needs_input_grad[2] else None,
        )


class ConvInputGrad(Function):
    @staticmethod
    def forward(ctx: Any, kernels: Any, grad: Tensor, weight: Tensor) -> Tensor:
        ctx.kernels = kernels
        ctx.save_for_backward(grad, weight)
        return kernels.conv_input_grad(grad, weight)

    @staticmethod
    def backward(ctx: Any, x: Tensor) -> Grads:
        grad, weight = ctx.saved_tensors
        tasks = x.shape[1] // weight.shape[1]
        return (
            None,
            Conv.apply(ctx.kernels, x, weight) if ctx.needs_input_grad[1] else None,
            ConvWeightGrad.apply(ctx.kernels, x, grad, tasks) if ctx.needs_input_grad[2] else None,
        )


class ConvWeightGrad(Function):
    @staticmethod
    def forward(ctx: Any, kernels: Any, x: Tensor, grad: Tensor, tasks: int) -> Tensor:
        ctx.kernels = kernels
        ctx.save_for_backward(x, grad)
        return kernels.conv_weight_grad(x, grad, tasks)

    @staticmethod
    def backward(ctx: Any, weight: Tensor) -> Grads:
        x, grad = ctx.saved_tensors
        return (
            None,
            ConvInputGrad.apply(ctx.kernels, grad, weight) if ctx.needs_input_grad[1] else None,
            Conv.apply(ctx.kernels, x, weight) if ctx.needs_input_grad[2] else None,
            None,
        )


class PoolWithMoments(Function):
    """Max-pools a map and also returns the mean and variance that each channel had before pooling."""

    @staticmethod
    def forward(ctx: Any, kernels: Any, z: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        pooled, choice, mean, variance = kernels.pool(z)
        ctx.kernels = kernels
        ctx.save_for_backward(z, choice, mean)
        return pooled, mean, variance

    @staticmethod
    def backward(ctx: Any, pooled_grad: Tensor, mean_grad: Tensor, variance_grad: Tensor) -> Grads:
        z, choice, mean = ctx.saved_tensors
        pixels = z.numel() // z.shape[1]
        scale = variance_grad * (2 / pixels)
        return None, Unpool.apply(ctx.kernels, pooled_grad, choice, mean_grad / pixels - scale * mean, scale, z)


class Unpool(Function):
    @staticmethod
    def forward(
        ctx: Any, kernels: Any, pooled: Tensor, choice: Tensor, shift: Tensor, scale: Tensor, z: Tensor
    ) -> Tensor:
        ctx.kernels = kernels
        ctx.save_for_backward(choice, scale, z)
        return kernels.unpool(pooled, choice, shift, scale, z)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Grads:
        choice, scale, z = ctx.saved_tensors
        pooled_grad, shift_grad, scale_grad = ctx.kernels.unpool_adjoint(grad, choice, z)
        return None, pooled_grad, None, shift_grad, scale_grad, grad * scale.to(grad.dtype)[:, None, None]


class Stem(Function):
    """The fused first block. Once each window's winner is fixed, it is linear in its weights."""

    @staticmethod
    def forward(ctx: Any, kernels: Any, x: Tensor, weight: Tensor, choice: Tensor | None) -> Tensor:
        features, choice = kernels.fused_stem(x, weight, choice)
        ctx.kernels = kernels
        ctx.save_for_backward(x, choice)
        return features

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Grads:
        x, choice = ctx.saved_tensors
        return None, None, StemWeightGrad.apply(ctx.kernels, x, grad, choice), None


class StemWeightGrad(Function):
    @staticmethod
    def forward(ctx: Any, kernels: Any, x: Tensor, grad: Tensor, choice: Tensor) -> Tensor:
        ctx.kernels = kernels
        ctx.save_for_backward(x, choice)
        return kernels.fused_stem_weight_grad(x, grad, choice)

    @staticmethod
    def backward(ctx: Any, weight: Tensor) -> Grads:
        x, choice = ctx.saved_tensors
        return None, None, Stem.apply(ctx.kernels, x, weight, choice), None

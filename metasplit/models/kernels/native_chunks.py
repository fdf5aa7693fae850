"""The C kernels for several tasks in turn. They share PyTorch's overhead, which on small images is half of a task."""

import functools
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from metasplit.models.kernels.native import NativeKernels
from metasplit.models.kernels.protocol import Body, Kernels, Tangents


class NativeChunks(Kernels):
    """Prepared images are (tasks, images, channels, rows, columns). All else is as the protocol has it."""

    def __init__(self, filters: int, channels: int, dtype: torch.dtype) -> None:
        self._one, self._filters = NativeKernels(filters, channels, dtype), filters

    def prepare(self, inputs: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
        images = inputs.to(torch.promote_types(dtype, torch.float32)) / 255
        return images.permute(0, 1, 4, 2, 3), *self._one.patch_moments(images)

    def stem(self, x: Tensor, taps: Tensor, bias: Tensor) -> Tensor:
        return _joined(map(self._one.stem, x, self._parts(taps), self._parts(bias)), dim=1)

    def conv(self, x: Tensor, weight: Tensor) -> Tensor:
        return _joined(map(self._one.conv, self._parts(x, 1), self._parts(weight)), dim=1)

    def conv_input_grad(self, grad: Tensor, weight: Tensor) -> Tensor:
        return _joined(map(self._one.conv_input_grad, self._parts(grad, 1), self._parts(weight)), dim=1)

    def conv_weight_grad(self, x: Tensor, grad: Tensor, tasks: int) -> Tensor:
        one = functools.partial(self._one.conv_weight_grad, tasks=1)
        return _joined(map(one, self._parts(x, 1), self._parts(grad, 1)))

    def pool(self, z: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        pooled, choice, mean, variance = zip(*map(self._one.pool, self._parts(z, 1)), strict=True)
        return _joined(pooled, dim=1), _joined(choice, dim=1), _joined(mean), _joined(variance)

    def unpool(self, pooled: Tensor, choice: Tensor, shift: Tensor, scale: Tensor, z: Tensor) -> Tensor:
        parts = (
            self._parts(pooled, 1),
            self._parts(choice, 1),
            self._parts(shift),
            self._parts(scale),
            self._parts(z, 1),
        )
        return _joined(map(self._one.unpool, *parts), dim=1)

    def unpool_adjoint(self, grad: Tensor, choice: Tensor, z: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        parts = self._parts(grad, 1), self._parts(choice, 1), self._parts(z, 1)
        picked, shift, scale = zip(*map(self._one.unpool_adjoint, *parts), strict=True)
        return _joined(picked, dim=1), _joined(shift), _joined(scale)

    def loss_and_gradient(
        self, weights: Tensor, x: Tensor, patch_mean: Tensor, patch_covariance: Tensor, labels: Tensor, way: int
    ) -> tuple[Tensor, Tensor]:
        one = functools.partial(self._one.loss_and_gradient, way=way)
        losses, gradients = zip(*map(one, weights.split(1), x, patch_mean, patch_covariance, labels), strict=True)
        return _joined(losses), _joined(gradients)

    def body(self, weights: Tensor, x: Tensor, patch_mean: Tensor, patch_covariance: Tensor) -> Body:
        return _Passes(list(map(self._one.body, weights, x, patch_mean, patch_covariance)))

    def _parts(self, tensor: Tensor, dim: int = 0) -> Sequence[Tensor]:
        return tensor.split(self._filters, dim)


class _Passes(Body):
    def __init__(self, passes: list[Body]) -> None:
        self._passes = passes
        self.maps = _joined((one.maps for one in passes), dim=1)

    def is_at(self, weights: Tensor) -> bool:
        return all(one.is_at(row) for one, row in zip(self._passes, weights, strict=True))

    def backward(self, grad: Tensor, gradient: Tensor) -> None:
        for one, part, row in zip(self._passes, self._parts(grad), gradient, strict=True):
            one.backward(part, row)

    def inductive(self, inputs: Tensor) -> Tensor:
        return _joined((one.inductive(own) for one, own in zip(self._passes, inputs, strict=True)), dim=1)

    def tangents(self, grad: Tensor) -> Tangents:
        each = [one.tangents(part) for one, part in zip(self._passes, self._parts(grad), strict=True)]

        def forward(direction: Tensor) -> Tensor:
            return _joined((one.forward(row) for one, row in zip(each, direction, strict=True)), dim=1)

        def backward(direction: Tensor, grad_change: Tensor, product: Tensor) -> None:
            for one, *own in zip(each, direction, self._parts(grad_change), product, strict=True):
                one.backward(*own)

        def along(direction: Tensor) -> Tensor:
            return _joined(one.along(row) for one, row in zip(each, direction, strict=True) if one.along)

        return Tangents(forward, backward, along)

    def _parts(self, maps: Tensor) -> Sequence[Tensor]:
        return maps.chunk(len(self._passes), 1)


def _joined(parts: Iterable[Tensor], dim: int = 0) -> Tensor:
    return torch.cat(list(parts), dim)

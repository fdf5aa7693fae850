"""One task's forward pass on the C kernels, whose maps are kept."""

import weakref
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from metasplit.models.kernels.memory import dense
from metasplit.models.kernels.protocol import Body, Tangents

if TYPE_CHECKING:
    from metasplit.models.kernels.native import NativeKernels


class NativePass(Body):
    def __init__(self, kernels: "NativeKernels", weights: Tensor, x: Tensor, moments: tuple[Tensor, Tensor]) -> None:
        self._kernels, self._x, self._moments, self._size = kernels, dense(x), moments, (len(x), x.shape[2])
        self._weights = weights.flatten()[: kernels.body_size].clone()
        self._network = self._memory(self, kernels.library.network_bytes(*self._size))
        self.maps = self._maps(len(x))
        self._call("body_forward", self._weights, self._x, *moments, self.maps, self._network)

    def is_at(self, weights: Tensor) -> bool:
        return torch.equal(weights.flatten()[: len(self._weights)], self._weights)

    def backward(self, grad: Tensor, gradient: Tensor) -> None:
        self._call("body_backward", self._weights, self._x, self._moments[0], dense(grad), gradient, self._network)

    def inductive(self, inputs: Tensor) -> Tensor:
        kernels, x, side = self._kernels, (inputs.to(self.maps.dtype) / 255).contiguous(), self._size[1]
        images = x.shape[-4]
        maps, memory = self._maps(images), self._memory(x, kernels.library.inductive_bytes(side))
        kernels.call("body_inductive", x, maps, self._network, memory, kernels.scratch(), images, side)
        return maps

    def tangents(self, grad: Tensor) -> Tangents:
        def forward(direction: Tensor) -> Tensor:
            change = self._maps(len(self.maps))
            inputs = self._weights, direction.contiguous(), self._x, self._moments[0]
            self._call("curvature_forward", *inputs, change, self._network, memory)
            return change

        def backward(direction: Tensor, grad_change: Tensor, product: Tensor) -> None:
            inputs = self._weights, direction.contiguous(), self._x, *self._moments, dense(grad_change)
            self._call("curvature_backward", *inputs, product, self._network, memory)

        def along(direction: Tensor) -> Tensor:
            second = self._weights.new_empty(1, 1)
            inputs = self._weights, direction.contiguous(), *self._moments
            self._call("curvature_along", *inputs, second, self._network, memory)
            return second

        memory = self._memory(forward, self._kernels.library.curvature_bytes(*self._size))
        self._call("curvature_begin", self._x, dense(grad), self._network, memory)
        return Tangents(forward, backward, along)

    def _memory(self, owner: object, size: int) -> Tensor:
        """It serves another call once `owner` is gone."""
        spares = self._kernels.spares()
        weakref.finalize(owner, spares.give_back, memory := spares.take(size))
        return memory

    def _maps(self, images: int) -> Tensor:
        return self._kernels.empty(images, self._size[1] // 16, self._size[1] // 16)

    def _call(self, name: str, *tensors: Tensor) -> None:
        self._kernels.call(name, *tensors, self._kernels.scratch(), *self._size)

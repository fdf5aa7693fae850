"""What a set of kernels gives Conv-4. Tasks are channel groups: a map is (images, tasks·filters, rows, columns)."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from metasplit.meta.update import Update


class Tangents(NamedTuple):
    """The blocks' share in a product with a loss's Hessian. Each product calls `forward`, and then one other."""

    forward: Callable[[Tensor], Tensor]
    """From a direction of the weights to the change of the maps."""
    backward: Callable[[Tensor, Tensor, Tensor], None]
    """Takes the direction and the change of the maps' gradient, and writes the product to the start of each row."""
    along: Callable[[Tensor], Tensor] | None = None
    """From the direction to the maps' second derivative along it, dotted with their gradient: (tasks, 1)."""


class Body(ABC):
    """A forward pass through the four blocks. It keeps their maps, and so serves any number of uses."""

    maps: Tensor
    """What the last block gives."""

    @abstractmethod
    def is_at(self, weights: Tensor) -> bool:
        """Whether the blocks are known to have these weights. Only a CPU may read their values to find out."""

    @abstractmethod
    def backward(self, grad: Tensor, gradient: Tensor) -> None:
        """Takes the gradient of `maps`, and writes that of the blocks to the start of each task's row."""

    @abstractmethod
    def inductive(self, inputs: Tensor) -> Tensor:
        """The maps of other images, as `prepare` takes them, with this pass's statistics."""

    @abstractmethod
    def tangents(self, grad: Tensor) -> Tangents:
        """For a loss whose gradient at `maps` is `grad`."""


class Kernels(ABC):
    """Only `stem` is differentiable; `autograd` joins up the others."""

    update: Update | None = None
    """A faster `meta.update.update` that is not differentiable."""

    @abstractmethod
    def prepare(self, inputs: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
        """The images as `stem` takes them, and the mean and covariance of their zero-padded 3×3 patches.

        `inputs` is (tasks, images, rows, columns, channels) from 0 to 255, and `dtype` that of the activations.
        """

    @abstractmethod
    def stem(self, x: Tensor, taps: Tensor, bias: Tensor) -> Tensor:
        """ReLU(pool(conv(x/255) + bias)), for taps of shape (tasks·filters, 3·3·channels)."""

    @abstractmethod
    def conv(self, x: Tensor, weight: Tensor) -> Tensor: ...

    @abstractmethod
    def conv_input_grad(self, grad: Tensor, weight: Tensor) -> Tensor:
        """Only asked of the later blocks, whose filters are square."""

    @abstractmethod
    def conv_weight_grad(self, x: Tensor, grad: Tensor, tasks: int) -> Tensor: ...

    @abstractmethod
    def pool(self, z: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The pooled map, the winner of each window, and the mean and variance of each channel before pooling."""

    @abstractmethod
    def unpool(self, pooled: Tensor, choice: Tensor, shift: Tensor, scale: Tensor, z: Tensor) -> Tensor:
        """shift + scale·z, plus `pooled` at the winner of each window."""

    @abstractmethod
    def unpool_adjoint(self, grad: Tensor, choice: Tensor, z: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The gradients of `unpool` with respect to `pooled`, `shift` and `scale`."""

    def loss_and_gradient(
        self, weights: Tensor, x: Tensor, patch_mean: Tensor, patch_covariance: Tensor, labels: Tensor, way: int
    ) -> tuple[Tensor, Tensor] | None:
        """A shortcut, where there is one, to the whole network's mean cross-entropy and its gradient.

        `weights` has a row for each task, in the order of `plain_conv4`'s parameters.
        """
        return None

    def body(self, weights: Tensor, x: Tensor, patch_mean: Tensor, patch_covariance: Tensor) -> Body | None:
        """The same for the four blocks alone, under any head and loss."""
        return None

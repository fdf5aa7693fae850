"""Conv-4's cross-entropy and its gradient for many tasks, in Triton kernels alone."""

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from metasplit.models.kernels.protocol import Body
from metasplit.models.kernels.triton import head
from metasplit.models.kernels.triton.body import TritonBody
from metasplit.models.kernels.triton.primitives import TritonPrimitives
from metasplit.models.kernels.triton.update import dense_rows, fused_update

MOST_CLASSES = 128  # that the head's tiles hold; a larger head goes through autograd


class TritonKernels(TritonPrimitives):
    """Weights are one row for each task, in the order of `plain_conv4`'s parameters."""

    update = staticmethod(fused_update)

    def loss_and_gradient(
        self, weights: Tensor, x: Tensor, patch_mean: Tensor, patch_covariance: Tensor, labels: Tensor, way: int
    ) -> tuple[Tensor, Tensor] | None:
        if way > MOST_CLASSES:
            return None
        weights, gradient = dense_rows(weights), weights.new_empty(weights.shape)
        body = self.body(weights, x, patch_mean, patch_covariance)
        start = weights.shape[1] - way * (self.filters * body.maps.shape[2] ** 2 + 1)
        loss, grad = self._head(body.maps, weights[:, start:], labels.contiguous(), way, gradient[:, start:])
        body.backward(grad, gradient)
        return loss, gradient

    def body(self, weights: Tensor, x: Tensor, patch_mean: Tensor, patch_covariance: Tensor) -> Body:
        return TritonBody(self, weights, x, (patch_mean, patch_covariance))

    def _head(self, y: Tensor, weights: Tensor, labels: Tensor, way: int, gradient: Tensor) -> tuple[Tensor, Tensor]:
        """The loss and the features' gradient. The head's own goes to `gradient`."""
        images, tasks, side = self.shape(y)
        classes = max(16, next_power_of_2(way))
        errors, losses, loss = y.new_empty(tasks, images, classes), y.new_empty(tasks, images), y.new_empty(tasks)
        grad, shape = torch.empty_like(y), {"PIXELS": side**2, "CLASSES": classes}
        arguments = y, weights, labels, errors, losses, grad, weights.stride(0), way
        self.launch(head.classify, (images, tasks), *arguments, BLOCK=4096 // classes, **shape)
        grid, sizes = (cdiv(side**2 * self.filters + 1, 32), tasks), (gradient.stride(0), images, way)
        self.launch(head.head_gradient, grid, y, errors, losses, gradient, loss, *sizes, BLOCK=32, **shape)
        return loss, grad

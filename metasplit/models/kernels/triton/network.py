"""Conv-4's cross-entropy and its gradient for many tasks, in Triton kernels alone."""

from typing import NamedTuple

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from metasplit.models.kernels.protocol import Body
from metasplit.models.kernels.triton import conv, head, norm, stem
from metasplit.models.kernels.triton.launch import tiles
from metasplit.models.kernels.triton.primitives import BACKWARD, NORMALISED, TritonPrimitives, dense
from metasplit.models.kernels.triton.update import dense_rows, fused_update

LATER_BLOCKS = 3
MOST_CLASSES = 128  # that the head's tiles hold; a larger head goes through autograd


class Block(NamedTuple):
    """What a later block keeps for the backward pass."""

    x: Tensor
    z: Tensor
    pooled: Tensor
    choice: Tensor
    mean: Tensor
    variance: Tensor


class TritonKernels(TritonPrimitives):
    """Weights are one row for each task, in the order of `plain_conv4`'s parameters."""

    update = staticmethod(fused_update)

    def loss_and_gradient(
        self, weights: Tensor, x: Tensor, patch_mean: Tensor, patch_covariance: Tensor, labels: Tensor, way: int
    ) -> tuple[Tensor, Tensor] | None:
        if way > MOST_CLASSES:
            return None
        weights, gradient = dense_rows(weights), weights.new_empty(weights.shape)
        y, backward = self.body(weights, x, patch_mean, patch_covariance)
        start = self._starts()[-1]
        loss, grad = self._head(y, weights[:, start:], labels.contiguous(), way, gradient[:, start:])
        backward(grad, gradient)
        return loss, gradient

    def body(self, weights: Tensor, x: Tensor, patch_mean: Tensor, patch_covariance: Tensor) -> Body:
        tasks, filters, square = len(weights), self._filters, 9 * self._filters**2
        weights, moments, starts = dense_rows(weights), (patch_mean, patch_covariance), self._starts()[:-1]
        folded = weights.new_empty(tasks * filters, 9 * self._channels + 1)
        self._launch(stem.fold, (tasks, filters), weights, *moments, folded, weights.stride(0), **self._patch)
        packed = self._pack(weights[:, starts[0] :], LATER_BLOCKS, square + 2 * filters, NORMALISED, BACKWARD)
        y, winners = self.fused_stem(x, folded, None)
        blocks = []
        for start, taps in zip(starts, packed[0], strict=True):
            y, block = self._block_forward(y, taps, weights[:, start + square :])
            blocks.append(block)

        def backward(grad: Tensor, gradient: Tensor) -> None:
            for start, taps in reversed(list(zip(starts, packed[1], strict=True))):
                block, norm_start = blocks.pop(), start + square
                z_grad = self._norm_backward(block, dense(grad), weights[:, norm_start:], gradient[:, norm_start:])
                self._filter_gradient(block.x, z_grad, gradient[:, start:])
                grad = self._convolve(z_grad, taps, BACKWARD)
            parts = self._stem_gradient_parts(x, grad, winners)
            arguments = parts, weights, *moments, gradient, weights.stride(0), gradient.stride(0), parts.shape[1]
            self._launch(stem.fold_backward, (tasks, filters), *arguments, **self._patch)

        return Body(y, backward)

    def _starts(self) -> list[int]:
        """Where the weights of each later block begin, and then the head's."""
        first, later = self._filters * (9 * self._channels + 2), self._filters * (9 * self._filters + 2)
        return [first + index * later for index in range(LATER_BLOCKS + 1)]

    def _block_forward(self, x: Tensor, filters: Tensor, gamma: Tensor) -> tuple[Tensor, Block]:
        images, tasks, side = self._shape(x)
        z, pooled, choice = torch.empty_like(x), self._halved(x), self._halved(x, torch.int8)
        sums = self._window_sums(conv.convolve_and_pool, x)
        arguments = x, filters, gamma, z, pooled, choice, sums, gamma.stride(0), images, tasks
        self._launch(conv.convolve_and_pool, (tasks * sums.shape[1],), *arguments, SIDE=side, PIECE=NORMALISED)
        mean, variance = self._totals(sums, images * side**2)
        y, pixels = torch.empty_like(pooled), images * (side // 2) ** 2
        grid = (tasks * tiles(norm.normalise, self._filters, pixels),)
        self._launch(norm.normalise, grid, pooled, gamma, mean, variance, y, gamma.stride(0), pixels, tasks)
        return y, Block(x, z, pooled, choice, mean, variance)

    def _norm_backward(self, block: Block, grad: Tensor, gamma: Tensor, gamma_grad: Tensor) -> Tensor:
        """From the gradient of the block's output to that of z, which it overwrites."""
        images, tasks, side = self._shape(block.z)
        pixels, statistics = images * (side // 2) ** 2, (gamma, block.mean, block.variance)
        count = tiles(norm.normalise_backward, self._filters, pixels)
        sums, pooled_grad = grad.new_empty(tasks, count, 2, self._filters), torch.empty_like(grad)
        arguments = grad, block.pooled, *statistics, pooled_grad, sums, gamma.stride(0), pixels, tasks
        self._launch(norm.normalise_backward, (tasks * count,), *arguments)
        shift, slope = torch.empty_like(block.mean), torch.empty_like(block.mean)
        sizes = gamma.stride(0), gamma_grad.stride(0), count, images * side**2
        self._launch(norm.statistics_backward, (tasks,), sums, *statistics, gamma_grad, shift, slope, *sizes)
        return self._unpool(pooled_grad, block.choice, shift, slope, block.z, block.z)

    def _head(self, y: Tensor, weights: Tensor, labels: Tensor, way: int, gradient: Tensor) -> tuple[Tensor, Tensor]:
        """The loss and the features' gradient. The head's own goes to `gradient`."""
        images, tasks, side = self._shape(y)
        classes = max(16, next_power_of_2(way))
        errors, losses, loss = y.new_empty(tasks, images, classes), y.new_empty(tasks, images), y.new_empty(tasks)
        grad, shape = torch.empty_like(y), {"PIXELS": side**2, "CLASSES": classes}
        arguments = y, weights, labels, errors, losses, grad, weights.stride(0), way
        self._launch(head.classify, (images, tasks), *arguments, BLOCK=4096 // classes, **shape)
        grid, sizes = (cdiv(side**2 * self._filters + 1, 32), tasks), (gradient.stride(0), images, way)
        self._launch(head.head_gradient, grid, y, errors, losses, gradient, loss, *sizes, BLOCK=32, **shape)
        return loss, grad

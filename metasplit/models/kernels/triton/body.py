"""One pass through Conv-4's blocks for many tasks. Weights are a row for each, in the order of `plain_conv4`'s."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from metasplit.models.kernels.protocol import Body, Tangents
from metasplit.models.kernels.triton import conv, norm, stem, tangents
from metasplit.models.kernels.triton.launch import tiles
from metasplit.models.kernels.triton.primitives import BACKWARD, FORWARD, NORMALISED, TritonPrimitives, bordered, dense
from metasplit.models.kernels.triton.update import dense_rows

LATER_BLOCKS = 3


class Block(NamedTuple):
    """What a later block's forward pass leaves. Its filters begin at `start` in a row of weights, and γ at `norm`."""

    start: int
    norm: int
    x: Tensor
    z: Tensor
    pooled: Tensor
    choice: Tensor
    statistics: tuple[Tensor, Tensor, Tensor]
    """The weights from γ on, the mean and the variance."""


class Slopes(NamedTuple):
    """What its backward pass leaves: the gradients of its output and of z, and the slope of the latter in z."""

    grad: Tensor
    z_grad: Tensor
    slope: Tensor
    sums: Tensor


class TritonBody(Body):
    def __init__(self, kernels: TritonPrimitives, weights: Tensor, x: Tensor, moments: tuple[Tensor, Tensor]) -> None:
        self._kernels, self._weights, self._x, self._moments = kernels, dense_rows(weights), x, moments
        weights, filters, self._place = self._weights, kernels.filters, _place(self._weights)
        self._first, self._later = filters * (9 * kernels.channels + 2), filters * (9 * filters + 2)
        self._folded = weights.new_empty(len(weights) * filters, 9 * kernels.channels + 1)
        self._per_filter(stem.fold, weights, *moments, self._folded, weights.stride(0))
        packed, self._transposed = self._pack(weights, NORMALISED, BACKWARD)
        y, self._winners = kernels.fused_stem(x, self._folded, None)
        self._blocks = []
        for index, taps in enumerate(packed):
            start = self._first + index * self._later
            gamma, z = weights[:, start + 9 * filters**2 :], torch.empty_like(y)
            choice, sums = kernels.halved(y, torch.int8), kernels.window_sums(conv.convolve_and_pool, y)
            pooled = self._convolve_and_pool(y, taps, gamma, NORMALISED, z, choice, sums)
            statistics = gamma, *kernels.totals(sums, _pixels(z))
            self._blocks.append(Block(start, start + 9 * filters**2, y, z, pooled, choice, statistics))
            y = self._normalise(pooled, statistics)
        self.maps = y

    def is_at(self, weights: Tensor) -> bool:
        """Only if they are the same memory, which nothing has written to since."""
        return _place(weights) == self._place

    def backward(self, grad: Tensor, gradient: Tensor) -> None:
        def to_filters(block: Block, slopes: Slopes) -> None:
            self._kernels.filter_gradient(block.x, slopes.z_grad, gradient[:, block.start :])

        parts = self._back_to_stem(grad, gradient, to_filters)
        strides = self._weights.stride(0), gradient.stride(0)
        self._per_filter(stem.fold_backward, parts, self._weights, *self._moments, gradient, *strides, parts.shape[1])

    def inductive(self, inputs: Tensor) -> Tensor:
        """The statistics are not these images' own, so their maps may leave the range of float16."""
        y, _ = self._kernels.fused_stem(bordered(inputs), self._folded, None)
        for block, taps in zip(self._blocks, self._pack(self._weights, FORWARD, None)[0], strict=True):
            y = self._normalise(self._convolve_and_pool(y, taps, block.statistics[0], FORWARD), block.statistics)
        return y

    def tangents(self, grad: Tensor) -> Tangents:
        found = _Tangents(self, grad)
        return Tangents(found.forward, found.backward)

    def _pack(self, weights: Tensor, forward: str | None, backward: str | None) -> tuple[Tensor, Tensor]:
        return self._kernels.pack(weights[:, self._first :], LATER_BLOCKS, self._later, forward, backward)

    def _convolve_and_pool(self, x: Tensor, taps: Tensor, gamma: Tensor, piece: str, *kept: Tensor) -> Tensor:
        """`kept` takes z, the winners and the sums."""
        kernels, (z, choice, sums) = self._kernels, kept or (None, None, None)
        (images, tasks, side), pooled = kernels.shape(x), kernels.halved(x)
        grid = (tasks * kernels.window_tiles(conv.convolve_and_pool, x),)
        arguments = x, taps, gamma, z, pooled, choice, sums, gamma.stride(0), images, tasks
        kernels.launch(conv.convolve_and_pool, grid, *arguments, SIDE=side, PIECE=piece)
        return pooled

    def _normalise(self, pooled: Tensor, statistics: tuple[Tensor, Tensor, Tensor]) -> Tensor:
        self._per_pixel(norm.normalise, pooled, *statistics, y := torch.empty_like(pooled))
        return y

    def _back_to_stem(self, grad: Tensor, gradient: Tensor, visit: Callable[[Block, Slopes], None]) -> Tensor:
        """Visits the later blocks from the last, and gives the partial sums of the folded filters' gradient."""
        for block, taps in zip(self._blocks[::-1], self._transposed.unbind()[::-1], strict=True):
            visit(block, slopes := self._norm_backward(block, dense(grad), gradient))
            grad = self._kernels.convolve(slopes.z_grad, taps, BACKWARD)
        return self._kernels.stem_gradient_parts(self._x, grad, self._winners)

    def _norm_backward(self, block: Block, grad: Tensor, gradient: Tensor) -> Slopes:
        """Writes the gradients of γ and β to their places in `gradient`."""
        kernels, pooled_grad, sums = self._kernels, torch.empty_like(grad), self._sums(norm.normalise_backward, grad)
        self._per_pixel(norm.normalise_backward, grad, block.pooled, *block.statistics, pooled_grad, sums)
        shift, slope = (torch.empty_like(block.statistics[1]) for _ in range(2))
        arguments = *block.statistics, gradient[:, block.norm :], shift, slope
        self._per_task(norm.statistics_backward, sums, block, gradient, *arguments)
        return Slopes(grad, kernels.unpool(pooled_grad, block.choice, shift, slope, block.z), slope, sums)

    def _sums(self, kernel: object, pooled: Tensor) -> Tensor:
        filters = self._kernels.filters
        return pooled.new_empty(len(self._weights), tiles(kernel, filters, _pixels(pooled)), 2, filters)

    def _per_filter(self, kernel: object, *arguments: object) -> None:
        self._kernels.launch(kernel, (len(self._weights), self._kernels.filters), *arguments, **self._kernels.patch)

    def _per_pixel(self, kernel: object, pooled: Tensor, *others: Tensor) -> None:
        tasks, pixels = len(self._weights), _pixels(pooled)
        grid = (tasks * tiles(kernel, self._kernels.filters, pixels),)
        self._kernels.launch(kernel, grid, pooled, *others, self._weights.stride(0), pixels, tasks)

    def _per_task(self, kernel: object, sums: Tensor, block: Block, rows: Tensor, *others: Tensor) -> None:
        """`rows` is the other tensor of weights' shape that the kernel reads or writes."""
        sizes = self._weights.stride(0), rows.stride(0), sums.shape[1], _pixels(block.z)
        self._kernels.launch(kernel, (len(sums),), sums, *others, *sizes)


class _Tangents:
    """A tangent decides no ReLU and no window, so all its products are as narrow as a gradient's."""

    def __init__(self, body: TritonBody, grad: Tensor) -> None:
        self._body = body
        self._filters, _ = body._pack(body._weights, BACKWARD, None)
        self._slopes: list[tuple[Slopes, tuple[Tensor, Tensor]]] = []

        def keep(_: Block, slopes: Slopes) -> None:
            self._slopes.insert(0, (slopes, body._kernels.totals(slopes.sums, None)))

        unused = body._weights.new_empty(body._weights.shape)
        self._folded_grad = body._back_to_stem(grad, unused, keep).sum(1)

    def forward(self, direction: Tensor) -> Tensor:
        body, kernels, direction = self._body, self._body._kernels, dense_rows(direction)
        folded_dot, strides = torch.empty_like(body._folded), (body._weights.stride(0), direction.stride(0))
        body._per_filter(tangents.fold_tangent, body._weights, direction, *body._moments, folded_dot, *strides)
        x_dot, _ = kernels.fused_stem(body._x, folded_dot, body._winners)
        packed, self._transposed_dot = body._pack(direction, BACKWARD, BACKWARD)
        self._dots = []
        for block, taps, taps_dot in zip(body._blocks, self._filters, packed, strict=True):
            z_dot = kernels.convolve(x_dot, taps, BACKWARD, kernels.convolve(block.x, taps_dot, BACKWARD))
            pooled_dot, y_dot = torch.empty_like(block.pooled), torch.empty_like(block.pooled)
            sums = kernels.pool_into(pooled_dot, block.choice, z_dot, block.z)
            dots = sums.new_empty(len(sums), 4, kernels.filters)
            arguments = *block.statistics, direction[:, block.norm :], dots
            body._per_task(tangents.statistics_tangent, sums, block, direction, *arguments)
            body._per_pixel(tangents.normalise_tangent, block.pooled, pooled_dot, *block.statistics, dots, y_dot)
            self._dots.append((x_dot, z_dot, pooled_dot, dots))
            x_dot = y_dot
        return x_dot

    def backward(self, direction: Tensor, grad_dot: Tensor, product: Tensor) -> None:
        body, kernels, direction, grad_dot = self._body, self._body._kernels, dense_rows(direction), dense(grad_dot)
        for index, block in reversed(list(enumerate(body._blocks))):
            (x_dot, z_dot, pooled_dot, dots), (slopes, totals) = self._dots.pop(), self._slopes[index]
            spread, sums = torch.empty_like(grad_dot), body._sums(tangents.normalise_backward_tangent, grad_dot)
            maps = slopes.grad, grad_dot, block.pooled, pooled_dot
            body._per_pixel(tangents.normalise_backward_tangent, *maps, *block.statistics, dots, spread, sums)
            shift_dot, slope_dot = torch.empty_like(slopes.slope), torch.empty_like(slopes.slope)
            arguments = *totals, *block.statistics, dots, slopes.slope, product[:, block.norm :], shift_dot, slope_dot
            body._per_task(tangents.statistics_backward_tangent, sums, block, product, *arguments)
            z_grad_dot = kernels.unpool_into(
                z_dot, spread, block.choice, shift_dot, slopes.slope, z_dot, slope_dot, block.z
            )
            kernels.filter_gradient(block.x, z_grad_dot, product[:, block.start :])
            kernels.filter_gradient(x_dot, slopes.z_grad, product[:, block.start :], adds=True)
            term = kernels.convolve(slopes.z_grad, self._transposed_dot[index], BACKWARD)
            grad_dot = kernels.convolve(z_grad_dot, body._transposed[index], BACKWARD, term)
        parts = kernels.stem_gradient_parts(body._x, grad_dot, body._winners)
        inputs = parts, self._folded_grad, body._weights, direction, *body._moments
        strides = body._weights.stride(0), direction.stride(0), product.stride(0)
        body._per_filter(tangents.fold_backward_tangent, *inputs, product, *strides, parts.shape[1])


def _place(weights: Tensor) -> tuple[object, ...]:
    return weights.data_ptr(), weights.shape, weights.stride(), weights.is_inference() or weights._version


def _pixels(feature_map: Tensor) -> int:
    return len(feature_map) * feature_map.shape[2] ** 2

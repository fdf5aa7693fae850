"""Batch norm and ReLU on a pooled map, forward and backward. `gamma` points at a task's γ, which its β follows."""

import triton
import triton.language as tl

from metasplit.models.kernels.triton.pool import both_totals, store_sums
from metasplit.models.kernels.triton.tiles import EPSILON, Pointer, Scalar, Tile, at, task_and_tile


@triton.jit
def coefficients(
    gamma: Pointer, mean: Pointer, variance: Pointer, task: Scalar, task_stride: Scalar, FILTERS: tl.constexpr
) -> tuple[Tile, Tile, Tile, Tile]:
    """The mean, the inverse deviation, γ times that, and β."""
    own = tl.arange(0, FILTERS)
    gamma += task.to(tl.int64) * task_stride + own
    inverse = tl.div_rn(1.0, tl.sqrt_rn(tl.load(variance + task * FILTERS + own) + EPSILON))
    return tl.load(mean + task * FILTERS + own), inverse, tl.load(gamma) * inverse, tl.load(gamma + FILTERS)


@triton.jit
def own_pixels(
    pixels: Scalar, tasks: Scalar, FILTERS: tl.constexpr, BLOCK: tl.constexpr
) -> tuple[Scalar, Scalar, Tile, Tile]:
    """This program's task and tile, the offsets of its pixels, and which of them are inside the map."""
    task, tile = task_and_tile(tasks)
    pixel = tile * BLOCK + tl.arange(0, BLOCK)
    return task, tile, at(pixel, task, tasks, FILTERS), (pixel < pixels)[:, None]


@triton.jit
def through_relu(values: Tile, centred: Tile, scale: Tile, beta: Tile) -> Tile:
    """`values`, or 0 where the forward pass's ReLU is off. A NaN leaves it on."""
    return tl.where(centred * scale[None, :] + beta[None, :] <= 0, 0.0, values)


@triton.jit(do_not_specialize=["task_stride", "pixels", "tasks"], do_not_specialize_on_alignment=["gamma"])
def normalise(
    pooled: Pointer, gamma: Pointer, mean: Pointer, variance: Pointer, y: Pointer,
    task_stride: Scalar, pixels: Scalar, tasks: Scalar, FILTERS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    task, _, offset, inside = own_pixels(pixels, tasks, FILTERS, BLOCK)
    centre, _, scale, beta = coefficients(gamma, mean, variance, task, task_stride, FILTERS)
    centred = tl.load(pooled + offset, inside) - centre[None, :]
    tl.store(y + offset, through_relu(centred * scale[None, :] + beta[None, :], centred, scale, beta), inside)


@triton.jit(do_not_specialize=["task_stride", "pixels", "tasks"], do_not_specialize_on_alignment=["gamma"])
def normalise_backward(
    grad: Pointer, pooled: Pointer, gamma: Pointer, mean: Pointer, variance: Pointer, pooled_grad: Pointer,
    sums: Pointer, task_stride: Scalar, pixels: Scalar, tasks: Scalar, FILTERS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Turns the output's gradient into the pooled map's, and sums what the statistics' gradients need."""
    task, tile, offset, inside = own_pixels(pixels, tasks, FILTERS, BLOCK)
    centre, _, scale, beta = coefficients(gamma, mean, variance, task, task_stride, FILTERS)
    centred = tl.load(pooled + offset, inside, 0.0) - centre[None, :]
    active = through_relu(tl.load(grad + offset, inside, 0.0), centred, scale, beta)
    tl.store(pooled_grad + offset, active * scale[None, :], inside)
    store_sums(sums, active, active * centred, task, tile, tasks, FILTERS)


@triton.jit(
    do_not_specialize=["task_stride", "gradient_stride", "tiles", "pixels"],
    do_not_specialize_on_alignment=["gamma", "gamma_grad"],
)
def statistics_backward(
    sums: Pointer, gamma: Pointer, mean: Pointer, variance: Pointer, gamma_grad: Pointer, shift: Pointer,
    slope: Pointer, task_stride: Scalar, gradient_stride: Scalar, tiles: Scalar, pixels: Scalar, FILTERS: tl.constexpr,
) -> None:  # fmt: skip
    """The gradients of γ and β, and the shift + slope·z that each pixel gets through the mean and the variance."""
    task, own = tl.program_id(0), tl.arange(0, FILTERS)
    centre, inverse, scale, _ = coefficients(gamma, mean, variance, task, task_stride, FILTERS)
    beta_grad, scale_grad = both_totals(sums, tiles, FILTERS)
    gamma_grad += task.to(tl.int64) * gradient_stride + own
    tl.store(gamma_grad, scale_grad * inverse)
    tl.store(gamma_grad + FILTERS, beta_grad)
    through_variance = -scale_grad * scale * inverse * inverse / pixels
    tl.store(slope + task * FILTERS + own, through_variance)
    tl.store(shift + task * FILTERS + own, -beta_grad * scale / pixels - through_variance * centre)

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


@triton.jit(do_not_specialize=["task_stride", "pixels", "tasks"], do_not_specialize_on_alignment=["gamma"])
def normalise(
    pooled: Pointer, gamma: Pointer, mean: Pointer, variance: Pointer, y: Pointer,
    task_stride: Scalar, pixels: Scalar, tasks: Scalar, FILTERS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    task, tile = task_and_tile(tasks)
    centre, _, scale, beta = coefficients(gamma, mean, variance, task, task_stride, FILTERS)
    pixel = tile * BLOCK + tl.arange(0, BLOCK)
    offset, inside = at(pixel, task, tasks, FILTERS), (pixel < pixels)[:, None]
    values = (tl.load(pooled + offset, inside) - centre[None, :]) * scale[None, :] + beta[None, :]
    tl.store(y + offset, tl.where(values <= 0, 0.0, values), inside)  # a NaN stays


@triton.jit(do_not_specialize=["task_stride", "pixels", "tasks"], do_not_specialize_on_alignment=["gamma"])
def normalise_backward(
    grad: Pointer, pooled: Pointer, gamma: Pointer, mean: Pointer, variance: Pointer, pooled_grad: Pointer,
    sums: Pointer, task_stride: Scalar, pixels: Scalar, tasks: Scalar, FILTERS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Turns the output's gradient into the pooled map's, and sums what the statistics' gradients need."""
    task, tile = task_and_tile(tasks)
    centre, _, scale, beta = coefficients(gamma, mean, variance, task, task_stride, FILTERS)
    pixel = tile * BLOCK + tl.arange(0, BLOCK)
    offset, inside = at(pixel, task, tasks, FILTERS), (pixel < pixels)[:, None]
    centred = tl.load(pooled + offset, inside, 0.0) - centre[None, :]
    active = tl.where(centred * scale[None, :] + beta[None, :] <= 0, 0.0, tl.load(grad + offset, inside, 0.0))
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

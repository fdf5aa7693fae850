"""The derivatives of `norm` and of the first block's fold along a direction of the weights, as in curvature.c.

A name that ends in _dot is such a derivative. Each window's winner and each ReLU stay as the forward pass left them.
`dots` is [task][4][filter]: the derivatives of the mean, of the inverse deviation, of γ times that, and of β.
"""

import triton
import triton.language as tl

from metasplit.models.kernels.triton.norm import coefficients, own_pixels, through_relu
from metasplit.models.kernels.triton.pool import both_totals, store_sums
from metasplit.models.kernels.triton.stem import first_filter
from metasplit.models.kernels.triton.tiles import Pointer, Scalar, Tile, total


@triton.jit
def _dots(dots: Pointer, task: Scalar, FILTERS: tl.constexpr) -> tuple[Tile, Tile, Tile, Tile]:
    dots += task * 4 * FILTERS + tl.arange(0, FILTERS)
    return tl.load(dots), tl.load(dots + FILTERS), tl.load(dots + 2 * FILTERS), tl.load(dots + 3 * FILTERS)


@triton.jit(
    do_not_specialize=["task_stride", "direction_stride", "tiles", "pixels"],
    do_not_specialize_on_alignment=["gamma", "gamma_dot"],
)
def statistics_tangent(
    sums: Pointer, gamma: Pointer, mean: Pointer, variance: Pointer, gamma_dot: Pointer, dots: Pointer,
    task_stride: Scalar, direction_stride: Scalar, tiles: Scalar, pixels: Scalar, FILTERS: tl.constexpr,
) -> None:  # fmt: skip
    """From the sums of z_dot and of z_dot·z."""
    task, own = tl.program_id(0), tl.arange(0, FILTERS)
    centre, inverse, scale, _ = coefficients(gamma, mean, variance, task, task_stride, FILTERS)
    one, other = both_totals(sums, tiles, FILTERS)
    shrinking = -inverse * inverse * (other - centre * one) / pixels
    gamma_dot += task.to(tl.int64) * direction_stride + own
    dots += task * 4 * FILTERS + own
    tl.store(dots, one / pixels)
    tl.store(dots + FILTERS, inverse * shrinking)
    tl.store(dots + 2 * FILTERS, tl.load(gamma_dot) * inverse + scale * shrinking)
    tl.store(dots + 3 * FILTERS, tl.load(gamma_dot + FILTERS))


@triton.jit(do_not_specialize=["task_stride", "pixels", "tasks"], do_not_specialize_on_alignment=["gamma"])
def normalise_tangent(
    pooled: Pointer, pooled_dot: Pointer, gamma: Pointer, mean: Pointer, variance: Pointer, dots: Pointer,
    y_dot: Pointer, task_stride: Scalar, pixels: Scalar, tasks: Scalar, FILTERS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    task, _, offset, inside = own_pixels(pixels, tasks, FILTERS, BLOCK)
    centre, _, scale, beta = coefficients(gamma, mean, variance, task, task_stride, FILTERS)
    centre_dot, _, scale_dot, beta_dot = _dots(dots, task, FILTERS)
    centred = tl.load(pooled + offset, inside, 0.0) - centre[None, :]
    centred_dot = tl.load(pooled_dot + offset, inside, 0.0) - centre_dot[None, :]
    values = centred * scale_dot[None, :] + centred_dot * scale[None, :] + beta_dot[None, :]
    tl.store(y_dot + offset, through_relu(values, centred, scale, beta), inside)


@triton.jit(do_not_specialize=["task_stride", "pixels", "tasks"], do_not_specialize_on_alignment=["gamma"])
def normalise_backward_tangent(
    grad: Pointer, grad_dot: Pointer, pooled: Pointer, pooled_dot: Pointer, gamma: Pointer, mean: Pointer,
    variance: Pointer, dots: Pointer, pooled_grad_dot: Pointer, sums: Pointer,
    task_stride: Scalar, pixels: Scalar, tasks: Scalar, FILTERS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    task, tile, offset, inside = own_pixels(pixels, tasks, FILTERS, BLOCK)
    centre, _, scale, beta = coefficients(gamma, mean, variance, task, task_stride, FILTERS)
    centre_dot, _, scale_dot, _ = _dots(dots, task, FILTERS)
    centred = tl.load(pooled + offset, inside, 0.0) - centre[None, :]
    centred_dot = tl.load(pooled_dot + offset, inside, 0.0) - centre_dot[None, :]
    active = through_relu(tl.load(grad + offset, inside, 0.0), centred, scale, beta)
    active_dot = through_relu(tl.load(grad_dot + offset, inside, 0.0), centred, scale, beta)
    tl.store(pooled_grad_dot + offset, active_dot * scale[None, :] + active * scale_dot[None, :], inside)
    store_sums(sums, active_dot, active_dot * centred + active * centred_dot, task, tile, tasks, FILTERS)


@triton.jit(
    do_not_specialize=["task_stride", "product_stride", "tiles", "pixels"],
    do_not_specialize_on_alignment=["gamma", "gamma_grad_dot"],
)
def statistics_backward_tangent(
    sums: Pointer, beta_grad: Pointer, scale_grad: Pointer, gamma: Pointer, mean: Pointer, variance: Pointer,
    dots: Pointer, slope: Pointer, gamma_grad_dot: Pointer, shift_dot: Pointer, slope_dot: Pointer,
    task_stride: Scalar, product_stride: Scalar, tiles: Scalar, pixels: Scalar, FILTERS: tl.constexpr,
) -> None:  # fmt: skip
    task, own = tl.program_id(0), tl.arange(0, FILTERS)
    centre, inverse, scale, _ = coefficients(gamma, mean, variance, task, task_stride, FILTERS)
    centre_dot, inverse_dot, scale_dot, _ = _dots(dots, task, FILTERS)
    beta_grad_dot, scale_grad_dot = both_totals(sums, tiles, FILTERS)
    cell = task * FILTERS + own
    of_scale = tl.load(scale_grad + cell)
    gamma_grad_dot += task.to(tl.int64) * product_stride + own
    tl.store(gamma_grad_dot, scale_grad_dot * inverse + of_scale * inverse_dot)
    tl.store(gamma_grad_dot + FILTERS, beta_grad_dot)
    change = (scale_grad_dot * scale + of_scale * scale_dot) * inverse + 2 * of_scale * scale * inverse_dot
    through_variance = -change * inverse / pixels
    through_mean = -(beta_grad_dot * scale + tl.load(beta_grad + cell) * scale_dot) / pixels
    tl.store(slope_dot + cell, through_variance)
    tl.store(shift_dot + cell, through_mean - through_variance * centre - tl.load(slope + cell) * centre_dot)


@triton.jit(do_not_specialize=["task_stride", "direction_stride"], do_not_specialize_on_alignment=["weights"])
def fold_tangent(
    weights: Pointer, direction: Pointer, mean: Pointer, covariance: Pointer, folded_dot: Pointer,
    task_stride: Scalar, direction_stride: Scalar, CHANNELS: tl.constexpr, PATCH: tl.constexpr, FILTERS: tl.constexpr,
) -> None:  # fmt: skip
    _, taps, spread, centre, inverse, gamma, _ = first_filter(
        weights, mean, covariance, task_stride, CHANNELS, PATCH, FILTERS
    )
    _, taps_dot, _, _, _, gamma_dot, beta_dot = first_filter(
        direction, mean, covariance, direction_stride, CHANNELS, PATCH, FILTERS
    )
    scale_dot = inverse * (gamma_dot - gamma * inverse * inverse * tl.sum(spread * taps_dot))
    tap, values = tl.arange(0, PATCH), taps_dot * gamma * inverse + taps * scale_dot
    folded_dot += (tl.program_id(0) * FILTERS + tl.program_id(1)) * (9 * CHANNELS + 1) + tap
    tl.store(folded_dot, tl.where(tap < 9 * CHANNELS, values, beta_dot - tl.sum(values * centre)), tap <= 9 * CHANNELS)


@triton.jit(
    do_not_specialize=["task_stride", "direction_stride", "product_stride", "count"],
    do_not_specialize_on_alignment=["weights"],
)
def fold_backward_tangent(
    parts_dot: Pointer, folded_grad: Pointer, weights: Pointer, direction: Pointer, mean: Pointer, covariance: Pointer,
    product: Pointer, task_stride: Scalar, direction_stride: Scalar, product_stride: Scalar, count: Scalar,
    CHANNELS: tl.constexpr, PATCH: tl.constexpr, FILTERS: tl.constexpr,
) -> None:  # fmt: skip
    TAPS: tl.constexpr = 9 * CHANNELS
    task, own, tap = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, PATCH)
    cell, taps, spread, centre, inverse, gamma, _ = first_filter(
        weights, mean, covariance, task_stride, CHANNELS, PATCH, FILTERS
    )
    _, taps_dot, spread_dot, _, _, gamma_dot, _ = first_filter(
        direction, mean, covariance, direction_stride, CHANNELS, PATCH, FILTERS
    )
    grad = tl.load(folded_grad + (task * FILTERS + own) * PATCH + tap).to(tl.float64)
    grad_dot = total(parts_dot + (task * count * FILTERS + own) * PATCH, count, FILTERS * PATCH, PATCH, 128)
    bias_grad_dot = tl.sum(tl.where(tap == TAPS, grad_dot, 0.0))
    centred, centred_dot = grad - tl.sum(tl.where(tap == TAPS, grad, 0.0)) * centre, grad_dot - bias_grad_dot * centre
    scale_grad, scale_grad_dot = tl.sum(centred * taps), tl.sum(centred_dot * taps + centred * taps_dot)
    inverse_dot = -inverse * inverse * inverse * tl.sum(spread * taps_dot)
    pull, pull_dot = scale_grad * inverse * inverse, (scale_grad_dot * inverse + 2 * scale_grad * inverse_dot) * inverse
    values = (gamma_dot * inverse + gamma * inverse_dot) * (centred - pull * spread)
    values += gamma * inverse * (centred_dot - pull_dot * spread - pull * spread_dot)
    product += task * product_stride
    tl.store(product + cell, values, tap < TAPS)
    tl.store(product + FILTERS * TAPS + own, scale_grad_dot * inverse + scale_grad * inverse_dot)
    tl.store(product + FILTERS * (TAPS + 1) + own, bias_grad_dot)

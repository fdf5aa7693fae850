"""The first block, ReLU(max-pool(w·x + b)), without ever storing the full-size map.

Images are [task][image][row][column][channel], from 0 to 255, with a border of zeros. A patch is a pixel's 3×3
neighbourhood as [row][column][channel], then a 255 that carries the bias. Bytes are exact in bfloat16.
"""

import triton
import triton.language as tl

from metasplit.models.kernels.triton.tiles import (
    DEAD,
    EPSILON,
    Pointer,
    Scalar,
    Tile,
    at,
    narrow,
    pieces,
    task_and_tile,
    total,
)


@triton.jit
def _patch_offsets(
    task: Scalar, images: Scalar, image: Tile, row: Tile, column: Tile,
    SIDE: tl.constexpr, CHANNELS: tl.constexpr, PATCH: tl.constexpr,
) -> Tile:  # fmt: skip
    """Past the last image or tap they repeat it, so that no load needs a mask."""
    tap = tl.minimum(tl.arange(0, PATCH), 9 * CHANNELS - 1)
    first = (task.to(tl.int64) * images + tl.minimum(image, images - 1)) * (SIDE + 2) * (SIDE + 2)
    corner = (first + row * (SIDE + 2) + column) * CHANNELS
    return corner[:, None] + (tap // (3 * CHANNELS) * (SIDE + 2) * CHANNELS + tap % (3 * CHANNELS))[None, :]


@triton.jit
def _patches(corner: Pointer, CHANNELS: tl.constexpr, PATCH: tl.constexpr) -> Tile:
    return tl.where(tl.arange(0, PATCH)[None, :] < 9 * CHANNELS, tl.load(corner), 255).to(tl.float32)


@triton.jit(do_not_specialize=["images", "tasks", "steps"])
def moment_parts(
    x: Pointer, parts: Pointer, images: Scalar, tasks: Scalar, steps: Scalar,
    SIDE: tl.constexpr, CHANNELS: tl.constexpr, PATCH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """The sum of (patch − 128)(patch − 128)ᵀ. For bytes, a block's sum is a whole number that float32 holds."""
    task, part = task_and_tile(tasks)
    sums = tl.zeros((PATCH, PATCH), tl.float64)
    for step in range(steps):
        pixel = (part * steps + step) * BLOCK + tl.arange(0, BLOCK)
        image = pixel // (SIDE * SIDE)
        offsets = _patch_offsets(task, images, image, pixel // SIDE % SIDE, pixel % SIDE, SIDE, CHANNELS, PATCH)
        centred = tl.where((image < images)[:, None], _patches(x + offsets, CHANNELS, PATCH) - 128, 0.0)
        if x.dtype.element_ty == tl.uint8:
            exact = narrow(centred, "bf16")
            sums += tl.dot(tl.trans(exact), exact).to(tl.float64)
        else:
            sums += tl.dot(tl.trans(centred), centred, input_precision="tf32x3").to(tl.float64)
    parts += (task * (tl.num_programs(0) // tasks) + part).to(tl.int64) * PATCH * PATCH
    tl.store(parts + tl.arange(0, PATCH)[:, None] * PATCH + tl.arange(0, PATCH)[None, :], sums)


@triton.jit(do_not_specialize=["count", "pixels"])
def moments(
    parts: Pointer, mean: Pointer, covariance: Pointer, count: Scalar, pixels: Scalar,
    CHANNELS: tl.constexpr, PATCH: tl.constexpr,
) -> None:  # fmt: skip
    """A row of the patches' covariance, and its mean, for pixels from 0 to 1."""
    TAPS: tl.constexpr = 9 * CHANNELS
    task, row, tap = tl.program_id(0), tl.program_id(1), tl.arange(0, PATCH)
    parts += task.to(tl.int64) * count * PATCH * PATCH
    means = total(parts + TAPS * PATCH, count, PATCH * PATCH, PATCH, 64) / pixels / (255 - 128)
    own = tl.sum(tl.where(tap == row, means, 0.0))
    products = total(parts + row * PATCH, count, PATCH * PATCH, PATCH, 64) / pixels
    tl.store(covariance + (task * TAPS + row) * TAPS + tap, (products - own * means) / (255 * 255), tap < TAPS)
    tl.store(mean + task * TAPS + row, (own + 128) / 255)


@triton.jit(do_not_specialize=["images", "tasks"])
def stem(
    x: Pointer, weight: Pointer, y: Pointer, choice: Pointer, images: Scalar, tasks: Scalar,
    SIDE: tl.constexpr, CHANNELS: tl.constexpr, PATCH: tl.constexpr, FILTERS: tl.constexpr, BLOCK: tl.constexpr,
    CHOOSE: tl.constexpr,
) -> None:  # fmt: skip
    """With CHOOSE, writes each window's winning corner (or DEAD); without, follows `choice`."""
    HALF: tl.constexpr = SIDE // 2
    task, tile = task_and_tile(tasks)
    tap = tl.arange(0, PATCH)[:, None]
    weight += (task * FILTERS + tl.arange(0, FILTERS)[None, :]) * (9 * CHANNELS + 1) + tap
    taps = tl.load(weight, tap <= 9 * CHANNELS, 0.0)
    high = narrow(taps, "bf16")
    middle, low = pieces(taps - high.to(tl.float32), "bf16")

    window = tile * BLOCK + tl.arange(0, BLOCK)
    image, row, column = window // (HALF * HALF), window // HALF % HALF * 2, window % HALF * 2
    x += _patch_offsets(task, images, image, row, column, SIDE, CHANNELS, PATCH)
    offset, inside = at(window, task, tasks, FILTERS), (image < images)[:, None]
    best = tl.zeros((BLOCK, FILTERS), tl.float32)
    winner = tl.zeros((BLOCK, FILTERS), tl.int8) if CHOOSE else tl.load(choice + offset, inside, DEAD)
    for corner in range(4):
        patches = _patches(x + (corner // 2 * (SIDE + 2) + corner % 2) * CHANNELS, CHANNELS, PATCH)
        if x.dtype.element_ty == tl.uint8:
            exact = narrow(patches, "bf16")
            values = tl.dot(exact, high, tl.dot(exact, middle, tl.dot(exact, low)))
        else:
            values = tl.dot(patches, taps, input_precision="tf32x3")
        if CHOOSE:
            wins = (values > best) | (corner == 0)  # a NaN in the weights is in every corner, so it stays
            winner = tl.where(wins, corner, winner).to(tl.int8)
        else:
            wins = winner == corner
        best = tl.where(wins, values, best)
    if CHOOSE:
        tl.store(choice + offset, tl.where(best <= 0, DEAD, winner), inside)
        best = tl.where(best <= 0, 0.0, best)
    tl.store(y + offset, best * (1 / 255), inside)


@triton.jit(do_not_specialize=["images", "tasks", "steps"])
def stem_gradient_parts(
    x: Pointer, grad: Pointer, choice: Pointer, parts: Pointer, images: Scalar, tasks: Scalar, steps: Scalar,
    SIDE: tl.constexpr, CHANNELS: tl.constexpr, PATCH: tl.constexpr, FILTERS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """The sum of gradient × winning patch over `steps` blocks of windows, into [task][part][filter][tap]."""
    HALF: tl.constexpr = SIDE // 2
    task, part = task_and_tile(tasks)
    sums = tl.zeros((FILTERS, PATCH), tl.float32)
    for step in range(steps):
        window = (part * steps + step) * BLOCK + tl.arange(0, BLOCK)
        image, row, column = window // (HALF * HALF), window // HALF % HALF * 2, window % HALF * 2
        offsets = _patch_offsets(task, images, image, row, column, SIDE, CHANNELS, PATCH)
        offset, inside = at(window, task, tasks, FILTERS), (image < images)[:, None]
        high, low = pieces(tl.trans(tl.load(grad + offset, inside, 0.0)), "bf16")
        winner = tl.trans(tl.load(choice + offset, inside, DEAD))
        block = tl.zeros((FILTERS, PATCH), tl.float32)
        for corner in tl.static_range(4):
            patches = _patches(x + offsets + (corner // 2 * (SIDE + 2) + corner % 2) * CHANNELS, CHANNELS, PATCH)
            patch_high, patch_low = pieces(patches, "bf16")
            won = tl.where(winner == corner, high, 0.0)
            block = tl.dot(won, patch_high, tl.dot(tl.where(winner == corner, low, 0.0), patch_high, block))
            if x.dtype.element_ty != tl.uint8:
                block = tl.dot(won, patch_low, block)
        sums += block
    parts += (task * (tl.num_programs(0) // tasks) + part).to(tl.int64) * FILTERS * PATCH
    tl.store(parts + tl.arange(0, FILTERS)[:, None] * PATCH + tl.arange(0, PATCH)[None, :], sums * (1 / 255))


@triton.jit
def first_filter(
    weights: Pointer, mean: Pointer, covariance: Pointer, task_stride: Scalar,
    CHANNELS: tl.constexpr, PATCH: tl.constexpr, FILTERS: tl.constexpr,
) -> tuple[Tile, Tile, Tile, Tile, Scalar, Scalar, Scalar]:  # fmt: skip
    """Of this program's filter: where its taps lie, the taps w, C·w, the mean patch, 1/deviation, γ and β."""
    TAPS: tl.constexpr = 9 * CHANNELS
    task, own, tap = tl.program_id(0), tl.program_id(1), tl.arange(0, PATCH)
    weights += task.to(tl.int64) * task_stride
    cell = own * TAPS + tap % CHANNELS * 9 + tap // CHANNELS  # a filter is [channel][row][column]
    taps = tl.load(weights + cell, tap < TAPS, 0.0).to(tl.float64)
    covariance += (task * TAPS + tap[:, None]) * TAPS + tap[None, :]
    spread = tl.sum(tl.load(covariance, (tap[:, None] < TAPS) & (tap[None, :] < TAPS), 0.0) * taps[None, :], 1)
    variance = tl.sum(spread * taps)
    inverse = 1 / tl.sqrt(tl.where(variance < 0, 0.0, variance) + EPSILON)
    gamma, beta = tl.load(weights + FILTERS * TAPS + own), tl.load(weights + FILTERS * (TAPS + 1) + own)
    return cell, taps, spread, tl.load(mean + task * TAPS + tap, tap < TAPS, 0.0), inverse, gamma, beta


@triton.jit(do_not_specialize=["task_stride"], do_not_specialize_on_alignment=["weights"])
def fold(
    weights: Pointer, mean: Pointer, covariance: Pointer, folded: Pointer, task_stride: Scalar,
    CHANNELS: tl.constexpr, PATCH: tl.constexpr, FILTERS: tl.constexpr,
) -> None:  # fmt: skip
    """Taps and a bias that include the first batch norm, whose statistics are w·m and wᵀ·C·w."""
    _, taps, _, centre, inverse, gamma, beta = first_filter(
        weights, mean, covariance, task_stride, CHANNELS, PATCH, FILTERS
    )
    tap, taps = tl.arange(0, PATCH), taps * gamma * inverse
    folded += (tl.program_id(0) * FILTERS + tl.program_id(1)) * (9 * CHANNELS + 1) + tap
    tl.store(folded, tl.where(tap < 9 * CHANNELS, taps, beta - tl.sum(taps * centre)), tap <= 9 * CHANNELS)


@triton.jit(do_not_specialize=["task_stride", "gradient_stride", "count"], do_not_specialize_on_alignment=["weights"])
def fold_backward(
    parts: Pointer, weights: Pointer, mean: Pointer, covariance: Pointer, gradient: Pointer,
    task_stride: Scalar, gradient_stride: Scalar, count: Scalar,
    CHANNELS: tl.constexpr, PATCH: tl.constexpr, FILTERS: tl.constexpr,
) -> None:  # fmt: skip
    """From the parts of the folded weights' gradient to the gradients of the first filters, γ and β."""
    TAPS: tl.constexpr = 9 * CHANNELS
    task, own, tap = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, PATCH)
    cell, taps, spread, centre, inverse, gamma, _ = first_filter(
        weights, mean, covariance, task_stride, CHANNELS, PATCH, FILTERS
    )
    folded_grad = total(parts + (task * count * FILTERS + own) * PATCH, count, FILTERS * PATCH, PATCH, 128)
    bias_grad = tl.sum(tl.where(tap == TAPS, folded_grad, 0.0))
    centred = folded_grad - bias_grad * centre
    scale_grad = tl.sum(centred * taps)
    gradient += task * gradient_stride
    tl.store(gradient + cell, gamma * inverse * (centred - scale_grad * inverse * inverse * spread), tap < TAPS)
    tl.store(gradient + FILTERS * TAPS + own, scale_grad * inverse)
    tl.store(gradient + FILTERS * (TAPS + 1) + own, bias_grad)

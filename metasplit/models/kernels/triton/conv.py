"""The 3×3 convolutions of the later blocks, as matrix products over each tap's shifted map."""

import triton
import triton.language as tl

from metasplit.models.kernels.triton.pool import largest_corner, store_sums
from metasplit.models.kernels.triton.tiles import (
    LIFT,
    Pointer,
    Scalar,
    Tile,
    at,
    by_window,
    pieces,
    pooled_pixel,
    task_and_tile,
)


@triton.jit(do_not_specialize=["task_stride", "layer_stride"], do_not_specialize_on_alignment=["weight"])
def pack_filters(
    weight: Pointer, forward: Pointer, backward: Pointer, task_stride: Scalar, layer_stride: Scalar,
    FILTERS: tl.constexpr, FORWARD: tl.constexpr, BACKWARD: tl.constexpr,
) -> None:  # fmt: skip
    """[out][in][tap] becomes [tap][piece][out][in] and, for the transposed convolution, [8 − tap][piece][in][out]."""
    task, layer, tap = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    SQUARE: tl.constexpr = FILTERS * FILTERS
    cell = tl.arange(0, FILTERS)[:, None] * FILTERS + tl.arange(0, FILTERS)[None, :]
    taps = tl.load(weight + task.to(tl.int64) * task_stride + layer * layer_stride + cell * 9 + tap)
    first = (layer * tl.num_programs(0) + task).to(tl.int64) * 9
    if forward is not None:
        high, low = pieces(taps, FORWARD)
        tl.store(forward + (first + tap) * 2 * SQUARE + cell, high)
        tl.store(forward + (first + tap) * 2 * SQUARE + SQUARE + cell, low)
    if backward is not None:
        high, low = pieces(tl.trans(taps), BACKWARD)
        tl.store(backward + (first + 8 - tap) * 2 * SQUARE + cell, high)
        tl.store(backward + (first + 8 - tap) * 2 * SQUARE + SQUARE + cell, low)


@triton.jit
def _convolved(
    x: Pointer, filters: Pointer, image: Tile, row: Tile, column: Tile, images: Scalar, task: Scalar, tasks: Scalar,
    SIDE: tl.constexpr, FILTERS: tl.constexpr, BLOCK: tl.constexpr, PIECE: tl.constexpr,
) -> Tile:  # fmt: skip
    """Zero at the pixels that lie outside the map."""
    DEPTH: tl.constexpr = 32
    PARTS: tl.constexpr = FILTERS // DEPTH
    rows = tl.where(row > 0, 0o007, 0) | 0o070 | tl.where(row < SIDE - 1, 0o700, 0)
    columns = tl.where(column > 0, 0o111, 0) | 0o222 | tl.where(column < SIDE - 1, 0o444, 0)
    inside = tl.where((image < images) & (row < SIDE) & (column < SIDE), rows & columns, 0)  # a bit for each tap
    pixel = (image * SIDE + row) * SIDE + column
    x += ((pixel.to(tl.int64) * tasks + task) * FILTERS)[:, None] + tl.arange(0, DEPTH)[None, :]
    filters += task.to(tl.int64) * (18 * FILTERS * FILTERS)
    filters += tl.arange(0, DEPTH)[:, None] + tl.arange(0, FILTERS)[None, :] * FILTERS
    # Tensor cores round sums toward zero, so the small products are kept out of the large sum.
    large, small = tl.zeros((BLOCK, FILTERS), tl.float32), tl.zeros((BLOCK, FILTERS), tl.float32)
    for step in range(9 * PARTS):
        tap, part = step // PARTS, step % PARTS * DEPTH
        shift = ((tap // 3 - 1) * SIDE + tap % 3 - 1) * tasks * FILTERS + part
        values = tl.load(x + shift, ((inside >> tap) & 1)[:, None] != 0, 0.0)
        filter_high = tl.load(filters + tap * 2 * FILTERS * FILTERS + part)
        filter_low = tl.load(filters + (tap * 2 + 1) * FILTERS * FILTERS + part)
        high, low = pieces(values, PIECE)
        large = tl.dot(high, filter_high, large, input_precision="tf32")
        small = tl.dot(high, filter_low, small, input_precision="tf32")
        small = tl.dot(low, filter_high, small, input_precision="tf32")
    return large + small * (1 / LIFT if PIECE == "fp16" else 1.0)


@triton.jit(do_not_specialize=["images", "tasks"])
def convolve(
    x: Pointer, filters: Pointer, z: Pointer, images: Scalar, tasks: Scalar,
    SIDE: tl.constexpr, FILTERS: tl.constexpr, BLOCK: tl.constexpr, PIECE: tl.constexpr, ADDS: tl.constexpr,
) -> None:  # fmt: skip
    task, tile = task_and_tile(tasks)
    pixel = tile * BLOCK + tl.arange(0, BLOCK)
    image, row, column = pixel // (SIDE * SIDE), pixel // SIDE % SIDE, pixel % SIDE
    values = _convolved(x, filters, image, row, column, images, task, tasks, SIDE, FILTERS, BLOCK, PIECE)
    z, inside = z + at(pixel, task, tasks, FILTERS), (image < images)[:, None]
    if ADDS:
        values += tl.load(z, inside, 0.0)
    tl.store(z, values, inside)


@triton.jit(do_not_specialize=["task_stride", "images", "tasks"], do_not_specialize_on_alignment=["gamma"])
def convolve_and_pool(
    x: Pointer, filters: Pointer, gamma: Pointer, z: Pointer, pooled: Pointer, choice: Pointer, sums: Pointer,
    task_stride: Scalar, images: Scalar, tasks: Scalar,
    SIDE: tl.constexpr, FILTERS: tl.constexpr, BLOCK: tl.constexpr, PIECE: tl.constexpr,
) -> None:  # fmt: skip
    """Each window's value that batch norm will make the largest. Given `z`, also that, its sums and the winners."""
    task, tile = task_and_tile(tasks)
    image, row, column = by_window(tile * BLOCK + tl.arange(0, BLOCK), SIDE)
    values = _convolved(x, filters, image, row, column, images, task, tasks, SIDE, FILTERS, BLOCK, PIECE)
    if z is not None:
        inside = (image < images) & (row < SIDE) & (column < SIDE)
        tl.store(z + at((image * SIDE + row) * SIDE + column, task, tasks, FILTERS), values, inside[:, None])
        store_sums(sums, values, values * values, task, tile, tasks, FILTERS)

    sign = tl.where(tl.load(gamma + task.to(tl.int64) * task_stride + tl.arange(0, FILTERS)) < 0, -1.0, 1.0)[None, :]
    best, corner = largest_corner(values * sign, FILTERS, BLOCK)
    image, row, column = by_window(tile * BLOCK + 4 * tl.arange(0, BLOCK // 4), SIDE)
    window, whole = pooled_pixel(image, row, column, images, SIDE)
    tl.store(pooled + at(window, task, tasks, FILTERS), best * sign, whole[:, None])
    if z is not None:
        tl.store(choice + at(window, task, tasks, FILTERS), corner, whole[:, None])


@triton.jit(do_not_specialize=["images", "tasks", "steps"])
def filter_gradient_parts(
    x: Pointer, grad: Pointer, parts: Pointer, images: Scalar, tasks: Scalar, steps: Scalar,
    SIDE: tl.constexpr, FILTERS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Sums over `steps` blocks of pixels, into [task][part][tap][out][in].

    The rows' shifts go to x and the columns' to the gradient, so six loads and one product give all nine taps.
    """
    task, part = task_and_tile(tasks)
    first_in, first_out = tl.program_id(1) * 32, tl.program_id(2) * 32
    shift, channel = tl.arange(0, 128) // 32 - 1, tl.arange(0, 128) % 32  # a tile's size is a power of two
    x += (shift * SIDE * tasks * FILTERS + first_in + channel)[None, :]
    grad += (-shift * tasks * FILTERS + first_out + channel)[None, :]
    sums = tl.zeros((128, 128), tl.float32)
    for step in range(steps):
        pixel = (part * steps + step) * BLOCK + tl.arange(0, BLOCK)
        used = (pixel < images * SIDE * SIDE)[:, None] & (shift < 2)[None, :]
        row, column = (pixel // SIDE % SIDE)[:, None] + shift[None, :], (pixel % SIDE)[:, None] - shift[None, :]
        offset = ((pixel.to(tl.int64) * tasks + task) * FILTERS)[:, None]
        x_high, x_low = pieces(tl.load(x + offset, used & (row >= 0) & (row < SIDE), 0.0), "bf16")
        high, low = pieces(tl.load(grad + offset, used & (column >= 0) & (column < SIDE), 0.0), "bf16")
        sums = tl.dot(tl.trans(low), x_high, sums)
        sums = tl.dot(tl.trans(high), x_low, sums)
        sums = tl.dot(tl.trans(high), x_high, sums)
    tap = (shift[None, :] + 1) * 3 + shift[:, None] + 1
    cell = (tap * FILTERS + first_out + channel[:, None]) * FILTERS + first_in + channel[None, :]
    parts += (task * (tl.num_programs(0) // tasks) + part).to(tl.int64) * (9 * FILTERS * FILTERS)
    tl.store(parts + cell, sums, (shift[:, None] < 2) & (shift[None, :] < 2))


@triton.jit(do_not_specialize=["task_stride", "count"], do_not_specialize_on_alignment=["gradient"])
def filter_gradient(
    parts: Pointer, gradient: Pointer, task_stride: Scalar, count: Scalar,
    FILTERS: tl.constexpr, PARTS: tl.constexpr, ADDS: tl.constexpr,
) -> None:  # fmt: skip
    """Adds at most PARTS parts, into [out][in][tap]."""
    task, cell = tl.program_id(0).to(tl.int64), tl.program_id(1) * 128 + tl.arange(0, 128)
    part = tl.arange(0, PARTS)[:, None]
    values = tl.load(parts + (task * count + part) * (9 * FILTERS * FILTERS) + cell[None, :], part < count, 0.0)
    SQUARE: tl.constexpr = FILTERS * FILTERS
    gradient += task * task_stride + cell % SQUARE * 9 + cell // SQUARE
    sums = tl.sum(values, 0)
    if ADDS:
        sums += tl.load(gradient)
    tl.store(gradient, sums)

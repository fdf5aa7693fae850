"""2×2 max-pooling together with the sums that batch norm needs, and the adjoint of the two."""

import triton
import triton.language as tl

from metasplit.models.kernels.triton.tiles import (
    Pointer,
    Scalar,
    Tile,
    at,
    by_window,
    pooled_pixel,
    task_and_tile,
    total,
)


@triton.jit
def largest_corner(values: Tile, FILTERS: tl.constexpr, BLOCK: tl.constexpr) -> tuple[Tile, Tile]:
    """The first of equals wins, as in PyTorch. A NaN may lose here; it reaches the loss through the statistics."""
    corners = tl.reshape(values, (BLOCK // 4, 4, FILTERS))
    best = tl.max(corners, 1)
    return best, tl.min(tl.where(corners == best[:, None, :], tl.arange(0, 4)[None, :, None], 3), 1)


@triton.jit
def store_sums(
    sums: Pointer, first: Tile, second: Tile, task: Scalar, tile: Scalar, tasks: Scalar, FILTERS: tl.constexpr
) -> None:
    """Each filter's two sums over this tile's pixels, into [task][tile][2][filter]."""
    sums += (task * (tl.num_programs(0) // tasks) + tile).to(tl.int64) * 2 * FILTERS + tl.arange(0, FILTERS)
    tl.store(sums, tl.sum(first, 0))
    tl.store(sums + FILTERS, tl.sum(second, 0))


@triton.jit
def both_totals(sums: Pointer, tiles: Scalar, FILTERS: tl.constexpr) -> tuple[Tile, Tile]:
    """Adds up what `store_sums` wrote for the task of this program."""
    both = total(
        sums + tl.program_id(0).to(tl.int64) * tiles * 2 * FILTERS, tiles, 2 * FILTERS, 2 * FILTERS, 4096 // FILTERS
    )
    return tl.split(tl.trans(tl.reshape(both, (2, FILTERS))))


@triton.jit(do_not_specialize=["images", "tasks"])
def pool(
    u: Pointer, z: Pointer, pooled: Pointer, choice: Pointer, sums: Pointer, images: Scalar, tasks: Scalar,
    SIDE: tl.constexpr, FILTERS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Picks a corner of each window of u, and sums u and u·z.

    Without z, it picks the largest, records that in `choice` and sums u and u². With z, it follows `choice`.
    """
    task, tile = task_and_tile(tasks)
    image, row, column = by_window(tile * BLOCK + tl.arange(0, BLOCK), SIDE)
    inside = ((image < images) & (row < SIDE) & (column < SIDE))[:, None]
    offset = at((image * SIDE + row) * SIDE + column, task, tasks, FILTERS)
    values = tl.load(u + offset, inside, 0.0)
    image, row, column = by_window(tile * BLOCK + 4 * tl.arange(0, BLOCK // 4), SIDE)
    window, whole = pooled_pixel(image, row, column, images, SIDE)
    if z is None:
        store_sums(sums, values, values * values, task, tile, tasks, FILTERS)
        picked, corner = largest_corner(values, FILTERS, BLOCK)
        tl.store(choice + at(window, task, tasks, FILTERS), corner, whole[:, None])
    else:
        store_sums(sums, values, values * tl.load(z + offset, inside, 0.0), task, tile, tasks, FILTERS)
        corner = tl.load(choice + at(window, task, tasks, FILTERS), whole[:, None], 0)
        chosen = corner[:, None, :] == tl.arange(0, 4)[None, :, None]
        picked = tl.sum(tl.where(chosen, tl.reshape(values, (BLOCK // 4, 4, FILTERS)), 0.0), 1)
    tl.store(pooled + at(window, task, tasks, FILTERS), picked, whole[:, None])


@triton.jit(do_not_specialize=["tiles", "pixels"])
def add_sums(
    sums: Pointer, first: Pointer, second: Pointer, tiles: Scalar, pixels: Scalar, FILTERS: tl.constexpr
) -> None:
    """The two totals or, given the number of pixels, the mean and the variance."""
    one, other = both_totals(sums, tiles, FILTERS)
    if pixels is not None:
        one /= pixels
        other = other / pixels - one * one
        other = tl.where(other < 0, 0.0, other)
    tl.store(first + tl.program_id(0) * FILTERS + tl.arange(0, FILTERS), one)
    tl.store(second + tl.program_id(0) * FILTERS + tl.arange(0, FILTERS), other)


@triton.jit(do_not_specialize=["images", "tasks"])
def unpool(
    pooled: Pointer, choice: Pointer, shift: Pointer, scale: Pointer, z: Pointer,
    other_scale: Pointer, other: Pointer, u: Pointer, images: Scalar, tasks: Scalar,
    SIDE: tl.constexpr, FILTERS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """u = shift + scale·z + any other_scale·other, plus `pooled` at the recorded corner of each window."""
    task, tile = task_and_tile(tasks)
    image, row, column = by_window(tile * BLOCK + tl.arange(0, BLOCK), SIDE)
    inside = ((image < images) & (row < SIDE) & (column < SIDE))[:, None]
    offset = at((image * SIDE + row) * SIDE + column, task, tasks, FILTERS)
    own = task * FILTERS + tl.arange(0, FILTERS)[None, :]
    values = tl.load(shift + own) + tl.load(scale + own) * tl.load(z + offset, inside)
    if other is not None:
        values += tl.load(other_scale + own) * tl.load(other + offset, inside)
    window, whole = pooled_pixel(image, row, column, images, SIDE)
    corner = tl.load(choice + at(window, task, tasks, FILTERS), whole[:, None], 0)
    spread = tl.load(pooled + at(window, task, tasks, FILTERS), whole[:, None], 0.0)
    tl.store(u + offset, values + tl.where(corner == (row % 2 * 2 + column % 2)[:, None], spread, 0.0), inside)

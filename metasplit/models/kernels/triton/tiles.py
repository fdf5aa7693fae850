"""What the kernels share: float32 products from narrow tensor-core ones, and the addressing of maps."""

from typing import TypeAlias

import triton
import triton.language as tl

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
EPSILON = tl.constexpr(1e-5)
LIFT = tl.constexpr(2048.0)  # keeps the small piece clear of float16's subnormal numbers
DEAD = tl.constexpr(4)  # in place of a window's winning corner, where the ReLU is off
Pointer: TypeAlias = tl.tensor
Tile: TypeAlias = tl.tensor
Scalar: TypeAlias = tl.tensor


@triton.jit
def narrow(x: Tile, PIECE: tl.constexpr) -> Tile:
    """The nearest "tf32", "fp16" or "bf16". The interpreter has no bfloat16, so there it stays in a float32."""
    if PIECE == "fp16":
        result = x.to(tl.float16)
    elif PIECE == "bf16" and not INTERPRETED:
        result = x.to(tl.bfloat16)
    else:
        DROPPED: tl.constexpr = 13 if PIECE == "tf32" else 16
        bits = (x.to(tl.int32, bitcast=True) + (1 << DROPPED - 1)) & -(1 << DROPPED)
        result = bits.to(tl.float32, bitcast=True)
    return result


@triton.jit
def pieces(x: Tile, PIECE: tl.constexpr) -> tuple[Tile, Tile]:
    """Two narrow numbers whose sum is x, to 22 bits, or 16 in "bf16". In "fp16" the second is LIFT times too large."""
    high = narrow(x, PIECE)
    rest = x - high.to(tl.float32)
    if PIECE == "fp16":
        rest *= LIFT
    return high, rest if PIECE == "tf32" else narrow(rest, PIECE)


@triton.jit
def at(pixel: Tile, task: Scalar, tasks: Scalar, FILTERS: tl.constexpr) -> Tile:
    """The offsets of these pixels' filters in a map, which may hold more than 2³¹ numbers."""
    return ((pixel.to(tl.int64) * tasks + task) * FILTERS)[:, None] + tl.arange(0, FILTERS)[None, :]


@triton.jit
def task_and_tile(tasks: Scalar) -> tuple[Scalar, Scalar]:
    """Neighbouring programs take the same pixels of different tasks, which are neighbours in memory."""
    return tl.program_id(0) % tasks, tl.program_id(0) // tasks


@triton.jit
def by_window(index: Tile, SIDE: tl.constexpr) -> tuple[Tile, Tile, Tile]:
    """Image, row and column of pixels that are counted 2×2 window by window. Odd sides get half-empty windows."""
    ACROSS: tl.constexpr = (SIDE + 1) // 2
    window, corner = index // 4, index % 4
    return window // (ACROSS * ACROSS), window // ACROSS % ACROSS * 2 + corner // 2, window % ACROSS * 2 + corner % 2


@triton.jit
def pooled_pixel(image: Tile, row: Tile, column: Tile, images: Scalar, SIDE: tl.constexpr) -> tuple[Tile, Tile]:
    """Where a pixel goes in the pooled map, and whether it does."""
    HALF: tl.constexpr = SIDE // 2
    return (image * HALF + row // 2) * HALF + column // 2, (image < images) & (row < 2 * HALF) & (column < 2 * HALF)


@triton.jit
def total(parts: Pointer, count: Scalar, stride: Scalar, WIDTH: tl.constexpr, ROWS: tl.constexpr) -> Tile:
    """The float64 sum of `count` partial sums of WIDTH numbers."""
    sums, first = tl.zeros((ROWS, WIDTH), tl.float64), 0
    while first < count:
        part = first + tl.arange(0, ROWS)[:, None]
        sums += tl.load(parts + part * stride + tl.arange(0, WIDTH)[None, :], part < count, 0.0).to(tl.float64)
        first += ROWS
    return tl.sum(sums, 0)

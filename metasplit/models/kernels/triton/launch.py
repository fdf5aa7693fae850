"""How each kernel is launched: its tile, its warps, and how a sum over pixels is divided among programs."""

import threading
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple

import triton.language as tl
from triton import cdiv

from metasplit.models.kernels.triton.tiles import INTERPRETED


class Tuning(NamedTuple):
    block: int | None = None
    warps: int = 4
    stages: int = 1


# For 32 filters, then for 64, and free of spills. All but the tangents' were timed on an H100.
TUNINGS = {
    "convolve": (Tuning(64, 4, 3), Tuning(128, 8, 3)),
    "convolve_and_pool": (Tuning(64, 4, 3), Tuning(64, 4, 4)),
    "filter_gradient_parts": (Tuning(16, 8),) * 2,
    "stem": (Tuning(64), Tuning(64, 8)),  # 4 warps are faster for 64 too, but spill at 8.0 with Triton 3.8
    "stem_gradient_parts": (Tuning(16, 2), Tuning(32)),
    "moment_parts": (Tuning(64),) * 2,
    "pool": (Tuning(128), Tuning(64)),
    "unpool": (Tuning(64), Tuning(32)),
    "normalise": (Tuning(64), Tuning(32)),
    "normalise_backward": (Tuning(128), Tuning(64)),
    "normalise_tangent": (Tuning(64), Tuning(32)),
    "normalise_backward_tangent": (Tuning(64), Tuning(32)),
    "squared_lengths": (Tuning(1024),) * 2,
    "descend": (Tuning(1024),) * 2,
    "add_sums": (Tuning(warps=8), Tuning(warps=8)),
    "statistics_backward": (Tuning(warps=8), Tuning(warps=8)),
    "statistics_tangent": (Tuning(warps=8), Tuning(warps=8)),
    "statistics_backward_tangent": (Tuning(warps=8), Tuning(warps=8)),
}

_one_at_a_time = threading.Lock()  # the interpreter keeps its state in globals


def _run(kernel: Any, grid: tuple[int, ...], arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
    with _one_at_a_time:
        kernel[grid](*arguments, **options)


launcher: ContextVar[Callable[..., None]] = ContextVar("launcher", default=_run)
"""Replaced in order to count or compile the launches without running them."""


def tuning(kernel: Any, filters: int) -> Tuning:
    return TUNINGS.get(kernel.__name__, (Tuning(), Tuning()))[filters > 32]


def tiles(kernel: Any, filters: int, items: int) -> int:
    return cdiv(items, tuning(kernel, filters).block)


def divide(kernel: Any, filters: int, items: int, most_parts: int) -> tuple[int, Any]:
    """The number of parts, and of blocks in each. It ignores the number of tasks, so the chunk changes no sum."""
    blocks = tiles(kernel, filters, items)
    steps = max(4, cdiv(blocks, most_parts))
    # With NumPy 2.4, Triton 3.6's interpreter cannot loop up to a plain argument.
    return cdiv(blocks, steps), tl.constexpr(steps) if INTERPRETED else steps


def launch(kernel: Any, filters: int, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
    block, warps, stages = tuning(kernel, filters)
    offered = {"FILTERS": filters, "BLOCK": block}
    constants = {name: value for name, value in offered.items() if name in kernel.arg_names} | constants
    options = {"num_warps": warps, "num_stages": stages}
    launcher.get()(kernel, grid, arguments, constants | options)

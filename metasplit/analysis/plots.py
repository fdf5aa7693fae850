"""Draws a grid, at the width of a paper's text."""

import io
import itertools
import textwrap
import warnings
from collections.abc import Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from metasplit.analysis.grids import LEAK, LEVEL, Cell, Grid

# First come Okabe and Ito's colours, which colour-blind readers can tell apart.
COLOURS: list[Any] = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#999999"]
COLOURS += [matplotlib.colormaps["tab20b"](5 * index % 20 + index // 4 % 5) for index in range(20)]
MARKERS = "osD^v<>PX*"
WIDTH = 5.5  # inches
STYLE: Any = {
    "font.size": 8,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "text.parse_math": False,  # a $ in a user's name is text
    "pdf.fonttype": 42,  # publishers refuse type 3
    "svg.hashsalt": "metasplit",
}


def render(grid: Grid, formats: Sequence[str]) -> dict[str, bytes]:
    """The same grid always gives the same bytes. A PNG holds its figures as text, so a copy can be checked."""
    files = {}
    metadata: Any = {"png": {"Description": grid.table().text()}, "pdf": {"CreationDate": None}, "svg": {"Date": None}}
    with matplotlib.rc_context(STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = draw(grid)
        for suffix in formats:
            buffer = io.BytesIO()
            figure.savefig(buffer, format=suffix, dpi=200, metadata=metadata[suffix])
            figure.set_layout_engine("none")  # laying out is most of the time, and once is enough
            files[suffix] = buffer.getvalue()
    return files


def draw(grid: Grid) -> Figure:
    leaky = {row for (row, _), cell in grid.cells.items() if cell.leaks}
    names = [row + f" {LEAK}" * (row in leaky) for row in grid.rows] if grid.axis else grid.columns
    tallest = max(_wrapped(row, 44).count("\n") + 1 for row in grid.rows)
    height = 3.0 if grid.axis else 1.0 + len(grid.rows) * max(0.3, 0.1 * len(names), 0.14 * tallest + 0.02)
    facts = (f"{label}: {text if len(text) < 120 else 'see the table'}." for label, text in grid.caption().items())
    hollow = ["Hollow: one seed."] * _has_hollow(grid)
    caption = _wrapped(" ".join([*facts, *hollow]), 105)
    across = max(1, min(len(names), 95 // (8 + max(map(len, names)))))
    names = [_wrapped(name, 85) for name in names]
    lines = sum(name.count("\n") + 1 for name in names) / across + caption.count("\n")
    figure = Figure(figsize=(WIDTH, height + 0.16 * lines), layout="constrained")
    axes = figure.subplots()
    styles = [
        {"color": c, "marker": m} for _, c, m in zip(names, *map(itertools.cycle, (COLOURS, MARKERS)), strict=False)
    ]
    handles = (_draw_lines if grid.axis else _draw_dots)(axes, grid, styles)
    figure.supxlabel(caption, fontsize=6.5, color="0.3")
    figure.legend(handles, names, loc="outside upper center", ncols=across, frameon=False)
    return figure


def _draw_lines(axes: Axes, grid: Grid, styles: list[dict[str, Any]]) -> list[Any]:
    handles: list[Any] = []
    for row, style in zip(grid.rows, styles, strict=True):
        x = [column for column in grid.columns if (row, column) in grid.cells]
        cells, shade = [grid.cells[row, at] for at in x or [LEVEL]], {"color": style["color"], "alpha": 0.15, "lw": 0}
        means, spreads = _arrays(cells)
        if not x:
            handles.append(axes.axhline(means[0], color=style["color"], linewidth=1, linestyle="--"))
            axes.axhspan(means[0] - spreads[0], means[0] + spreads[0], **shade)
        elif len(x) > 8:
            handles += axes.plot(x, means, color=style["color"])
            axes.fill_between(x, means - spreads, means + spreads, **shade)
        else:
            if grid.is_difference and grid.is_log:  # intervals at one budget would hide each other
                x = [at * _sideways(grid, row, at) for at in x]
            handles.append(axes.errorbar(x, means, spreads, capsize=2, elinewidth=0.8, markersize=4, **style))
            _mark_single_seeds(axes, grid, x, means, cells, style)
    axes.use_sticky_edges = False
    axes.margins(x=0.08)
    if grid.is_log and min(grid.columns) > 0:
        axes.set_xscale("log")
        axes.minorticks_off()
        if len(grid.columns) <= 8:
            axes.set_xticks(grid.columns)
        if len(grid.columns) == 1:  # or the points that were moved sideways would fill the axis, like a trend
            axes.set_xlim(grid.columns[0] / 1.2, grid.columns[0] * 1.2)
    axes.xaxis.set_major_formatter(lambda x, _: f"{x:,.6g}")
    if grid.is_difference:
        axes.axhline(0, color="black", linewidth=0.8)
        axes.set_ylim(np.array([-1.1, 1.1]) * max(map(abs, axes.get_ylim())))
        helps, hurts = (0.97, 0.03) if "%" in grid.quantity else (0.03, 0.97)
        for text, y in (("the split helps", helps), ("the split hurts", hurts)):
            axes.text(0.5, y, text, transform=axes.transAxes, ha="center", va="center", color="0.4", style="italic")
    axes.set(xlabel=grid.axis, ylabel=_wrapped(grid.quantity, 45))
    return handles


def _draw_dots(axes: Axes, grid: Grid, styles: list[dict[str, Any]]) -> list[Any]:
    rows, handles = grid.rows, []
    for number, (column, style) in enumerate(zip(grid.columns, styles, strict=True)):
        shift = 0.6 * ((number + 0.5) / len(styles) - 0.5)
        own = {y + shift: grid.cells[row, column] for y, row in enumerate(rows) if (row, column) in grid.cells}
        means, spreads = _arrays(list(own.values()))
        handles.append(axes.errorbar(means, list(own), xerr=spreads, capsize=2, lw=0.8, ls="none", ms=4, **style))
        _mark_single_seeds(axes, grid, means, list(own), list(own.values()), style)
        for point in [(cell.mean + (cell.spread or 0), y) for y, cell in own.items() if cell.leaks]:
            axes.annotate(LEAK, point, (3, 0), textcoords="offset points", va="center", annotation_clip=False)
    for y in range(0, len(rows), 2):
        axes.axhspan(y - 0.5, y + 0.5, color="0.96", linewidth=0, zorder=0)
    if grid.is_difference:
        axes.axvline(0, color="black", linewidth=0.8)
    axes.set_yticks(range(len(rows)), [_wrapped(row, 44) for row in rows])
    axes.tick_params(axis="y", length=0)
    axes.set(ylim=(len(rows) - 0.5, -0.5), xlabel=grid.quantity)
    return handles


def _sideways(grid: Grid, row: str, x: float) -> float:
    """A factor, for a logarithmic axis."""
    there = [one for one in grid.rows if (one, x) in grid.cells]
    return max(grid.columns[-1] / grid.columns[0], 2) ** (0.012 * (there.index(row) - (len(there) - 1) / 2))


def _has_hollow(grid: Grid) -> bool:
    return len({cell.seeds > 1 for cell in grid.cells.values()}) > 1


def _mark_single_seeds(axes: Axes, grid: Grid, x: Any, y: Any, cells: list[Cell], style: dict[str, Any]) -> None:
    if _has_hollow(grid):
        single = [cell.seeds == 1 for cell in cells]
        axes.plot(np.array(x)[single], np.array(y)[single], ls="none", ms=4, mfc="white", zorder=3, **style)


def _arrays(cells: list[Cell]) -> tuple[np.ndarray, np.ndarray]:
    return np.array([cell.mean for cell in cells]), np.array([cell.spread or 0.0 for cell in cells])


def _wrapped(text: str, width: int) -> str:
    printable = "".join(character if character.isprintable() else " " for character in text)
    return textwrap.fill(printable.replace(" - ", " − "), width, break_on_hyphens=False)

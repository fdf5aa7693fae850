"""Draws charts and grids, at the width of a paper's text."""

import io
import itertools
import textwrap
import warnings
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter

from metasplit.analysis.caveats import LEAK, kept_sentences, leak_sentences
from metasplit.analysis.curves import Chart
from metasplit.analysis.grids import Cell, Grid, intervals

# Okabe and Ito's colours, which colour-blind readers can tell apart. The three arms keep theirs in every plot.
ARMS = {"train-train": "#0072B2", "train-train-implicit": "#009E73", "train-val": "#D55E00"}
COLOURS = ("#CC79A7", "#E69F00", "#56B4E9", "#000000", "#999999")
MARKERS, DASHES = "osD^v<>PX*", ("-", "--", "-.", ":")
WIDTH = 5.5  # inches
ROW_NAME = 44  # characters a line
STYLE: Any = {
    "font.size": 8,
    "axes.titlesize": 8,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "text.parse_math": False,  # a $ in a user's name is text
    "pdf.fonttype": 42,  # publishers refuse type 3
    "svg.hashsalt": "metasplit",
}
UNDATED: dict[str, Any] = {"png": {}, "pdf": {"CreationDate": None}, "svg": {"Date": None}}


def render(content: Chart | Grid, formats: Sequence[str]) -> dict[str, bytes]:
    """The same content always gives the same bytes."""
    files = {}
    # A picture that was copied elsewhere can then be checked against its runs.
    metadata = UNDATED | ({"png": {"Description": content.table().markdown()}} if isinstance(content, Grid) else {})
    with matplotlib.rc_context(STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = draw(content)
        for suffix in formats:
            buffer = io.BytesIO()
            figure.savefig(buffer, format=suffix, dpi=200, metadata=metadata[suffix])
            figure.set_layout_engine("none")  # laying out is most of the time, and once is enough
            files[suffix] = buffer.getvalue()
    return files


def draw(content: Chart | Grid) -> Figure:
    if isinstance(content, Chart):
        drawn = [(name, list(points.values())) for name, points in content.curves.items()]
        drawn += [(name, [cell]) for name, cell in content.levels.items()]
        names = [str(name) + f" {LEAK}" * any(cell.leaks for cell in own) for name, own in drawn]
        cells, height = content.cells(), 3.0
    else:
        names, cells = content.columns, list(content.cells.values())
        tallest = max(len(_wrapped(row, ROW_NAME).splitlines()) for row in content.rows)
        height = 1.0 + len(content.rows) * max(0.3, 0.1 * len(names), 0.14 * tallest + 0.02)
    across = max(1, min(len(names), 95 // (8 + max(map(len, names)))))
    caveats = kept_sentences(["some runs"] * bool(content.kept))  # there is no room for the names
    caveats += leak_sentences(reason for cell in cells for reason in cell.leaks)
    title = [_wrapped(line, 85) for line in (content.subject, intervals(cells, "hollow is"), *caveats)]
    lines = sum(len(_wrapped(name, 85).splitlines()) for name in names) / across + "\n".join(title).count("\n") - 1
    figure = Figure(figsize=(WIDTH, height + 0.16 * lines), layout="constrained")
    axes = figure.subplots()
    handles = _draw_curves(axes, content) if isinstance(content, Chart) else _draw_grid(axes, content)
    figure.suptitle("\n".join(title), fontsize=8)
    figure.legend(
        handles, [_wrapped(name, 85) for name in names], loc="outside lower center", ncols=across, frameon=False
    )
    return figure


def _draw_curves(axes: Axes, chart: Chart) -> list[Any]:
    names, handles, broken = [*chart.curves, *chart.levels], [], itertools.cycle(DASHES[1:])
    mixed = any(cell.seeds > 1 for cell in chart.cells())
    for name, style in zip(names, _styles(name.method.split()[0] for name in names), strict=True):
        if name in chart.curves:
            x, cells = list(chart.curves[name]), list(chart.curves[name].values())
            means, spreads = _arrays(cells)
            as_bars = bool(chart.axis.keys) or len(x) == 1
            handles += axes.plot(x, means, markersize=4 if as_bars else 2.5, **style)
            if as_bars:
                axes.errorbar(x, means, spreads, fmt="none", capsize=2, linewidth=0.8, color=style["color"])
            else:
                axes.fill_between(x, means - spreads, means + spreads, color=style["color"], alpha=0.15, linewidth=0)
            _hollow(
                axes, [(at, cell.mean) for at, cell in zip(x, cells, strict=True) if mixed and cell.seeds == 1], style
            )
        else:
            level, colour = chart.levels[name], style["color"]
            low, high = level.mean - (level.spread or 0), level.mean + (level.spread or 0)
            marker = "o" if mixed and level.seeds == 1 else ""
            handles.append(
                axes.axhline(level.mean, color=colour, linewidth=1, linestyle=next(broken), marker=marker, mfc="white")
            )
            axes.axhspan(low, high, color=colour, alpha=0.12, linewidth=0)
    axes.use_sticky_edges = False
    if chart.axis.log and all(x > 0 for points in chart.curves.values() for x in points):
        axes.set_xscale("log")
        axes.xaxis.set_major_formatter("{x:g}")
        axes.xaxis.set_minor_formatter(NullFormatter())
        if len(values := sorted({x for points in chart.curves.values() for x in points})) <= 8:
            axes.set_xticks(values)
    axes.set(xlabel=chart.axis.label, ylabel=chart.quantity)
    return handles


def _draw_grid(axes: Axes, grid: Grid) -> list[Any]:
    rows, handles = grid.rows, []
    mixed = any(cell.seeds > 1 for cell in grid.cells.values())
    styles = _styles(column.rpartition(" - ")[2] for column in grid.columns)
    for number, (column, style) in enumerate(zip(grid.columns, styles, strict=True)):
        shift = 0.6 * ((number + 0.5) / len(grid.columns) - 0.5)
        own = {y + shift: grid.cells[row, column] for y, row in enumerate(rows) if (row, column) in grid.cells}
        means, spreads = _arrays(list(own.values()))
        style |= {"linestyle": "none", "markersize": 4}
        handles.append(axes.errorbar(means, list(own), xerr=spreads, capsize=2, linewidth=0.8, **style))
        _hollow(axes, [(cell.mean, y) for y, cell in own.items() if mixed and cell.seeds == 1], style)
        for point in [(cell.mean + (cell.spread or 0), y) for y, cell in own.items() if cell.leaks]:
            axes.annotate(LEAK, point, (3, 0), textcoords="offset points", va="center", annotation_clip=False)
    for y in range(0, len(rows), 2):
        axes.axhspan(y - 0.5, y + 0.5, color="0.96", linewidth=0, zorder=0)
    if grid.is_difference:
        axes.axvline(0, color="black", linewidth=0.8)
    axes.set_yticks(range(len(rows)), [_wrapped(row, ROW_NAME) for row in rows])
    axes.tick_params(axis="y", length=0)
    axes.set(ylim=(len(rows) - 0.5, -0.5), xlabel=grid.quantity)
    return handles


def _styles(methods: Iterable[str]) -> list[dict[str, Any]]:
    """A colour for each method, and other dashes for each of its further lines."""
    colours, spare, styles = dict(ARMS), itertools.cycle(COLOURS), []
    seen: Counter[str] = Counter()
    for method, marker in zip(methods, itertools.cycle(MARKERS)):
        colours[method] = colours.get(method) or next(spare)
        dashes = DASHES[seen[method] % len(DASHES)]
        styles.append({"color": colours[method], "marker": marker, "linestyle": dashes})
        seen[method] += 1
    return styles


def _hollow(axes: Axes, points: list[tuple[float, float]], style: dict[str, Any]) -> None:
    if points:
        x, y = zip(*points, strict=True)
        axes.plot(x, y, linestyle="none", marker=style["marker"], markersize=4, color=style["color"], mfc="w", zorder=3)


def _arrays(cells: list[Cell]) -> tuple[np.ndarray, np.ndarray]:
    return np.array([cell.mean for cell in cells]), np.array([cell.spread or 0.0 for cell in cells])


def _wrapped(text: str, width: int) -> str:
    printable = "".join(character if character.isprintable() else " " for character in text)
    return textwrap.fill(printable.replace(" - ", " − "), width, break_on_hyphens=False)

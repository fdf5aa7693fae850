"""A panel as a PNG and a CSV file. Each series has its own marker and dashes, so colour is never needed."""

import io
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import LogLocator

from metasplit.files import csv_text
from metasplit.outputs import write_output
from metasplit.theory.panels import Panel, WinnerMap

LEGEND = {"train-train": "train-train (method=train-train-implicit)"}  # method=train-train is the envelope
MARKERS = "os^Dvx+"
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#AA4499", "#000000", "#B07A00", "#666666")
DASHES = ((), (5, 2), (1, 1.5), (6, 2, 1, 2), (10, 3), (4, 1.5, 1, 1.5, 1, 1.5), (2.5, 4))


def write_panel(panel: Panel | WinnerMap, folder: Path) -> list[Path]:
    picture, table = folder / f"{panel.name}.png", folder / f"{panel.name}.csv"
    png, rows = io.BytesIO(), list(panel.rows())
    draw(panel).savefig(png, format="png", dpi=110)
    write_output(picture, png.getvalue())
    write_output(table, csv_text([rows[0], *([row.get(column) for column in rows[0]] for row in rows)]).encode())
    return [picture, table]


def draw(panel: Panel | WinnerMap) -> Figure:
    figure = Figure(figsize=(7, 5.4), layout="constrained")
    axes = figure.subplots()
    handles, key = _draw_curves(axes, panel) if isinstance(panel, Panel) else _draw_map(axes, panel)
    figure.suptitle(panel.title)
    axes.set_title(panel.setting, fontsize=9, wrap=True)
    figure.legend(
        handles=handles, loc="outside lower center", ncols=2, handlelength=5, fontsize=9, title=key, title_fontsize=8
    )
    return figure


def _draw_curves(axes: Axes, panel: Panel) -> tuple[list[Line2D], str]:
    handles = []
    for index, curve in enumerate(panel.curves):
        colour, line = COLOURS[index], (0, DASHES[index])
        if curve.theory is not None:
            axes.plot(panel.x, curve.theory, color=colour, linestyle=line, linewidth=1.2)
        if curve.mean is not None:
            # Hollow markers stay visible where two series coincide.
            axes.errorbar(panel.x, curve.mean, curve.interval, fmt=MARKERS[index], color=colour, mfc="none", lw=0.8)
        handle = Line2D([], [], color=colour, mfc="none", linewidth=1.2, label=LEGEND.get(curve.label, curve.label))
        handle.set_linestyle("none" if curve.theory is None else line)
        handle.set_marker("none" if curve.mean is None else MARKERS[index])
        handles.append(handle)
    axes.set(xlabel=panel.x_label, ylabel=panel.y_label)
    axes.set(**{f"{axis}scale": "log" for axis in panel.log_axes})
    low, high = axes.get_ylim()
    if "y" in panel.log_axes and high < 1000 * low:
        # Powers of ten alone would leave as few as two labels.
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axes.yaxis.set_major_formatter("{x:g}")
    axes.grid(alpha=0.25)
    return handles, "lines: theory; points: simulation, with 95% intervals"


def _draw_map(axes: Axes, panel: WinnerMap) -> tuple[list[Line2D], str]:
    winner, clear = panel.winners()
    noise, misspecification = np.meshgrid(panel.noise, panel.misspecification)
    handles = []
    for index, label in enumerate(panel.labels):
        won, marker, colour = winner == index, MARKERS[index], COLOURS[index]
        handles += axes.plot(noise[won & clear], misspecification[won & clear], marker, color=colour, ms=8, label=label)
        axes.plot(noise[won & ~clear], misspecification[won & ~clear], marker, color=colour, ms=8, mfc="none")
    axes.set(xlabel="label noise σ", ylabel="misspecification m", xscale="log", yscale="log")
    return handles, "least excess test loss; hollow: the lead is within its 95% interval"

"""Scores against the split ratio, λ, the pool of training tasks, and tasks seen."""

import io
import itertools
import math
import textwrap
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure

from metasplit.analysis.grouping import Row, Trial, comparable, differing_keys, group, tasks_seen
from metasplit.analysis.labels import IN_THE_NAME, arm, label, shown, title
from metasplit.files import write_atomically
from metasplit.intervals import half_width

MARKERS, DASHES = "osD^v<>P", ("-", "--", "-.", ":")
LEGEND_COLUMNS = 95


class Axis(NamedTuple):
    label: str
    keys: tuple[str, ...]
    value: Callable[[dict], float | None]
    log: bool
    split: str


AXES = {
    "split_ratio": Axis("split ratio n1/n", ("n1", "n2"), lambda s: s["n1"] / (s["n1"] + s["n2"]), False, "test"),
    # λ is tuned, so its curve shows validation: nobody should pick it from test scores.
    "lam": Axis("λ", ("lam",), lambda s: s["lam"], True, "val"),
    "train_tasks": Axis(
        "distinct training tasks",
        ("train_tasks",),
        lambda s: min(s["train_tasks"] or math.inf, tasks_seen(s)),
        True,
        "test",
    ),
}


class Curve(NamedTuple):
    settings: dict
    x: list[float]
    y: list[float]
    spread: list[float]


def write_plots(groups: list[list[Row]], folder: Path) -> list[Path]:
    written = []
    for number, rows in enumerate(groups, 1):
        trained = [row for row in rows if row.fixed["steps"]]
        charts = {name: (axis, list(_sweeps(trained, axis))) for name, axis in AXES.items()}
        charts["tasks_seen"] = (
            Axis("training tasks seen", (), lambda _: None, False, "val"),
            [_history(row.chosen) for row in trained],
        )
        for name, (axis, curves) in charts.items():
            if curves:
                written.append(folder / f"table{number}_{name}.png")
                write_atomically(written[-1], _draw(rows, axis, curves))
    return written


def _sweeps(rows: list[Row], axis: Axis) -> Iterator[Curve]:
    """A curve for each set of trials that differ along this axis alone."""
    pairs = (
        [(t, t.settings) for row in rows for t in row.trials]
        if axis.split == "val"
        else [(row.chosen, row.fixed) for row in rows]
    )
    for members in group(pairs, lambda pair: {key: value for key, value in pair[1].items() if key not in axis.keys}):
        scored = [
            (axis.value(trial.settings) or 0.0, score) for trial, _ in members if (score := trial.estimate(axis.split))
        ]
        points = sorted((x, score.mean, score.over_episodes or 0.0) for x, score in scored)
        if len({x for x, _, _ in points}) > 1:
            yield Curve(
                {
                    key: "n" + key[1] if key in axis.keys and key in IN_THE_NAME else value
                    for key, value in members[0][1].items()
                },
                *map(list, zip(*points, strict=True)),
            )


def _history(trial: Trial) -> Curve:
    metric, unit = ("accuracy", 100) if "way" in trial.settings else ("loss", 1)
    histories = [run.results["val_history"] for run in trial.runs.values()]
    values = unit * np.array([[entry[metric] for entry in history] for history in histories])
    tasks = [entry["step"] * trial.settings["meta_batch"] for entry in histories[0]]
    return Curve(trial.settings, tasks, values.mean(0).tolist(), [half_width(column) or 0.0 for column in values.T])


def legend(settings: list[dict], hidden: tuple[str, ...]) -> tuple[str, list[str]]:
    """A heading with the values that most curves share, and each curve's name with its other values."""
    keys = [key for key in differing_keys(settings) if key not in (*IN_THE_NAME, *hidden)]
    pairs = [[f"{key}={shown(one[key])}" for key in keys if key in one] for one in settings]
    usual = [pair for pair, count in Counter(itertools.chain(*pairs)).items() if count > len(settings) / 2]
    # Only a key that every curve has can be left unsaid.
    usual = [pair for pair in usual if all(pair.partition("=")[0] in one for one in settings)]
    names = [[arm(one), *(pair for pair in own if pair not in usual)] for one, own in zip(settings, pairs, strict=True)]
    return _wrapped(["unless shown:", *usual] if usual else []), [_wrapped(name) for name in names]


def reference_levels(rows: list[Row], axis: Axis) -> Iterator[tuple[str, float]]:
    """The untrained network and, beside the split ratios, the methods without a split."""
    for row in rows:
        if arm(row.fixed) == "untrained":
            name = "untrained"
        elif axis is AXES["split_ratio"] and _whole_and_comparable_with_a_split(row, rows):
            name = _wrapped([label(row, rows)])
        else:
            continue
        if score := row.chosen.estimate(axis.split):
            yield name, score.mean


def _whole_and_comparable_with_a_split(row: Row, rows: list[Row]) -> bool:
    split = (other for other in rows if other.fixed["method.split"] != "whole")
    return row.fixed["method.split"] == "whole" and any(comparable(row, other) for other in split)


def _wrapped(words: list[str]) -> str:
    return textwrap.fill(" ".join(words), LEGEND_COLUMNS, break_on_hyphens=False).replace("$", r"\$")


def _draw(rows: list[Row], axis: Axis, curves: list[Curve]) -> bytes:
    heading, labels = legend([curve.settings for curve in curves], axis.keys)
    levels = list(reference_levels(rows, axis))
    lines = sum(len(text.splitlines()) for text in (heading, *labels)) + len(levels)
    figure = Figure(figsize=(7, 4.2 + 0.2 * lines), layout="constrained")
    axes = figure.subplots()
    for curve, name, marker, dashes in zip(
        curves, labels, itertools.cycle(MARKERS), itertools.cycle(DASHES), strict=False
    ):
        spread = curve.spread if any(curve.spread) else None
        axes.errorbar(curve.x, curve.y, spread, marker=marker, linestyle=dashes, capsize=3, label=name)
    for (name, level), dashes in zip(levels, itertools.cycle(DASHES), strict=False):
        axes.axhline(level, color="grey", linewidth=1, linestyle=dashes, label=name)
    if axis.log and all(x > 0 for curve in curves for x in curve.x):
        axes.set_xscale("log")
    metric = "accuracy (%)" if "way" in rows[0].fixed else "loss"
    axes.set(xlabel=axis.label, ylabel=f"{'validation' if axis.split == 'val' else 'test'} {metric}")
    bars = f"\nbars: 95% interval over {'episodes' if axis.keys else 'seeds'}" * any(any(c.spread) for c in curves)
    axes.set_title(title(rows).partition(";")[0] + bars, fontsize=10)
    figure.legend(
        loc="outside lower center", fontsize=8, title=heading, title_fontsize=8, alignment="left", frameon=False
    )
    content = io.BytesIO()
    figure.savefig(content, format="png", dpi=110)
    return content.getvalue()

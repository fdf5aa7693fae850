"""Scores against the split ratio, λ, the pool of training tasks, and tasks seen."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from metasplit.analysis.caveats import who_kept_the_start
from metasplit.analysis.comparisons import conditions, has_split
from metasplit.analysis.grids import Cell, Grid, score_cell
from metasplit.analysis.grouping import Keys, Row, Trial, differing_keys, group, tasks_seen
from metasplit.analysis.labels import Name, batch_norm, data_name, metric, short_name, task, telling_keys
from metasplit.analysis.scorings import TRANSDUCTIVE
from metasplit.analysis.tables import shown
from metasplit.config.automatic import AUTO, DERIVED, inner_loop_for
from metasplit.intervals import half_width

MOST_CURVES = 10


class Axis(NamedTuple):
    label: str
    keys: tuple[str, ...]
    value: Callable[[Keys], float]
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
    "tasks_seen": Axis("training tasks seen", (), tasks_seen, False, "val"),
}
AXES |= {f"{name}_transductive": AXES[name]._replace(split=TRANSDUCTIVE) for name in ("split_ratio", "train_tasks")}


class Curve(NamedTuple):
    settings: Keys
    points: dict[float, Cell]
    merit: float
    trials: list[Trial]
    held: tuple[str, ...] = ()
    """Its settings in which the trials that it leaves out differ."""


@dataclass(frozen=True)
class Chart:
    axis: Axis
    quantity: str
    subject: str
    curves: dict[Name, dict[float, Cell]]
    levels: dict[Name, Cell]
    """What the curves are to be compared with."""
    kept: tuple[str, ...]

    def cells(self) -> list[Cell]:
        return [*(cell for points in self.curves.values() for cell in points.values()), *self.levels.values()]

    def grid(self) -> Grid:
        values = sorted({x for points in self.curves.values() for x in points})
        cells = {(shown(x), str(name)): own[x] for x in values for name, own in self.curves.items() if x in own}
        return Grid(self.quantity, self.subject, self.axis.keys[0], cells, list(map(str, self.curves)), "", self.kept)


def charts(rows: list[Row]) -> Iterator[tuple[str, Chart]]:
    trained, first = [row for row in rows if row.fixed["steps"]], rows[0].fixed
    for name, axis in AXES.items():
        curves = list(_sweeps(trained, axis)) if axis.keys else [_history(row) for row in trained]
        if not curves:
            continue
        levels = [(row, cell) for row in _comparators(rows, axis) if (cell := score_cell(row.chosen, axis.split))]
        subject = _subject(rows[0], axis.split)
        if max(len(curves), len(levels)) > MOST_CURVES:
            subject += f"; the {MOST_CURVES} best on validation"
            curves = sorted(curves, key=lambda curve: -curve.merit)[:MOST_CURVES]
            levels = sorted(levels, key=lambda level: -level[0].chosen.merit())[:MOST_CURVES]
        keys = telling_keys([[curve.settings for curve in curves] + [row.fixed for row, _ in levels]])
        named = {_name(curve, keys): curve.points for curve in curves}
        quantity = f"{'validation' if axis.split == 'val' else 'test'} {metric(first)}"
        beside = {short_name(row.fixed, keys): cell for row, cell in levels}
        behind = [(_point(curve, keys, axis, trial), trial) for curve in curves for trial in curve.trials]
        behind += [(str(short_name(row.fixed, keys)), row.chosen) for row, _ in levels]
        # A curve over training shows every step, whichever was kept.
        yield name, Chart(axis, quantity, subject, named, beside, who_kept_the_start(behind) if axis.keys else ())


def _subject(row: Row, score: str) -> str:
    run = row.fixed
    if "way" not in run:
        return f"{data_name(row)}, {task(run)}"
    way = run["eval.val_way"] if score == "val" and run["eval.val_way"] else run["way"]
    return f"{data_name(row)}, {task(run | {'way': way})}, {batch_norm(run, score)}"


def _point(curve: Curve, keys: list[str], axis: Axis, trial: Trial) -> str:
    return str(_name(curve, keys)) + (f" at {shown(axis.value(trial.settings))}" if axis.keys else "")


def _name(curve: Curve, keys: list[str]) -> Name:
    method, details = short_name(curve.settings, keys)
    return Name(method, details + curve.held)


def _sweeps(rows: list[Row], axis: Axis) -> Iterator[Curve]:
    """A curve for each set of rows that differ along this axis alone."""
    for same in group(rows, lambda row: _others(row.fixed, axis)):
        shared = _others(same[0].fixed, axis)
        if axis.split == "val":  # of the trials that differ in this alone, the set that validation prefers
            trials = [trial for row in same for trial in row.trials]
            # A run stores numbers, so each setting that can follow λ may have been held, or left to follow.
            varied = [key for key in differing_keys([trial.settings for trial in trials]) if key in DERIVED]
            choices = (keys for count in range(len(varied) + 1) for keys in itertools.combinations(varied, count))
            curves = [curve for following in choices for curve in _held_curves(shared, trials, axis, following)]
        else:
            curves = list(_curve(shared, [row.chosen for row in same], axis))
        if curves:
            yield max(curves, key=lambda curve: (curve.merit, len(curve.points)))


def _held_curves(shared: Keys, trials: list[Trial], axis: Axis, following: tuple[str, ...]) -> Iterator[Curve]:
    """One for each set of trials that agree in all else, where the keys `following` count as `auto` if they fit it."""

    def held(trial: Trial) -> Keys:
        run, length = trial.settings, trial.settings.get("model.feature_length")
        automatic = inner_loop_for(run["lam"], length, run["train_way"]) if length and "train_way" in run else {}
        return _others(run, axis) | {key: AUTO for key in following if run.get(key) == automatic.get(key, ...)}

    candidates = group(trials, held)
    varied = differing_keys([held(own[0]) for own in candidates])
    for own in candidates:
        yield from _curve(shared, own, axis, tuple(f"{key}={shown(held(own[0]).get(key))}" for key in varied))


def _curve(shared: Keys, trials: list[Trial], axis: Axis, held: tuple[str, ...] = ()) -> Iterator[Curve]:
    """Yields it only if it has several points."""
    points = {axis.value(trial.settings): cell for trial in trials if (cell := score_cell(trial, axis.split))}
    if len(points) > 1:
        yield Curve(shared, dict(sorted(points.items())), max(map(Trial.merit, trials)), trials, held)


def _others(settings: Keys, axis: Axis) -> Keys:
    return {key: value for key, value in settings.items() if key not in axis.keys}


def _history(row: Row) -> Curve:
    trial = row.chosen
    mean, ci95, unit = ("accuracy", "ci95", 100) if "way" in row.fixed else ("loss", "loss_ci95", 1)
    seeds = [{entry["step"]: entry for entry in run.results["val_history"]} for run in trial.runs.values()]
    points = {}
    for step in sorted(set(seeds[0]).intersection(*seeds)):
        values, own = unit * np.array([seed[step][mean] for seed in seeds]), seeds[0][step].get(ci95)
        spread = half_width(values) if len(seeds) > 1 else own and unit * own
        points[step * row.fixed["meta_batch"]] = Cell(float(values.mean()), spread, len(seeds), trial.leaks("val"))
    return Curve(row.fixed, points, trial.merit(), [trial])


def _comparators(rows: list[Row], axis: Axis) -> list[Row]:
    """The networks that saw no episode and, beside the split ratios, the methods without a split at the same budget."""
    beside = [row for row in rows if row.fixed["steps"] and axis.keys == AXES["split_ratio"].keys]
    whole = [
        row for same in group(beside, conditions) if any(map(has_split, same)) for row in same if not has_split(row)
    ]
    return [row for row in rows if not row.fixed["steps"]] + whole

"""Scores against the split ratio, λ, the task pool and the tasks seen, and the split's effect against the budget."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from metasplit.analysis.comparisons import Comparison, conditions, paired
from metasplit.analysis.grids import LEVEL, Cell, Grid, caveats, difference_cell, kept_the_start, score_cell
from metasplit.analysis.names import (
    Naming,
    as_scored,
    described,
    metric,
    names_of,
    other_differences,
    phrases,
    task_facts,
    task_name,
    telling_keys,
    word,
)
from metasplit.analysis.rows import PROTOCOL, Row, Trial, differing_keys, group, without
from metasplit.analysis.runs import TRANSDUCTIVE, Keys
from metasplit.analysis.summaries import batch_norm, protocol_facts
from metasplit.config.automatic import AUTO, DERIVED, inner_loop_for
from metasplit.config.identity import before_the_test
from metasplit.intervals import half_width

MOST_CURVES = 10
OF_THE_SPLIT = ("method.name", "method.split", "method.rule", "n1", "n2", "cv.")


class Axis(NamedTuple):
    label: str
    keys: tuple[str, ...]
    value: Callable[[Keys], float]
    score: str
    is_log: bool = True


def _distinct_tasks(run: Keys) -> float:
    return min(run["train_tasks"] or math.inf, run["steps"] * run["meta_batch"])


AXES = {
    "split_ratio": Axis("split ratio", ("n1", "n2", "split"), lambda s: s["n1"] / (s["n1"] + s["n2"]), "test", False),
    "task_pool": Axis("distinct training tasks", ("train_tasks",), _distinct_tasks, "test"),
    "lam": Axis("λ", ("lam",), lambda s: s["lam"], "val"),  # it is tuned, so nobody should pick it by the test
    "learning_curves": Axis("training tasks seen", (), lambda s: 0, "val", False),
}
AXES |= {f"{name}_transductive": AXES[name]._replace(score=TRANSDUCTIVE) for name in ("split_ratio", "task_pool")}


class Curve(NamedTuple):
    settings: Keys
    points: dict[float | str, Cell]
    trials: list[Trial]
    held: tuple[str, ...] = ()
    """Its settings in which the trials that it leaves out differ."""

    @property
    def merit(self) -> tuple[float, int]:
        return max(trial.merit() for trial in self.trials), len(self.points)


def charts(rows: list[Row], naming: Naming) -> Iterator[tuple[str, Grid]]:
    """For rows with one protocol."""
    trained, run = [row for row in rows if row.tasks], rows[0].fixed
    for name, axis in AXES.items():
        if not (curves := list(_sweeps(trained, axis) if axis.keys else map(_history, trained))):
            continue
        levels = _levels(rows, _best(curves), axis)
        is_val, has_many = axis.score == "val", max(len(curves), len(levels)) > MOST_CURVES
        curves, levels = _best(curves), _best(levels)
        facts = task_facts(run, axis.score) | {"Lines": f"the {MOST_CURVES} best on validation" * has_many}
        (names,) = names_of([[curve.settings for curve in curves + levels]])
        texts = naming.distinct([own + curve.held for own, curve in zip(names, curves + levels, strict=True)])
        lines = dict(zip(texts, curves + levels, strict=True))
        facts |= _training_facts(rows, curves + levels, axis)
        if axis.keys:  # a learning curve shows every step, whichever was kept
            facts |= kept_the_start((text, trial) for text, curve in lines.items() for trial in curve.trials)
        points = {(text, x): cell for text, curve in lines.items() for x, cell in curve.points.items()}
        quantity = f"{'validation' if is_val else 'test'} {metric(rows[0])}"
        facts = protocol_facts(rows[0], axis.score, naming) | facts
        yield name, Grid(quantity, points, facts, axis=axis.label, is_log=axis.is_log)


def _best(curves: list[Curve]) -> list[Curve]:
    return sorted(curves, key=lambda c: c.merit, reverse=True)[:MOST_CURVES] if len(curves) > MOST_CURVES else curves


def _levels(rows: list[Row], curves: list[Curve], axis: Axis) -> list[Curve]:
    """The networks that saw no task and, for the ratios, the unsplit rows under the conditions of a curve."""
    drawn = [conditions(row) for row in rows if any(row.chosen in curve.trials for curve in curves)]
    unsplit = [row for row in rows if "split" in axis.keys and not row.has_split and conditions(row) in drawn]
    return [
        Curve(described(row), {LEVEL: cell}, [row.chosen])
        for row in [row for row in rows if not row.tasks] + unsplit
        if (cell := score_cell(row.chosen, axis.score, with_episodes=bool(axis.keys)))  # a history keeps none
    ]


def _training_facts(rows: list[Row], lines: list[Curve], axis: Axis) -> dict[str, str]:
    """What the lines share, and what differs although neither their names nor the axis show it."""
    trials = [trial for line in lines for trial in line.trials]
    drawn = [replace(row, chosen=trial) for row in rows for trial in row.trials if trial in trials]
    budgets = {row.tasks for row in drawn if row.tasks}
    named = telling_keys([[line.settings for line in lines]], ("method", "model"))
    return {
        "Training tasks": f"{max(budgets):,}" * (len(budgets) == 1 and bool(axis.keys)),
        "Head": "ridge" * all(row.fixed.get("inner.optimizer") == "ridge" for row in drawn),
        "Also differing": ", ".join(dict.fromkeys(map(word, other_differences([drawn], (*named, *axis.keys))))),
    }


def split_effects(rows: list[Row], unsplit: str, score: str, naming: Naming) -> Iterator[Grid]:
    """train-val less the method `unsplit` against the budget, wherever they differ in nothing else but their tuning.

    For the score "val", it is against the tasks seen so far, in each line's longest runs. Runs that differ only in
    their test then share a line.
    """
    effects = [
        effect
        for same in group((row for row in rows if row.tasks), _around_the_split)
        for first, second in itertools.product(same, same)
        if (first.fixed["method.name"], second.fixed["method.name"]) == ("train-val", unsplit)
        if first.has_split and not second.has_split and (effect := paired(first, second, score))
    ]
    for own in group(effects, lambda one: metric(one.first)):  # accuracies and losses cannot share an axis
        lines = group(own, lambda one: [sorted(_beside_the_budget(row, score).items()) for row in one[:2]])
        if score == "val":
            lines = [[max(line, key=lambda one: (one.first.tasks, one.seeds))] for line in lines]
        settings = [_line_settings(*line[0][:2], score, naming) for line in lines]
        varied = [key for key in ("data", "task", "model", "eval.batch_norm") if key in differing_keys(settings)]
        keys = varied + telling_keys([settings], varied)
        first, model = own[0].first, settings[0]["model"]
        texts = naming.distinct([tuple(phrases(one, keys) or [one["task"]]) for one in settings])
        cells: dict[tuple[str, int], Cell] = {}
        named: dict[Row, str] = {}
        for text, line in zip(texts, lines, strict=True):
            if score == "val":
                cells |= {(text, tasks): cell for tasks, cell in _paired_history(line[0]).items()}
            else:
                cells |= {(text, one.first.tasks): difference_cell(one) for one in line}
            named |= {r: f"{naming(r.name[0])}, {text}, {r.tasks:,} tasks" for one in line for r in one[:2]}
        is_ridge = all("ridge" in (row.fixed.get("inner.optimizer"),) for row in named)
        facts = {"Data": naming(settings[0]["data"]), "Model": naming(model, *["ridge head"] * is_ridge)}
        facts |= {"Task": settings[0]["task"], "Batch norm": batch_norm(first, score) * ("way" in first.fixed)}
        labels = {"data": "Data", "task": "Task", "model": "Model", "eval.batch_norm": "Batch norm"}
        facts = without(facts, tuple(labels[key] for key in varied))
        sets = [*(one[:2] for line in lines for one in line), *([one.first for one in line] for line in lines)]
        differing = other_differences(sets, ["steps"])
        differing += other_differences([[line[0].first for line in lines]], (*keys, *PROTOCOL, "steps", "train_shot"))
        split, axis = ("validation", "training tasks seen") if score == "val" else ("test", "training tasks")
        quantity = f"{split} {metric(first)}: {naming('train-val')} - {naming(unsplit)}"
        facts |= caveats(named, differing)
        if score != "val":
            yield Grid(quantity, cells, facts, True, axis, True)
        elif len(cells) > len(lines):  # a curve shows every step, whichever was kept
            yield Grid(quantity, cells, without(facts, tuple(kept_the_start([]))), True, axis, False)


def _paired_history(effect: Comparison) -> dict[int, Cell]:
    """With the interval over seeds, since a history keeps no single episodes."""
    mean, unit = ("accuracy", 100) if "way" in effect.first.fixed else ("loss", 1)
    seeds = sorted(effect.first.chosen.runs.keys() & effect.second.chosen.runs.keys())
    histories = [
        {entry["step"]: unit * entry[mean] for entry in row.chosen.runs[seed].results["val_history"]}
        for row in effect[:2]
        for seed in seeds
    ]
    cells = {}
    for step in sorted(set(histories[0]).intersection(*histories) - {0}):
        first, second = np.array([history[step] for history in histories]).reshape(2, -1)
        cell = Cell(float((first - second).mean()), half_width(first - second), len(seeds), effect.leaks)
        cells[step * effect.first.fixed["meta_batch"]] = cell
    return cells


def _around_the_split(row: Row) -> Keys:
    """Two feature lengths are tuning, as two λ are. A fixed length against a free one is another network."""
    free = (*OF_THE_SPLIT, "cg.", "eval.val_episodes", "eval.val_batches")
    return without(row.fixed, free) | {"model.feature_length": bool(row.fixed["model.feature_length"])}


def _beside_the_budget(row: Row, score: str) -> Keys:
    return without(before_the_test(row.fixed) if score == "val" else row.fixed, ("steps",))


def _line_settings(first: Row, second: Row, score: str, naming: Naming) -> Keys:
    apart = [key for key in differing_keys([first.fixed, second.fixed]) if not key.startswith(OF_THE_SPLIT)]
    settings = as_scored(described(first), score)
    own = {"data": naming.data_of(first), "task": task_name(settings), "eval.batch_norm": batch_norm(first, score)}
    against = {"against": f"against {' and '.join(phrases(second.fixed, apart))}"} if apart else {}
    return without(settings, ("steps", "tasks")) | own | against


def _sweeps(rows: list[Row], axis: Axis) -> Iterator[Curve]:
    """A curve for each set of rows that differ along this axis alone."""
    used = [row for row in rows if axis.keys[0] in row.chosen.settings and (row.has_split or "split" not in axis.keys)]
    for same in group(used, lambda row: without(described(row), axis.keys)):
        sets = _sets_over_lam(same) if axis.score == "val" else [([row.chosen for row in same], ())]
        curves = []
        for trials, held in sets:
            points = {axis.value(trial.settings): cell for trial in trials if (cell := score_cell(trial, axis.score))}
            curves.append(Curve(without(described(same[0]), axis.keys), dict(sorted(points.items())), trials, held))
        if curves := [curve for curve in curves if len(curve.points) > 1]:
            yield max(curves, key=lambda curve: curve.merit)


def _sets_over_lam(rows: list[Row]) -> Iterator[tuple[list[Trial], tuple[str, ...]]]:
    """Trials that differ in λ alone. A run stores numbers, so a setting that can follow λ may have been held or not."""
    trials = [trial for row in rows for trial in row.trials]
    varied = [key for key in differing_keys([trial.settings for trial in trials]) if key in DERIVED]
    for following in (keys for count in range(len(varied) + 1) for keys in itertools.combinations(varied, count)):
        held = {trial: _beside_lam(trial.settings, following) for trial in trials}
        for same in group(trials, held.get):
            yield same, tuple(phrases(held[same[0]], differing_keys(list(held.values()))))


def _beside_lam(run: Keys, following: tuple[str, ...]) -> Keys:
    length = run["model.feature_length"]
    automatic = inner_loop_for(run["lam"], length, run["train_way"]) if length and "train_way" in run else {}
    return without(run, ("lam",)) | {key: AUTO for key in following if run.get(key) == automatic.get(key, ...)}


def _history(row: Row) -> Curve:
    mean, ci95, unit = ("accuracy", "ci95", 100) if "way" in row.fixed else ("loss", "loss_ci95", 1)
    seeds = [{entry["step"]: entry for entry in run.results["val_history"]} for run in row.chosen.runs.values()]
    points: dict[float | str, Cell] = {}
    for step in sorted(set(seeds[0]).intersection(*seeds)):
        values, own = unit * np.array([seed[step][mean] for seed in seeds]), seeds[0][step].get(ci95)
        spread = half_width(values) if len(seeds) > 1 else own and unit * own
        points[step * row.fixed["meta_batch"]] = Cell(float(values.mean()), spread, len(seeds), row.chosen.leaks("val"))
    return Curve(described(row), points, [row.chosen])

"""Runs with equal settings are the seeds of a trial, and validation chooses among the trials of a row."""

import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from metasplit.analysis.runs import OPTIONAL, FinishedRun, Keys, Score, ScoreKey
from metasplit.errors import MetasplitError
from metasplit.intervals import Estimate, estimate, half_width

T = TypeVar("T")

TASK = ("way", "shot", "data.n", "eval.val_way")
DATA = ("data.name", "data.fingerprint", "left_out.val", "left_out.test")
# Scores that differ in these measure different things, so they are never compared.
PROTOCOL = (*DATA, *TASK, "eval.batch_norm", "eval.seed", "eval.queries", "eval.test_queries", "eval.episodes")
TUNABLE = (
    *("lam", "inner.", "outer.", "cg.", "eval.inner_", "eval.every"),
    *("method.args.", "pretrain.lr", "pretrain.batch", "pretrain.weight_decay"),
)
ENOUGH_SEEDS = 3


@dataclass(frozen=True, eq=False)
class Trial:
    settings: Keys
    runs: dict[int, FinishedRun]
    """By seed."""
    duplicates: list[FinishedRun]

    @property
    def first(self) -> FinishedRun:
        return next(iter(self.runs.values()))

    def seeds(self, key: ScoreKey) -> list[int]:
        return sorted(seed for seed, run in self.runs.items() if key in run.scores)

    def scores(self, key: ScoreKey, seeds: Iterable[int] = ()) -> list[Score]:
        """Of these seeds, or of all that have this score."""
        return [self.runs[seed].scores[key] for seed in seeds or self.seeds(key)]

    def leaks(self, key: ScoreKey) -> tuple[str, ...]:
        return tuple(dict.fromkeys(reason for score in self.scores(key) for reason in score.leaks))

    def estimate(self, key: ScoreKey) -> Estimate | None:
        if not (scores := self.scores(key)):
            return None
        if (episodes := episodes_of(scores)) is not None:
            return estimate(episodes)
        # The spread of a mean over seeds is at most the mean of their spreads.
        means, spreads = np.array([score.mean for score in scores]), [s.ci95 for s in scores if s.ci95 is not None]
        over_episodes, over_seeds = statistics.fmean(spreads) if spreads else None, half_width(means)
        both = None if over_episodes is None or over_seeds is None else math.hypot(over_episodes, over_seeds)
        return Estimate(float(means.mean()), over_episodes, over_seeds, both)

    def merit(self, seeds: Iterable[int] = ()) -> float:
        """The mean validation score, with a sign that makes higher better."""
        mean = statistics.fmean(score.mean for score in self.scores("val", seeds))
        return mean if "way" in self.settings else -mean


@dataclass(eq=False)
class Row:
    chosen: Trial
    trials: list[Trial]
    fixed: Keys
    """The settings that are not tuned, and so the same in all its trials."""
    name: tuple[str, ...] = ()
    """The method, the model and what else tells it from the other rows, before any renaming."""

    @property
    def tasks(self) -> int:
        return self.fixed["steps"] * self.fixed["meta_batch"]

    @property
    def has_split(self) -> bool:
        return bool(self.tasks) and self.fixed["method.split"] != "whole"


def rows_by_protocol(runs: Sequence[FinishedRun], by: Collection[str] = ()) -> list[list[Row]]:
    """The keys in `by` get rows of their own instead of being tuned."""

    def fixed(trial: Trial) -> Keys:
        ridge = ("inner.optimizer", "ridge")  # which makes another method, and is no setting to tune
        return dict(i for i in trial.settings.items() if i[0] in by or not i[0].startswith(TUNABLE) or i == ridge)

    trials = [_trial(same) for same in group(runs, _settings)]
    rows = [Row(_best_on_validation(same), same, fixed(same[0])) for same in group(trials, fixed)]
    protocols = group(rows, lambda row: [row.fixed.get(key) for key in PROTOCOL])
    return [sorted(own, key=_reading_order) for own in protocols]


def candidates(trials: list[Trial]) -> tuple[list[Trial], list[int]]:
    """The trials that validation chooses among, and the seeds that they share.

    A trial with few seeds stays out. It could otherwise win by luck, or narrow the choice to its own seeds.
    """
    needed = min(ENOUGH_SEEDS, max(len(trial.runs) for trial in trials))
    enough = [trial for trial in trials if len(trial.runs) >= needed]
    return enough, sorted(set.intersection(*(set(trial.runs) for trial in enough)))


def episodes_of(scores: Sequence[Score]) -> np.ndarray | None:
    """(seeds, episodes), if every run has kept them."""
    kept = [score.episodes for score in scores if score.episodes is not None]
    return np.stack(kept) if len(kept) == len(scores) else None


def differing_keys(settings: Sequence[Keys]) -> list[str]:
    """The keys with more than one value among the runs that use them."""

    def values(key: str) -> set[str]:
        is_optional = key.startswith((*OPTIONAL, "pretrain.")) and key != "pretrain.epochs"
        usual = "sgd" if key == "inner.optimizer" else None
        return {repr(one.get(key, usual)) for one in settings if key in one or not is_optional}

    return [key for key in dict.fromkeys(key for one in settings for key in one) if len(values(key)) > 1]


def without(settings: Keys, prefixes: tuple[str, ...]) -> Keys:
    return {key: value for key, value in settings.items() if not key.startswith(prefixes)}


def group(items: Iterable[T], key: Callable[[T], Any]) -> list[list[T]]:
    groups = defaultdict(list)
    for item in items:
        value = key(item)
        groups[repr(sorted(value.items()) if isinstance(value, dict) else value)].append(item)
    return list(groups.values())


def _settings(run: FinishedRun) -> Keys:
    return {key: value for key, value in run.identity.items() if key not in ("seed", "eval.test")}


def _trial(same: list[FinishedRun]) -> Trial:
    def completeness(run: FinishedRun) -> tuple[bool, bool, bool, int]:
        return "test" in run.scores, run.scores["val"].episodes is not None, "probes" in run.results, len(run.scores)

    # A seed that is there twice counts once. No score takes part in that choice.
    runs = {run.identity["seed"]: run for run in sorted(same, key=completeness)}
    trial = Trial(_settings(same[0]), runs, [run for run in same if runs[run.identity["seed"]] is not run])
    if any(len({score.fingerprint for score in trial.scores(split)}) > 1 for split in ("val", "test")):
        raise MetasplitError(f"The seeds of {same[0].path} were scored on different episodes. Report on them apart.")
    return trial


def _best_on_validation(trials: list[Trial]) -> Trial:
    enough, shared = candidates(trials)
    # A tie goes to the trial that has been tested.
    return max(enough, key=lambda trial: (trial.merit(shared), len(trial.seeds("test"))))


def _reading_order(row: Row) -> tuple[Any, ...]:
    numbers = [value for _, value in sorted(row.fixed.items()) if isinstance(value, int | float)]
    return row.tasks, row.fixed["method.name"], row.fixed["train_tasks"] or np.inf, row.fixed["n1"], numbers

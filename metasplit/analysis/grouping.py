"""Runs become trials (one setting, several seeds), trials compete on validation for a row, and rows form tables."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from metasplit.analysis.runs import FinishedRun, Score
from metasplit.analysis.scorings import LEFT_OUT, ScoreKey
from metasplit.errors import MetasplitError
from metasplit.intervals import Estimate, estimate, half_width

T = TypeVar("T")
Keys = dict[str, Any]

# Scores that differ in these measure different things, so they never share a table.
PROTOCOL = (
    *("data.name", "data.fingerprint", "data.n", "way", "shot"),
    *("eval.batch_norm", "eval.seed", "eval.queries", "eval.episodes", "eval.val_way"),
    *("eval.test_queries", LEFT_OUT),
)
TUNABLE = (
    *("lam", "inner.", "outer.", "cg.", "eval.inner_steps", "eval.every"),
    *("method.args.", "pretrain.lr", "pretrain.batch", "pretrain.weight_decay"),
)
IMPLIED_BY_NAME = (
    "method.split",
    "method.rule",
    "method.adapt",
    "method.source",
    "method.reaches",
    "method.behaviour",
    "method.revision",
)
REPLICATE = ("seed", "eval.test")
ENOUGH_SEEDS = 3


@dataclass(frozen=True)
class Trial:
    settings: Keys
    runs: dict[int, FinishedRun]
    """By seed."""

    @property
    def results(self) -> dict[str, Any]:
        return next(iter(self.runs.values())).results

    def seeds(self, key: ScoreKey) -> list[int]:
        return sorted(seed for seed, run in self.runs.items() if key in run.scores)

    def scores(self, key: ScoreKey, seeds: Iterable[int]) -> list[Score]:
        return [self.runs[seed].scores[key] for seed in seeds]

    def leaks(self, key: ScoreKey) -> tuple[str, ...]:
        """Why the weights of any seed may have seen the classes of this score."""
        return tuple(dict.fromkeys(reason for score in self.scores(key, self.seeds(key)) for reason in score.leaks))

    def estimate(self, key: ScoreKey) -> Estimate | None:
        scores = self.scores(key, self.seeds(key))
        if not scores:
            return None
        if (episodes := episodes_of(scores)) is not None:
            return estimate(episodes)
        # The spread of a mean over seeds is at most the mean of their spreads.
        means, spreads = np.array([score.mean for score in scores]), [s.ci95 for s in scores if s.ci95 is not None]
        return Estimate(float(means.mean()), statistics.fmean(spreads) if spreads else None, half_width(means), None)

    def merit(self, seeds: Iterable[int] = ()) -> float:
        """The mean validation score on these seeds, or on all. Higher is better."""
        mean = statistics.fmean(score.mean for score in self.scores("val", seeds or self.runs))
        return -mean if self.results["val"]["accuracy"] is None else mean


@dataclass(frozen=True, eq=False)
class Row:
    chosen: Trial
    trials: list[Trial]
    fixed: Keys
    """The settings that its trials share by construction."""


def episodes_of(scores: Sequence[Score]) -> np.ndarray | None:
    """(seeds, episodes), if every run has kept them."""
    kept = [score.episodes for score in scores if score.episodes is not None]
    return np.stack(kept) if len(kept) == len(scores) else None


def tabulate(runs: Sequence[FinishedRun], by: Collection[str] = ()) -> list[list[Row]]:
    """One list of rows for each protocol. The keys in `by` get rows of their own instead of being tuned."""
    tables = []
    for same_protocol in group(runs, protocol_of):
        trials = [_trial(replicates) for replicates in group(same_protocol, trial_key)]
        rows = [
            Row(_best_on_validation(rivals), rivals, _fixed(rivals[0], by))
            for rivals in group(trials, lambda t: _fixed(t, by))
        ]
        tables.append(sorted(rows, key=_reading_order))
    return tables


def protocol_of(run: FinishedRun) -> tuple[Any, ...]:
    return tuple(run.identity.get(key) for key in PROTOCOL)


def tasks_seen(settings: Keys) -> int:
    return settings["steps"] * settings["meta_batch"]


def contest(trials: list[Trial]) -> tuple[list[Trial], list[int]]:
    """The trials that compete, and the seeds that they share.

    A trial with few seeds stays out. It could otherwise win by luck, or narrow the choice to its own seeds.
    """
    needed = min(ENOUGH_SEEDS, max(len(trial.runs) for trial in trials))
    rivals = [trial for trial in trials if len(trial.runs) >= needed]
    return rivals, sorted(set.intersection(*(set(trial.runs) for trial in rivals)))


def differing_keys(settings: Sequence[Keys]) -> list[str]:
    """The keys with more than one value, other than those that a method's name implies or that it does not use."""

    def varies(key: str, among: Sequence[Keys]) -> bool:
        return len({repr(one.get(key)) for one in among if key in one or not key.startswith(("cg.", "cv."))}) > 1

    methods = group(settings, lambda one: one["method.name"])
    return [
        key
        for key in dict.fromkeys(key for one in settings for key in one)
        if any(varies(key, among) for among in (methods if key in IMPLIED_BY_NAME else [list(settings)]))
    ]


def group(items: Iterable[T], key: Callable[[T], Any]) -> list[list[T]]:
    groups = defaultdict(list)
    for item in items:
        value = key(item)
        groups[repr(sorted(value.items()) if isinstance(value, dict) else value)].append(item)
    return list(groups.values())


def trial_key(run: FinishedRun) -> Keys:
    return {key: value for key, value in run.identity.items() if key not in REPLICATE}


def _trial(replicates: list[FinishedRun]) -> Trial:
    # A copied folder, or a seed run with and without its test, counts once. No score takes part in that choice.
    runs = {run.identity["seed"]: run for run in sorted(replicates, key=_completeness)}
    episodes = {
        split: {run.results[split]["fingerprint"] for run in runs.values() if run.results[split]}
        for split in ("val", "test")
    }
    if any(len(found) > 1 for found in episodes.values()):
        raise MetasplitError(
            f"The seeds of {replicates[0].path.name} were scored on different episodes. Report on them apart."
        )
    return Trial(trial_key(replicates[0]), runs)


def _completeness(run: FinishedRun) -> tuple[bool, bool, int]:
    return "test" in run.scores, run.scores["val"].episodes is not None, len(run.scores)


def _fixed(trial: Trial, by: Collection[str]) -> Keys:
    """The ridge head makes another method, and is not a setting to tune."""
    return {
        key: value
        for key, value in trial.settings.items()
        if key in by or not key.startswith(TUNABLE) or (key, value) == ("inner.optimizer", "ridge")
    }


def _best_on_validation(trials: list[Trial]) -> Trial:
    rivals, shared = contest(trials)
    # A tie goes to the trial that has been scored.
    return max(rivals, key=lambda trial: (trial.merit(shared), len(trial.seeds("test"))))


def _reading_order(row: Row) -> tuple[Any, ...]:
    numbers = [row.fixed["n1"]] + [value for _, value in sorted(row.fixed.items()) if isinstance(value, int | float)]
    return tasks_seen(row.fixed), row.fixed["method.name"], numbers

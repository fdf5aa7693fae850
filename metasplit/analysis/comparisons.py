"""Which rows are compared, and their paired differences."""

import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from metasplit.analysis.grouping import TUNABLE, Keys, Row, differing_keys, episodes_of, group, tasks_seen
from metasplit.analysis.scorings import ScoreKey
from metasplit.intervals import Estimate, estimate, half_width

# What a method brings with it.
ARM = ("method.", "n1", "n2", "cv.", "train_shot", "train_queries", "inner.optimizer", "model.feature_length")
# Rows may differ in these and still be compared, if they saw as many tasks.
SCHEDULE = ("steps", "meta_batch", "eval.val_episodes", "eval.val_batches")
PRETRAINING = "pretrain."
ALL_PAIRS_UP_TO = 16


class Comparison(NamedTuple):
    first: Row
    second: Row
    difference: Estimate
    """first − second on the same episodes, paired by seed and, where the runs kept them, by episode."""
    seeds: int
    key: ScoreKey

    @property
    def rows(self) -> tuple[Row, Row]:
        return self.first, self.second

    @property
    def leaks(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(reason for row in self.rows for reason in row.chosen.leaks(self.key)))

    @property
    def verdict(self) -> str:
        if not (is_clear := self.difference.excludes_zero):
            return "none from one seed" if is_clear is None else "within the interval"
        winner = "first" if (self.difference.mean > 0) == ("way" in self.first.fixed) else "second"
        return f"{winner} is better" + " on these episodes" * (self.difference.over_both is None)

    def as_an_effect(self) -> "Comparison":
        """With the split, or else with more pre-training, first."""
        first, second = ((has_split(row), row.fixed.get("pretrain.epochs", 0)) for row in (self.first, self.second))
        if first >= second:
            return self
        opposite = self.difference._replace(mean=-self.difference.mean)
        return self._replace(first=self.second, second=self.first, difference=opposite)


def compare(rows: list[Row]) -> list[Comparison]:
    """On each test score of the runs, and on each that `evaluate` added."""
    keys = dict.fromkeys(key for row in rows for run in row.chosen.runs.values() for key in run.scores if key != "val")
    return [one for key in keys for one in _compare_on(rows, key)]


def _compare_on(rows: list[Row], key: ScoreKey) -> list[Comparison]:
    """Among many peers, each meets only the best on validation, since all pairs would be too many to read."""
    place = {row: index for index, row in enumerate(rows)}
    pairs: set[tuple[int, ...]] = set()
    for peers in peer_groups(rows, key):
        best = max(peers, key=lambda row: row.chosen.merit())
        met = itertools.combinations(peers, 2) if len(peers) <= ALL_PAIRS_UP_TO else ((best, row) for row in peers)
        pairs |= {tuple(sorted((place[one], place[other]))) for one, other in met if one is not other}
    return [paired for first, second in sorted(pairs) if (paired := _paired(rows[first], rows[second], key))]


def peer_groups(rows: list[Row], score: ScoreKey = "test") -> Iterator[list[Row]]:
    """Rows that may differ only in their method, in one setting of `by`, or in their pre-training."""
    scored = [row for row in rows if row.fixed["steps"] and row.chosen.seeds(score)]
    apart = sorted({key for row in scored for key in row.fixed if key.startswith(TUNABLE)})
    for free in [(*ARM, "cg."), (PRETRAINING,), *((key,) for key in apart)]:
        yield from group(scored, functools.partial(conditions, free=free))


def conditions(row: Row, free: tuple[str, ...] = (*ARM, "cg.")) -> Keys:
    """The budget, and the settings that are not `free` to differ."""
    fixed = {key: value for key, value in row.fixed.items() if not key.startswith(free) and key not in SCHEDULE}
    return fixed | {"tasks": tasks_seen(row.fixed)}


def has_split(row: Row) -> bool:
    return row.fixed["method.split"] != "whole"


def shared_seeds(first: Row, second: Row, key: ScoreKey) -> set[int]:
    return set(first.chosen.seeds(key)) & set(second.chosen.seeds(key))


def _paired(first: Row, second: Row, key: ScoreKey) -> Comparison | None:
    seeds = sorted(shared_seeds(first, second, key))
    if not seeds or not _are_comparable(first, second):
        return None
    ours, theirs = (row.chosen.scores(key, seeds) for row in (first, second))
    if ours[0].fingerprint != theirs[0].fingerprint:
        return None
    if (episodes := episodes_of(ours + theirs)) is not None:
        difference = estimate(episodes[: len(seeds)] - episodes[len(seeds) :])
    else:
        means = np.array([one.mean - other.mean for one, other in zip(ours, theirs, strict=True)])
        difference = Estimate(float(means.mean()), None, half_width(means), None)
    return Comparison(first, second, difference, len(seeds), key)


def _are_comparable(first: Row, second: Row) -> bool:
    differing = [key for key in differing_keys([first.fixed, second.fixed]) if key not in SCHEDULE]
    one_setting = len(differing) == 1 and differing[0].startswith(TUNABLE) and first.fixed.keys() == second.fixed.keys()
    return one_setting or any(all(key.startswith(free) for key in differing) for free in (ARM, PRETRAINING))

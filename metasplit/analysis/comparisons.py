"""Which rows are compared, and their paired differences."""

import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from metasplit.analysis.grouping import TUNABLE, Keys, Row, differing_keys, episodes_of, group, tasks_seen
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
    """first − second on the test episodes, paired by seed and, where the runs kept them, by episode."""
    seeds: int

    @property
    def rows(self) -> tuple[Row, Row]:
        return self.first, self.second

    @property
    def is_clear(self) -> bool | None:
        """Whether its widest interval excludes zero. None with one seed, which cannot show how training varies."""
        mean, _, over_seeds, over_both = self.difference
        return abs(mean) > over_seeds if over_both is None and over_seeds is not None else self.difference.excludes_zero

    @property
    def verdict(self) -> str:
        if not self.is_clear:
            return "none from one seed" if self.is_clear is None else "within the interval"
        winner = "first" if (self.difference.mean > 0) == ("way" in self.first.fixed) else "second"
        return f"{winner} is better" + " on these episodes" * (self.difference.over_both is None)

    def as_an_effect(self) -> "Comparison":
        """With the split, or else with more pre-training, first."""
        first, second = ((has_split(row), row.fixed.get("pretrain.epochs", 0)) for row in (self.first, self.second))
        if first >= second:
            return self
        return Comparison(self.second, self.first, self.difference._replace(mean=-self.difference.mean), self.seeds)


def compare(rows: list[Row]) -> list[Comparison]:
    """Among many peers, each meets only the best on validation, since all pairs would be too many to read."""
    place = {row: index for index, row in enumerate(rows)}
    pairs: set[tuple[int, ...]] = set()
    for peers in peer_groups(rows):
        best = max(peers, key=lambda row: row.chosen.merit())
        met = itertools.combinations(peers, 2) if len(peers) <= ALL_PAIRS_UP_TO else ((best, row) for row in peers)
        pairs |= {tuple(sorted((place[one], place[other]))) for one, other in met if one is not other}
    return [paired for first, second in sorted(pairs) if (paired := _paired(rows[first], rows[second]))]


def peer_groups(rows: list[Row]) -> Iterator[list[Row]]:
    """Rows that may differ only in their method, in one setting of `by`, or in their pre-training."""
    scored = [row for row in rows if row.fixed["steps"] and row.chosen.seeds("test")]
    apart = sorted({key for row in scored for key in row.fixed if key.startswith(TUNABLE)})
    for free in [(*ARM, "cg."), (PRETRAINING,), *((key,) for key in apart)]:
        yield from group(scored, functools.partial(conditions, free=free))


def conditions(row: Row, free: tuple[str, ...] = (*ARM, "cg.")) -> Keys:
    """The budget, and the settings that are not `free` to differ."""
    fixed = {key: value for key, value in row.fixed.items() if not key.startswith(free) and key not in SCHEDULE}
    return fixed | {"tasks": tasks_seen(row.fixed)}


def has_split(row: Row) -> bool:
    return row.fixed["method.split"] != "whole"


def shared_seeds(first: Row, second: Row) -> set[int]:
    return set(first.chosen.seeds("test")) & set(second.chosen.seeds("test"))


def _paired(first: Row, second: Row) -> Comparison | None:
    seeds = sorted(shared_seeds(first, second))
    if not seeds or not _are_comparable(first, second):
        return None
    if len({row.chosen.runs[seeds[0]].results["test"]["fingerprint"] for row in (first, second)}) > 1:
        return None
    ours, theirs = (row.chosen.scores("test", seeds) for row in (first, second))
    if (episodes := episodes_of(ours + theirs)) is not None:
        return Comparison(first, second, estimate(episodes[: len(seeds)] - episodes[len(seeds) :]), len(seeds))
    means = np.array([one.mean - other.mean for one, other in zip(ours, theirs, strict=True)])
    return Comparison(first, second, Estimate(float(means.mean()), None, half_width(means), None), len(seeds))


def _are_comparable(first: Row, second: Row) -> bool:
    differing = [key for key in differing_keys([first.fixed, second.fixed]) if key not in SCHEDULE]
    one_setting = len(differing) == 1 and differing[0].startswith(TUNABLE) and first.fixed.keys() == second.fixed.keys()
    return one_setting or any(all(key.startswith(free) for key in differing) for free in (ARM, PRETRAINING))

"""Which rows are compared, and their paired differences."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from metasplit.analysis.rows import TUNABLE, Row, differing_keys, episodes_of, group, without
from metasplit.analysis.runs import Keys, ScoreKey
from metasplit.intervals import Estimate, estimate, half_width

# What a method brings with it.
METHOD = ("method.", "n1", "n2", "cv.", "train_shot", "train_queries", "inner.optimizer", "model.feature_length")
# Rows may differ in these and still be compared, if they saw as many tasks.
SCHEDULE = ("steps", "meta_batch", "eval.val_episodes", "eval.val_batches")
ALL_PAIRS_UP_TO = 16


class Comparison(NamedTuple):
    first: Row
    second: Row
    key: ScoreKey
    difference: Estimate
    """first − second on the same episodes, paired by seed and, where the runs kept them, by episode."""
    seeds: int

    @property
    def leaks(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(self.first.chosen.leaks(self.key) + self.second.chosen.leaks(self.key)))

    @property
    def verdict(self) -> str:
        if not (is_clear := self.difference.excludes_zero):
            return "none from one seed" if is_clear is None else "within the interval"
        better = "first" if (self.difference.mean > 0) == ("way" in self.first.fixed) else "second"
        return f"{better} is better" + " on these episodes" * (self.difference.over_both is None)


def compare(rows: list[Row], references: Sequence[Row] | None = None) -> list[Comparison]:
    """On each test score of rows with one protocol, and on each score that `evaluate` added."""
    keys = dict.fromkeys(key for row in rows for run in row.chosen.runs.values() for key in run.scores if key != "val")
    return [
        comparison
        for key in keys
        for pair in (_matched_pairs(rows, key) if references is None else _with_references(rows, references))
        if (comparison := paired(*pair, key))
    ]


def paired(first: Row, second: Row, key: ScoreKey) -> Comparison | None:
    if not (seeds := sorted(set(first.chosen.seeds(key)) & set(second.chosen.seeds(key)))):
        return None
    ours, theirs = (row.chosen.scores(key, seeds) for row in (first, second))
    if ours[0].fingerprint != theirs[0].fingerprint:
        return None
    if (episodes := episodes_of(ours + theirs)) is not None:
        difference = estimate(episodes[: len(seeds)] - episodes[len(seeds) :])
    else:
        means = np.array([one.mean - other.mean for one, other in zip(ours, theirs, strict=True)])
        difference = Estimate(float(means.mean()), None, half_width(means), None)
    return Comparison(first, second, key, difference, len(seeds))


def peer_groups(rows: list[Row], score: ScoreKey = "test") -> Iterator[list[Row]]:
    """Rows that may differ only in their method, in their pre-training, or in one setting of `by`."""
    scored = [row for row in rows if row.tasks and row.chosen.seeds(score)]
    apart = sorted({key for row in scored for key in row.fixed if key.startswith(TUNABLE)})
    for free in [(*METHOD, "cg."), ("pretrain.",), *((key,) for key in apart)]:
        yield from group(scored, functools.partial(conditions, free=free))


def conditions(row: Row, free: tuple[str, ...] = (*METHOD, "cg.")) -> Keys:
    """The budget, and the settings that are not `free` to differ."""
    return without(row.fixed, free + SCHEDULE) | {"tasks": row.tasks}


def _with_references(rows: list[Row], references: Sequence[Row]) -> Iterator[tuple[Row, Row]]:
    """Of several references, a row meets those whose names it shares, but for the method and its split."""
    for row, reference in itertools.product(rows, references):
        setting = {part for part in reference.name[1:] if not part.startswith("split ")}
        if row not in references and (len(references) == 1 or setting <= set(row.name)):
            yield row, reference


def _matched_pairs(rows: list[Row], key: ScoreKey) -> list[tuple[Row, Row]]:
    """With the split, or else more pre-training, first. Among many peers, each meets only the best on validation."""
    place = {row: (not row.has_split, -row.fixed.get("pretrain.epochs", 0), index) for index, row in enumerate(rows)}
    pairs = set()
    for peers in peer_groups(rows, key):
        best = max(peers, key=lambda row: row.chosen.merit())
        met = itertools.combinations(peers, 2) if len(peers) <= ALL_PAIRS_UP_TO else ((best, row) for row in peers)
        pairs |= {(a, b) if place[a] < place[b] else (b, a) for a, b in met if a is not b and _are_matched(a, b)}
    return sorted(pairs, key=lambda pair: (pair[0].tasks, place[pair[0]], place[pair[1]]))


def _are_matched(first: Row, second: Row) -> bool:
    differing = [key for key in differing_keys([first.fixed, second.fixed]) if key not in SCHEDULE]
    one_setting = len(differing) == 1 and differing[0].startswith(TUNABLE) and first.fixed.keys() == second.fixed.keys()
    return one_setting or any(all(key.startswith(free) for key in differing) for free in (METHOD, "pretrain."))

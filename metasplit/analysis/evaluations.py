"""The scores that `evaluate` added to the runs of a report."""

from collections.abc import Iterator
from typing import NamedTuple

from metasplit.analysis.grouping import Row
from metasplit.analysis.scorings import TESTS, ScoreKey, Scoring, scoring_of


class FurtherScore(NamedTuple):
    row: Row
    key: ScoreKey
    scoring: Scoring


def further_scores(rows: list[Row]) -> Iterator[FurtherScore]:
    """Of the trials that validation chose, so that no trial is picked by one of these scores."""
    for row in rows:
        found = dict.fromkeys(scoring for run in row.chosen.runs.values() for scoring in run.evaluations)
        for scoring in sorted(found, key=lambda one: (one.data, one.split, one.way or 0, one.shot or 0, one[4:])):
            yield FurtherScore(row, scoring, scoring)


def with_own_tests(same: list[FurtherScore]) -> Iterator[FurtherScore]:
    """Adds each run's own test score where it has the protocol of these, so that a table has all its tasks."""
    yield from same
    for row in dict.fromkeys(one.row for one in same if not one.scoring.changes and one.scoring.way):
        for name in filter(row.chosen.seeds, TESTS):
            results = row.chosen.runs[row.chosen.seeds(name)[0]].results
            own = scoring_of(results, name, results)
            is_new = all(one.scoring[:-1] != own[:-1] for one in same if one.row is row)
            if is_new and own.protocol() == same[0].scoring.protocol():
                yield FurtherScore(row, name, own)

"""What a report's tables leave out, or should be read with."""

from collections.abc import Iterator, Sequence

from metasplit.analysis.grouping import Row, comparable, contest, difference
from metasplit.analysis.labels import label, title
from metasplit.analysis.runs import FinishedRun


def notes(groups: list[list[Row]], runs: Sequence[FinishedRun]) -> Iterator[str]:
    yield from _missing(groups)
    for rows in groups:
        for row in rows:
            for kind, remark in _remarks(row, rows):
                yield f"{kind}: {label(row, rows)} in [{title(rows)}]: {remark}"
    for run in runs:
        yield from (f"warning: {run.path.name}: {warning}" for warning in run.results.get("warnings", []))


def _remarks(row: Row, rows: list[Row]) -> Iterator[tuple[str, str]]:
    if len({frozenset(trial.runs) for trial in row.trials}) > 1:
        rivals, shared = contest(row.trials)
        seeds = f"seed={','.join(map(str, shared))}" if shared else "seeds that they do not share"
        yield "uneven seeds", f"{len(rivals)} of {len(row.trials)} trials had enough seeds to compete, on {seeds}"
    if not row.chosen.seeds("test") and any(trial.seeds("test") for trial in row.trials):
        yield "not scored", "validation chose a trial without a test score. Train it with eval.test=true"
    if hidden := sum(len(run.evaluations) for t in row.trials if t is not row.chosen for run in t.runs.values()):
        yield "not shown", f"{hidden} scores from evaluate are of trials that validation did not choose. See `by`"
    if _trained_and_scored(row) and _pairs_with_no_other(row, rows):
        yield "not compared", "no other row shares a seed, its number of tasks and its other settings"
    if len({run.results["precision"] for run in row.chosen.runs.values()}) > 1:
        yield "warning", "its seeds ran in different precisions"


def _trained_and_scored(row: Row) -> bool:
    return bool(row.fixed["steps"] and row.chosen.seeds("test"))


def _pairs_with_no_other(row: Row, rows: list[Row]) -> bool:
    others = [other for other in rows if other is not row and _trained_and_scored(other)]
    paired = any(comparable(row, other) and difference(row.chosen, other.chosen) for other in others)
    return bool(others) and not paired


def _missing(groups: list[list[Row]]) -> Iterator[str]:
    """Cells that the other runs suggest should exist."""
    methods = {row.fixed["method.name"] for rows in groups for row in rows if row.fixed["steps"]}
    for rows in groups:
        trained, where = [row for row in rows if row.fixed["steps"]], title(rows)
        for method in sorted(methods - {row.fixed["method.name"] for row in trained}):
            yield f"missing: {method} in [{where}]"
        seeds = {seed for row in trained for seed in row.chosen.runs}
        for row in trained:
            if absent := sorted(seeds - set(row.chosen.runs)):
                yield f"missing: seed={','.join(map(str, absent))} of {label(row, rows)} in [{where}]"

"""What a report's tables leave out, or should be read with."""

from collections.abc import Iterator
from typing import Any

from metasplit.analysis.caveats import kept_the_start
from metasplit.analysis.comparisons import ALL_PAIRS_UP_TO, peer_groups
from metasplit.analysis.grouping import Row, contest
from metasplit.analysis.labels import labels, title
from metasplit.analysis.scorings import LEFT_OUT
from metasplit.analysis.studies import Group, Study

LISTED_CLASSES = 10


def notes(study: Study) -> Iterator[str]:
    methods = {row.fixed["method.name"] for group in study.groups for row in group.rows if row.fixed["steps"]}
    for group in study.groups:
        where = ": ".join(filter(None, [study.name, title(group.rows)]))
        yield from (f"missing: {cell} in [{where}]" for cell in _missing(group.rows, methods))
        alone = _compared_with_none(group)
        for row, label in labels(group.rows).items():
            yield from (f"{kind}: {label} in [{where}]: {remark}" for kind, remark in _remarks(row, row in alone))
        if any(len(peers) > ALL_PAIRS_UP_TO for peers in peer_groups(group.rows)):
            yield f"many rows: over {ALL_PAIRS_UP_TO} in [{where}] are compared only with their best on validation"
    runs = [run for group in study.groups for row in group.rows for trial in row.trials for run in trial.runs.values()]
    if bare := sum(run.scores["val"].episodes is None for run in runs):
        yield (
            f"no episodes.json: {bare} runs{f' in {study.name}' * bool(study.name)} are paired by seed alone. Their "
            "interval over episodes is the mean of each seed's own, which errs on the wide side"
        )
    for run in runs:
        yield from (f"warning: {run.path.name}: {warning}" for warning in run.results["warnings"])
        yield from _left_out(run.path.name, run.results)
        for evaluation in run.evaluations.values():
            yield from _left_out(f"an evaluation of {run.path.name}", evaluation)


def _left_out(who: str, record: dict[str, Any]) -> Iterator[str]:
    for split, names in (record.get(LEFT_OUT) or {}).items():
        if names:
            listed = ", ".join(names[:LISTED_CLASSES]) + ", ..." * (len(names) > LISTED_CLASSES)
            yield f"left out: {who}: the weights had seen {len(names)} of the {split} classes ({listed})"


def _remarks(row: Row, is_alone: bool) -> Iterator[tuple[str, str]]:
    if len({frozenset(trial.runs) for trial in row.trials}) > 1:
        rivals, shared = contest(row.trials)
        seeds = f"seed={','.join(map(str, shared))}" if shared else "seeds that they do not share"
        yield "uneven seeds", f"{len(rivals)} of {len(row.trials)} trials had enough seeds to compete, on {seeds}"
    if not row.chosen.seeds("test") and any(trial.seeds("test") for trial in row.trials):
        yield "not scored", "validation chose a trial without a test score. Train it with eval.test=true"
    if hidden := sum(len(run.evaluations) for t in row.trials if t is not row.chosen for run in t.runs.values()):
        yield "not shown", f"{hidden} scores from evaluate are of trials that validation did not choose. See `by`"
    if count := kept_the_start(row.trials):
        yield "step 0", f"validation kept the weights from before the first episode in {count}"
    if is_alone:
        yield "not compared", "no other row shares a seed, its number of tasks and its other settings"
    if len({run.results["precision"] for run in row.chosen.runs.values()}) > 1:
        yield "warning", "its seeds ran in different precisions"


def _compared_with_none(group: Group) -> set[Row]:
    methods = (row for row in group.rows if row.fixed["steps"] or row.fixed["method.name"] == "baseline")
    scored = {row for row in methods if row.chosen.seeds("test")}
    return scored - {row for one in group.compared_on("test") for row in one.rows} if len(scored) > 1 else set()


def _missing(rows: list[Row], methods: set[str]) -> Iterator[str]:
    """Cells that the other runs suggest should exist."""
    trained = {row: label for row, label in labels(rows).items() if row.fixed["steps"]}
    yield from sorted(methods - {row.fixed["method.name"] for row in trained})
    seeds = {seed for row in trained for seed in row.chosen.runs}
    for row, label in trained.items():
        if absent := sorted(seeds - set(row.chosen.runs)):
            yield f"seed={','.join(map(str, absent))} of {label}"

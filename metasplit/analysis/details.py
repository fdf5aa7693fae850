"""The wide tables, with every setting and interval, and their records for CSV."""

import statistics
from collections.abc import Iterator
from typing import Any

from metasplit.analysis.evaluations import FurtherScore, further_scores
from metasplit.analysis.grouping import PROTOCOL, Row, differing_keys
from metasplit.analysis.labels import IN_THE_NAME, arm, labels, shown, title
from metasplit.analysis.published import published
from metasplit.analysis.studies import Group
from metasplit.analysis.tables import Table
from metasplit.intervals import Estimate

DIAGNOSTICS = {  # key: column
    "stationarity": "stationarity",
    "distance_from_first_order": "from first order",
    "effective_rank": "rank",
}
LEGEND = (
    "± are 95% Student-t intervals, over episodes and over seeds. Where a row had several trials, validation chose "
    "the one shown. A difference is paired by episode and seed, and gets a verdict when its interval over episodes "
    "and seeds together (over both) excludes zero."
)


def detailed_tables(group: Group) -> Iterator[Table]:
    yield _score_table(group.rows)
    if group.comparisons:
        yield _difference_table(group)
    if further := list(further_scores(group.rows)):
        yield _further_table(group.rows, further)


def score_records(group: Group) -> Iterator[dict[str, Any]]:
    for row in group.rows:
        trial = row.chosen
        record = {"method": arm(row.fixed), "trials": len(row.trials), "seeds": len(trial.seeds("test") or trial.runs)}
        for split in ("val", "test"):
            value = trial.estimate(split) or (None,) * 4
            record |= dict(zip((split, f"{split}_ci95_episodes", f"{split}_ci95_seeds"), value[:3], strict=True))
        yield record | _diagnostics(row) | {"published": published(trial.results)} | trial.settings


def difference_records(group: Group) -> Iterator[dict[str, Any]]:
    label = labels(group.rows)
    for one in group.comparisons:
        names = {"first": label[one.first], "second": label[one.second], "seeds": one.seeds}
        protocol = {key: one.first.fixed.get(key) for key in PROTOCOL}
        yield protocol | names | one.difference._asdict() | {"verdict": one.verdict}


def further_records(group: Group) -> Iterator[dict[str, Any]]:
    for one in further_scores(group.rows):
        mean, over_episodes, over_seeds, _ = one.score
        yield one._asdict() | {"score": mean, "ci95_episodes": over_episodes, "ci95_seeds": over_seeds}


def _score_table(rows: list[Row]) -> Table:
    keys = [key for key in differing_keys([t.settings for row in rows for t in row.trials]) if key not in IN_THE_NAME]
    header = ["method", *keys, "trials", "seeds", "val", "test", "over episodes", "over seeds"]
    lines = [
        [
            arm(row.fixed),
            *(shown(row.chosen.settings.get(key, "-")) for key in keys),
            str(len(row.trials)),
            str(len(row.chosen.seeds("test") or row.chosen.runs)),
            _cells(row.chosen.estimate("val"), rows)[0],
            *_cells(row.chosen.estimate("test"), rows)[:3],
            *("-" if value is None else f"{value:.2f}" for value in _diagnostics(row).values()),
            published(row.chosen.results) or "-",
        ]
        for row in rows
    ]
    return Table(title(rows), [*header, *DIAGNOSTICS.values(), "published"], lines)


def _difference_table(group: Group) -> Table:
    label = labels(group.rows)
    lines = [
        [label[one.first], label[one.second], str(one.seeds), *_cells(one.difference, group.rows, "+"), one.verdict]
        for one in group.comparisons
    ]
    header = ["first", "second", "seeds", "first - second", "over episodes", "over seeds", "over both", "verdict"]
    return Table(f"Paired differences: {title(group.rows)}", header, lines)


def _further_table(rows: list[Row], scores: list[FurtherScore]) -> Table:
    lines = [[*(shown(cell or "-") for cell in one[:-1]), *_cells(one.score, rows)[:3]] for one in scores]
    header = [name.replace("_", " ") for name in FurtherScore._fields]
    return Table(f"Scores from evaluate: the runs of {title(rows)}", [*header, "over episodes", "over seeds"], lines)


def _cells(value: Estimate | None, rows: list[Row], sign: str = "") -> list[str]:
    """The mean, and its intervals over episodes, seeds and both."""
    style = ".2f" if "way" in rows[0].fixed else ".4g"
    if value is None:
        return ["not scored", "", "", ""]
    return [format(value.mean, f"{sign}z{style}"), *("-" if x is None else f"± {x:{style}}" for x in value[1:])]


def _diagnostics(row: Row) -> dict[str, float | None]:
    by_seed = {key: [run.results["diagnostics"].get(key) for run in row.chosen.runs.values()] for key in DIAGNOSTICS}
    return {key: None if None in values else statistics.fmean(values) for key, values in by_seed.items()}

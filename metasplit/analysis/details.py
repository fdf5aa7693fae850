"""The wide tables, with every setting and interval, and their records for CSV."""

import statistics
from collections.abc import Iterable, Iterator
from typing import Any

from metasplit.analysis.caveats import LEAK, leak_sentences
from metasplit.analysis.comparisons import Comparison
from metasplit.analysis.evaluations import FurtherScore, further_scores
from metasplit.analysis.grouping import PROTOCOL, Row, differing_keys
from metasplit.analysis.labels import IN_THE_NAME, arm, batch_norm, labels, title
from metasplit.analysis.published import published
from metasplit.analysis.scorings import TESTS, TRANSDUCTIVE, ScoreKey, Scoring
from metasplit.analysis.studies import Group
from metasplit.analysis.tables import Table, shown

DIAGNOSTICS = {  # key: column and format
    "stationarity": ("stationarity", ".2f"),
    "distance_from_first_order": ("from first order", ".2f"),
    "effective_rank": ("rank", ".2f"),
    "backbone_moved": ("backbone moved", ".2g"),
    "head_moved": ("head moved", ".2g"),
}
INTERVALS = "over episodes", "over seeds"
LEGEND = (
    "± are 95% Student-t intervals. Where a row had several trials, validation chose the one shown. A difference is "
    "paired by episode and seed. With two seeds or more, it gets a verdict when the interval shown excludes zero."
)


def detailed_tables(group: Group) -> Iterator[Table]:
    rows = group.rows
    for name in TESTS:
        if name == "test" or any(row.chosen.seeds(name) for row in rows):
            yield _score_table(rows, name)
        if comparisons := group.compared_on(name):
            yield _difference_table(f"Paired differences: {title(rows, name)}", rows, comparisons)
    if further := list(further_scores(rows)):
        yield _further_table(rows, further)
    if comparisons := _further_comparisons(group):
        yield _difference_table(f"Paired differences from evaluate: the runs of {title(rows)}", rows, comparisons)


def score_records(group: Group) -> Iterator[dict[str, Any]]:
    for row in group.rows:
        trial = row.chosen
        record = {"method": arm(row.fixed), "trials": len(row.trials), "seeds": len(trial.seeds("test") or trial.runs)}
        for name in ("val", *TESTS):
            value = trial.estimate(name) or (None,) * 4
            record |= dict(zip((name, f"{name}_ci95_episodes", f"{name}_ci95_seeds"), value[:3], strict=True))
        figures = {"published": _published(row, "test"), "published_transductive": _published(row, TRANSDUCTIVE)}
        yield record | _diagnostics(row) | figures | _leaks(trial.leaks("val")) | trial.settings


def difference_records(group: Group) -> Iterator[dict[str, Any]]:
    label = labels(group.rows)
    for name in TESTS:
        for one in group.compared_on(name):
            protocol = {key: one.first.fixed.get(key) for key in PROTOCOL}
            protocol |= {"eval.batch_norm": batch_norm(one.first.fixed, name), "score": name}
            yield protocol | _difference_record(one, label)


def further_records(group: Group) -> Iterator[dict[str, Any]]:
    label = labels(group.rows)
    for row, key, scoring in further_scores(group.rows):
        record = {"method": label[row], **scoring.columns(), "seeds": len(row.chosen.seeds(key))}
        record |= zip(("score", "ci95_episodes", "ci95_seeds"), row.chosen.estimate(key) or (), strict=False)
        yield record | {"published": _published(row, key)} | _leaks(row.chosen.leaks(key))


def further_difference_records(group: Group) -> Iterator[dict[str, Any]]:
    label = labels(group.rows)
    for one in _further_comparisons(group):
        yield _columns(one.key) | _difference_record(one, label)


def _difference_record(one: Comparison, label: dict[Row, str]) -> dict[str, Any]:
    names = {"first": label[one.first], "second": label[one.second], "seeds": one.seeds}
    figures = {"mean": one.difference.mean, "ci95": one.difference.deciding} | one.difference._asdict()
    return names | figures | {"verdict": one.verdict} | _leaks(one.leaks)


def _score_table(rows: list[Row], name: str) -> Table:
    """Validation and the diagnostics go with the run's own batch norm."""
    keys = [key for key in differing_keys([t.settings for row in rows for t in row.trials]) if key not in IN_THE_NAME]
    is_own, lines = name == "test", []
    for row in rows:
        trial, diagnostics = row.chosen, _diagnostics(row)
        line = {"method": arm(row.fixed), **{key: shown(trial.settings.get(key, "-")) for key in keys}}
        line |= {"trials": str(len(row.trials)), "seeds": str(len(trial.seeds(name) or trial.runs))}
        if is_own:
            line["val"] = _cells(row, "val")[0]
        line |= zip(("test", *INTERVALS), _cells(row, name), strict=True)
        for key, (column, style) in DIAGNOSTICS.items() if is_own else ():
            line[column] = "-" if diagnostics[key] is None else format(diagnostics[key], style)
        lines.append(line | {"published": _published(row, name) or "-"})
    return _table(title(rows, name), lines, (reason for row in rows for reason in row.chosen.leaks("val")))


def _difference_table(caption: str, rows: list[Row], comparisons: list[Comparison]) -> Table:
    label, lines = labels(rows), []
    for one in comparisons:
        difference, style = one.difference, _style(one.first)
        over = "episodes" if one.seeds == 1 else "seeds" if difference.over_both is None else "both seeds and episodes"
        spread = "" if difference.deciding is None else f" ± {difference.deciding:{style}}"
        line = {"first": label[one.first], "second": label[one.second], **_shown_columns(one.key)}
        line |= {"seeds": str(one.seeds), "interval": f"over {over}" if spread else "-"}
        line["first - second"] = f"{difference.mean:+z{style}}{spread}" + LEAK * bool(one.leaks)
        lines.append(line | {"verdict": one.verdict})
    return _table(caption, lines, (reason for one in comparisons for reason in one.leaks))


def _further_table(rows: list[Row], scores: list[FurtherScore]) -> Table:
    label = labels(rows)
    lines = [
        {"method": label[row], **_shown_columns(key), "seeds": str(len(row.chosen.seeds(key)))}
        | dict(zip(("score", *INTERVALS), _cells(row, key), strict=True))
        | {"published": _published(row, key) or "-"}
        for row, key, _ in scores
    ]
    leaks = (reason for row, key, _ in scores for reason in row.chosen.leaks(key))
    return _table(f"Scores from evaluate: the runs of {title(rows)}", lines, leaks)


def _table(caption: str, lines: list[dict[str, str]], leaks: Iterable[str]) -> Table:
    return Table(". ".join([caption, *leak_sentences(leaks)]), list(lines[0]), [list(line.values()) for line in lines])


def _further_comparisons(group: Group) -> list[Comparison]:
    return [one for one in group.comparisons if isinstance(one.key, Scoring)]


def _columns(key: ScoreKey) -> dict[str, Any]:
    return key.columns() if isinstance(key, Scoring) else {}


def _shown_columns(key: ScoreKey) -> dict[str, str]:
    return {name.replace("_", " "): shown(value or "-") for name, value in _columns(key).items()}


def _cells(row: Row, key: ScoreKey) -> list[str]:
    """The mean, and its intervals over episodes and over seeds."""
    value, style = row.chosen.estimate(key), _style(row)
    if value is None:
        return ["not scored", "", ""]
    mean = f"{value.mean:z{style}}" + LEAK * bool(row.chosen.leaks(key))
    return [mean, *("-" if x is None else f"± {x:{style}}" for x in value[1:3])]


def _style(row: Row) -> str:
    return ".2f" if "way" in row.fixed else ".4g"


def _published(row: Row, key: ScoreKey) -> str:
    is_missing = key == TRANSDUCTIVE and not row.chosen.seeds(key)
    return "" if is_missing else published(row.chosen.results, key)


def _leaks(reasons: Iterable[str]) -> dict[str, str]:
    return {"possible_leaks": "; ".join(reasons)}


def _diagnostics(row: Row) -> dict[str, float | None]:
    by_seed = {key: [run.results["diagnostics"].get(key) for run in row.chosen.runs.values()] for key in DIAGNOSTICS}
    return {key: None if None in values else statistics.fmean(values) for key, values in by_seed.items()}

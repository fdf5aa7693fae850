"""Turns a folder of runs into tables of scores and of differences."""

import itertools
import statistics
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from metasplit.analysis.grouping import PROTOCOL, Row, comparable, difference, differing_keys, tabulate
from metasplit.analysis.intervals import Estimate
from metasplit.analysis.published import published
from metasplit.analysis.runs import collect
from metasplit.analysis.tables import Table, markdown_text
from metasplit.errors import MetasplitError
from metasplit.files import csv_text, write_atomically

IN_THE_NAME = ("method.name", "n1", "n2")
DIAGNOSTICS = {"stationarity": "stationarity", "distance_from_first_order": "from first order"}  # key: column
LEGEND = (
    "± are 95% Student-t intervals, over episodes and over seeds. Where a row had several trials, validation chose "
    "the one shown. A difference is paired by episode and seed, and gets a verdict when its interval over both "
    "excludes zero."
)


@dataclass(frozen=True)
class Report:
    groups: list[list[Row]]
    problems: list[str]

    def tables(self) -> Iterator[Table]:
        for rows in self.groups:
            yield _score_table(rows)
            if differences := list(_differences(rows)):
                yield _difference_table(rows, differences)

    def text(self) -> str:
        return "\n\n".join([*(table.text() for table in self.tables()), LEGEND, *self.problems])

    def write(self, folder: Path) -> None:
        markdown = [
            *(table.markdown() for table in self.tables()),
            LEGEND,
            *(f"- {markdown_text(p)}" for p in self.problems),
        ]
        files = {
            "report.md": "\n\n".join(markdown) + "\n",
            "report.tex": "\n\n".join(table.latex() for table in self.tables()) + "\n",
            "report.csv": _csv([_score_record(row) for rows in self.groups for row in rows]),
            "differences.csv": _csv([record for rows in self.groups for record in _differences(rows)]),
        }
        for name, content in files.items():
            write_atomically(folder / name, content.encode(errors="replace"))


def make_report(root: Path, by: Collection[str] = ()) -> Report:
    runs, problems = collect(root)
    if not runs:
        raise MetasplitError(
            "\n".join([f"runs={root} holds no finished run. Give the `out` folder of your runs.", *problems])
        )
    known = sorted({key for run in runs for key in run.identity} - {"seed", "eval.test"})
    for key in by:
        if key not in known:
            raise MetasplitError(f"by has {key}, which is not a setting of these runs. They have: {', '.join(known)}.")
    groups = tabulate(runs, by)
    warnings = [f"warning: {run.path.name}: {warning}" for run in runs for warning in run.results.get("warnings", [])]
    warnings += [
        f"warning: the seeds of {_label(row, rows)} ran in different precisions"
        for rows in groups
        for row in rows
        if len({run.results["precision"] for run in row.chosen.runs.values()}) > 1
    ]
    return Report(groups, [*problems, *_missing(groups), *warnings])


def title(rows: list[Row]) -> str:
    run, results = rows[0].fixed, rows[0].chosen.results
    data = run["data.name"] + " (non-standard)" * (results["data_details"].get("standard") is False)
    task = f"{run['way']}-way {run['shot']}-shot, {run['eval.batch_norm']}, accuracy in %" if "way" in run else "loss"
    task += f", {run['eval.val_way']}-way validation" if run["eval.val_way"] else ""
    episodes = (
        f"{run['eval.episodes']} test episodes (eval.seed={run['eval.seed']}, eval.queries={run['eval.queries']})"
    )
    return f"{data}, {task}; {episodes}; data {run['data.fingerprint']}"


def arm(settings: dict[str, Any]) -> str:
    if not settings["steps"]:
        return "untrained" if settings["init_from"] is None else "init_from, not trained further"
    return settings["method.name"] + f" {settings['n1']}/{settings['n2']}" * (settings["method.split"] != "whole")


def shown(value: Any) -> str:
    return "null" if value is None else f"{value:g}" if isinstance(value, float) else str(value)


def _label(row: Row, rows: list[Row]) -> str:
    """Enough to tell a trained row from the other trained ones."""
    keys = differing_keys([other.fixed for other in rows if other.fixed["steps"]])
    return " ".join(
        [
            arm(row.fixed),
            *(f"{key}={shown(row.fixed[key])}" for key in keys if key in row.fixed and key not in IN_THE_NAME),
        ]
    )


def _cells(value: Estimate | None, rows: list[Row], sign: str = "") -> list[str]:
    style = ".2f" if "way" in rows[0].fixed else ".4g"
    if value is None:
        return ["not scored", "", ""]
    return [format(value.mean, sign + style), *("-" if half is None else f"± {half:{style}}" for half in value[1:3])]


def _score_table(rows: list[Row]) -> Table:
    keys = [key for key in differing_keys([t.settings for row in rows for t in row.trials]) if key not in IN_THE_NAME]
    header = [
        "method",
        *keys,
        "trials",
        "seeds",
        "val",
        "test",
        "over episodes",
        "over seeds",
        *DIAGNOSTICS.values(),
        "published",
    ]
    lines = []
    for row in rows:
        trial = row.chosen
        lines.append(
            [
                arm(row.fixed),
                *(shown(trial.settings.get(key, "-")) for key in keys),
                str(len(row.trials)),
                str(len(trial.seeds("test") or trial.runs)),
                _cells(trial.estimate("val"), rows)[0],
                *_cells(trial.estimate("test"), rows),
                *("-" if value is None else f"{value:.2f}" for value in _diagnostics(row).values()),
                published(trial.results) or "-",
            ]
        )
    return Table(title(rows), header, lines)


def _diagnostics(row: Row) -> dict[str, float | None]:
    by_seed = {key: [run.results["diagnostics"][key] for run in row.chosen.runs.values()] for key in DIAGNOSTICS}
    return {key: None if None in values else statistics.fmean(values) for key, values in by_seed.items()}


def _differences(rows: list[Row]) -> Iterator[dict[str, Any]]:
    for first, second in itertools.combinations(rows, 2):
        if comparable(first, second) and (paired := difference(first.chosen, second.chosen)):
            (value, seeds), names = paired, (_label(first, rows), _label(second, rows))
            winner = "first" if (value.mean > 0) == ("way" in first.fixed) else "second"
            verdicts = {None: "none from one seed", False: "within the interval", True: f"{winner} is better"}
            protocol = {key: first.fixed.get(key) for key in PROTOCOL}
            yield protocol | {
                "first": names[0],
                "second": names[1],
                "seeds": seeds,
                **value._asdict(),
                "verdict": verdicts[value.excludes_zero],
            }


def _difference_table(rows: list[Row], differences: list[dict[str, Any]]) -> Table:
    lines = [
        [
            d["first"],
            d["second"],
            str(d["seeds"]),
            *_cells(Estimate(*(d[name] for name in Estimate._fields)), rows, "+"),
            d["verdict"],
        ]
        for d in differences
    ]
    return Table(
        "Paired differences on those episodes",
        ["first", "second", "seeds", "first - second", "over episodes", "over seeds", "verdict"],
        lines,
    )


def _score_record(row: Row) -> dict[str, Any]:
    record = {
        "method": arm(row.fixed),
        "trials": len(row.trials),
        "seeds": len(row.chosen.seeds("test") or row.chosen.runs),
    }
    for split in ("val", "test"):
        value = row.chosen.estimate(split) or (None,) * 4
        record |= dict(zip((split, f"{split}_ci95_episodes", f"{split}_ci95_seeds"), value[:3], strict=True))
    return record | _diagnostics(row) | {"published": published(row.chosen.results)} | row.chosen.settings


def _csv(records: list[dict[str, Any]]) -> str:
    columns = list(dict.fromkeys(key for record in records for key in record))
    return csv_text([columns, *([record.get(key) for key in columns] for record in records)])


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
                yield f"missing: seed={','.join(map(str, absent))} of {_label(row, rows)} in [{where}]"

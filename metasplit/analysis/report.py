"""Turns a folder of runs into tables of scores and of differences."""

import html
import itertools
import statistics
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from metasplit.analysis.evaluations import FurtherScore, further_scores
from metasplit.analysis.grouping import PROTOCOL, Row, comparable, difference, differing_keys, tabulate
from metasplit.analysis.labels import IN_THE_NAME, arm, label, shown, title
from metasplit.analysis.notes import notes
from metasplit.analysis.plots import AXES, write_plots
from metasplit.analysis.published import published
from metasplit.analysis.runs import collect
from metasplit.analysis.tables import Table, latex_text, markdown_text
from metasplit.errors import MetasplitError
from metasplit.files import csv_text, write_atomically
from metasplit.intervals import Estimate

DIAGNOSTICS = {"stationarity": "stationarity", "distance_from_first_order": "from first order"}  # key: column
LEGEND = (
    "± are 95% Student-t intervals, over episodes and over seeds. Where a row had several trials, validation chose "
    "the one shown. A difference is paired by episode and seed, and gets a verdict when its interval over episodes "
    "and seeds together (over both) excludes zero."
)


@dataclass(frozen=True, repr=False)
class Report:
    """Prints as text, and shows as tables in a notebook."""

    groups: list[list[Row]]
    problems: list[str]

    def tables(self) -> Iterator[Table]:
        for rows in self.groups:
            yield _score_table(rows)
            if differences := list(_differences(rows)):
                yield _difference_table(rows, differences)
            if further := list(further_scores(rows)):
                yield _further_table(rows, further)

    def records(self) -> list[dict[str, Any]]:
        """A dict for each row of scores, as in `report.csv`: for `pandas.DataFrame`, say."""
        return [_score_record(row) for rows in self.groups for row in rows]

    def text(self) -> str:
        return "\n\n".join([*(table.text() for table in self.tables()), LEGEND, *self.problems])

    def __repr__(self) -> str:
        return self.text()

    def _repr_html_(self) -> str:
        remarks = (f"<p>{html.escape(remark)}</p>" for remark in (LEGEND, *self.problems))
        return "\n".join([*(table.html() for table in self.tables()), *remarks])

    def write(self, output: str | Path) -> None:
        """Markdown, LaTeX, CSV and plots."""
        folder = Path(output).expanduser()
        markdown = [
            *(table.markdown() for table in self.tables()),
            LEGEND,
            *(f"- {markdown_text(p)}" for p in self.problems),
        ]
        latex = [*(table.latex() for table in self.tables()), *map(latex_text, [LEGEND, *self.problems])]
        files = {
            "report.md": "\n\n".join(markdown) + "\n",
            "report.tex": "\n\n".join(latex) + "\n",
            "report.csv": _csv(self.records()),
            "differences.csv": _csv([record for rows in self.groups for record in _differences(rows)]),
            "evaluations.csv": _csv([_further_record(one) for rows in self.groups for one in further_scores(rows)]),
        }
        for name, content in files.items():
            write_atomically(folder / name, content.encode(errors="replace"))
        for stale in set(folder.glob("table[0-9]*_*.png")) - set(write_plots(self.groups, folder)):
            if stale.stem.partition("_")[2] in (*AXES, "tasks_seen"):  # of an earlier report, whose tables differed
                stale.unlink()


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
    return Report(groups, [*problems, *notes(groups, runs)])


def _cells(value: Estimate | None, rows: list[Row], sign: str = "") -> list[str]:
    """The mean, and its intervals over episodes, seeds and both."""
    style = ".2f" if "way" in rows[0].fixed else ".4g"
    if value is None:
        return ["not scored", "", "", ""]
    return [
        format(value.mean, f"{sign}z{style}"),
        *("-" if half is None else f"± {half:{style}}" for half in value[1:]),
    ]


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
                *_cells(trial.estimate("test"), rows)[:3],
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
            (value, seeds), names = paired, (label(first, rows), label(second, rows))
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
        f"Paired differences: {title(rows)}",
        ["first", "second", "seeds", "first - second", "over episodes", "over seeds", "over both", "verdict"],
        lines,
    )


def _further_table(rows: list[Row], scores: list[FurtherScore]) -> Table:
    lines = [[*(shown(cell or "-") for cell in one[:-1]), *_cells(one.score, rows)[:3]] for one in scores]
    header = [name.replace("_", " ") for name in FurtherScore._fields]
    return Table(f"Scores from evaluate: the runs of {title(rows)}", [*header, "over episodes", "over seeds"], lines)


def _further_record(one: FurtherScore) -> dict[str, Any]:
    mean, over_episodes, over_seeds, _ = one.score
    return one._asdict() | {"score": mean, "ci95_episodes": over_episodes, "ci95_seeds": over_seeds}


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

"""Turns a folder of runs into tables, plots and files."""

import contextlib
import html
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from metasplit.analysis.curves import AXES, Chart, charts
from metasplit.analysis.details import (
    LEGEND,
    detailed_tables,
    difference_records,
    further_difference_records,
    further_records,
    score_records,
)
from metasplit.analysis.grids import Grid
from metasplit.analysis.latex import latex_document
from metasplit.analysis.notes import notes
from metasplit.analysis.paper import pages
from metasplit.analysis.runs import collect
from metasplit.analysis.scorings import TESTS
from metasplit.analysis.split_effect import split_effect
from metasplit.analysis.studies import Group, Study, find_studies
from metasplit.analysis.tables import Table, markdown_text
from metasplit.analysis.winners import winner
from metasplit.config.settings import Settings
from metasplit.errors import MetasplitError
from metasplit.files import csv_text, refuse_inside
from metasplit.outputs import RECORD, write_output_folder
from metasplit.runs.folder import RunFolder
from metasplit.schema import build

FORMATS = ("png", "pdf", "svg")
MOST_ROWS_DRAWN = 40


@dataclass(frozen=True, repr=False)
class Report:
    """Prints as text, and shows as tables in a notebook."""

    studies: list[Study]
    problems: list[str]
    grids: dict[str, Grid]
    """The compact tables. These and the charts go by the path of their files, without the suffix."""
    charts: dict[str, Chart]

    def tables(self) -> Iterator[Table]:
        """The compact ones, and then those with every detail."""
        yield from self._compact()
        for study in self.studies:
            yield from (_in(study.name, table) for group in study.groups for table in detailed_tables(group))

    def records(self) -> list[dict[str, Any]]:
        """A dict for each row of scores, as in `report.csv`: for `pandas.DataFrame`, say."""
        return self._records(score_records)

    def text(self) -> str:
        return "\n\n".join([*(table.text() for table in self.tables()), LEGEND, *self.problems])

    def __repr__(self) -> str:
        return self.text()

    def _repr_html_(self) -> str:
        remarks = (f"<p>{html.escape(remark)}</p>" for remark in (LEGEND, *self.problems))
        return "\n".join([*(table.html() for table in self.tables()), *remarks])

    def write(self, output: str | Path, formats: Sequence[str] = FORMATS) -> None:
        """Markdown, LaTeX, CSV, plots in these `formats`, and a config for each row that validation chose."""
        if not set(formats) <= set(FORMATS):
            raise MetasplitError(f"formats can hold {', '.join(FORMATS)}, not {', '.join(formats)}.")
        folder = Path(output).expanduser()
        for root in self._data_roots():
            refuse_inside("output", folder, root)
        remarks = [LEGEND, *(f"- {markdown_text(problem)}" for problem in self.problems)]
        texts = {
            "report.md": "\n\n".join([*(table.markdown() for table in self.tables()), *remarks]) + "\n",
            "report.tex": latex_document(self._compact(), self.problems),
            "report.csv": _csv(self.records()),
            "differences.csv": _csv(self._records(difference_records)),
            "evaluations.csv": _csv(self._records(further_records)),
            "evaluation_differences.csv": _csv(self._records(further_difference_records)),
            **{f"{name}.tex": latex_document([grid.table()], [], name) for name, grid in self.grids.items()},
        }
        texts |= {one.path: one.text for one in map(winner, self._chosen_settings())}
        files = {name: text.encode(errors="replace") for name, text in texts.items()} | self._plots(formats)
        # The first release kept no record of its plots.
        earlier = [] if (folder / RECORD).exists() else [f"table[0-9]*_{axis}.png" for axis in AXES]
        write_output_folder(folder, files, [path.name for pattern in earlier for path in folder.glob(pattern)])

    def _compact(self) -> list[Table]:
        return [_in(name.rpartition("/")[0], grid.table()) for name, grid in self.grids.items()]

    def _records(self, of: Callable[[Group], Iterator[dict[str, Any]]]) -> list[dict[str, Any]]:
        named = any(study.name for study in self.studies)
        return [
            record | ({"study": study.name} if named else {})
            for study in self.studies
            for group in study.groups
            for record in of(group)
        ]

    def _plots(self, formats: Sequence[str]) -> dict[str, bytes]:
        if not formats:
            return {}
        from metasplit.analysis.plots import render  # Matplotlib is slow to import

        drawn = {name: grid for name, grid in self.grids.items() if len(grid.rows) <= MOST_ROWS_DRAWN} | self.charts
        return {
            f"{name}.{suffix}": file for name, one in drawn.items() for suffix, file in render(one, formats).items()
        }

    def _data_roots(self) -> Iterator[str]:
        """A folder of plots there would be read as a class."""
        for row in (row for study in self.studies for group in study.groups for row in group.rows):
            folder = RunFolder(next(iter(row.chosen.runs.values())).path)
            with contextlib.suppress(MetasplitError, KeyError, TypeError):
                if root := folder.read(folder.description)["settings"]["data"]["root"]:
                    yield root

    def _chosen_settings(self) -> Iterator[Settings]:
        """`results.json` alone does not say where the data is, so a run needs its `run.json` for this."""
        for row in (row for study in self.studies for group in study.groups for row in group.rows):
            folder = RunFolder(next(iter(row.chosen.runs.values())).path)
            if len(row.trials) > 1 and "extended_from" not in row.fixed:
                with contextlib.suppress(MetasplitError):
                    yield build(Settings, folder.read(folder.description)["settings"], stored=True)


def make_report(root: Path, by: Collection[str] = (), studies: bool | None = None) -> Report:
    runs, problems = collect(root)
    if not runs:
        raise MetasplitError(
            "\n".join([f"runs={root} holds no finished run. Give the `out` folder of your runs.", *problems])
        )
    known = sorted({key for run in runs for key in run.identity} - {"seed", "eval.test"})
    for key in by:
        if key not in known:
            raise MetasplitError(f"by has {key}, which is not a setting of these runs. They have: {', '.join(known)}.")
    found = find_studies(root, runs, by, studies)
    paged = {score: [(study.name, pages(study, score)) for study in found] for score in TESTS}
    grids, lines = {f"split_effect{score.removeprefix('test')}": split_effect(paged[score]) for score in TESTS}, {}
    for index, study in enumerate(found):
        prefix, own = f"{study.name}/" * bool(study.name), {score: paged[score][index][1] for score in TESTS}
        for number, same in enumerate(zip(*own.values(), strict=True), 1):
            for page in same:
                suffix = f"{number}{page.score.removeprefix('test')}"
                grids |= {f"{prefix}scores{suffix}": page.scores(), f"{prefix}differences{suffix}": page.differences()}
        for number, (scores, differences) in enumerate((pair for page in own["test"] for pair in page.further()), 1):
            grids |= {f"{prefix}evaluations{number}": scores, f"{prefix}evaluation_differences{number}": differences}
        for number, group in enumerate(study.groups, 1):
            for name, chart in charts(group.rows):
                lines[f"{prefix}table{number}_{name}"] = chart
                grids |= {f"{prefix}table{number}_{name}": chart.grid()} if name == "lam" else {}
        problems += notes(study)
    return Report(found, list(dict.fromkeys(problems)), {name: one for name, one in grids.items() if one.cells}, lines)


def _in(study: str, table: Table) -> Table:
    return replace(table, title=f"[{study}] {table.title}") if study else table


def _csv(records: list[dict[str, Any]]) -> str:
    columns = list(dict.fromkeys(key for record in records for key in record))
    return csv_text([columns, *([record.get(key) for key in columns] for record in records)])

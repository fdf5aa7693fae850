"""Turns a folder of runs into tables, plots and files."""

import contextlib
import html
import itertools
import os
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from metasplit.analysis.comparisons import compare
from metasplit.analysis.curves import charts, split_effects
from metasplit.analysis.details import FILES, LEGEND, notes, records, wide_tables
from metasplit.analysis.grids import Grid
from metasplit.analysis.names import Naming, described, names_of, task_name, telling_keys
from metasplit.analysis.rows import PROTOCOL, TASK, Row, group, rows_by_protocol
from metasplit.analysis.runs import TESTS, FinishedRun, Keys, collect
from metasplit.analysis.summaries import Column, evaluation_grids, score_grids
from metasplit.analysis.tables import Table, latex_document, markdown_text
from metasplit.analysis.winners import winner
from metasplit.config.settings import Settings
from metasplit.errors import MetasplitError
from metasplit.files import csv_text, refuse_inside
from metasplit.outputs import write_output_folder
from metasplit.runs.folder import RunFolder
from metasplit.schema import build

FORMATS = ("png", "pdf", "svg")
UNSPLIT = {"train-train": "split_effect", "train-train-implicit": "split_effect_implicit"}
MOST_ROWS_DRAWN = 40


@dataclass(repr=False)
class Report:
    """Prints as text, and shows as tables in a notebook."""

    problems: list[str]
    rows: list[Row] = field(default_factory=list)
    grids: dict[str, Grid] = field(default_factory=dict)
    """What is both a table and a plot, by the path of its files without the suffix."""
    charts: dict[str, Grid] = field(default_factory=dict)
    """What is only plotted."""
    details: list[Table] = field(default_factory=list)
    csv: dict[str, list[Keys]] = field(default_factory=lambda: defaultdict(list))

    def tables(self) -> list[Table]:
        """The compact ones, and then those with every detail."""
        return [_of_study(name.rpartition("/")[0], grid.table()) for name, grid in self.grids.items()] + self.details

    def records(self) -> list[Keys]:
        """A dict for each row of scores, as in `report.csv`: for `pandas.DataFrame`, say."""
        return self.csv["report"]

    def __repr__(self) -> str:
        return "\n\n".join([*(table.text() for table in self.tables()), LEGEND, *self.problems])

    def _repr_html_(self) -> str:
        remarks = (f"<p>{html.escape(remark)}</p>" for remark in (LEGEND, *self.problems))
        return "\n".join([*(table.html() for table in self.tables()), *remarks])

    def write(self, output: str | Path, formats: Sequence[str] = FORMATS) -> None:
        """Markdown, LaTeX, CSV, plots in these `formats`, and an experiment for each row that validation chose."""
        if not set(formats) <= set(FORMATS):
            raise MetasplitError(f"formats can hold {', '.join(FORMATS)}, not {', '.join(formats)}.")
        folder, tables = Path(output).expanduser(), self.tables()
        remarks = [LEGEND, *(f"- {markdown_text(problem)}" for problem in self.problems)]
        texts = {
            "report.md": "\n\n".join([*(table.markdown() for table in tables), *remarks]) + "\n",
            "report.tex": latex_document(tables[: len(self.grids)], self.problems),
            **{f"{name}.csv": _csv(self.csv[name]) for name in FILES},
            **{f"{name}.tex": latex_document([grid.table()], (), _label(name)) for name, grid in self.grids.items()},
        }
        for row in self.rows:
            if stored := _stored_settings(row):
                if root := stored["data"].get("root"):  # a folder of plots there would be read as a class
                    refuse_inside("output", folder, root)
                if len(row.trials) > 1 and "extended_from" not in row.fixed:
                    with contextlib.suppress(MetasplitError):
                        best = winner(build(Settings, stored, stored=True))
                        texts[best.path] = best.text
        files = {name: text.encode(errors="replace") for name, text in texts.items()}
        for name, grid in (self.grids | self.charts).items() if formats else ():
            from metasplit.analysis.plots import render  # Matplotlib is slow to import

            if len(grid.rows) <= MOST_ROWS_DRAWN:
                files |= {f"{name}.{suffix}": file for suffix, file in render(grid, formats).items()}
        write_output_folder(folder, files)


def make_report(
    root: Path,
    by: Sequence[str] = (),
    studies: bool | Sequence[str] | None = False,
    reference: str | None = None,
    names: Mapping[str, str] | None = None,
) -> Report:
    runs, problems = collect(root)
    if not runs:
        raise MetasplitError(
            "\n".join([f"runs={root} holds no finished run. Give the `out` folder of your runs.", *problems])
        )
    known = sorted({key for run in runs for key in run.identity} - {"seed", "eval.test"})
    for key in set(by) - set(known):
        raise MetasplitError(f"by has {key}, which is not a setting of these runs. They have: {', '.join(known)}.")
    if not isinstance(names or {}, Mapping) or not all(isinstance(new, str) and new for new in (names or {}).values()):
        raise MetasplitError(f"names must give text for each name, as in names.train-val=iMAML, not {names!r}.")
    report, naming = Report(problems), Naming(names or {})
    for study, own in _by_study(root, runs, studies).items():
        _add_study(report, study, rows_by_protocol(own, by), naming, reference)
    listed = "; ".join(dict.fromkeys(", ".join(row.name) for row in report.rows))
    for name in set(naming.own) - naming.known:
        data = "; ".join(dict.fromkeys(naming.data.values()))
        raise MetasplitError(f"names has {name!r}, which is no name or part of one. Rows: {listed}. Data: {data}.")
    if reference is not None and not _references(report.rows, reference, naming):
        raise MetasplitError(f"reference={reference} is no row's name or part of one. Rows: {listed}.")
    report.problems = list(dict.fromkeys(report.problems))
    return report


def _by_study(
    root: Path, runs: list[FinishedRun], studies: bool | Sequence[str] | None
) -> dict[str, list[FinishedRun]]:
    """A run belongs to the deepest study that holds it. The rest form one without a name."""
    places = [run.path.relative_to(root).parent for run in runs]
    if studies is True:
        studies = [place.parts[0] for place in places if place.parts]
    folders, found = [Path(os.path.normpath(name)) for name in studies or ()], defaultdict(list)
    for folder in set(folders):
        if not any(place.is_relative_to(folder) for place in places):
            raise MetasplitError(f"studies has {folder}, which is no subfolder of {root} with finished runs.")
    for run, place in zip(runs, places, strict=True):
        own = max((folder.parts for folder in folders if place.is_relative_to(folder)), default=())
        found["/".join(own)].append(run)
    return found


def _add_study(report: Report, study: str, protocols: list[list[Row]], naming: Naming, reference: str | None) -> None:
    def add(to: dict[str, Grid], name: str, grid: Grid) -> None:
        paths = (f"{study}/" * bool(study) + name + f"_{number}" * (number > 1) for number in itertools.count(1))
        if grid.cells:
            to[next(path for path in paths if path not in to)] = grid

    rows = [row for own in protocols for row in own]
    report.rows += rows
    naming.name_data(rows)
    shared = [key for key in PROTOCOL if key not in TASK]
    alike = group(protocols, lambda own: [own[0].fixed.get(key) for key in shared])
    by_task = (sorted(same, key=lambda own: [own[0].fixed.get(key) or 0 for key in TASK]) for same in alike)
    tables = [_columns(same, naming, reference) for same in by_task]
    columns = [column for table in tables for column in table]
    rows = [row for column in columns for row in column.rows]  # so that a task has one place and colour throughout
    methods = {row.fixed["method.name"] for row in rows if row.tasks}
    for score, suffix in zip(TESTS, ("", "_transductive"), strict=True):
        for number, table in enumerate(tables, 1):
            for name, grid in zip(("scores", "differences"), score_grids(table, score, naming), strict=True):
                add(report.grids, f"{name}{number}{suffix}", grid)
        for method, name in UNSPLIT.items():
            for grid in split_effects(rows, method, score, naming):
                add(report.grids, name + suffix, grid)
    for grid in split_effects(rows, "train-train", "val", naming):
        add(report.charts, "split_effect_over_training", grid)
    for number, grids in enumerate((pair for column in columns for pair in evaluation_grids(column, naming)), 1):
        for name, grid in zip(("evaluations", "evaluation_differences"), grids, strict=True):
            add(report.grids, f"{name}{number}", grid)
    for column in columns:
        where = [naming.data_of(column.rows[0]), task_name(column.rows[0].fixed)]
        for name, grid in charts(column.rows, naming):
            add(report.grids if name == "lam" else report.charts, "_".join(map(_plain, [name, *where])), grid)
        found = records(column, naming)
        report.details += (_of_study(study, table) for table in wide_tables(column, found, naming))
        for file, lines in found.items():
            report.csv[file] += (line | ({"study": study} if study else {}) for line in lines)
        place = ", ".join(filter(None, [study, naming(*where)]))
        report.problems += (f"{kind}: {text} [{place}]" for kind, text in notes(column, methods, naming))


def _columns(protocols: list[list[Row]], naming: Naming, reference: str | None) -> list[Column]:
    """The rows are named across the columns of a table, so that equal settings share a line."""
    settings = [list(map(described, rows)) for rows in protocols]
    for rows, names in zip(protocols, names_of(settings), strict=True):
        naming.distinct(names)
        for row, name in zip(rows, names, strict=True):
            row.name = name
    named = telling_keys(settings, ("method", "model"))
    references = (None if reference is None else _references(rows, reference, naming) for rows in protocols)
    return [Column(rows, compare(rows, own), named) for rows, own in zip(protocols, references, strict=True)]


def _references(rows: list[Row], reference: str, naming: Naming) -> list[Row]:
    """The row of this name or else those whose names have all its parts, before or after renaming."""
    exact = [row for row in rows if reference in (", ".join(row.name), naming(*row.name))]
    parts = {part.strip() for part in reference.split(",")}
    return exact or [row for row in rows if parts <= {*row.name, *map(naming, row.name)}]


def _stored_settings(row: Row) -> Keys | None:
    """`results.json` alone does not say where the data is, so a run needs its `run.json` for this."""
    folder = RunFolder(row.chosen.first.path)
    with contextlib.suppress(MetasplitError):
        return folder.read(folder.description)["settings"]
    return None


def _of_study(study: str, table: Table) -> Table:
    return replace(table, title=f"[{study}] {table.title}") if study else table


def _plain(text: str) -> str:
    return re.sub(r"[^\w-]+", "-", text, flags=re.ASCII).strip("-")[:60]


def _label(path: str) -> str:
    return "/".join(map(_plain, path.split("/")))


def _csv(lines: list[Keys]) -> str:
    columns = list(dict.fromkeys(key for line in lines for key in line))
    return csv_text([columns, *([line.get(key) for key in columns] for line in lines)])

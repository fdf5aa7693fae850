"""A folder of runs is one study or, where its subfolders ask questions of their own, several."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from metasplit.analysis.comparisons import Comparison, compare
from metasplit.analysis.grouping import Row, group, protocol_of, tabulate, trial_key
from metasplit.analysis.runs import FinishedRun
from metasplit.analysis.scorings import ScoreKey


@dataclass(frozen=True)
class Group:
    """Rows that were scored in the same way."""

    rows: list[Row]
    comparisons: list[Comparison]

    def compared_on(self, key: ScoreKey) -> list[Comparison]:
        return [one for one in self.comparisons if one.key == key]


@dataclass(frozen=True)
class Study:
    name: str
    """Its folder below the report's own, whose name is empty."""
    groups: list[Group]


def find_studies(root: Path, runs: Sequence[FinishedRun], by: Collection[str], apart: bool | None) -> list[Study]:
    """`apart` says whether each subfolder is a study. With None, their runs decide."""
    return [
        Study("/".join(parts), [Group(rows, compare(rows)) for rows in tabulate(own, by)])
        for parts, own in ([((), runs)] if apart is False else _divided(root, (), runs, apart))
    ]


def _divided(
    root: Path, parts: tuple[str, ...], runs: Sequence[FinishedRun], apart: bool | None = None
) -> Iterator[tuple[tuple[str, ...], Sequence[FinishedRun]]]:
    def subfolder(run: FinishedRun) -> tuple[str, ...]:
        return run.path.relative_to(root).parts[:-1][: len(parts) + 1]

    children = {subfolder(own[0]): own for own in group(runs, subfolder)}
    divided = [
        study
        for below, own in children.items()
        for study in ([(parts, own)] if below == parts else _divided(root, below, own))
    ]
    if apart or len(divided) > len(children) or _ask_their_own_questions(list(children.values())):
        yield from divided
    else:
        yield parts, runs


def _ask_their_own_questions(folders: list[list[FinishedRun]]) -> bool:
    """Folders that only share out the seeds, the methods, the tasks or the values of a setting do not."""

    def cell(run: FinishedRun) -> tuple[object, ...]:
        return run.identity["method.name"], run.identity["seed"], protocol_of(run)

    cells = [{cell(run) for run in runs} for runs in folders]
    overlap = sum(map(len, cells)) > len(set().union(*cells))
    return overlap and any(len(group(same, trial_key)) > 1 for runs in folders for same in group(runs, cell))

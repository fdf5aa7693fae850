"""One figure and one interval in each cell: what a compact table prints, and what a plot draws."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from metasplit.analysis.comparisons import Comparison
from metasplit.analysis.names import word
from metasplit.analysis.rows import Row, Trial
from metasplit.analysis.runs import ScoreKey
from metasplit.analysis.tables import Table

LEAK = "‡"
LEVEL = ""
"""The column of a plot's horizontal line, which its curves are to be compared with."""


class Cell(NamedTuple):
    mean: float
    spread: float | None
    """Over seeds and episodes together, or over the one that is known."""
    seeds: int
    leaks: tuple[str, ...]
    is_clear: bool = False
    is_over_both: bool = False


def score_cell(trial: Trial, key: ScoreKey, with_episodes: bool = True) -> Cell | None:
    score, seeds = trial.estimate(key), len(trial.seeds(key))
    if score and not with_episodes:
        score = score._replace(over_both=None)
    return score and Cell(score.mean, score.widest, seeds, trial.leaks(key), is_over_both=score.over_both is not None)


def difference_cell(one: Comparison) -> Cell:
    value, is_clear = one.difference, bool(one.difference.excludes_zero)
    return Cell(value.mean, value.widest, one.seeds, one.leaks, is_clear, value.over_both is not None)


@dataclass(frozen=True)
class Grid:
    quantity: str
    """Such as "test accuracy (%)"."""
    cells: dict[tuple[str, Any], Cell]
    """By row and column, each in the order of its first cell."""
    facts: dict[str, str]
    """What the caption lists. A table is often read without the rest of the report."""
    is_difference: bool = False
    axis: str = ""
    """If the columns are numbers, what they are. The plot then has a line for each row."""
    is_log: bool = False

    @property
    def rows(self) -> list[str]:
        return list(dict.fromkeys(row for row, _ in self.cells))

    @property
    def columns(self) -> list[Any]:
        found = list(dict.fromkeys(column for _, column in self.cells if column != LEVEL))
        return sorted(found) if self.axis else found

    def caption(self) -> dict[str, str]:
        seeds = sorted({cell.seeds for cell in self.cells.values()})
        over_episodes = any(cell.seeds == 1 and cell.spread is not None for cell in self.cells.values())
        several = [count for count in seeds if count > 1]
        interval = "95% over episodes, from one seed" if over_episodes else "none, from one seed"
        if several:
            both = {cell.is_over_both for cell in self.cells.values() if cell.seeds > 1}
            interval = f"95% over {several[0]}{f' to {several[-1]}' * (len(several) > 1)} seeds"
            interval += " and episodes together" * (True in both) + ", where episodes were kept" * (len(both) > 1)
            interval += ", or over episodes with one seed" * over_episodes
        leaks = leak_fact(reason for cell in self.cells.values() for reason in cell.leaks)
        return {label: text for label, text in (self.facts | {"Interval": interval} | leaks).items() if text}

    def table(self) -> Table:
        most, style = max(cell.seeds for cell in self.cells.values()), "z.2f" if "%" in self.quantity else "z.4g"

        def text(cell: Cell | None) -> str:
            if cell is None:
                return ""
            spread = "" if cell.spread is None else f" ± {cell.spread:{style.replace('4', '2')}}"
            marks = "†" * cell.is_clear + LEAK * bool(cell.leaks) + f" ({cell.seeds})" * (cell.seeds < most)
            return f"{cell.mean:{'+' * self.is_difference}{style}}{spread}{marks}"

        marks = {
            "†": "the interval excludes zero" * any(cell.is_clear for cell in self.cells.values()),
            "In brackets": "the number of seeds" * any(cell.seeds < most for cell in self.cells.values()),
        }
        rows, columns, corner = self.rows, self.columns, "difference" if self.is_difference else "method"
        body = [[text(self.cells.get((row, column))) for column in columns] for row in rows]
        if self.axis:  # there are usually more values than lines
            rows, columns, corner = [f"{x:,.10g}" for x in columns], rows, self.axis
            body = [list(line) for line in zip(*body, strict=True)]
        lines = [[row, *cells] for row, cells in zip(rows, body, strict=True)]
        return Table(listed(self.quantity, self.caption() | marks), [corner, *columns], lines)


def listed(subject: str, facts: Mapping[str, str]) -> str:
    items = (f"{label}: {text}." for label, text in facts.items() if text)
    return " ".join([f"{subject[0].upper()}{subject[1:]}.", *items])


def leak_fact(reasons: Iterable[str]) -> dict[str, str]:
    return {f"{LEAK} The weights may have seen the scored classes": "; ".join(dict.fromkeys(reasons))}


def caveats(rows: Mapping[Row, str], differing: Iterable[str]) -> dict[str, str]:
    """What short names must not hide, since unequal runs would pass for a matched comparison."""
    counts = {name: len(row.trials) for row, name in rows.items() if row.tasks or len(row.trials) > 1}
    trials = "; ".join(f"{count} for {name}" for name, count in counts.items() if count > 1)
    if trials and len(set(counts.values())) == 1:
        trials = f"{max(counts.values())} for each row"
    return {
        "Also differing": ", ".join(dict.fromkeys(map(word, differing))),
        "Trials that validation chose among": trials + "; 1 for the rest" * bool(trials and 1 in counts.values()),
        "Trials pooled from several folders": "; ".join(name for row, name in rows.items() if pooled_folders(row)),
        "Code not compared between releases": "; ".join(name for row, name in rows.items() if _spans_releases(row)),
    } | kept_the_start((name, row.chosen) for row, name in rows.items())


def kept_the_start(trials: Iterable[tuple[str, Trial]]) -> dict[str, str]:
    found = [
        f"{name} ({kept} of {len(trial.runs)} seeds)"
        for name, trial in trials
        if trial.settings["steps"] and (kept := sum(run.results["best_step"] == 0 for run in trial.runs.values()))
    ]
    return {"Validation kept the weights from before the first episode": "; ".join(dict.fromkeys(found))}


def pooled_folders(row: Row) -> list[str]:
    """Where its trials lie, if that is more than one folder."""
    folders = sorted({str(run.path.parent) for trial in row.trials for run in trial.runs.values()})
    return folders if len(row.trials) > 1 < len(folders) else []


def _spans_releases(row: Row) -> bool:
    runs = [run for trial in row.trials for run in trial.runs.values()]
    return any(len({run.results["identity"].get(key) for run in runs}) > 1 for key in ("model.source", "method.source"))

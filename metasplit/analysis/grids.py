"""One figure and one interval in each cell: what a compact table prints, and a plot draws."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

from metasplit.analysis.caveats import LEAK, kept_sentences, leak_sentences
from metasplit.analysis.comparisons import Comparison
from metasplit.analysis.grouping import Trial
from metasplit.analysis.scorings import ScoreKey
from metasplit.analysis.tables import Table


class Cell(NamedTuple):
    mean: float
    spread: float | None
    """Over seeds or, where there is only one, over episodes. A difference has the one that gives its verdict."""
    seeds: int
    leaks: tuple[str, ...]
    is_clear: bool = False
    is_over_both: bool = False


def score_cell(trial: Trial, key: ScoreKey) -> Cell | None:
    score, seeds = trial.estimate(key), len(trial.seeds(key))
    return score and Cell(score.mean, score.over_seeds if seeds > 1 else score.over_episodes, seeds, trial.leaks(key))


def difference_cell(one: Comparison) -> Cell:
    value, is_clear = one.difference, bool(one.difference.excludes_zero)
    return Cell(value.mean, value.deciding, one.seeds, one.leaks, is_clear, value.over_both is not None)


@dataclass(frozen=True)
class Grid:
    quantity: str
    """Such as "test accuracy (%)"."""
    subject: str
    corner: str
    cells: dict[tuple[str, str], Cell]
    """By row and column. The rows are in the order of their first cells."""
    columns: list[str]
    remarks: str = ""
    kept: tuple[str, ...] = ()
    """The names of the runs that were scored with the weights from before their first episode."""
    is_difference: bool = False

    @property
    def rows(self) -> list[str]:
        return list(dict.fromkeys(row for row, _ in self.cells))

    def table(self) -> Table:
        seeds = {cell.seeds for cell in self.cells.values()}
        style = "+" * self.is_difference + ("z.2f" if "%" in self.quantity else "z.4g")

        def text(cell: Cell | None) -> str:
            if cell is None:
                return ""
            spread = "" if cell.spread is None else f" ± {cell.spread:{style.lstrip('+').replace('4', '2')}}"
            fewer = "" if cell.seeds == max(seeds) else "*" if cell.seeds == 1 else f" ({cell.seeds})"
            return f"{cell.mean:{style}}{spread}" + "†" * cell.is_clear + LEAK * bool(cell.leaks) + fewer

        sentences = [
            f"{self.quantity[0].upper()}{self.quantity[1:]}: {self.subject}.",
            f"Mean ± {intervals(self.cells.values(), '* has')}.",
            f"Brackets give the seeds of a cell with fewer than {max(seeds)}." * (len(seeds - {1}) > 1),
            "† excludes zero." * any(cell.is_clear for cell in self.cells.values()),
            "One seed gets no verdict." * (self.is_difference and 1 in seeds),
            self.remarks,
            *kept_sentences(self.kept),
            *leak_sentences(reason for cell in self.cells.values() for reason in cell.leaks),
        ]
        lines = [[row, *(text(self.cells.get((row, column))) for column in self.columns)] for row in self.rows]
        return Table(" ".join(filter(None, sentences)), [self.corner, *self.columns], lines)


def intervals(cells: Collection[Cell], single: str) -> str:
    """What the spreads are. `single` says how those of one seed are marked."""
    counts = {cell.seeds for cell in cells}
    if not (several := sorted(counts - {1})):
        return "95% interval over episodes, from one seed"
    seeds = f"{several[0]} to {several[-1]}" if len(several) > 1 else several[0]
    both = {cell.is_over_both for cell in cells if cell.seeds > 1}
    episodes = " and episodes together" * (True in both) + ", where the runs kept their episodes" * (len(both) > 1)
    return f"95% interval over {seeds} seeds{episodes}" + f"; {single} one seed, over episodes" * (1 in counts)

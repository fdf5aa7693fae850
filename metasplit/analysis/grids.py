"""One figure and one interval in each cell: what a compact table prints, and a plot draws."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from metasplit.analysis.caveats import Caveats
from metasplit.analysis.tables import Table
from metasplit.intervals import Estimate

NO_CAVEATS = Caveats()


class Cell(NamedTuple):
    mean: float
    spread: float | None
    """Over seeds or, where there is only one, over episodes."""
    seeds: int
    is_clear: bool = False

    @classmethod
    def of(cls, value: Estimate, seeds: int, is_clear: bool | None = False) -> "Cell":
        return cls(value.mean, value.over_seeds if seeds > 1 else value.over_episodes, seeds, bool(is_clear))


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
    caveats: Caveats = NO_CAVEATS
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
            return f"{cell.mean:{style}}{spread}" + "†" * cell.is_clear + fewer

        sentences = [
            f"{self.quantity[0].upper()}{self.quantity[1:]}: {self.subject}.",
            f"Mean ± {intervals(self.cells.values(), '* has')}.",
            f"Brackets give the seeds of a cell with fewer than {max(seeds)}." * (len(seeds - {1}) > 1),
            self.remarks,
            *self.caveats.sentences(),
        ]
        lines = [[row, *(text(self.cells.get((row, column))) for column in self.columns)] for row in self.rows]
        return Table(" ".join(filter(None, sentences)), [self.corner, *self.columns], lines)


def intervals(cells: Iterable[Cell], single: str) -> str:
    """What the spreads are. `single` says how those of one seed are marked."""
    counts = {cell.seeds for cell in cells}
    if not (several := sorted(counts - {1})):
        return "95% interval over episodes, from one seed"
    seeds = f"{several[0]} to {several[-1]}" if len(several) > 1 else several[0]
    return f"95% interval over {seeds} seeds" + f"; {single} one seed, over episodes" * (1 in counts)

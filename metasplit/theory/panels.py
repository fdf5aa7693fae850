"""What a study produces: the numbers of one plot, and their rows in a CSV file."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from metasplit.intervals import half_widths

Row = dict[str, str | float | None]


@dataclass(frozen=True)
class Curve:
    """A line of theory, simulated points, or both, with one value for each x of its panel."""

    label: str
    theory: Sequence[float] | np.ndarray | None = None
    samples: np.ndarray | None = None  # (repeats, x)
    lam: Sequence[float | None] | None = None

    @property
    def mean(self) -> np.ndarray | None:
        return None if self.samples is None else self.samples.mean(axis=0)

    @property
    def interval(self) -> np.ndarray | None:
        return None if self.samples is None or len(self.samples) < 2 else half_widths(self.samples)


@dataclass(frozen=True)
class Panel:
    name: str
    title: str
    setting: str
    x_label: str
    y_label: str
    x: Sequence[float] | np.ndarray
    curves: Sequence[Curve]
    log_axes: Literal["", "x", "y", "xy"] = ""

    def rows(self) -> Iterator[Row]:
        for curve in self.curves:
            columns = {"lam": curve.lam, "theory": curve.theory, "simulated": curve.mean, "ci95": curve.interval}
            for index, x in enumerate(self.x):
                cells = {name: None if values is None else values[index] for name, values in columns.items()}
                yield {"series": curve.label, "x": x, **cells}


@dataclass(frozen=True)
class WinnerMap:
    """The losses of several methods on a grid of label noise and misspecification."""

    name: str
    title: str
    setting: str
    labels: Sequence[str]
    noise: np.ndarray
    misspecification: np.ndarray
    losses: np.ndarray  # (repeats, methods, misspecification, noise)

    def winners(self) -> tuple[np.ndarray, np.ndarray]:
        """Each cell's best method, and whether its paired lead over the second exceeds the 95% interval."""
        order = self.losses.mean(axis=0).argsort(axis=0)
        ranked = np.take_along_axis(self.losses, order[None], axis=1)
        lead = ranked[:, 1] - ranked[:, 0]
        return order[0], lead.mean(axis=0) > half_widths(lead)

    def rows(self) -> Iterator[Row]:
        mean, interval = self.losses.mean(axis=0), half_widths(self.losses)
        winner, clear = self.winners()
        for method, row, column in np.ndindex(mean.shape):
            verdict = "clear" if clear[row, column] else "unclear"
            yield {
                "series": self.labels[method],
                "noise": self.noise[column],
                "misspecification": self.misspecification[row],
                "simulated": mean[method, row, column],
                "ci95": float(interval[method, row, column]),
                "win": verdict if winner[row, column] == method else None,
            }

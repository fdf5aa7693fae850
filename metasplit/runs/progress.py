"""What a run has learned about itself so far. All of it is checkpointed."""

import math
from dataclasses import dataclass, field
from typing import Any

from metasplit.models.base import Weights

ROSE_WARNING = 0.25
STATIONARITY_WARNING = 0.75


@dataclass
class Progress:
    step: int = 0
    seconds: float = 0.0
    history: list[dict[str, Any]] = field(default_factory=list)
    """The summary of each validation, with its step."""
    best: dict[str, Any] = field(default_factory=dict)
    best_weights: Weights = field(default_factory=dict)
    best_episodes: dict[str, list[float]] = field(default_factory=dict)
    figure_sums: dict[str, float] = field(default_factory=dict)
    figure_counts: dict[str, int] = field(default_factory=dict)

    def is_best(self, summary: dict[str, Any]) -> bool:
        return not self.best or _merit(summary) > _merit(self.best)

    def add_figures(self, figures: dict[str, float]) -> None:
        for name, value in figures.items():
            if math.isfinite(value):
                self.figure_sums[name] = self.figure_sums.get(name, 0.0) + value
                self.figure_counts[name] = self.figure_counts.get(name, 0) + 1

    def mean_figures(self) -> dict[str, float]:
        return {name: total / self.figure_counts[name] for name, total in self.figure_sums.items()}


def _merit(summary: dict[str, Any]) -> tuple[float, float]:
    """Accuracy decides, and the loss breaks a tie or stands in where there are no classes."""
    return summary["accuracy"] or 0.0, -summary["loss"]


def rising_warning(share: float) -> str | None:
    if share <= ROSE_WARNING:
        return None
    return (
        f"The inner objective rose in {share:.0%} of recent tasks, so the inner loop is not converging. Lower inner.lr."
    )


def stationarity_warning(stationarity: float) -> str | None:
    """An inner loop can overshoot on every step and still lower its objective, which `rising_warning` misses."""
    if stationarity <= STATIONARITY_WARNING:
        return None
    return (
        f"The inner loop ended far from a minimum (stationarity {stationarity:.2f}), and this method's gradient "
        "assumes one. Lower inner.lr, or raise inner.steps."
    )

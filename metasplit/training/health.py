"""Watches a run's figures, and says when they mean trouble."""

import collections
import logging
import statistics

from metasplit.errors import MetasplitError

ROSE_WARNING = 0.25
STATIONARITY_WARNING = 0.75

logger = logging.getLogger(__name__)


class Monitor:
    def __init__(self, step: int, skipped: int, learns_head: bool) -> None:
        self._step, self._skipped, self._learns_head = step, skipped, learns_head
        self._rose: collections.deque[float] = collections.deque(maxlen=8)
        self._warned = False

    def check(self, figures: dict[str, float], step: int, skipped_in_all: int) -> None:
        steps, skipped = step - self._step, skipped_in_all - self._skipped
        self._step, self._skipped = step, skipped_in_all
        if skipped == steps and (steps > 1 or skipped_in_all >= min(5, step)):
            raise MetasplitError(
                f"Training diverged: by step {step} no gradient was finite any more. None of those "
                "reached the weights. Lower inner.lr, or else outer.lr."
            )
        if figures["gradient_norm"] == 0 and step == 1 and not self._learns_head:
            raise MetasplitError(
                "Nothing would be learned: the head stays at zero, and no other weight gets a gradient. "
                "Set outer.learn_head=true, raise inner.steps, or let more of the model adapt."
            )
        if skipped:
            logger.warning(
                "Skipped %d of the last %d steps, whose gradient was not finite. Lower inner.lr.", skipped, steps
            )
        self._rose.append(figures.get("inner_rose", 0))
        share = statistics.fmean(self._rose)
        if len(self._rose) == self._rose.maxlen and share > ROSE_WARNING and not self._warned:
            logger.warning(_rising(share, "recent tasks"))
            self._warned = True


def closing_warnings(diagnostics: dict[str, float], assumes_minimum: bool, skipped: int) -> list[str]:
    warnings = []
    if (share := diagnostics.get("inner_rose", 0)) > ROSE_WARNING:
        warnings.append(_rising(share, "tasks at the best checkpoint"))
    # An inner loop can overshoot on every step and still lower its objective.
    if assumes_minimum and (stationarity := diagnostics.get("stationarity", 0)) > STATIONARITY_WARNING:
        warnings.append(
            f"The inner loop ended far from a minimum (stationarity {stationarity:.2f}), and this method's gradient "
            "assumes one. Lower inner.lr, or raise inner.steps."
        )
    if skipped:
        warnings.append(f"{skipped} steps were skipped because their gradient was not finite. Lower inner.lr.")
    return warnings


def _rising(share: float, tasks: str) -> str:
    return f"The inner objective rose in {share:.0%} of {tasks}, so the inner loop is not converging. Lower inner.lr."

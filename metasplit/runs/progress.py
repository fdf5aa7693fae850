"""How far a run has come, and its best validation so far. All of it is checkpointed."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from metasplit.models.meta_model import Learned

PREVIOUS_BEST = "displaced"  # its key on disk


class Validation(NamedTuple):
    summary: dict[str, Any]
    """The scores, with the step."""
    episodes: dict[str, list[float]]
    learned: Learned

    @property
    def step(self) -> int:
        return self.summary["step"]

    @property
    def merit(self) -> tuple[float, float]:
        """Accuracy decides, and the loss breaks a tie or stands in where there are no classes."""
        return self.summary["accuracy"] or 0.0, -self.summary["loss"]


@dataclass
class Progress:
    step: int = 0
    seconds: float = 0.0
    history: list[dict[str, Any]] = field(default_factory=list)
    """The summary of each validation."""
    best: Validation | None = None
    previous_best: Validation | None = None
    """The best before the closing validation beat it. A longer run has no validation at that step."""

    @property
    def is_validated(self) -> bool:
        return bool(self.history) and self.history[-1]["step"] == self.step

    def record(self, validation: Validation, scheduled: bool) -> bool:
        """Returns whether it is the best so far."""
        self.history.append(validation.summary)
        if self.best and validation.merit <= self.best.merit:
            return False
        self.best, self.previous_best = validation, None if scheduled else self.best
        return True

    def without_closing_validation(self) -> "Progress | None":
        """As if the last validation had not been. None if that was the best and the first release kept no other."""
        history = self.history[:-1]
        if self.best and self.best.step != self.step:
            return replace(self, history=history)
        return (
            replace(self, history=history, best=self.previous_best, previous_best=None)
            if self.previous_best or not history
            else None
        )

    def stored(self) -> dict[str, Any]:
        counted = {"step": self.step, "seconds": self.seconds, "history": self.history}
        return counted | _stored("best", self.best) | _stored(PREVIOUS_BEST, self.previous_best)

    @classmethod
    def from_stored(cls, stored: dict[str, Any]) -> "Progress":
        return cls(
            stored["step"], stored["seconds"], stored["history"], _read("best", stored), _read(PREVIOUS_BEST, stored)
        )


def _stored(key: str, validation: Validation | None) -> dict[str, Any]:
    summary, episodes, (weights, state) = validation or ({}, {}, ({}, {}))
    return {key: summary, f"{key}_episodes": episodes, f"{key}_weights": weights, f"{key}_state": state}


def _read(key: str, stored: dict[str, Any]) -> Validation | None:
    if not stored.get(key):
        return None
    learned = Learned(stored[f"{key}_weights"], stored.get(f"{key}_state", {}))
    return Validation(stored[key], stored[f"{key}_episodes"], learned)

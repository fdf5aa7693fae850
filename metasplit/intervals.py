"""Every 95% interval. Those over episodes and over seeds answer different questions; a reported figure needs both."""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np


class Estimate(NamedTuple):
    """A mean, and the half-widths of its intervals; None where there is one sample."""

    mean: float
    over_episodes: float | None
    """How much it would move on other episodes, with these trained networks."""
    over_seeds: float | None
    """How much it would move with other training seeds, on these episodes."""
    over_both: float | None

    @property
    def widest(self) -> float | None:
        """The interval that covers the most. Seeds share their episodes, so theirs alone can be far too narrow."""
        return next((one for one in (self.over_both, self.over_seeds, self.over_episodes) if one is not None), None)

    @property
    def excludes_zero(self) -> bool | None:
        """None with one seed, which cannot show how much training varies."""
        return None if self.over_seeds is None or self.widest is None else abs(self.mean) > self.widest


def estimate(scores: np.ndarray) -> Estimate:
    """From (seeds, episodes) of scores, or of paired differences."""
    both = _crossed_half_width(scores) if min(scores.shape) > 1 else None
    return Estimate(float(scores.mean()), half_width(scores.mean(0)), half_width(scores.mean(1)), both)


def _crossed_half_width(scores: np.ndarray) -> float:
    """Seeds and episodes as crossed random effects.

    The seeds' interval already holds the residual noise, so the episodes add only their own effect. Each part
    keeps its own degrees of freedom, which errs on the wide side. A few seeds can agree by luck more closely than
    that noise allows, so the result is never less than the interval over episodes.
    """
    seeds, episodes = scores.shape
    residual = (scores - scores.mean(1, keepdims=True)).var(0, ddof=1).sum() / (episodes - 1)
    episode_effect = max(0.0, scores.mean(0).var(ddof=1) - residual / seeds)
    both = math.hypot(half_width(scores.mean(1)) or 0, _student(episodes) * math.sqrt(episode_effect / episodes))
    return max(both, half_width(scores.mean(0)) or 0)


def half_width(samples: np.ndarray) -> float | None:
    """Student's t."""
    return float(half_widths(samples)) if len(samples) > 1 else None


def half_widths(samples: np.ndarray) -> np.ndarray:
    """The same along the first axis, for two samples or more."""
    return _student(len(samples)) * samples.std(axis=0, ddof=1) / math.sqrt(len(samples))


def normal_half_width(samples: Sequence[float]) -> float | None:
    """1.96 standard errors, which is how the literature reports a score over episodes."""
    return 1.96 * statistics.stdev(samples) / math.sqrt(len(samples)) if len(samples) > 1 else None


def _student(samples: int) -> float:
    from scipy.special import stdtrit  # training does without SciPy, which is slow to import

    return float(stdtrit(samples - 1, 0.975))

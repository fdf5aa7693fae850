"""95% intervals over episodes and over seeds. They answer different questions; a verdict needs both."""

import math
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit


class Estimate(NamedTuple):
    """A mean, and the half-widths of its intervals; None where there is one sample."""

    mean: float
    over_episodes: float | None
    """How much it would move on other episodes, with these trained networks."""
    over_seeds: float | None
    """How much it would move with other training seeds, on these episodes."""
    over_both: float | None

    @property
    def excludes_zero(self) -> bool | None:
        """None with one seed, which cannot show how much training varies."""
        return None if self.over_both is None else abs(self.mean) > self.over_both


def estimate(scores: np.ndarray) -> Estimate:
    """From (seeds, episodes) of scores, or of paired differences."""
    both = _crossed_half_width(scores) if min(scores.shape) > 1 else None
    return Estimate(float(scores.mean()), half_width(scores.mean(0)), half_width(scores.mean(1)), both)


def _crossed_half_width(scores: np.ndarray) -> float:
    """Seeds and episodes as crossed random effects.

    The seeds' interval already holds the residual noise, so the episodes add only their own effect. Each part
    keeps its own degrees of freedom, which errs on the wide side.
    """
    seeds, episodes = scores.shape
    residual = (scores - scores.mean(1, keepdims=True)).var(0, ddof=1).sum() / (episodes - 1)
    episode_effect = max(0.0, scores.mean(0).var(ddof=1) - residual / seeds)
    return math.hypot(
        half_width(scores.mean(1)) or 0, stdtrit(episodes - 1, 0.975) * math.sqrt(episode_effect / episodes)
    )


def half_width(samples: np.ndarray) -> float | None:
    """Student's t."""
    count = len(samples)
    return float(stdtrit(count - 1, 0.975) * samples.std(ddof=1) / math.sqrt(count)) if count > 1 else None

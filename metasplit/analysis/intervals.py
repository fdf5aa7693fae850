"""95% intervals over episodes and over seeds. They answer different questions, so they are never merged."""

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

    @property
    def excludes_zero(self) -> bool | None:
        """Whether both intervals do. None with one seed, which cannot show how much training varies."""
        if self.over_seeds is None or self.over_episodes is None:
            return None
        return abs(self.mean) > max(self.over_episodes, self.over_seeds)


def estimate(scores: np.ndarray) -> Estimate:
    """From (seeds, episodes) of scores, or of paired differences."""
    return Estimate(float(scores.mean()), half_width(scores.mean(0)), half_width(scores.mean(1)))


def half_width(samples: np.ndarray) -> float | None:
    """Student's t."""
    count = len(samples)
    return float(stdtrit(count - 1, 0.975) * samples.std(ddof=1) / math.sqrt(count)) if count > 1 else None

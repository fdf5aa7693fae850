"""Appendix A.2 of Bai et al.: d = 1, and every example is (1, 3) or (3, −1) with equal odds.

A task is fixed by how many examples it has of each kind, so every expectation is a short binomial sum.
"""

import numpy as np
from scipy.stats import binom

from metasplit.theory.estimators import Estimator

INPUTS = np.array([1.0, 3.0])
LABELS = np.array([3.0, -1.0])


def sample_tasks(tasks: int, n: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    kinds = rng.integers(2, size=(tasks, n))
    return INPUTS[kinds][:, :, None], LABELS[kinds]


def _enumerate_tasks(n: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Inputs, labels and probabilities of all tasks, up to the order of the first n − 1 examples."""
    counts, last = np.repeat(np.arange(n), 2), np.tile([0, 1], n)
    kinds = np.column_stack([np.arange(n - 1) < counts[:, None], last])
    return INPUTS[kinds], LABELS[kinds], binom.pmf(counts, n - 1, 0.5) / 2


def limiting_estimate(estimator: Estimator, n: int) -> tuple[float, float]:
    """The estimate from infinitely many tasks, and T times the variance of the estimate from T tasks.

    The estimator may single out the last example, as a split with n1 = n − 1 does, but no other.
    """
    x, y, probability = _enumerate_tasks(n)
    z = estimator.weigh(x[:, :, None])[:, :, 0]
    curvature = probability @ (z * x).sum(axis=1)
    limit = probability @ (z * y).sum(axis=1) / curvature
    return limit, probability @ (z * (y - limit * x)).sum(axis=1) ** 2 / curvature**2


def best_centroid(n: int, lam: float) -> tuple[float, float]:
    """The minimiser and the second derivative of the test loss, when new tasks adapt on n examples."""
    x, y, probability = _enumerate_tasks(n)
    shifted = (x**2).mean(axis=1) + lam
    # The adapted weight is kept·w0 + fitted. E[xy] = 0, so the test loss is E[x²]/2 times its square, plus a constant.
    kept, fitted = lam / shifted, (x * y).mean(axis=1) / shifted
    return -probability @ (kept * fitted) / (probability @ kept**2), np.mean(INPUTS**2) * (probability @ kept**2)

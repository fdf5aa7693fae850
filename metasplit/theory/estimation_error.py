"""The squared error of an estimated centroid, averaged exactly over everything but the inputs.

One sampled error scatters by about √(2/d) of its mean. It is a quadratic form in the task weights and the label
noise, so their average is a trace, and only the inputs need sampling.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from metasplit.theory.checks import as_inputs, require_non_negative
from metasplit.theory.estimators import Estimator, invert_curvature, pooled_product
from metasplit.theory.ridge import transpose
from metasplit.theory.sampling import input_batches


def gradient_covariance(z: np.ndarray, x: np.ndarray, noise: float, task_scale: float) -> np.ndarray:
    """Σ Zᵀ·Cov(y)·Z over tasks, with Cov(y) = (task_scale²/d)·XXᵀ + noise²."""
    n, d = x.shape[1:]
    spread = (x @ transpose(x)) @ z if n < d else x @ (transpose(x) @ z)
    return pooled_product(z, task_scale**2 / d * spread + noise**2 * z)


def sandwich_error(curvature: np.ndarray, covariance: np.ndarray, shrinkage: float, centroid_scale: float) -> float:
    """tr[H⁻¹(covariance + the prior's pull)H⁻¹] with H = curvature + shrinkage."""
    inverse = invert_curvature(curvature, shrinkage)
    pull = (shrinkage * centroid_scale) ** 2 / len(curvature)
    return float(np.vdot(inverse, covariance @ inverse + pull * inverse))


def expected_error(
    estimator: Estimator, x: ArrayLike, *, noise: float = 0.0, task_scale: float = 1.0, centroid_scale: float = 1.0
) -> float:
    """E‖ŵ0 − w0‖² on the inputs `x` of shape (tasks, n, d).

    Tasks have weights of mean w0 and covariance task_scale²/d, and labels Xw with noise of deviation `noise`. The
    centroid has covariance centroid_scale²/d about zero, which matters only to `Bayes`.
    """
    for name, value in (("noise", noise), ("task_scale", task_scale), ("centroid_scale", centroid_scale)):
        require_non_negative(name, value)
    x = as_inputs(x)
    z = estimator.weigh(x)
    covariance = gradient_covariance(z, x, noise, task_scale)
    return sandwich_error(pooled_product(z, x), covariance, estimator.shrinkage, centroid_scale)


def growing_pool_errors(
    estimators: Sequence[Estimator], d: int, n: int, task_counts: Sequence[int], noise: float, rng: np.random.Generator
) -> np.ndarray:
    """`expected_error` at unit scales as one Gaussian pool grows through `task_counts`: (estimators, task counts).

    All estimators see the same inputs, so their differences are sharper than their error bars suggest.
    """
    curvature, covariance = np.zeros((2, len(estimators), d, d))
    errors = np.empty((len(estimators), len(task_counts)))
    for column, new_tasks in enumerate(np.diff(task_counts, prepend=0).tolist()):
        for x in input_batches(new_tasks, n, d, rng):
            for row, estimator in enumerate(estimators):
                z = estimator.weigh(x)
                curvature[row] += pooled_product(z, x)
                covariance[row] += gradient_covariance(z, x, noise, task_scale=1.0)
        for row, estimator in enumerate(estimators):
            errors[row, column] = sandwich_error(curvature[row], covariance[row], estimator.shrinkage, 1.0)
    return errors

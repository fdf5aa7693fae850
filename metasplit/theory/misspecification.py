"""Tasks that no linear model fits: y = wᵀx + noise·ξ + misspecification·bend(x)·uᵀx, for a shared unit vector u.

As in the one-dimensional counter-example, the slope depends on the input's length. The added term has unit variance
and is uncorrelated with x, so w stays the best linear predictor. An estimator is scored by the test loss of its
centroid above that of the best centroid, when new tasks adapt on n examples with the same λ.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from metasplit.theory.estimation_error import gradient_covariance, sandwich_error
from metasplit.theory.estimators import Estimator, invert_curvature, pooled_product
from metasplit.theory.ridge import ridge_map
from metasplit.theory.sampling import input_batches


class Optimum(NamedTuple):
    """The test loss is (curvature/2)·‖ŵ0 − w0 − misspecification·shift·u‖² plus a constant."""

    shift: float
    curvature: float


def bend(x: np.ndarray) -> np.ndarray:
    """The change of slope at each input, of shape (tasks, n, 1). Weighted by (uᵀx)², ‖x‖² is χ² with d + 2 degrees."""
    degrees = x.shape[-1] + 2
    return ((x**2).sum(axis=-1, keepdims=True) - degrees) / np.sqrt(2 * degrees)


def find_optimum(d: int, n: int, lam: float, draws: int, rng: np.random.Generator) -> Optimum:
    """Both expectations are multiples of I, so they are estimated by traces over `draws` tasks."""
    pull = curvature = 0.0
    for x in input_batches(draws, n, d, rng):
        once, twice = ridge_map(x, lam), ridge_map(x, lam, power=2)
        pull += lam * np.vdot(twice, bend(x) * x)
        # λ²(S + λ)⁻² = I − (S + λ)⁻¹S − λ(S + λ)⁻²S
        curvature += len(x) * d - np.vdot(once + lam * twice, x)
    return Optimum(shift=-pull / curvature, curvature=curvature / (draws * d))


def excess_loss_terms(estimators: Sequence[Estimator], x: np.ndarray, optimum: Optimum) -> np.ndarray:
    """The coefficients of 1, noise² and misspecification² in the excess test loss: (estimators, 3).

    They are exact averages over the task weights (R = 1), the label noise and the direction u.
    """
    d = x.shape[-1]
    terms = []
    for estimator in estimators:
        z = estimator.weigh(x)
        curvature = pooled_product(z, x)
        from_tasks = sandwich_error(curvature, gradient_covariance(z, x, noise=0, task_scale=1), 0, 0)
        from_noise = sandwich_error(curvature, pooled_product(z, z), 0, 0)
        miss = invert_curvature(curvature) @ pooled_product(z, bend(x) * x) - optimum.shift * np.eye(d)
        terms.append([from_tasks, from_noise, np.vdot(miss, miss) / d])
    return optimum.curvature / 2 * np.array(terms)

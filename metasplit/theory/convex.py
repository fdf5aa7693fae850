"""Saunshi et al., appendix B: linear learners on tasks with weights ±w*, where r = ‖w*‖.

The two signs are equally likely, so no start beats zero (lemma B.2) and every learner here starts there.
"""

import numpy as np

from metasplit.theory.checks import require_integer, require_non_negative, require_positive


def convex_lower_bound(d: int, n: int, *, r: float = 1.0, noise: float = 1.0) -> float:
    """Theorem 4.1: the excess risk that ridge regression and gradient descent cannot beat, from any start."""
    require_integer("d", d, minimum=1)
    require_integer("n", n, minimum=1)
    require_positive("r", r)
    require_non_negative("noise", noise)
    if n >= d:
        return d * r**2 * noise**2 / (r**2 * n + noise**2 * d)
    return n / d * r**2 * noise**2 / (r**2 + noise**2) + (1 - n / d) * r**2


def ridge_risk(spectra: np.ndarray, n: int, lam: float, r: float = 1.0, noise: float = 1.0) -> float:
    """The excess risk of ridge regression, from draws of the eigenvalues of S. The best λ is d·noise²/(n·r²)."""
    return _spectral_risk(spectra, n, lam / (spectra + lam), r, noise)


def descent_risk(spectra: np.ndarray, n: int, rate: float, steps: int, r: float = 1.0, noise: float = 1.0) -> float:
    """The excess risk of `gradient_descent`, from draws of the eigenvalues of S."""
    return _spectral_risk(spectra, n, (1 - rate * spectra) ** steps, r, noise)


def _spectral_risk(spectra: np.ndarray, n: int, unlearned: np.ndarray, r: float, noise: float) -> float:
    """Bias plus variance of a learner that misses the share `unlearned` of each eigendirection."""
    amplification = np.divide((1 - unlearned) ** 2, spectra, out=np.zeros_like(spectra), where=spectra > 0)
    return float(r**2 * np.mean(unlearned**2) + noise**2 / n * amplification.sum(axis=1).mean())


def tune_descent(spectra: np.ndarray, n: int) -> tuple[float, int]:
    """The rate and the number of steps of least risk at r = noise = 1, on a grid of stable rates."""
    rates = np.geomspace(0.05, 2, 24) / spectra.max(axis=1).mean()
    grid = [(rate, steps) for rate in rates for steps in (1, 2, 4, 8, 16)]
    return min(grid, key=lambda choice: descent_risk(spectra, n, *choice))


def gradient_descent(x: np.ndarray, y: np.ndarray, rate: float, steps: int) -> np.ndarray:
    """Full-batch steps on ‖Xw − y‖²/2n from zero, for each task: (tasks, d)."""
    weights = np.zeros((len(x), x.shape[2]))
    for _ in range(steps):
        residuals = y - np.einsum("tnd,td->tn", x, weights)
        weights += rate / x.shape[1] * np.einsum("tnd,tn->td", x, residuals)
    return weights

"""The inner loop of the linear model: ridge regression toward a centroid (Bai et al. §2)."""

import numpy as np
from numpy.typing import ArrayLike

from metasplit.errors import MetasplitError
from metasplit.theory.checks import as_inputs, as_labels, require_positive


def transpose(matrices: np.ndarray) -> np.ndarray:
    return matrices.swapaxes(-1, -2)


def shifted_inverse(matrices: np.ndarray, shift: float) -> np.ndarray:
    return np.linalg.inv(matrices + shift * np.eye(matrices.shape[-1]))


def ridge_map(x: np.ndarray, lam: float, power: int = 1) -> np.ndarray:
    """X(S + λ)^(−power)/n for each task, with S = XᵀX/n, in the shape of `x`.

    It equals (XXᵀ/n + λ)^(−power)X/n, so only the smaller Gram matrix is inverted. That one has full rank, which
    also makes λ = 0 the minimum-norm limit.
    """
    n, d = x.shape[-2:]
    if n == 0:
        return x
    gram = x @ transpose(x) if n < d else transpose(x) @ x
    inverse = np.linalg.matrix_power(shifted_inverse(gram / n, lam), power) / n
    return inverse @ x if n < d else x @ inverse


def ridge_solve(x: ArrayLike, y: ArrayLike, centroid: ArrayLike, lam: float) -> np.ndarray:
    """argmin_w ‖Xw − y‖²/2n + (λ/2)‖w − centroid‖² for each task: (tasks, n, d), (tasks, n), (d,) → (tasks, d)."""
    require_positive("lam", lam)
    x = as_inputs(x)
    centroid = np.asarray(centroid, dtype=np.float64)
    if centroid.shape != x.shape[2:]:
        raise MetasplitError(f"centroid has shape {centroid.shape}: pass one weight an input, shape {x.shape[2:]}.")
    return centroid + np.einsum("tnd,tn->td", ridge_map(x, lam), as_labels(y, x) - x @ centroid)

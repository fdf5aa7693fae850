"""The constants C in E‖ŵ0 − w0‖² ≈ C/T for many tasks T, Gaussian inputs and R = 1 (Bai et al., theorems 3 and 4)."""

import math

import numpy as np
from scipy.optimize import minimize_scalar

from metasplit.theory.checks import require_integer, require_non_negative, require_positive
from metasplit.theory.estimation_error import gradient_covariance
from metasplit.theory.estimators import Estimator, TrainTrain, TrainVal
from metasplit.theory.sampling import covariance_spectra, input_batches


def rho(lam: float, gamma: float) -> float:
    """The train-train constant ρ(λ, γ) as d, n → ∞ with d/n → γ.

    The printed formula divides by a − √(a² − 4γ), which cancels at large λ. Here it is 4γ/(a + √(a² − 4γ)).
    """
    require_positive("lam", lam)
    require_positive("gamma", gamma)
    root = math.sqrt((lam + gamma - 1) ** 2 + 4 * lam)
    return ((gamma - 1) ** 2 + (gamma + 1) * lam) * (lam + gamma + 1 + root) ** 2 / (4 * root**3)


def best_lam(gamma: float) -> float:
    """The λ that minimises ρ(λ, γ)."""
    require_positive("gamma", gamma)
    # The minimiser runs from 1 at γ = 0 through ½ at γ = 1 to nearly γ.
    search = minimize_scalar(rho, args=(gamma,), bounds=(0.25, 2 + gamma), method="bounded", options={"xatol": 1e-9})
    return float(search.x)


def rho_upper_bound(gamma: float) -> float:
    """Theorem 4's bound on the best ρ, which is tight at γ = 1."""
    return max(1 + 5 * gamma / 27, 5 / 27 + gamma)


def best_train_val_constant(d: float, n2: int) -> float:
    """The train-val constant as λ → ∞, which is its infimum (lemma D.1)."""
    return (d + n2 + 1) / n2


def train_train_constant(spectra: np.ndarray, n: int, lam: float, noise: float = 0.0) -> float:
    """Theorem 3's train-train constant from draws of the eigenvalues of S, with a further term for label noise."""
    weight = spectra / (spectra + lam) ** 2
    noise_term = noise**2 * spectra.shape[1] / n * weight / (spectra + lam) ** 2
    return float(np.mean(weight**2 + noise_term) / np.mean(weight) ** 2)


def train_val_constant(spectra: np.ndarray, n2: int, lam: float) -> float:
    """Theorem 3's train-val constant from draws of the eigenvalues of S1, the covariance of the training split."""
    weight = (lam / (spectra + lam)) ** 2
    second_moment = np.mean(weight.sum(axis=1) ** 2 + (n2 + 1) * (weight**2).sum(axis=1))
    return float(second_moment / (spectra.shape[1] * n2 * np.mean(weight) ** 2))


def trace_constant(estimator: Estimator, d: int, n: int, noise: float, draws: int, rng: np.random.Generator) -> float:
    """The constant of any estimator. Inputs are isotropic, so E[ZᵀX] is a multiple of I and traces are enough."""
    curvature = covariance = 0.0
    for x in input_batches(draws, n, d, rng):
        z = estimator.weigh(x)
        curvature += np.vdot(z, x) / draws
        covariance += np.trace(gradient_covariance(z, x, noise, task_scale=1.0)) / draws
    return float(covariance / (curvature / d) ** 2)


def error_constant(
    estimator: Estimator, d: int, n: int, *, noise: float = 0.0, draws: int = 1000, seed: int = 0
) -> float:
    """The limit of T·E‖ŵ0 − w0‖² as T → ∞. Its expectations over one task's inputs are means over `draws` tasks."""
    for name, value, minimum in (("d", d, 1), ("n", n, 1), ("draws", draws, 1), ("seed", seed, 0)):
        require_integer(name, value, minimum)
    require_non_negative("noise", noise)
    rng = np.random.default_rng(seed)
    if isinstance(estimator, TrainTrain):
        return train_train_constant(covariance_spectra(draws, n, d, rng), n, estimator.lam, noise)
    if isinstance(estimator, TrainVal) and noise == 0:
        n2 = estimator.validation_size(n)
        return train_val_constant(covariance_spectra(draws, estimator.n1, d, rng), n2, estimator.lam)
    return trace_constant(estimator, d, n, noise, draws, rng)

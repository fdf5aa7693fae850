"""Beyond the paper: the envelope and Bayes estimators on the axes of figures 1(b) and 1(c) of Bai et al."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from metasplit.theory.constants import best_lam, train_train_constant
from metasplit.theory.estimators import Bayes, Envelope, TrainTrain, TrainVal
from metasplit.theory.panels import Panel
from metasplit.theory.sampling import covariance_spectra
from metasplit.theory.studies import sweeps
from metasplit.theory.studies.rates import LARGE_LAM, describe_lam
from metasplit.theory.tuning import tune_lam

# Stands in for λ → 0, where the envelope estimator is at its best without noise.
SMALL_LAM = 1e-3


def _methods(d: int, n: int, lam: float | None, noise: float, rng: np.random.Generator) -> sweeps.Methods:
    return {
        "train-train": TrainTrain(lam or _best_train_train_lam(d, n, noise, rng)),
        "train-val, n₁ = 0": TrainVal(lam or LARGE_LAM, n1=0),
        "envelope": Envelope(lam or max(d * noise**2 / n, SMALL_LAM)),
        "Bayes": Bayes(noise),
    }


def _best_train_train_lam(d: int, n: int, noise: float, rng: np.random.Generator) -> float:
    if noise == 0:
        return best_lam(d / n)
    spectra = covariance_spectra(sweeps.draws_for(d, n), n, d, rng)
    return tune_lam(partial(train_train_constant, spectra, n, noise=noise))


def envelope_and_bayes(rng: np.random.Generator, d: int = 60, n: int = 20, lam: float | None = None) -> Iterator[Panel]:
    pools, tasks = 5, 100
    counts = sweeps.enough_tasks((20, 50, 100, 200, 500, 1000), d, n)
    yield Panel(
        name="envelope-by-tasks",
        title="Envelope and Bayes estimators against the number of tasks",
        setting=f"d = {d}, n = {n}, no noise, {describe_lam(lam)}, {pools} pools; the lines hold for large T",
        x_label=sweeps.TASKS_LABEL,
        y_label=sweeps.SCALED_ERROR_LABEL,
        x=counts,
        curves=sweeps.sweep_tasks(_methods(d, n, lam, 0, rng), d, n, counts, pools, rng, scaled=True),
        log_axes="x",
    )
    sizes = sweeps.dimensions(n)
    for name, noise in (("envelope-by-dimension", 0.0), ("envelope-with-noise", 0.5)):
        methods_at = partial(_methods, n=n, lam=lam, noise=noise, rng=rng)
        yield Panel(
            name=name,
            title="Envelope and Bayes estimators against dimension",
            setting=f"d is swept, n = {n}, T = {tasks}, label noise σ = {noise:g}, {describe_lam(lam)}, {pools} pools",
            x_label=sweeps.RATIO_LABEL,
            y_label=sweeps.SCALED_ERROR_LABEL,
            x=sizes / n,
            curves=sweeps.sweep_dimension(methods_at, sizes, n, tasks, pools, rng, noise),
        )

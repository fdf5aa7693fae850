from functools import partial

import numpy as np
import pytest

from metasplit.theory import convex_lower_bound, ridge_solve
from metasplit.theory.convex import descent_risk, gradient_descent, ridge_risk, tune_descent
from metasplit.theory.sampling import covariance_spectra
from metasplit.theory.tuning import tune_lam


@pytest.mark.parametrize(("d", "n"), [(3, 6), (6, 3)])
def test_spectral_risks_agree_with_running_the_learners(d, n):
    """Both learners are linear in y, so averaging over w* and the noise is a sum over one source at a time."""
    r, noise = 1.5, 0.7
    x = np.random.default_rng(0).standard_normal((n, d))
    spectra = np.zeros((1, d))
    spectra[0, : min(n, d)] = np.linalg.svd(x, compute_uv=False) ** 2 / n
    truth = np.vstack([r / np.sqrt(d) * np.eye(d), np.zeros((n, d))])
    y = truth @ x.T + np.vstack([np.zeros((d, n)), noise * np.eye(n)])
    xs = np.broadcast_to(x, (d + n, n, d))
    ridge, descent = ridge_solve(xs, y, np.zeros(d), 0.4), gradient_descent(xs, y, 0.2, 5)
    assert ridge_risk(spectra, n, 0.4, r, noise) == pytest.approx(np.sum((ridge - truth) ** 2))
    assert descent_risk(spectra, n, 0.2, 5, r, noise) == pytest.approx(np.sum((descent - truth) ** 2))


@pytest.mark.parametrize(("d", "n"), [(5, 40), (20, 20), (40, 10)])
def test_tuned_learners_stay_above_the_bound(d, n):
    spectra = covariance_spectra(300, n, d, np.random.default_rng(0))
    assert tune_lam(partial(ridge_risk, spectra, n)) == pytest.approx(d / n, rel=0.02)
    ridge, descent = ridge_risk(spectra, n, d / n), descent_risk(spectra, n, *tune_descent(spectra, n))
    assert convex_lower_bound(d, n) < ridge < descent < 1.1 * ridge


@pytest.mark.parametrize(("d", "n"), [(4, 10), (10, 4)])
def test_the_bound_is_the_best_ridge_risk_on_a_flat_spectrum(d, n):
    r, noise = 1.5, 0.7
    flat = np.where(np.arange(d) < n, max(1, d / n), 0.0)[None]
    best = ridge_risk(flat, n, d * noise**2 / (n * r**2), r, noise)
    assert convex_lower_bound(d, n, r=r, noise=noise) == pytest.approx(best)


def test_reference_risk_and_bound():
    spectra = covariance_spectra(300, 20, 100, np.random.default_rng(0))
    assert ridge_risk(spectra, 20, 5) == pytest.approx(0.907, rel=0.005)
    assert convex_lower_bound(100, 20) == pytest.approx(0.9)

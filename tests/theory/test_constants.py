from decimal import Decimal

import numpy as np
import pytest

from metasplit.errors import MetasplitError
from metasplit.theory import CrossVal, Envelope, TrainTrain, TrainVal, best_lam, error_constant, expected_error, rho
from metasplit.theory.constants import best_train_val_constant, rho_upper_bound, trace_constant
from metasplit.theory.sampling import gram_spectra


def printed_rho(lam, gamma):
    """Theorem 4's formula, with 28 digits to survive its cancellation."""
    lam, gamma = Decimal(lam), Decimal(gamma)
    root = ((lam + gamma + 1) ** 2 - 4 * gamma).sqrt()
    return float(4 * gamma**2 * ((gamma - 1) ** 2 + (gamma + 1) * lam) / (lam + gamma + 1 - root) ** 2 / root**3)


@pytest.mark.parametrize("gamma", [0.1, 1, 3])
@pytest.mark.parametrize("lam", [1e-3, 0.5, 2000, 1e7])
def test_rho_agrees_with_the_printed_formula(lam, gamma):
    assert rho(lam, gamma) == pytest.approx(printed_rho(lam, gamma), rel=1e-10)


@pytest.mark.parametrize(
    ("gamma", "lam", "constant"), [(0.5, 0.650, 1.0246), (1, 0.5, 32 / 27), (2, 1.300, 2.0492), (3, 2.2775, 3.0276)]
)
def test_reference_optima_of_rho(gamma, lam, constant):
    assert best_lam(gamma) == pytest.approx(lam, abs=5e-4)
    assert rho(best_lam(gamma), gamma) == pytest.approx(constant, abs=5e-5)


@pytest.mark.parametrize("gamma", [0.001, 0.3, 0.9, 1.1, 10, 500])
def test_best_lam_beats_a_grid_and_meets_the_bound(gamma):
    best = rho(best_lam(gamma), gamma)
    assert best <= min(rho(lam, gamma) for lam in np.geomspace(1e-4, 1e5, 500)) * (1 + 1e-12)
    assert max(1, gamma) < best < rho_upper_bound(gamma)


@pytest.mark.parametrize(("d", "n"), [(50, 100), (200, 100)])
def test_train_train_constant_approaches_rho(d, n):
    assert error_constant(TrainTrain(0.5), d, n, draws=30) == pytest.approx(rho(0.5, d / n), rel=0.005)


@pytest.mark.parametrize(("n1", "reference"), [(0, 4.05), (5, 5.0667)])
def test_train_val_constant_falls_to_its_limit(n1, reference):
    assert best_train_val_constant(60, 20 - n1) == pytest.approx(reference, abs=5e-5)
    assert error_constant(TrainVal(2000, n1), 60, 20) == pytest.approx(reference, abs=1e-4)


@pytest.mark.parametrize(("d", "n"), [(4, 10), (15, 10)])
@pytest.mark.parametrize(("estimator", "noise"), [(TrainTrain(0.2), 0), (TrainTrain(0.2), 1), (TrainVal(0.5, 5), 0)])
def test_theorem_3_agrees_with_traces_of_the_estimator(estimator, noise, d, n):
    plain = trace_constant(estimator, d, n, noise, 8000, np.random.default_rng(1))
    assert error_constant(estimator, d, n, noise=noise, draws=2000) == pytest.approx(plain, rel=0.02)


@pytest.mark.parametrize("estimator", [CrossVal(0.5, 3), Envelope(0.5), TrainVal(0.5, 2)], ids=repr)
def test_constant_predicts_the_error_of_a_large_pool(estimator):
    x = np.random.default_rng(1).standard_normal((5000, 6, 8))
    predicted = error_constant(estimator, 8, 6, noise=0.5, draws=5000)
    assert len(x) * expected_error(estimator, x, noise=0.5) == pytest.approx(predicted, rel=0.02)


@pytest.mark.parametrize(("d", "limit"), [(10, 1), (40, 2)])
def test_envelope_constant_reaches_the_larger_of_one_and_gamma(d, limit):
    assert error_constant(Envelope(1e-6), d, 20, draws=50) == pytest.approx(limit, rel=1e-6)


@pytest.mark.parametrize(("rows", "columns"), [(3, 7), (7, 3), (1, 4)])
def test_spectra_have_the_moments_of_gaussian_gram_matrices(rows, columns):
    spectra = gram_spectra(5000, rows, columns, np.random.default_rng(0))
    assert spectra.sum(axis=1).mean() == pytest.approx(rows * columns, rel=0.03)
    assert (spectra**2).sum(axis=1).mean() == pytest.approx(rows * columns * (rows + columns + 1), rel=0.06)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: rho(0, 1), "lam=0"),
        (lambda: best_lam(-1), "gamma=-1"),
        (lambda: error_constant(TrainTrain(1), 0, 5), "d=0"),
        (lambda: error_constant(TrainVal(1, 5), 3, 5), "n1=5"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises(MetasplitError, match=message):
        call()

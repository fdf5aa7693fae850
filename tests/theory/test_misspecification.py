import numpy as np
import pytest

from metasplit.theory import TrainTrain, TrainVal, expected_error, fit_centroid
from metasplit.theory.misspecification import Optimum, bend, excess_loss_terms, find_optimum


def bent_labels(x, direction):
    return bend(x)[:, :, 0] * (x @ direction)


def test_the_added_term_has_unit_variance_and_no_linear_part():
    x = np.random.default_rng(0).standard_normal((1, 400_000, 3))
    added = bent_labels(x, np.array([0.6, 0, 0.8]))[0]
    assert np.mean(added**2) == pytest.approx(1, rel=0.04)
    assert added @ x[0] / len(added) == pytest.approx(np.zeros(3), abs=0.015)


def test_optimum_is_where_the_held_out_loss_is_least():
    """Scoring on many further examples makes the train-val loss the test loss."""
    d, n, lam = 2, 3, 0.5
    rng = np.random.default_rng(0)
    optimum = find_optimum(d, n, lam, 100_000, rng)
    x = rng.standard_normal((40_000, n + 20, d))
    held_out = TrainVal(lam, n)
    found = fit_centroid(held_out, x, bent_labels(x, np.array([1.0, 0])))
    assert optimum.shift > 0.1
    assert found == pytest.approx([optimum.shift, 0], abs=0.015)
    assert np.vdot(held_out.weigh(x), x) / (len(x) * d) == pytest.approx(optimum.curvature, rel=0.02)


@pytest.mark.parametrize("estimator", [TrainTrain(0.5), TrainVal(0.5, 2)], ids=repr)
def test_loss_terms_agree_with_fitting(estimator):
    x = np.random.default_rng(0).standard_normal((20, 4, 3))
    optimum = Optimum(shift=0.3, curvature=0.8)
    misses = [fit_centroid(estimator, x, bent_labels(x, u)) - optimum.shift * u for u in np.eye(3)]
    squared_misses = [
        expected_error(estimator, x),
        expected_error(estimator, x, noise=1, task_scale=0),
        np.sum(np.square(misses)) / 3,
    ]
    assert excess_loss_terms([estimator], x, optimum)[0] == pytest.approx(0.4 * np.array(squared_misses))

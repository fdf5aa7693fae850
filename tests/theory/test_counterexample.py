from itertools import product

import numpy as np
import pytest
from scipy.optimize import minimize_scalar

from metasplit.theory import Envelope, TrainTrain, TrainVal, fit_centroid, ridge_solve
from metasplit.theory.counterexample import INPUTS, LABELS, best_centroid, limiting_estimate, sample_tasks


def every_task(n):
    kinds = np.array(list(product([0, 1], repeat=n)))
    return INPUTS[kinds][:, :, None], LABELS[kinds]


def test_reference_minimisers():
    assert limiting_estimate(TrainTrain(1), 5)[0] == pytest.approx(0.294977, abs=5e-7)
    assert limiting_estimate(Envelope(1), 5)[0] == pytest.approx(0.111446, abs=5e-7)
    assert best_centroid(5, 1)[0] == pytest.approx(-1.058553, abs=5e-7)


@pytest.mark.parametrize(("n", "lam"), [(1, 2.0), (5, 1.0), (7, 0.3)])
def test_best_centroid_minimises_the_test_loss(n, lam):
    x, y = every_task(n)

    def loss(centroid):
        return np.mean((ridge_solve(x, y, [centroid], lam) * INPUTS - LABELS) ** 2) / 2

    best, curvature = best_centroid(n, lam)
    assert best == pytest.approx(minimize_scalar(loss).x, abs=1e-5)
    assert loss(best + 1) - loss(best) == pytest.approx(curvature / 2)


@pytest.mark.parametrize("estimator", [TrainTrain(0.6), Envelope(0.6), TrainVal(0.6, 4)], ids=repr)
def test_limit_and_variance_agree_with_fitting(estimator):
    limit, variance = limiting_estimate(estimator, 5)
    assert limit == pytest.approx(fit_centroid(estimator, *every_task(5))[0])
    rng = np.random.default_rng(0)
    estimates = np.array([fit_centroid(estimator, *sample_tasks(200, 5, rng)) for _ in range(400)])
    assert 200 * np.mean((estimates - limit) ** 2) == pytest.approx(variance, rel=0.2)


def test_only_the_split_is_unbiased():
    best = best_centroid(4, 0.6)[0]
    assert limiting_estimate(TrainVal(0.6, 4), 5)[0] == pytest.approx(best)
    assert limiting_estimate(TrainTrain(0.6), 4)[0] - best > 1

import numpy as np
import pytest

from metasplit.theory import Bayes, CrossVal, Envelope, TrainTrain, TrainVal, best_lam, expected_error, fit_centroid
from metasplit.theory.estimation_error import growing_pool_errors

ESTIMATORS = [TrainTrain(0.7), Envelope(0.7), TrainVal(0.7, 1), CrossVal(0.7, 2), Bayes(0.3, 1.5, 0.5)]


@pytest.mark.parametrize("d", [2, 5])
@pytest.mark.parametrize("estimator", ESTIMATORS, ids=repr)
def test_exact_average_agrees_with_fitting(estimator, d):
    """The miss is linear in independent sources of unit variance, so its mean square is a sum over one at a time."""
    tasks, n, noise, task_scale, centroid_scale = 3, 4, 0.4, 1.2, 2.0
    x = np.random.default_rng(0).standard_normal((tasks, n, d))
    total = 0.0
    for source in np.eye(d + tasks * d + tasks * n):
        centroid = source[:d] * centroid_scale / np.sqrt(d)
        weights = centroid + source[d : d + tasks * d].reshape(tasks, d) * task_scale / np.sqrt(d)
        y = np.einsum("tnd,td->tn", x, weights) + noise * source[d + tasks * d :].reshape(tasks, n)
        total += np.sum((fit_centroid(estimator, x, y) - centroid) ** 2)
    exact = expected_error(estimator, x, noise=noise, task_scale=task_scale, centroid_scale=centroid_scale)
    assert exact == pytest.approx(total, rel=1e-9)


def test_a_pool_grown_in_batches_agrees_with_the_whole_pool():
    d, n, counts = 50, 20, [10, 250]  # the second step takes two batches
    grown = growing_pool_errors(ESTIMATORS, d, n, counts, 0.4, np.random.default_rng(0))
    x = np.random.default_rng(0).standard_normal((counts[-1], n, d))
    whole = [[expected_error(estimator, x[:count], noise=0.4) for count in counts] for estimator in ESTIMATORS]
    np.testing.assert_allclose(grown, whole, rtol=1e-9)


def scaled_errors(estimators, d, tasks=1000):
    return tasks * growing_pool_errors(estimators, d, 20, [tasks], 0, np.random.default_rng(0))[:, 0]


def test_reference_errors_of_figure_1():
    estimators = [TrainTrain(2.28), TrainVal(2000, 0), TrainVal(2000, 5), Envelope(0.001)]
    assert scaled_errors(estimators, 60) == pytest.approx([3.038, 4.056, 5.078, 3.006], rel=0.005)


@pytest.mark.parametrize(
    ("d", "reference"), [(20, [1.200, 1.587, 1.666, 2.730, 6.280]), (60, [3.458, 3.454, 3.767, 5.175, 13.706])]
)
def test_reference_errors_of_appendix_g(d, reference):
    estimators = [TrainTrain(0.5), CrossVal(0.5, 4), CrossVal(0.5, 4, "rest"), TrainVal(0.5, 5), TrainVal(0.5, 15)]
    assert scaled_errors(estimators, d) == pytest.approx(reference, rel=0.02)


def test_the_order_of_appendix_g_depends_on_lam():
    estimators = [TrainTrain(best_lam(3)), CrossVal(2, 4), CrossVal(2, 4, "rest")]
    tuned, on_fold, on_rest = scaled_errors(estimators, 60, tasks=200)
    assert tuned < on_rest < on_fold

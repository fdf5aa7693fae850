"""Each closed form against a numerical minimisation of its loss, written from the definition."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import least_squares

from metasplit.errors import MetasplitError
from metasplit.theory import Bayes, CrossVal, Envelope, TrainTrain, TrainVal, expected_error, fit_centroid, ridge_solve
from metasplit.theory.ridge import ridge_map

LAM = 0.7
N = 6
DIMENSIONS = [3, 6, 9]  # below, at and above n, so both Gram forms run


def pool(d, tasks=5):
    """Labels unrelated to the inputs: the closed forms must not rely on a linear truth."""
    rng = np.random.default_rng(d)
    return rng.standard_normal((tasks, N, d)), rng.standard_normal((tasks, N))


def minimise(residuals, size):
    return least_squares(residuals, np.zeros(size), method="lm", xtol=1e-14, ftol=1e-14, gtol=1e-14).x


def inner_residuals(x, y, centroid, weights):
    return np.concatenate([(x @ weights - y) / np.sqrt(len(x)), np.sqrt(LAM) * (weights - centroid)])


def adapt(x, y, centroid):
    """The ridge solution in its d × d form, for one task."""
    if len(x) == 0:
        return centroid
    return centroid + np.linalg.solve(x.T @ x + len(x) * LAM * np.eye(len(centroid)), x.T @ (y - x @ centroid))


def fold_splits(folds, train_on):
    splits = [(fold, np.setdiff1d(np.arange(N), fold)) for fold in np.split(np.arange(N), folds)]
    return splits if train_on == "fold" else [(rest, fold) for fold, rest in splits]


@pytest.mark.parametrize("d", DIMENSIONS)
def test_ridge_solve_minimises_the_inner_objective(d):
    x, y = pool(d)
    centroid = np.linspace(-1, 1, d)
    solved = ridge_solve(x, y, centroid, LAM)
    for task in range(len(x)):
        found = minimise(lambda w, task=task: inner_residuals(x[task], y[task], centroid, w), d)
        assert_allclose(solved[task], found, atol=1e-6)
        assert_allclose(solved[task], adapt(x[task], y[task], centroid), atol=1e-12)


@pytest.mark.parametrize("d", DIMENSIONS)
def test_ridge_map_without_a_penalty_is_the_pseudo_inverse(d):
    x, _ = pool(d)
    assert_allclose(ridge_map(x, 0), np.linalg.pinv(x).swapaxes(1, 2), atol=1e-8)


@pytest.mark.parametrize("d", DIMENSIONS)
@pytest.mark.parametrize(
    ("estimator", "splits"),
    [
        (TrainTrain(LAM), [(slice(None), slice(None))]),
        *[(TrainVal(LAM, n1), [(slice(n1), slice(n1, None))]) for n1 in (0, 2, 4)],
        *[(CrossVal(LAM, folds, side), fold_splits(folds, side)) for folds in (3, N) for side in ("fold", "rest")],
    ],
)
def test_estimator_minimises_its_outer_loss(estimator, splits, d):
    xs, ys = pool(d)

    def residuals(centroid):
        return np.concatenate(
            [
                x[outer] @ adapt(x[inner], y[inner], centroid) - y[outer]
                for x, y in zip(xs, ys, strict=True)
                for inner, outer in splits
            ]
        )

    assert_allclose(fit_centroid(estimator, xs, ys), minimise(residuals, d), atol=1e-6)


@pytest.mark.parametrize("d", DIMENSIONS)
def test_envelope_minimises_the_inner_objectives_jointly(d):
    x, y = pool(d)

    def residuals(unknowns):
        centroid, *weights = unknowns.reshape(-1, d)
        return np.concatenate([inner_residuals(x[t], y[t], centroid, w) for t, w in enumerate(weights)])

    assert_allclose(fit_centroid(Envelope(LAM), x, y), minimise(residuals, (len(x) + 1) * d)[:d], atol=1e-6)


@pytest.mark.parametrize("d", DIMENSIONS)
def test_bayes_is_the_mode_of_the_joint_posterior(d):
    x, y = pool(d)
    noise, task_scale, centroid_scale = 0.6, 1.3, 0.8

    def residuals(unknowns):
        centroid, weights = unknowns[:d], unknowns[d:].reshape(-1, d)
        misfit = (np.einsum("tnd,td->tn", x, weights) - y) / noise
        spread = (weights - centroid) * np.sqrt(d) / task_scale
        return np.concatenate([misfit.ravel(), spread.ravel(), centroid * np.sqrt(d) / centroid_scale])

    found = minimise(residuals, (len(x) + 1) * d)[:d]
    assert_allclose(fit_centroid(Bayes(noise, task_scale, centroid_scale), x, y), found, atol=1e-6)


def test_envelope_is_bayes_with_a_flat_prior():
    x, y = pool(9)
    flat = Bayes(noise=0.5, task_scale=2, centroid_scale=1e8)
    assert_allclose(fit_centroid(flat, x, y), fit_centroid(Envelope(9 * 0.5**2 / (N * 2**2)), x, y), atol=1e-10)


@pytest.mark.parametrize("d", DIMENSIONS)
@pytest.mark.parametrize("train_on", ["fold", "rest"])
def test_rank_one_leave_one_out_agrees_with_refitting_each_fold(train_on, d):
    x, _ = pool(d)
    estimator = CrossVal(LAM, N, train_on)
    assert_allclose(estimator.weigh(x), estimator.weigh_fold_by_fold(x), atol=1e-12)


def test_float32_input_is_solved_in_float64():
    x, y = (array.astype(np.float32) for array in pool(3))
    exact = fit_centroid(TrainTrain(LAM), x.astype(np.float64), y.astype(np.float64))
    assert_allclose(fit_centroid(TrainTrain(LAM), x, y), exact, rtol=1e-14)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x, y: TrainTrain(0), "lam=0"),
        (lambda x, y: Envelope(float("nan")), "lam=nan"),
        (lambda x, y: TrainVal(1, -1), "n1=-1"),
        (lambda x, y: CrossVal(1, 1), "folds=1"),
        (lambda x, y: CrossVal(1, 2, "both"), "train_on=both"),
        (lambda x, y: Bayes(noise=-1), "noise=-1"),
        (lambda x, y: fit_centroid(TrainVal(1, N), x, y), "nothing to validate"),
        (lambda x, y: fit_centroid(CrossVal(1, 4), x, y), "does not divide"),
        (lambda x, y: fit_centroid(TrainTrain(1), x[:1], y[:1]), "do not determine"),
        (lambda x, y: fit_centroid(TrainTrain(1), x[0], y[0]), "x has shape"),
        (lambda x, y: fit_centroid(TrainTrain(1), x, y[0]), "y has shape"),
        (lambda x, y: fit_centroid(TrainTrain(1), x * np.nan, y), "x holds NaN"),
        (lambda x, y: fit_centroid(TrainTrain(1), x, y * np.inf), "y holds NaN"),
        (lambda x, y: ridge_solve(x, y, np.zeros(2), 1), "centroid has shape"),
        (lambda x, y: expected_error(TrainTrain(1), x, task_scale=-1), "task_scale=-1"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises(MetasplitError, match=message):
        call(*pool(9))

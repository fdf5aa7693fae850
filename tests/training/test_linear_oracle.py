"""The code that trains Conv-4, on a linear model, must land on the closed form (ΣA)⁻¹ΣA·w."""

import numpy as np
import pytest

import metasplit
from metasplit.data.linear_episodes import LinearEpisodes
from tests.helpers import relative_error, weights_of

DIM, N, TASKS, LAM = 4, 6, 12, 2.0


def covariance(x):
    return x.T @ x / max(len(x), 1)


def shrinkage(x):
    return np.linalg.inv(covariance(x) + LAM * np.eye(DIM))


def held_out(inner, outer):
    return shrinkage(inner) @ covariance(outer) @ shrinkage(inner)


def folds(x):
    return [(x[start : start + 2], np.delete(x, [start, start + 1], axis=0)) for start in (0, 2, 4)]


CASES = {
    "envelope": ({"method": "train-train"}, lambda x: shrinkage(x) @ covariance(x)),
    "whole": ({"method": "train-train-implicit"}, lambda x: held_out(x, x)),
    "holdout": ({"method": "train-val"}, lambda x: held_out(x[:3], x[3:])),
    "gauss-newton": ({"method": "train-val", "cg.curvature": "gauss-newton"}, lambda x: held_out(x[:3], x[3:])),
    "no inner examples": ({"method": "train-val", "split_ratio": 0}, lambda x: held_out(x[:0], x)),
    "fold": (
        {"method": "cross-val", "cv.folds": 3, "cv.train_on": "fold"},
        lambda x: sum(held_out(*f) for f in folds(x)),
    ),
    "rest": ({"method": "cross-val", "cv.folds": 3}, lambda x: sum(held_out(*f[::-1]) for f in folds(x))),
}


@pytest.mark.parametrize("case", CASES)
def test_training_lands_on_the_closed_form(case):
    method, matrix_of = CASES[case]
    tasks = [LinearEpisodes(DIM, 0.0, 0).sample("train", 0, index, N) for index in range(TASKS)]
    matrices = [matrix_of(x) for x, _, _ in tasks]
    expected = np.linalg.solve(sum(matrices), sum(a @ w for a, (_, _, w) in zip(matrices, tasks, strict=True)))
    scale = 1 / 3 if method["method"] == "cross-val" else 1
    curvatures = (
        np.linalg.eigvalsh(np.mean(matrices, 0)) * scale * (LAM if case == "envelope" else LAM**2)
    )  # for the best rate
    run = metasplit.train(
        data={"name": "linear", "dim": DIM, "n": N},
        lam=LAM,
        train_tasks=TASKS,
        meta_batch=TASKS,
        steps=26,
        precision="float64",
        device="cpu",
        inner={"steps": 35, "lr": 0.25},
        outer={"optimizer": "sgd", "lr": 2 / (curvatures[0] + curvatures[-1]), "schedule": "constant", "clip": None},
        cg={"steps": DIM + 1, "damping": 0},
        eval={"episodes": 4, "val_episodes": 4},
        **method,
    )
    assert relative_error(weights_of(run), expected) < 1e-6
    assert run.results["test"]["accuracy"] is None

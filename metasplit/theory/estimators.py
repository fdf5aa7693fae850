"""Estimators of the centroid w0.

Each outer loss is a quadratic form ½rᵀMr in a task's residuals r = y − Xw0, with M a function of X alone. So each
estimator only has to give Z = MX, and its minimiser over a pool of tasks is (ΣZᵀX)⁻¹ΣZᵀy. The matrix ZᵀX is the
A or B of Bai et al. (lemma C.1).
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from metasplit.errors import MetasplitError
from metasplit.theory.checks import as_inputs, as_labels, require_integer, require_non_negative, require_positive
from metasplit.theory.ridge import ridge_map, shifted_inverse, transpose


class Estimator(ABC):
    @abstractmethod
    def weigh(self, x: np.ndarray) -> np.ndarray:
        """Z = MX for each task, in the shape of `x`: (tasks, n, d)."""

    @property
    def shrinkage(self) -> float:
        """What a prior on the centroid adds to the diagonal of ΣZᵀX."""
        return 0.0


@dataclass(frozen=True)
class TrainTrain(Estimator):
    """Adapt and score on all n examples, the penalty left out of the score (Bai et al., equation 3)."""

    lam: float

    def __post_init__(self) -> None:
        require_positive("lam", self.lam)

    def weigh(self, x: np.ndarray) -> np.ndarray:
        return self.lam**2 * ridge_map(x, self.lam, power=2)


@dataclass(frozen=True)
class Envelope(Estimator):
    """Adapt and score on all n examples, the penalty kept: the score is the inner objective's minimum, over λ."""

    lam: float

    def __post_init__(self) -> None:
        require_positive("lam", self.lam)

    def weigh(self, x: np.ndarray) -> np.ndarray:
        return ridge_map(x, self.lam)


@dataclass(frozen=True)
class TrainVal(Estimator):
    """Adapt on each task's first n1 examples and score on the rest (Bai et al., equation 2). n1 may be 0."""

    lam: float
    n1: int

    def __post_init__(self) -> None:
        require_positive("lam", self.lam)
        require_integer("n1", self.n1, minimum=0)

    def validation_size(self, n: int) -> int:
        if self.n1 >= n:
            raise MetasplitError(f"n1={self.n1} leaves nothing to validate on: use n1 below n={n}.")
        return n - self.n1

    def weigh(self, x: np.ndarray) -> np.ndarray:
        n2 = self.validation_size(x.shape[1])
        train, val = x[:, : self.n1], x[:, self.n1 :]
        # After adaptation the validation residuals are r_val − transfer · r_train.
        transfer = val @ transpose(ridge_map(train, self.lam))
        unexplained = (val - transfer @ train) / n2
        return np.concatenate([-transpose(transfer) @ unexplained, unexplained], axis=1)


@dataclass(frozen=True)
class CrossVal(Estimator):
    """The train-val loss averaged over consecutive folds (Bai et al., appendix G). `folds=n` is leave-one-out.

    `train_on="fold"` adapts on one fold and scores on the rest; `"rest"` is the reverse.
    """

    lam: float
    folds: int
    train_on: Literal["fold", "rest"] = "fold"

    def __post_init__(self) -> None:
        require_positive("lam", self.lam)
        require_integer("folds", self.folds, minimum=2)
        if self.train_on not in ("fold", "rest"):
            raise MetasplitError(f"train_on={self.train_on} is unknown: use fold or rest.")

    def weigh(self, x: np.ndarray) -> np.ndarray:
        n = x.shape[1]
        if n % self.folds:
            raise MetasplitError(f"folds={self.folds} does not divide n={n}: use a divisor of n.")
        if self.folds < n:
            return self.weigh_fold_by_fold(x)
        return _adapt_on_one(x, self.lam) if self.train_on == "fold" else _score_on_one(x, self.lam)

    def weigh_fold_by_fold(self, x: np.ndarray) -> np.ndarray:
        size = x.shape[1] // self.folds
        split = TrainVal(self.lam, n1=size if self.train_on == "fold" else x.shape[1] - size)
        total = np.zeros_like(x)
        # Rolling by whole folds brings each to the front, and to the back, exactly once.
        for shift in range(0, x.shape[1], size):
            total += np.roll(split.weigh(np.roll(x, shift, axis=1)), -shift, axis=1)
        return total / self.folds


def _adapt_on_one(x: np.ndarray, lam: float) -> np.ndarray:
    """Adapting on example j is a rank-one step, which turns residual i into r_i − transfer_ij · r_j."""
    n = x.shape[1]
    diagonal = np.arange(n)
    gram = x @ transpose(x)
    transfer = gram / (gram[:, None, diagonal, diagonal] + lam)
    transfer[:, diagonal, diagonal] = 0
    form = -transfer - transpose(transfer)
    form[:, diagonal, diagonal] = n - 1 + np.einsum("tij,tij->tj", transfer, transfer)
    return form @ x / (n * (n - 1))


def _score_on_one(x: np.ndarray, lam: float) -> np.ndarray:
    """Dropping example i is a rank-one downdate, so its held-out residual is (Gr)_i / G_ii: one inverse serves all."""
    n = x.shape[1]
    inverse = shifted_inverse(x @ transpose(x), (n - 1) * lam)
    held_out = inverse / np.einsum("tii->ti", inverse)[:, :, None]
    return transpose(held_out) @ (held_out @ x) / n


@dataclass(frozen=True)
class Bayes(Estimator):
    """The posterior mean when w0 ~ N(0, centroid_scale²/d), w ~ N(w0, task_scale²/d) and y ~ N(Xw, noise²).

    This is appendix E of Bai et al. It is the envelope estimator at λ = d·noise²/(n·task_scale²), shrunk toward 0.
    """

    noise: float = 0.0
    task_scale: float = 1.0
    centroid_scale: float = 1.0

    def __post_init__(self) -> None:
        require_non_negative("noise", self.noise)
        require_positive("task_scale", self.task_scale)
        require_positive("centroid_scale", self.centroid_scale)

    def weigh(self, x: np.ndarray) -> np.ndarray:
        n, d = x.shape[1:]
        return ridge_map(x, d / n * (self.noise / self.task_scale) ** 2)

    @property
    def shrinkage(self) -> float:
        return (self.task_scale / self.centroid_scale) ** 2


def pooled_product(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Σ leftᵀ·right over tasks, as one large matrix product."""
    return left.reshape(-1, left.shape[-1]).T @ right.reshape(-1, right.shape[-1])


def invert_curvature(curvature: np.ndarray, shrinkage: float = 0.0) -> np.ndarray:
    """(ΣZᵀX + shrinkage)⁻¹, refused when the tasks leave a direction of the centroid free."""
    values, vectors = np.linalg.eigh(curvature)
    values = values + shrinkage
    if values[0] <= 1e-12 * values[-1]:
        raise MetasplitError(f"The tasks do not determine all d={len(values)} weights: add tasks or examples.")
    return (vectors / values) @ vectors.T


def fit_centroid(estimator: Estimator, x: ArrayLike, y: ArrayLike) -> np.ndarray:
    """The centroid that minimises the estimator's loss over a pool of tasks: (tasks, n, d), (tasks, n) → (d,)."""
    x = as_inputs(x)
    y = as_labels(y, x)
    z = estimator.weigh(x)
    return invert_curvature(pooled_product(z, x), estimator.shrinkage) @ np.einsum("tnd,tn->d", z, y)

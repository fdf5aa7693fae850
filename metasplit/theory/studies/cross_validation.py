"""Figures 2 and 3 of Bai et al.: does averaging over several splits win back what one split wastes?"""

from collections.abc import Iterator

import numpy as np

from metasplit.theory.constants import best_lam
from metasplit.theory.estimators import CrossVal, TrainTrain, TrainVal
from metasplit.theory.panels import Panel
from metasplit.theory.studies import sweeps

PAPER_TASKS = 1000


def _train_train(d: int, n: int, lam: float) -> sweeps.Methods:
    """Both readings of appendix G, which gives λ for cross-validation alone."""
    return {"train-train, best λ": TrainTrain(best_lam(d / n)), f"train-train, λ = {lam:g}": TrainTrain(lam)}


def _both_directions(n: int, folds: int, lam: float) -> sweeps.Methods:
    size = n // folds
    return {
        f"cross-validation {size}/{n - size}": CrossVal(lam, folds, "fold"),
        f"cross-validation {n - size}/{size}": CrossVal(lam, folds, "rest"),
    }


def four_folds(rng: np.random.Generator, n: int = 20, lam: float = 0.5) -> Iterator[Panel]:
    pools = 3
    folds = min((count for count in range(3, n + 1) if n % count == 0), key=lambda count: abs(count - 4))
    splits = {f"train-val {n1}/{n - n1}": TrainVal(lam, n1) for n1 in (n // folds, n - n // folds)}
    sizes = sweeps.dimensions(n)

    def methods_at(d: int) -> sweeps.Methods:
        return {**_train_train(d, n, lam), **_both_directions(n, folds, lam), **splits}

    yield Panel(
        name="figure2",
        title=f"Cross-validation with {folds} folds (Bai et al., figure 2)",
        setting=f"n = {n}, T = {PAPER_TASKS}, λ = {lam:g}, {pools} pools; splits are n₁/n₂",
        x_label=sweeps.RATIO_LABEL,
        y_label=sweeps.SCALED_ERROR_LABEL,
        x=sizes / n,
        curves=sweeps.sweep_dimension(methods_at, sizes, n, PAPER_TASKS, pools, rng),
        log_axes="y",
    )


def leave_one_out(rng: np.random.Generator, n: int = 40, lam: float = 0.5, full: bool = False) -> Iterator[Panel]:
    pools = 10 if full else 3
    smaller = "" if full else " (smaller than the paper's 10: use full=true)"
    sizes = sweeps.dimensions(n)

    def methods_at(d: int) -> sweeps.Methods:
        return {**_train_train(d, n, lam), **_both_directions(n, n, lam)}

    yield Panel(
        name="figure3-left",
        title="Leave-one-out (Bai et al., figure 3, left)",
        setting=f"n = {n}, T = {PAPER_TASKS}, λ = {lam:g}, {pools} pools{smaller}",
        x_label=sweeps.RATIO_LABEL,
        y_label=sweeps.SCALED_ERROR_LABEL,
        x=sizes / n,
        curves=sweeps.sweep_dimension(methods_at, sizes, n, PAPER_TASKS, pools, rng),
    )


def large_leave_one_out(
    rng: np.random.Generator, n: int = 200, lam: float = 0.5, full: bool = False
) -> Iterator[Panel]:
    tasks, pools = PAPER_TASKS if full else 100, 2
    smaller = "" if full else f" (smaller than the paper's {PAPER_TASKS}: use full=true)"
    sizes = sweeps.dimensions(n, (0.4, 0.8, 1.2, 1.6, 2))

    def methods_at(d: int) -> sweeps.Methods:
        # The paper shows only 1/199. The reverse is the stronger rival, so its claim is checked on both.
        return {**_train_train(d, n, lam), **_both_directions(n, n, lam)}

    yield Panel(
        name="figure3-right",
        title="Leave-one-out on large tasks (Bai et al., figure 3, right)",
        setting=f"n = {n}, T = {tasks}{smaller}, λ = {lam:g}, {pools} pools",
        x_label=sweeps.RATIO_LABEL,
        y_label=sweeps.SCALED_ERROR_LABEL,
        x=sizes / n,
        curves=sweeps.sweep_dimension(methods_at, sizes, n, tasks, pools, rng),
    )

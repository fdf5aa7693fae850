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
    yield _leave_one_out_panel("left", rng, sweeps.dimensions(n), n, lam, PAPER_TASKS, 10 if full else 3, full)


def large_leave_one_out(
    rng: np.random.Generator, n: int = 200, lam: float = 0.5, full: bool = False
) -> Iterator[Panel]:
    sizes = sweeps.dimensions(n, (0.4, 0.8, 1.2, 1.6, 2))
    yield _leave_one_out_panel("right", rng, sizes, n, lam, PAPER_TASKS if full else 100, 2, full)


def _leave_one_out_panel(
    side: str, rng: np.random.Generator, sizes: np.ndarray, n: int, lam: float, tasks: int, pools: int, full: bool
) -> Panel:
    def methods_at(d: int) -> sweeps.Methods:
        # At n = 200 the paper shows only 1/199. The reverse is stronger, so its claim is checked on both.
        return {**_train_train(d, n, lam), **_both_directions(n, n, lam)}

    smaller = "" if full else " (smaller than the paper's grid: use full=true)"
    return Panel(
        name=f"figure3-{side}",
        title=f"Leave-one-out (Bai et al., figure 3, {side})",
        setting=f"n = {n}, T = {tasks}, λ = {lam:g}, {pools} pools{smaller}",
        x_label=sweeps.RATIO_LABEL,
        y_label=sweeps.SCALED_ERROR_LABEL,
        x=sizes / n,
        curves=sweeps.sweep_dimension(methods_at, sizes, n, tasks, pools, rng),
    )

"""Figure 1 of Bai et al.: on noiseless linear tasks, how much data does the split waste?"""

from collections.abc import Iterator

import numpy as np

from metasplit.theory.constants import best_lam, best_train_val_constant, error_constant, rho, rho_upper_bound
from metasplit.theory.estimators import TrainTrain, TrainVal
from metasplit.theory.panels import Curve, Panel
from metasplit.theory.studies import sweeps

# The paper's stand-in for λ = ∞, where train-val is at its best.
LARGE_LAM = 2000.0


def small_split(n: int) -> int:
    """The paper's n1 = 5, where n has room for it."""
    return min(5, n // 2)


def paper_methods(d: int, n: int, lam: float | None) -> sweeps.Methods:
    """Train-train and two splits, each at its best λ unless one is given for all."""
    return {
        "train-train": TrainTrain(lam or best_lam(d / n)),
        **{f"train-val, n₁ = {n1}": TrainVal(lam or LARGE_LAM, n1) for n1 in (0, small_split(n))},
    }


def describe_lam(lam: float | None) -> str:
    return "each method at its best λ" if lam is None else f"λ = {lam:g}"


def best_constants(rng: np.random.Generator, n: int = 100) -> Iterator[Panel]:
    sizes = sweeps.dimensions(n, [eighths / 8 for eighths in range(1, 25)])
    ratios = sizes / n
    limits = [
        [rho(best_lam(ratio), ratio) for ratio in ratios],
        *([best_train_val_constant(d, n - n1) for d in sizes] for n1 in (0, small_split(n))),
    ]
    methods = [paper_methods(d, n, None) for d in sizes]
    curves = []
    for label, limit in zip(methods[0], limits, strict=True):
        sampled = [
            [
                error_constant(at_d[label], d, n, draws=max(10, 1000 // n), seed=sweeps.next_seed(rng))
                for d, at_d in zip(sizes, methods, strict=True)
            ]
            for _ in range(3)
        ]
        curves.append(Curve(label, limit, np.array(sampled), sweeps.lams([at_d[label] for at_d in methods])))
    curves.append(Curve("upper bound on train-train", [rho_upper_bound(ratio) for ratio in ratios]))
    curves.append(Curve("envelope as λ → 0: max(1, d/n)", np.maximum(1, ratios)))
    yield Panel(
        name="figure1a",
        title="The best constants (Bai et al., figure 1a)",
        setting=f"lines from theorem 4 and lemma D.1; points from theorem 3 on sampled inputs, n = {n}",
        x_label=sweeps.RATIO_LABEL,
        y_label="constant C at the best λ",
        x=ratios,
        curves=curves,
    )


def error_by_tasks(rng: np.random.Generator, d: int = 60, n: int = 20, lam: float | None = None) -> Iterator[Panel]:
    pools = 10
    counts = sweeps.enough_tasks(range(20, 1001, 20), d, n - small_split(n))
    yield Panel(
        name="figure1b",
        title="Error against the number of tasks (Bai et al., figure 1b)",
        setting=f"d = {d}, n = {n}, {describe_lam(lam)}, {pools} pools",
        x_label=sweeps.TASKS_LABEL,
        y_label=sweeps.ERROR_LABEL,
        x=counts,
        curves=sweeps.sweep_tasks(paper_methods(d, n, lam), d, n, counts, pools, rng, scaled=False),
        log_axes="xy",
    )


def error_by_dimension(rng: np.random.Generator, n: int = 100, lam: float | None = None) -> Iterator[Panel]:
    tasks, pools = 300, 3
    sizes = sweeps.dimensions(n)
    yield Panel(
        name="figure1c",
        title="Error against dimension (Bai et al., figure 1c)",
        setting=f"n = {n}, T = {tasks}, {describe_lam(lam)}, {pools} pools",
        x_label=sweeps.RATIO_LABEL,
        y_label=sweeps.SCALED_ERROR_LABEL,
        x=sizes / n,
        curves=sweeps.sweep_dimension(lambda d: paper_methods(d, n, lam), sizes, n, tasks, pools, rng),
    )

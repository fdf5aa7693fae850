"""The two sweeps behind most figures of Bai et al.: the centroid's error against T, and against d/n."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from metasplit.theory.constants import error_constant
from metasplit.theory.estimation_error import growing_pool_errors
from metasplit.theory.estimators import Estimator
from metasplit.theory.panels import Curve

ERROR_LABEL = "error of the centroid, E‖ŵ₀ − w₀‖²"
SCALED_ERROR_LABEL = "scaled error, T · E‖ŵ₀ − w₀‖²"
RATIO_LABEL = "dimension over examples a task, d/n"
TASKS_LABEL = "training tasks T"
RATIOS = (0.1, 0.25, 0.5, 1, 1.5, 2, 2.5, 3)

Methods = dict[str, Estimator]


def dimensions(n: int, ratios: Sequence[float] = RATIOS) -> np.ndarray:
    return np.unique([max(1, round(ratio * n)) for ratio in ratios])


def enough_tasks(task_counts: Sequence[int], d: int, scored: int) -> list[int]:
    """The counts, stretched if the first would score fewer than 2d examples: below d no centroid is determined."""
    stretch = math.ceil(2 * d / (scored * task_counts[0]))
    return [stretch * count for count in task_counts]


def next_seed(rng: np.random.Generator) -> int:
    return int(rng.integers(2**32))


def draws_for(d: int, n: int) -> int:
    """Enough single tasks for a smooth line of theory: large tasks average themselves, small ones do not."""
    return int(np.clip(1_000_000 // (d * n), 20, 4000))


def sweep_tasks(
    methods: Methods, d: int, n: int, task_counts: Sequence[int], pools: int, rng: np.random.Generator, *, scaled: bool
) -> list[Curve]:
    """The error of each method against T, times T if `scaled`."""
    counts = np.array(task_counts)
    factor = counts if scaled else 1
    errors = np.array([growing_pool_errors(list(methods.values()), d, n, task_counts, 0, rng) for _ in range(pools)])
    curves = []
    for row, (label, method) in enumerate(methods.items()):
        theory = _predict(method, d, n, counts, 0, rng)
        curves.append(Curve(label, factor * theory, factor * errors[:, row], lams([method] * len(counts))))
    return curves


def sweep_dimension(
    methods_at: Callable[[int], Methods],
    sizes: np.ndarray,
    n: int,
    tasks: int,
    pools: int,
    rng: np.random.Generator,
    noise: float = 0.0,
) -> list[Curve]:
    """T times the error of each method against d. The methods depend on d, since their λ may."""
    methods = {int(d): methods_at(int(d)) for d in sizes}
    errors = np.array(
        [
            [growing_pool_errors(list(at_d.values()), d, n, [tasks], noise, rng)[:, 0] for d, at_d in methods.items()]
            for _ in range(pools)
        ]
    )
    curves = []
    for row, label in enumerate(methods[sizes[0]]):
        theory = [tasks * float(_predict(at_d[label], d, n, tasks, noise, rng)) for d, at_d in methods.items()]
        curves.append(Curve(label, theory, tasks * errors[:, :, row], lams([m[label] for m in methods.values()])))
    return curves


def _predict(
    method: Estimator, d: int, n: int, tasks: int | np.ndarray, noise: float, rng: np.random.Generator
) -> np.ndarray:
    """C/T, from tasks that the simulation never sees. A correct prior adds its precision to that of the tasks."""
    constant = error_constant(method, d, n, noise=noise, draws=draws_for(d, n), seed=next_seed(rng))
    return np.asarray(1 / (tasks / constant + method.shrinkage))


def lams(methods: Sequence[Estimator]) -> list[float | None]:
    return [getattr(method, "lam", None) for method in methods]

"""Saunshi et al.: a learned first layer needs fewer examples than any start of a linear model. r = σ = 1 throughout."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from metasplit.theory import convex, two_layer
from metasplit.theory.panels import Curve, Panel
from metasplit.theory.ridge import ridge_solve
from metasplit.theory.sampling import covariance_spectra, input_batches
from metasplit.theory.studies import sweeps
from metasplit.theory.tuning import tune_lam

KAPPA = 0.1
TRAINING_TASKS = 1000
TEST_TASKS = 300
GROWTH_TASK_COUNTS = (10, 30, 100, 300, 1000, 3000, 10_000, 30_000, 100_000)
RISK_LABEL = "excess risk on a new task"


class Learner(NamedTuple):
    fit: Callable[[np.ndarray, np.ndarray], np.ndarray]
    predicted_risk: float
    lam: float | None


def _learners(
    d: int, n: int, lam: float | None, scales: dict[str, float], rng: np.random.Generator
) -> dict[str, Learner]:
    """Every learner, tuned on its formula and so never on the tasks that it is then simulated on."""
    spectra = covariance_spectra(max(20, 4000 // max(n, d)), n, d, rng)
    ridge_lam = lam or d / n
    rate, steps = convex.tune_descent(spectra, n)
    learners = {
        "ridge": Learner(
            partial(ridge_solve, centroid=np.zeros(d), lam=ridge_lam),
            convex.ridge_risk(spectra, n, ridge_lam),
            ridge_lam,
        ),
        "early-stopped gradient descent": Learner(
            partial(convex.gradient_descent, rate=rate, steps=steps), convex.descent_risk(spectra, n, rate, steps), None
        ),
    }
    # The two-layer risk scatters by √(2/n) a draw, so these draws fix it to 1% or better.
    inputs = two_layer.InputDraws.sample(max(20, 80_000 // max(n, 20)), n, d, rng)

    def head(scale: float, given_lam: float | None) -> Learner:
        risk = partial(two_layer.head_risk, inputs, scale, KAPPA)
        head_lam = given_lam or tune_lam(risk)
        return Learner(partial(two_layer.fit_head, scale=scale, kappa=KAPPA, lam=head_lam), risk(head_lam), head_lam)

    learners |= {f"two layers, {name}": head(scale, lam) for name, scale in scales.items()}
    return learners | {f"{name}, the proof's λ = a^1.5": head(scale, scale**1.5) for name, scale in scales.items()}


def _simulate_risks(learners: Sequence[Learner], d: int, n: int, rng: np.random.Generator) -> np.ndarray:
    """‖predictor − v‖² on new tasks v = ±e₁: (tasks, learners)."""
    risks = []
    for x in input_batches(TEST_TASKS, n, d, rng):
        truth = np.zeros((len(x), d))
        truth[:, 0] = rng.choice([-1, 1], size=len(x))
        y = x[:, :, 0] * truth[:, :1] + rng.standard_normal((len(x), n))
        risks.append(np.column_stack([((learner.fit(x, y) - truth) ** 2).sum(axis=1) for learner in learners]))
    return np.concatenate(risks)


def _risk_curves(shapes: Sequence[tuple[int, int]], lam: float | None, rng: np.random.Generator) -> list[Curve]:
    reptile = two_layer.reptile_scale(TRAINING_TASKS, kappa=KAPPA, runs=200, seed=sweeps.next_seed(rng))
    scales = {"Reptile": float(reptile.mean()), "RepLearn": two_layer.replearn_scale(TRAINING_TASKS, kappa=KAPPA)}
    learners = [_learners(d, n, lam, scales, rng) for d, n in shapes]
    risks = np.array(
        [_simulate_risks(list(at.values()), d, n, rng) for at, (d, n) in zip(learners, shapes, strict=True)]
    )
    curves = [
        Curve(
            label, [at[label].predicted_risk for at in learners], risks[:, :, i].T, [at[label].lam for at in learners]
        )
        for i, label in enumerate(learners[0])
    ]
    return [*curves, Curve("lower bound, convex learners", [convex.convex_lower_bound(d, n) for d, n in shapes])]


def _describe(lam: float | None) -> str:
    penalty = "λ tuned" if lam is None else f"λ = {lam:g}"
    return f"r = σ = 1, κ = {KAPPA}, T = {TRAINING_TASKS}, {penalty}, {TEST_TASKS} new tasks"


def risk_by_examples(rng: np.random.Generator, d: int = 100, lam: float | None = None) -> Iterator[Panel]:
    sizes = [5, 10, 20, 50, 100, 200, 500]
    yield Panel(
        name="risk-by-n",
        title="Excess risk against examples (Saunshi et al.)",
        setting=f"d = {d}, {_describe(lam)}",
        x_label="examples of the new task, n",
        y_label=RISK_LABEL,
        x=sizes,
        curves=_risk_curves([(d, n) for n in sizes], lam, rng),
        log_axes="xy",
    )


def risk_by_dimension(rng: np.random.Generator, n: int = 20, lam: float | None = None) -> Iterator[Panel]:
    sizes = [2, 5, 10, 20, 50, 100, 200, 500, 1000, 2000]
    yield Panel(
        name="risk-by-d",
        title="Excess risk against dimension (Saunshi et al.)",
        setting=f"n = {n}, {_describe(lam)}",
        x_label="dimension d",
        y_label=RISK_LABEL,
        x=sizes,
        curves=_risk_curves([(d, n) for d in sizes], lam, rng),
        log_axes="xy",
    )


def scale_growth(rng: np.random.Generator) -> Iterator[Panel]:
    runs = 20
    counts = GROWTH_TASK_COUNTS
    reptile = np.column_stack(
        [two_layer.reptile_scale(tasks, kappa=KAPPA, runs=runs, seed=sweeps.next_seed(rng)) for tasks in counts]
    )
    flow = np.array([[two_layer.integrate_replearn(rng.choice([-1.0, 1.0], size=tasks), KAPPA) for tasks in counts]])
    yield Panel(
        name="scale-growth",
        title="Growth of the learned scale (Saunshi et al.)",
        setting=f"r = 1, κ = {KAPPA}; {runs} runs of Reptile, each T with its own step τ",
        x_label=sweeps.TASKS_LABEL,
        y_label="scale a of the first layer along w*",
        x=counts,
        curves=[
            Curve("RepLearn", [two_layer.replearn_scale(tasks, kappa=KAPPA) for tasks in counts], flow),
            Curve("Reptile", samples=reptile),
            Curve("lower bound on Reptile", [two_layer.reptile_scale_bound(tasks) for tasks in counts]),
            Curve("T^(1/6)", np.power(counts, 1 / 6)),
            # Raised, or it would lie on RepLearn's line.
            Curve("1.5 · T^(1/4)", 1.5 * np.power(counts, 1 / 4)),
        ],
        log_axes="xy",
    )

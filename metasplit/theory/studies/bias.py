"""When the linear model is wrong, training without a split aims at the wrong centroid."""

from collections.abc import Iterator

import numpy as np

from metasplit.theory.counterexample import best_centroid, limiting_estimate, sample_tasks
from metasplit.theory.estimators import CrossVal, Envelope, TrainTrain, TrainVal, fit_centroid
from metasplit.theory.misspecification import excess_loss_terms, find_optimum
from metasplit.theory.panels import Curve, Panel, WinnerMap
from metasplit.theory.studies import sweeps

COUNTEREXAMPLE_TASK_COUNTS = (10, 30, 100, 300, 1000, 3000, 10_000, 30_000)


def counterexample(rng: np.random.Generator, n: int = 5, lam: float = 1.0) -> Iterator[Panel]:
    pools = 40
    counts = np.array(COUNTEREXAMPLE_TASK_COUNTS)
    # As in the paper, each method is tested with as many examples as it adapted on in training.
    methods = {
        "train-train": (TrainTrain(lam), n),
        "envelope": (Envelope(lam), n),
        f"train-val {n - 1}/1": (TrainVal(lam, n - 1), n - 1),
    }
    centroids, losses = [], []
    for label, (method, adapted_on) in methods.items():
        estimates = np.array([[fit_centroid(method, *sample_tasks(t, n, rng)) for t in counts] for _ in range(pools)])
        estimates = estimates[:, :, 0]
        limit, variance = limiting_estimate(method, n)
        best, curvature = best_centroid(adapted_on, lam)
        predicted_loss = curvature / 2 * ((limit - best) ** 2 + variance / counts)
        centroids.append(Curve(label, np.full(len(counts), limit), estimates))
        losses.append(Curve(label, predicted_loss, curvature / 2 * (estimates - best) ** 2))
    for size in (n, n - 1):
        centroids.append(Curve(f"best centroid for {size} examples", np.full(len(counts), best_centroid(size, lam)[0])))
    setting = f"d = 1, n = {n}, λ = {lam:g}, {pools} pools"
    yield Panel(
        name="counterexample-centroid",
        title="The counter-example: where the methods converge (Bai et al., appendix A.2)",
        setting=setting,
        x_label=sweeps.TASKS_LABEL,
        y_label="estimated centroid ŵ₀",
        x=counts,
        curves=centroids,
        log_axes="x",
    )
    yield Panel(
        name="counterexample-loss",
        title="The counter-example: what the bias costs (Bai et al., appendix A.2)",
        setting=setting,
        x_label=sweeps.TASKS_LABEL,
        y_label="test loss above that of the best centroid",
        x=counts,
        curves=losses,
        log_axes="xy",
    )


def winner_map(rng: np.random.Generator, d: int = 20, n: int = 20, lam: float = 0.5) -> Iterator[WinnerMap]:
    pools = 10
    (tasks,) = sweeps.enough_tasks([1000], d, n // 2)
    methods = {
        "train-train": TrainTrain(lam),
        "envelope": Envelope(lam),
        f"train-val {n // 2}/{n - n // 2}": TrainVal(lam, n // 2),
        f"cross-validation {n - 1}/1": CrossVal(lam, n, "rest"),
    }
    optimum = find_optimum(d, n, lam, 10 * sweeps.draws_for(d, n), rng)
    terms = np.array(
        [excess_loss_terms(list(methods.values()), rng.standard_normal((tasks, n, d)), optimum) for _ in range(pools)]
    )
    noise, misspecification = np.logspace(-2, 1, 13), np.logspace(-3, 1, 17)
    from_tasks, from_noise, from_bend = np.moveaxis(terms, -1, 0)[..., None, None]
    losses = from_tasks + from_noise * noise**2 + from_bend * misspecification[:, None] ** 2
    # Leave-one-out, the last method, is too dear for most networks, so the map is also drawn without it.
    for name, compared in (("winner-map", slice(-1)), ("winner-map-leave-one-out", slice(None))):
        yield WinnerMap(
            name=name,
            title="Which method wins as the linear model fails",
            setting=f"d = {d}, n = {n}, T = {tasks}, λ = {lam:g} for every method, {pools} pools",
            labels=list(methods)[compared],
            noise=noise,
            misspecification=misspecification,
            losses=losses[:, compared],
        )

"""The timed workloads, each done in several ways, and the check that the ways agree."""

import importlib.util
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from metasplit.benchmark.floor import Convolutions, Passes
from metasplit.benchmark.plain import PlainLoop, RidgeLoop, TorchoptLoop
from metasplit.benchmark.workload import Workload
from metasplit.data.episodes import Batch
from metasplit.models.plain_conv4 import plain_conv4

OURS, PLAIN, TORCHOPT, FLOOR = "metasplit", "plain loop", "torchopt", "convolutions alone"


@dataclass(frozen=True)
class Contender:
    run: Callable[[], object]
    """Works through `meta_batch` tasks."""
    threads: int = 1
    workload: Workload | None = None
    """Where it is metasplit, in some setting of `compute`."""


def generic_weights(workload: Workload) -> Tensor:
    """Initial weights with a head that is not zero, so that the first gradient reaches every layer."""
    w0 = workload.step.initial_state().w0
    return w0 + 0.01 * torch.randn(w0.shape, generator=torch.Generator().manual_seed(0)).to(w0)


def timed_weights(workload: Workload) -> Tensor:
    """A head that is not learned stays at zero throughout a run, which saves the first inner step some work."""
    return generic_weights(workload) if workload.settings.outer.learn_head else workload.step.initial_state().w0


def peers(workload: Workload, w0: Tensor) -> dict[str, PlainLoop]:
    settings, kinds = workload.settings, {PLAIN: PlainLoop}
    if not workload.components.algorithm.head.takes_steps:
        kinds[PLAIN] = RidgeLoop
    elif settings.method.rule == "implicit" and importlib.util.find_spec("torchopt"):
        kinds[TORCHOPT] = TorchoptLoop
    loops = {}
    for name, kind in kinds.items():
        network = plain_conv4(
            settings.train_shape[0], settings.model.filters, settings.data.channels, settings.data.size
        ).to(w0)
        network.load_state_dict(workload.step.unpack(w0).weights)
        loops[name] = kind(network, settings, workload.components.algorithm.n1)
    return loops


def disagreement(workload: Workload) -> dict[str, float]:
    """The relative distance of each peer's meta-gradient from the meta-step's."""
    w0 = generic_weights(workload)
    ours, _ = workload.step.gradient(w0, 0)
    batch = workload.step.tasks(range(workload.settings.meta_batch))
    return {
        name: float((loop.meta_gradient(batch) - ours).norm() / ours.norm())
        for name, loop in peers(workload, w0).items()
    }


def training_passes(workload: Workload) -> list[Passes]:
    """At an even split the outer gradient costs as much as an inner one.

    A Hessian-vector product needs one more gradient to start from, and then one pass through the first block and two
    through the others.
    """
    settings, algorithm = workload.settings, workload.components.algorithm
    if not algorithm.head.takes_steps:
        return [Passes(algorithm.n1, 1, 1), Passes(algorithm.n2, 1, 1)]
    extra, products = (2, settings.cg.steps) if settings.method.rule == "implicit" else (0, 0)
    gradients = settings.inner.steps + extra
    return [Passes(algorithm.n1, gradients + products, gradients + 2 * products)]


def test_passes(workload: Workload) -> list[Passes]:
    settings, steps = workload.settings, workload.settings.eval.inner_steps
    support, protocols = settings.way * settings.shot, 1 + (settings.eval.batch_norm == "inductive")
    queries = math.prod(workload.test.shape) - support
    return [Passes(support, steps, steps), Passes(queries, protocols, protocols, backward=False)]


def training_contenders(workloads: dict[str, Workload], threads: int) -> dict[str, Contender]:
    """`workloads` differ in `compute` alone."""
    workload, steps = workloads[OURS], itertools.count()
    count, state = workload.settings.meta_batch, workload.step.initial_state()._replace(w0=timed_weights(workload))

    def fresh_batch() -> Batch:
        first = next(steps) * count
        return workload.step.tasks(range(first, first + count))

    def ours(own: Workload) -> Contender:
        own.step.note_start(state.w0)
        return Contender(lambda: own.step(state, next(steps)), workload=own)

    def theirs(loop: PlainLoop) -> Contender:
        return Contender(lambda: loop.step(fresh_batch()), threads)

    ways = {name: ours(own) for name, own in workloads.items()}
    ways |= {name: theirs(loop) for name, loop in peers(workload, state.w0).items()}
    return ways | _floor(workload, training_passes(workload))


def test_contenders(workloads: dict[str, Workload], threads: int) -> dict[str, Contender]:
    workload = workloads[OURS]
    w0, indices = timed_weights(workload), range(workload.settings.meta_batch)
    loop = peers(workload, w0)[PLAIN]

    def ours(own: Workload) -> Contender:
        return Contender(lambda: own.test.score(w0, indices), workload=own)

    plain = Contender(
        lambda: loop.test_losses(workload.episodes.draw("test", 0, indices, workload.test.shape)), threads
    )
    return (
        {name: ours(own) for name, own in workloads.items()} | {PLAIN: plain} | _floor(workload, test_passes(workload))
    )


def _floor(workload: Workload, work: list[Passes]) -> dict[str, Contender]:
    """Spread over the cores as the meta-step's tasks are. A GPU has a profile instead."""
    if workload.hardware.device.type == "cuda":
        return {}
    executor, parts = workload.executor, [Convolutions(workload, passes) for passes in work]
    chunks = range(0, workload.settings.meta_batch, executor.chunk)

    def convolve(_: int) -> None:
        for part in parts:
            part.run()

    return {FLOOR: Contender(lambda: executor.each(convolve, chunks))}

"""The timed workloads, each done in several ways, and the check that the ways agree."""

import importlib.util
import itertools
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from metasplit.benchmark.floor import Convolutions
from metasplit.benchmark.plain import PlainLoop, TorchoptLoop
from metasplit.benchmark.workload import Workload
from metasplit.data.episodes import Batch
from metasplit.models.plain_conv4 import plain_conv4

OURS, PLAIN, TORCHOPT, FLOOR = "metasplit", "plain loop", "torchopt", "convolutions alone"


@dataclass(frozen=True)
class Contender:
    run: Callable[[], object]
    """Works through `meta_batch` tasks."""
    threads: int


def generic_weights(workload: Workload) -> Tensor:
    """Initial weights with a head that is not zero, so that the first gradient reaches every layer."""
    w0 = workload.step.initial_state().w0
    return w0 + 0.01 * torch.randn(w0.shape, generator=torch.Generator().manual_seed(0)).to(w0)


def peers(workload: Workload, w0: Tensor) -> dict[str, PlainLoop]:
    settings, kinds = workload.settings, {PLAIN: PlainLoop}
    if settings.method.rule == "implicit" and importlib.util.find_spec("torchopt"):
        kinds[TORCHOPT] = TorchoptLoop
    loops = {}
    for name, kind in kinds.items():
        network = plain_conv4(settings.way, settings.model.filters, settings.data.channels, settings.data.size).to(w0)
        network.load_state_dict(workload.step.unpack(w0).weights)
        loops[name] = kind(network, settings, workload.setup.plan.n1)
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


def training_contenders(workload: Workload, threads: int) -> dict[str, Contender]:
    settings, steps = workload.settings, itertools.count()
    state = workload.step.initial_state()._replace(w0=generic_weights(workload))
    inner = Convolutions(workload, workload.setup.plan.n1)

    def convolutions() -> None:
        # At an even split the outer gradient costs as much as an inner one. A Hessian-vector product needs one
        # more gradient to start from, and then one pass through the first block and two through the others.
        extra, products = (2, settings.cg.steps) if settings.method.rule == "implicit" else (0, 0)
        inner.run(settings.inner.steps + extra + products, settings.inner.steps + extra + 2 * products)

    def fresh_batch() -> Batch:
        first = next(steps) * settings.meta_batch
        return workload.step.tasks(range(first, first + settings.meta_batch))

    def stepping(loop: PlainLoop) -> Contender:
        return Contender(lambda: loop.step(fresh_batch()), threads)

    ours = Contender(lambda: workload.step(state, next(steps)), 1)
    return {
        OURS: ours,
        **{n: stepping(loop) for n, loop in peers(workload, state.w0).items()},
        FLOOR: _floor(workload, convolutions),
    }


def test_contenders(workload: Workload, threads: int) -> dict[str, Contender]:
    settings, w0, indices = workload.settings, generic_weights(workload), range(workload.settings.meta_batch)
    loop = peers(workload, w0)[PLAIN]
    support, queries = Convolutions(workload, settings.way * settings.shot), Convolutions(workload, settings.way)

    def convolutions() -> None:
        support.run(settings.eval.inner_steps, settings.eval.inner_steps)
        queries.run(1, 1, backward=False)

    return {
        OURS: Contender(lambda: workload.test.score(w0, indices), 1),
        PLAIN: Contender(
            lambda: loop.test_losses(workload.episodes.draw("test", 0, indices, workload.test.shape)), threads
        ),
        FLOOR: _floor(workload, convolutions),
    }


def _floor(workload: Workload, convolutions: Callable[[], object]) -> Contender:
    """Spread over the cores as the meta-step's tasks are."""
    executor = workload.executor
    chunks = range(0, workload.settings.meta_batch, executor.chunk)
    each = executor.pool.map if executor.workers > 1 else map
    return Contender(lambda: list(each(lambda _: convolutions(), chunks)), 1)

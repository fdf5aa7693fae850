"""The timed workloads, each done in several ways, and the check that the ways agree."""

import importlib.util
import itertools
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from metasplit.benchmark.floor import Convolutions
from metasplit.benchmark.plain import PlainLoop, TorchoptLoop
from metasplit.data.episodes import Batch
from metasplit.models.plain_conv4 import plain_conv4
from metasplit.training.engine import Engine

OURS, PLAIN, TORCHOPT, FLOOR = "metasplit", "plain loop", "torchopt", "convolutions alone"


@dataclass(frozen=True)
class Contender:
    run: Callable[[], object]
    """Works through `meta_batch` tasks."""
    threads: int


def generic_weights(engine: Engine) -> Tensor:
    """Initial weights with a head that is not zero, so that the first gradient reaches every layer."""
    w0 = engine.initial_state().w0
    return w0 + 0.01 * torch.randn(w0.shape, generator=torch.Generator().manual_seed(0)).to(w0)


def peers(engine: Engine, w0: Tensor) -> dict[str, PlainLoop]:
    settings, kinds = engine.settings, {PLAIN: PlainLoop}
    if settings.method.rule == "implicit" and importlib.util.find_spec("torchopt"):
        kinds[TORCHOPT] = TorchoptLoop
    loops = {}
    for name, kind in kinds.items():
        network = plain_conv4(settings.way, settings.model.filters, settings.data.channels, settings.data.size).to(w0)
        network.load_state_dict(engine.trainee.layout.unflatten(w0))
        loops[name] = kind(network, settings, engine.method.n1)
    return loops


def disagreement(engine: Engine) -> dict[str, float]:
    """The relative distance of each peer's meta-gradient from the engine's."""
    w0 = generic_weights(engine)
    ours, _ = engine.meta_gradient(w0, 0)
    batch = engine.training_episodes(range(engine.settings.meta_batch))
    return {
        name: float((loop.meta_gradient(batch) - ours).norm() / ours.norm()) for name, loop in peers(engine, w0).items()
    }


def training_contenders(engine: Engine, threads: int) -> dict[str, Contender]:
    settings, steps = engine.settings, itertools.count()
    state = engine.initial_state()._replace(w0=generic_weights(engine))
    inner = Convolutions(engine, engine.method.n1)

    def convolutions() -> None:
        # At an even split the outer gradient costs as much as an inner one. A Hessian-vector product needs one
        # more gradient to start from, and then one pass through the first block and two through the others.
        extra, products = (2, settings.cg.steps) if settings.method.rule == "implicit" else (0, 0)
        inner.run(settings.inner.steps + extra + products, settings.inner.steps + extra + 2 * products)

    def fresh_batch() -> Batch:
        first = next(steps) * settings.meta_batch
        return engine.training_episodes(range(first, first + settings.meta_batch))

    def stepping(loop: PlainLoop) -> Contender:
        return Contender(lambda: loop.step(fresh_batch()), threads)

    ours = Contender(lambda: engine.step(state, next(steps)), 1)
    return {
        OURS: ours,
        **{n: stepping(loop) for n, loop in peers(engine, state.w0).items()},
        FLOOR: _floor(engine, convolutions),
    }


def test_contenders(engine: Engine, threads: int) -> dict[str, Contender]:
    settings, w0, indices = engine.settings, generic_weights(engine), range(engine.settings.meta_batch)
    loop = peers(engine, w0)[PLAIN]
    support, queries = Convolutions(engine, settings.way * settings.shot), Convolutions(engine, settings.way)

    def convolutions() -> None:
        support.run(settings.eval.inner_steps, settings.eval.inner_steps)
        queries.run(1, 1, backward=False)

    return {
        OURS: Contender(lambda: engine.score(w0, "test", indices), 1),
        PLAIN: Contender(
            lambda: loop.test_losses(engine.episodes.draw("test", 0, indices, engine.evaluation_shape("test"))), threads
        ),
        FLOOR: _floor(engine, convolutions),
    }


def _floor(engine: Engine, convolutions: Callable[[], object]) -> Contender:
    """Spread over the cores as the engine's tasks are."""
    executor = engine.executor
    chunks = range(0, engine.settings.meta_batch, executor.chunk)
    each = executor.pool.map if executor.workers > 1 else map
    return Contender(lambda: list(each(lambda _: convolutions(), chunks)), 1)

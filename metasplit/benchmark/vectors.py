"""Training and testing on vectors as a competent user would write them, with a step's tasks in one batch.

It shares no arithmetic with the meta-step, so it is also the reference that the meta-step is tested against.
"""

import itertools
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from metasplit.benchmark.contenders import OURS
from metasplit.benchmark.race import comparison
from metasplit.benchmark.workload import Workload
from metasplit.config.components import build_components
from metasplit.config.composition import compose
from metasplit.config.settings import Settings
from metasplit.data.checksums import DIGEST_BYTES
from metasplit.data.store import SPLITS, Item, Store, write_store
from metasplit.data.store_episodes import StoreEpisodes
from metasplit.runtime.trial import seconds

BATCHED = "hand-batched loop"
CLASSES, EXAMPLES, FEATURES = 20, 600, 384  # as in CIFAR-FS's test split, under DINOv2
STEPS, EPISODES = 20, 2000  # in one timing


class BatchedLoop:
    """`train-val` with a projection and the ridge head. `vectors` is (classes, examples, features)."""

    def __init__(self, vectors: Tensor, settings: Settings, n1: int) -> None:
        self.vectors, self.settings, self.n1 = vectors, settings, n1
        self.projection = nn.Parameter(torch.eye(vectors.shape[2]).to(vectors))
        self.optimizer = torch.optim.Adam([self.projection], settings.outer.lr)

    def step(self) -> None:
        self.optimizer.zero_grad()
        self.loss(self.draw(self.settings.meta_batch, self.settings.train_shape[1])).backward()
        nn.utils.clip_grad_norm_(self.projection, self.settings.outer.clip or float("inf"))
        self.optimizer.step()

    def loss(self, x: Tensor) -> Tensor:
        outputs, wanted = self.outputs(x, self.n1)
        return (outputs - wanted).square().sum(-1).mean() / 2

    @torch.no_grad()
    def test(self, episodes: int, at_once: int = 32) -> list[float]:
        shot, accuracies = self.settings.shot, []
        for start in range(0, episodes, at_once):
            x = self.draw(min(at_once, episodes - start), shot + self.settings.eval.test_queries)
            outputs, wanted = self.outputs(x, self.settings.way * shot)
            accuracies += (outputs.argmax(-1) == wanted.argmax(-1)).float().mean(1).tolist()
        return accuracies

    def draw(self, tasks: int, per_class: int) -> Tensor:
        """In rounds of one example from each class."""
        (classes, examples, _), way, device = self.vectors.shape, self.settings.way, self.vectors.device
        chosen = torch.rand(tasks, classes, device=device).topk(way).indices
        rows = torch.rand(tasks, way, examples, device=device).topk(per_class).indices
        return self.vectors[chosen[:, None], rows.mT].flatten(1, 2)

    def outputs(self, x: Tensor, n1: int) -> tuple[Tensor, Tensor]:
        """For the examples after the first `n1`, with what they should be."""
        way, features = self.settings.way, x @ self.projection.T
        features = F.normalize(features - features[:, :n1].mean(1, keepdim=True), dim=-1)
        inner, outer = features[:, :n1], features[:, n1:]
        wanted = torch.eye(way).to(x).repeat(len(x), x.shape[1] // way, 1) - 1 / way
        system = inner @ inner.mT + n1 * self.settings.lam * torch.eye(n1).to(x)
        return outer @ inner.mT @ torch.linalg.solve(system, wanted[:, :n1]), wanted[:, n1:]


def workload_in(folder: Path, given: Mapping[str, Any]) -> Workload:
    """The default `train-val` at ten ways, on a store of noise."""
    task = {
        "data": "arrays",
        "data.shape": [FEATURES],
        "method": "train-val",
        "way": 10,
        "shot": 5,
        "eval.episodes": EPISODES,
    }
    settings, rng = compose(task | dict(given)), np.random.default_rng(0)
    noise = rng.standard_normal((len(SPLITS) * CLASSES * EXAMPLES, FEATURES), np.float32)
    items = (Item("noise", vector, rng.bytes(DIGEST_BYTES)) for vector in noise)
    classes = {split: {f"{split} {index}": EXAMPLES for index in range(CLASSES)} for split in SPLITS}
    write_store(folder / "store", classes, items, {"form": "noise"})
    return Workload(build_components(settings), StoreEpisodes(Store(folder / "store"), settings.data))


def race(workload: Workload, threads: int, repeats: int) -> Iterator[dict[str, Any]]:
    """Whole steps, and a whole test, each with its sampling."""
    settings, device, numbers = workload.settings, workload.hardware.device, itertools.count()
    state, episodes = workload.step.initial_state(), settings.eval.episodes
    workload.step.note_start(state.w0)
    vectors = torch.randn(CLASSES, EXAMPLES, FEATURES).to(state.w0)
    loop = BatchedLoop(vectors, settings, workload.components.algorithm.n1)
    timed: dict[tuple[str, int], dict[str, Callable[[], object]]] = {
        ("vectors: train-val", STEPS * settings.meta_batch): {
            OURS: lambda: [workload.step(state, next(numbers)) for _ in range(STEPS)],
            BATCHED: lambda: [loop.step() for _ in range(STEPS)],  # type: ignore[func-returns-value]
        },
        ("vectors: test episodes", episodes): {
            OURS: lambda: workload.test(workload.step.unpack(state.w0)),
            BATCHED: lambda: loop.test(episodes),
        },
    }
    with workload.running():
        torch.set_num_threads(threads)
        for (name, tasks), ways in timed.items():
            rounds = [{way: seconds(run, device) for way, run in ways.items()} for _ in range(repeats + 1)][1:]
            for way in ways:
                compared = comparison([one[way] for one in rounds], [one[OURS] for one in rounds], tasks)
                yield {
                    "shape": "10w5s",
                    "workload": name,
                    "meta_batch": settings.meta_batch,
                    "contender": way,
                } | compared

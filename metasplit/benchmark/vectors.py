"""Training and testing on vectors as a competent user would write them, with a step's tasks in one batch.

It shares no arithmetic with the meta-step, so it is also the reference that the meta-step is tested against.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from metasplit.config.settings import Settings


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

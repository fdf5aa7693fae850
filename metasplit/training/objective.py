"""Joins a model and a batch into the `Objective` that `meta` works on."""

from typing import Any

import torch
from torch import Tensor

from metasplit.data.episodes import Batch
from metasplit.models.base import Model, linear_head
from metasplit.models.layout import Layout


class ModelObjective:
    def __init__(
        self, model: Model, layout: Layout, batch: Batch, reduced: bool = False, importance: Tensor | None = None
    ) -> None:
        """`reduced` allows bfloat16 activations. `importance` weights the examples, and has mean 1."""
        self._model, self._layout, self._batch = model, layout, batch
        self._reduced, self._importance = reduced, importance
        self._prepared: Any = None
        self._windows: dict[tuple[int, int], ModelObjective] = {}

    @property
    def size(self) -> int:
        return self._batch.targets.shape[1]

    @property
    def prepared(self) -> Any:
        # Not a cached_property: before Python 3.12 that holds one lock for all instances, and tasks run on threads.
        if self._prepared is None:
            self._prepared = self._model.prepare(self._batch.inputs, precise=not self._reduced)
        return self._prepared

    def outputs(self, weights: Tensor, statistics_from: "ModelObjective | None" = None) -> Tensor:
        statistics = None if statistics_from is None else statistics_from.prepared
        return self._model.forward(self._layout.unflatten(weights), self.prepared, statistics)

    def loss_of(self, outputs: Tensor) -> Tensor:
        losses = self._model.losses(outputs, self._batch.targets)
        return (losses if self._importance is None else losses * self._importance).sum(1) / max(self.size, 1)

    def loss(self, weights: Tensor) -> Tensor:
        return self.loss_of(self.outputs(weights))

    def loss_and_gradient(self, weights: Tensor) -> tuple[Tensor, Tensor]:
        if self._importance is None and (
            fused := self._model.fused_gradient(weights, self.prepared, self._batch.targets)
        ):
            return fused
        return self._loss_and_autograd(weights)

    def _loss_and_autograd(self, weights: Tensor) -> tuple[Tensor, Tensor]:
        with torch.enable_grad():
            weights = weights.detach().requires_grad_()
            loss = self.loss(weights)
            return loss.detach(), torch.autograd.grad(loss.sum(), weights)[0]

    def score(self, weights: Tensor, statistics_from: "ModelObjective | None" = None) -> dict[str, Tensor]:
        with torch.no_grad():
            outputs = self.outputs(weights, statistics_from)
            accuracy = self._model.accuracy(outputs, self._batch.targets)
            return {"loss": self.loss_of(outputs)} | ({} if accuracy is None else {"accuracy": accuracy})

    def window(self, start: int, count: int) -> "ModelObjective":
        start %= self.size
        if (start, count) == (0, self.size):
            return self
        if (start, count) in self._windows:
            return self._windows[start, count]
        batch = Batch(*(_cyclic_slice(tensor, start, count) for tensor in self._batch))
        window = ModelObjective(self._model, self._layout, batch, self._reduced)
        if count and self.size % count == 0:  # only these come round again soon, and they total one copy of the batch
            self._windows[start, count] = window
        return window

    def precise(self) -> "ModelObjective":
        return (
            ModelObjective(self._model, self._layout, self._batch, False, self._importance) if self._reduced else self
        )

    def of_head(self, w0: Tensor) -> "ModelObjective":
        return HeadObjective(self, w0)


class HeadObjective(ModelObjective):
    """Runs the body once, at w0. The features keep their graph, so an unrolled gradient still reaches the body."""

    def __init__(self, whole: ModelObjective, w0: Tensor) -> None:
        super().__init__(whole._model, whole._layout, whole._batch, whole._reduced, whole._importance)
        self._whole, self._w0 = whole, w0
        self._features: Tensor | None = None

    def outputs(self, weights: Tensor, statistics_from: ModelObjective | None = None) -> Tensor:
        if self._features is None:
            self._features = self._model.features(self._layout.unflatten(self._w0), self._whole.prepared)
        if self._features is None or statistics_from is not None:
            return self._whole.outputs(weights, statistics_from)
        named = self._layout.unflatten(weights)
        return linear_head(self._features, *(named[name] for name in self._model.head))

    def loss_and_gradient(self, weights: Tensor) -> tuple[Tensor, Tensor]:
        return self._loss_and_autograd(weights)

    def window(self, start: int, count: int) -> ModelObjective:
        key = start % self.size, count
        if key not in self._windows:
            self._windows[key] = HeadObjective(self._whole.window(start, count), self._w0)
        return self._windows[key]


def _cyclic_slice(tensor: Tensor, start: int, count: int) -> Tensor:
    part = tensor[:, start : start + count]
    return part if part.shape[1] == count else torch.cat([part, tensor[:, : count - part.shape[1]]], dim=1)

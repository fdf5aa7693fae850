"""Joins a model and a batch into the `Objective` that `meta` works on."""

from typing import Any

import torch
from torch import Tensor

from metasplit.errors import MetasplitError
from metasplit.models.base import Model, linear_head
from metasplit.models.layout import Layout


class ModelObjective:
    def __init__(
        self,
        model: Model,
        layout: Layout,
        inputs: Tensor,
        targets: Tensor,
        reduced: bool = False,
        importance: Tensor | None = None,
    ) -> None:
        """`reduced` allows bfloat16 activations. `importance` weights the examples, and has mean 1."""
        self._model, self._layout, self._reduced = model, layout, reduced
        self.inputs, self.targets, self.importance = inputs, targets, importance
        self._prepared: Any = None
        self._windows: dict[tuple[int, int], ModelObjective] = {}

    @property
    def size(self) -> int:
        return self.targets.shape[1]

    @property
    def classes(self) -> int:
        return self._layout.shapes[self._head_names()[0]][0]

    @property
    def prepared(self) -> Any:
        # Not a cached_property: before Python 3.12 that holds one lock for all instances, and tasks run on threads.
        if self._prepared is None:
            self._prepared = self._model.prepare(self.inputs, precise=not self._reduced)
        return self._prepared

    def features(self, weights: Tensor) -> Tensor:
        return self._model.features(self._layout.unflatten(weights), self.prepared)

    def head(self, weights: Tensor) -> tuple[Tensor, Tensor | None]:
        named = self._layout.unflatten(weights)
        matrix, *bias = (named[name] for name in self._head_names())
        return matrix, bias[0] if bias else None

    def with_head(self, weights: Tensor, matrix: Tensor, bias: Tensor | None = None) -> Tensor:
        named, names = self._layout.unflatten(weights), self._head_names()
        if bias is not None and len(names) == 1:
            raise MetasplitError("This method sets the head's bias, and the model's head has none. Give it one.")
        for name, value in zip(names, (matrix, bias), strict=False):
            if value is not None and value.shape != named[name].shape:
                raise MetasplitError(f"with_head needs {name} as {tuple(named[name].shape)}, not {tuple(value.shape)}.")
            named[name] = torch.zeros_like(named[name]) if value is None else value
        return self._layout.flatten(named, len(weights))

    def outputs(self, weights: Tensor, statistics_from: "ModelObjective | None" = None) -> Tensor:
        statistics = None if statistics_from is None else statistics_from.prepared
        return self._model.forward(self._layout.unflatten(weights), self.prepared, statistics)

    def loss_of(self, outputs: Tensor) -> Tensor:
        return self._model.mean_loss(outputs, self.targets, self.importance)

    def loss(self, weights: Tensor) -> Tensor:
        return self.loss_of(self.outputs(weights))

    def loss_and_gradient(self, weights: Tensor) -> tuple[Tensor, Tensor]:
        if self.importance is None and (fused := self._model.fused_gradient(weights, self.prepared, self.targets)):
            return fused
        return self._loss_and_autograd(weights)

    def gradient(self, weights: Tensor) -> Tensor:
        if weights.requires_grad:
            return torch.autograd.grad(self.loss(weights).sum(), weights, create_graph=True)[0]
        return self.loss_and_gradient(weights)[1]

    def _loss_and_autograd(self, weights: Tensor) -> tuple[Tensor, Tensor]:
        with torch.enable_grad():
            weights = weights.detach().requires_grad_()
            loss = self.loss(weights)
            return loss.detach(), torch.autograd.grad(loss.sum(), weights)[0]

    def score(self, weights: Tensor, statistics_from: "ModelObjective | None" = None) -> dict[str, Tensor]:
        with torch.no_grad():
            outputs = self.outputs(weights, statistics_from)
            accuracy = self._model.accuracy(outputs, self.targets)
            return {"loss": self.loss_of(outputs)} | ({} if accuracy is None else {"accuracy": accuracy})

    def window(self, start: int, count: int) -> "ModelObjective":
        start %= self.size
        if (start, count) == (0, self.size):
            return self
        if (start, count) in self._windows:
            return self._windows[start, count]
        inputs, targets = (_cyclic_slice(tensor, start, count) for tensor in (self.inputs, self.targets))
        importance = None if self.importance is None else _cyclic_slice(self.importance[None], start, count)[0]
        window = ModelObjective(self._model, self._layout, inputs, targets, self._reduced, importance)
        if count and self.size % count == 0:  # only these come round again soon, and they total one copy of the batch
            self._windows[start, count] = window
        return window

    def precise(self) -> "ModelObjective":
        return (
            ModelObjective(self._model, self._layout, self.inputs, self.targets, False, self.importance)
            if self._reduced
            else self
        )

    def of_head(self, w0: Tensor) -> "ModelObjective":
        return HeadObjective(self, w0) if self._model.ends_in_head else self

    def _head_names(self) -> tuple[str, ...]:
        if not self._model.head:
            raise MetasplitError("This method needs features and a head, which this model does not have. Use another.")
        return self._model.head


class HeadObjective(ModelObjective):
    """Runs the body once, at w0. The features keep their graph, so an unrolled gradient still reaches the body."""

    def __init__(self, whole: ModelObjective, w0: Tensor) -> None:
        super().__init__(whole._model, whole._layout, whole.inputs, whole.targets, whole._reduced, whole.importance)
        self._whole, self._w0 = whole, w0
        self._features: Tensor | None = None

    def outputs(self, weights: Tensor, statistics_from: ModelObjective | None = None) -> Tensor:
        if statistics_from is not None:
            return self._whole.outputs(weights, statistics_from)
        return linear_head(self.features(weights), *self.head(weights))

    def features(self, weights: Tensor) -> Tensor:
        if self._features is None:
            self._features = self._whole.features(self._w0)
        return self._features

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

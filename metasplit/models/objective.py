"""Joins a model and a batch into the `Objective` that `meta` works on."""

import copy
from typing import Any, NamedTuple

import torch
from torch import Tensor

from metasplit.errors import MetasplitError
from metasplit.meta.ridge_head import linear_head, squared_loss, target_rows
from metasplit.meta.task import Product
from metasplit.models.base import Model
from metasplit.models.blur import blurred
from metasplit.models.fixed_length import at_length
from metasplit.models.layout import Layout
from metasplit.models.prior import FEATURE_MEAN


class HeadForm(NamedTuple):
    """How what follows the backbone departs from the model's own."""

    feature_length: float | None = None
    squared_loss: bool = False
    blurred_side: int | None = None
    """The side of the last maps, if they are blurred."""


AS_THE_MODEL = HeadForm()


class ModelObjective:
    def __init__(
        self,
        model: Model,
        layout: Layout,
        inputs: Tensor,
        targets: Tensor,
        reduced: bool = False,
        form: HeadForm = AS_THE_MODEL,
    ) -> None:
        """`reduced` allows bfloat16 activations."""
        self._model, self._layout, self._reduced, self._form = model, layout, reduced, form
        self.inputs, self.targets = inputs, targets
        self._support: ModelObjective | None = None
        self._prepared: Any = None
        self._frozen_features: list[Tensor] = []  # a list, which a copy shares
        self._centres: list[tuple[Tensor, int, Tensor]] = []  # weights, their version, and the centre
        self._windows: dict[tuple[int, int], ModelObjective] = {}

    @property
    def size(self) -> int:
        return self.targets.shape[1]

    @property
    def classes(self) -> int:
        return self._layout.shapes[_required(self._model.head)[0]][0]

    @property
    def prepared(self) -> Any:
        # Not a cached_property: before Python 3.12 that holds one lock for all instances, and tasks run on threads.
        if self._prepared is None:
            self._prepared = self._model.prepare(self.inputs, precise=not self._reduced)
        return self._prepared

    def as_queries_of(self, support: "ModelObjective") -> "ModelObjective":
        """With a fixed feature length, queries are centred on their support's mean, and not on their own."""
        if support is self or self._form.feature_length is None:
            return self
        queries = copy.copy(self)
        queries._support, queries._windows = support, {}
        return queries

    def features(self, weights: Tensor) -> Tensor:
        return self._head_input(weights, None, fused=True)

    def features_beside(self, queries: Any, weights: Tensor) -> tuple[Tensor, Tensor]:
        own, length = self._backbone(weights), self._form.feature_length
        both = [own] if queries is self else [own, queries._backbone(weights)]
        if length is not None:
            centre = self._mean(own)
            both = [at_length(features, centre, length) for features in both]
        return both[0], both[-1]

    def centre(self, weights: Tensor, features: Tensor | None = None) -> Tensor:
        """The mean of the backbone's output. Without a graph it is kept, since batch after batch of queries asks."""
        if known := self._known_centres(weights):
            return known[0]
        centre = self._mean(self._backbone(weights) if features is None else features)
        self._centres = [] if weights.requires_grad else [(weights, weights._version, centre)]
        return centre

    def head(self, weights: Tensor) -> tuple[Tensor, Tensor | None]:
        named = self._layout.unflatten(weights)
        matrix, *bias = (named[name] for name in _required(self._model.readout))
        return matrix.view(len(matrix), -1, matrix.shape[-1]), bias[0] if bias else None

    def with_head(self, weights: Tensor, matrix: Tensor, bias: Tensor | None = None) -> Tensor:
        named, names = self._layout.unflatten(weights), _required(self._model.readout)
        if bias is not None and len(names) == 1:
            raise MetasplitError("This method sets the head's bias, and the model's head has none. Give it one.")
        for name, value, old in zip(names, (matrix, bias), self.head(weights), strict=False):
            if value is not None and old is not None and value.shape != old.shape:
                raise MetasplitError(f"with_head needs {name} as {tuple(old.shape)}, not {tuple(value.shape)}.")
            named[name] = torch.zeros_like(named[name]) if value is None else value
        result = self._layout.flatten(named, len(weights))
        self._centres += [(result, result._version, centre) for centre in self._known_centres(weights)]  # one backbone
        return result

    def outputs(self, weights: Tensor, statistics_from: "ModelObjective | None" = None) -> Tensor:
        fused = not weights.requires_grad  # a graph of the outputs may be asked for second derivatives
        if self._form != AS_THE_MODEL or (self._model.has_features and (fused or self._model.is_frozen)):
            return linear_head(self._head_input(weights, statistics_from, fused), *self.head(weights))
        statistics = statistics_from.prepared if statistics_from and self._model.uses_batch_statistics else None
        return self._model.forward(self._layout.unflatten(weights), self.prepared, statistics)

    def residuals(self, outputs: Tensor) -> Tensor:
        # Centred features could fit the targets' mean only by growing lopsided, which an unsplit arm would learn.
        mean = 0 if self._form.feature_length is None else 1 / outputs.shape[-1]
        return target_rows(self.targets, outputs.shape[-1], outputs.dtype) - mean - outputs

    def loss_of(self, outputs: Tensor) -> Tensor:
        if self._form.squared_loss:
            return squared_loss(self.residuals(outputs))
        return self._model.mean_loss(outputs, self.targets)

    def loss(self, weights: Tensor) -> Tensor:
        return self.loss_of(self.outputs(weights))

    def loss_and_gradient(self, weights: Tensor) -> tuple[Tensor, Tensor]:
        is_plain = self._form == AS_THE_MODEL
        if is_plain and (fused := self._model.fused_gradient(weights, self.prepared, self.targets)):
            return fused
        return self._loss_and_autograd(weights)

    def gradient(self, weights: Tensor) -> Tensor:
        if weights.requires_grad:
            return torch.autograd.grad(self.loss(weights).sum(), weights, create_graph=True)[0]
        return self.loss_and_gradient(weights)[1]

    def fused_hessian(self, weights: Tensor) -> Product | None:
        def loss(features: Tensor, at: Tensor) -> Tensor:
            features, length = self._blurred(features), self._form.feature_length
            features = features if length is None else at_length(features, self._mean(features), length)
            return self.loss_of(linear_head(features, *self.head(at)))

        return None if self._support else self._model.fused_hessian(weights, self.prepared, loss)

    def _loss_and_autograd(self, weights: Tensor) -> tuple[Tensor, Tensor]:
        with torch.enable_grad():
            weights = weights.detach().requires_grad_()
            if self._form == AS_THE_MODEL:
                loss = self.loss(weights)
            else:
                loss = self.loss_of(linear_head(self.features(weights), *self.head(weights)))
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
        window = ModelObjective(self._model, self._layout, inputs, targets, self._reduced, self._form)
        window._support = self._support
        if count and self.size % count == 0:  # only these come round again soon, and they total one copy of the batch
            self._windows[start, count] = window
        return window

    def precise(self) -> "ModelObjective":
        if not self._reduced:
            return self
        precise = ModelObjective(self._model, self._layout, self.inputs, self.targets, False, self._form)
        precise._support = self._support and self._support.precise()
        return precise

    def of_head(self, w0: Tensor) -> "ModelObjective":
        return HeadObjective(self, w0) if self._model.ends_in_head or self._form != AS_THE_MODEL else self

    def _known_centres(self, weights: Tensor) -> list[Tensor]:
        """Weights that were changed in place have another version."""
        found = [centre for known, version, centre in self._centres if known is weights and version == known._version]
        return [] if weights.requires_grad else found

    def _head_input(self, weights: Tensor, statistics_from: "ModelObjective | None", fused: bool) -> Tensor:
        features, support = self._backbone(weights, statistics_from, fused), statistics_from or self._support
        if self._form.feature_length is None:
            return features
        centre = support.centre(weights) if support else self.centre(weights, features)
        return at_length(features, centre, self._form.feature_length)

    def _backbone(self, weights: Tensor, statistics_from: "ModelObjective | None" = None, fused: bool = True) -> Tensor:
        return self._blurred(self._model_features(weights, statistics_from, fused))

    def _blurred(self, features: Tensor) -> Tensor:
        return features if self._form.blurred_side is None else blurred(features, self._form.blurred_side)

    def _mean(self, features: Tensor) -> Tensor:
        mean, prior = features.mean(1, keepdim=True), self._model.prior
        if prior is None:
            return mean
        return mean.lerp(self._blurred(prior.state[FEATURE_MEAN].to(mean.dtype)), prior.share(features.shape[1]))

    def _model_features(self, weights: Tensor, statistics_from: "ModelObjective | None", fused: bool) -> Tensor:
        if statistics_from is not None and self._model.uses_batch_statistics:
            is_traced = weights.requires_grad and torch.is_grad_enabled()
            shortcut = self._model.fused_inductive_features
            if not is_traced and (features := shortcut(weights, self.inputs, statistics_from.prepared)) is not None:
                return features
            return self._model.features(self._layout.unflatten(weights), self.prepared, statistics_from.prepared)
        if self._frozen_features:
            return self._frozen_features[0]
        features = self._model.fused_features(weights, self.prepared, self._layout.unflatten) if fused else None
        if features is None:
            features = self._model.features(self._layout.unflatten(weights), self.prepared)
        self._frozen_features += [features.detach()] * self._model.is_frozen
        return features


class HeadObjective(ModelObjective):
    """Runs the body once, at w0. The features keep their graph, so an unrolled gradient still reaches the body."""

    def __init__(self, whole: ModelObjective, w0: Tensor) -> None:
        super().__init__(whole._model, whole._layout, whole.inputs, whole.targets, whole._reduced, whole._form)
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

    def fused_hessian(self, weights: Tensor) -> None:
        return None

    def window(self, start: int, count: int) -> ModelObjective:
        key = start % self.size, count
        if key not in self._windows:
            self._windows[key] = HeadObjective(self._whole.window(start, count), self._w0)
        return self._windows[key]


def _required(head: tuple[str, ...]) -> tuple[str, ...]:
    if not head:
        raise MetasplitError("This method needs features and a head, which this model does not have. Use another.")
    return head


def _cyclic_slice(tensor: Tensor, start: int, count: int) -> Tensor:
    part = tensor[:, start : start + count]
    return part if part.shape[1] == count else torch.cat([part, tensor[:, : count - part.shape[1]]], dim=1)

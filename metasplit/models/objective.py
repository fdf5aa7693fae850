"""backbone → transforms → head → loss, on one batch: the `Objective` that `meta` works on."""

import copy
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from metasplit.errors import MetasplitError
from metasplit.meta.heads import Head, linear_head, one_hot
from metasplit.meta.task import Curvature
from metasplit.models.backbone import Backbone
from metasplit.models.base import NO_HEAD, Expansion, Model
from metasplit.models.centred_head import CentredHead
from metasplit.models.layout import Layout
from metasplit.models.transforms import Transforms


class Network(NamedTuple):
    model: Model
    layout: Layout
    transforms: Transforms = Transforms()
    head: Head = Head()

    @property
    def is_the_model(self) -> bool:
        """Whether the model's own outputs and loss are the network's."""
        return self.transforms == Transforms() and self.head.takes_steps

    @property
    def has_centred_head(self) -> bool:
        """Whether all that follows the backbone is a `CentredHead`."""
        only_centred = self.transforms.centres and self.transforms.blurred_side is None
        return only_centred and self.head.takes_steps and self.model.is_plain_classifier


class ModelObjective:
    def __init__(
        self, network: Network, inputs: Tensor, targets: Tensor, reduced: bool = False, fixed_at: Tensor | None = None
    ) -> None:
        self._network, self._model, self._layout = network, network.model, network.layout
        self.backbone, self.targets = Backbone(network.model, network.layout, inputs, reduced, fixed_at), targets
        self._support: ModelObjective | None = None
        self._windows: dict[tuple[int, int], ModelObjective] = {}

    @property
    def size(self) -> int:
        return self.targets.shape[1]

    @property
    def classes(self) -> int:
        return self._layout.shapes[_required(self._model.head)[0]][0]

    def features(self, weights: Tensor) -> Tensor:
        return self._transformed(self.backbone.features(weights), weights, self._support)

    def features_beside(self, queries: Any, weights: Tensor) -> tuple[Tensor, Tensor]:
        both = [one.backbone.features(weights) for one in dict.fromkeys((self, queries))]
        centre = self._centre_of(both[0])
        both = [self._network.transforms.apply(features, centre) for features in both]
        return both[0], both[-1]

    def centre(self, weights: Tensor) -> Tensor | None:
        """What the transforms subtract from the features of this batch's queries, if anything."""
        return self._centre_of(self.backbone.features(weights)) if self._network.transforms.centres else None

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
        return self._layout.flatten(named, len(weights))

    def outputs(
        self, weights: Tensor, statistics_from: "ModelObjective | None" = None, centre: Tensor | None = None
    ) -> Tensor:
        """Inductive ones take their `statistics_from` the support. Its `centre`, if given, is not computed again."""
        fused = not weights.requires_grad  # a graph of the outputs may be asked for second derivatives
        other = statistics_from.backbone if statistics_from else None
        if self._network.is_the_model and not (self._model.has_features and (fused or self.backbone.runs_once)):
            return self.backbone.model_outputs(weights, other)
        features = self.backbone.features(weights, other, fused)
        features = self._transformed(features, weights, statistics_from or self._support, centre)
        return linear_head(features, *self.head(weights))

    def residuals(self, outputs: Tensor) -> Tensor:
        if self.targets.is_floating_point():
            return self.targets.reshape(outputs.shape).to(outputs.dtype) - outputs
        # Centred features could fit the labels' mean only by growing lopsided, which an unsplit method would learn.
        mean = 1 / outputs.shape[-1] if self._network.transforms.centres else 0
        return one_hot(self.targets, outputs.shape[-1], outputs.dtype) - mean - outputs

    def model_loss(self, outputs: Tensor) -> Tensor:
        return self._model.mean_loss(outputs, self.targets)

    def loss_of(self, outputs: Tensor) -> Tensor:
        return self._network.head.loss(self, outputs)

    def loss(self, weights: Tensor) -> Tensor:
        return self.loss_of(self.outputs(weights))

    def loss_and_gradient(self, weights: Tensor) -> tuple[Tensor, Tensor]:
        is_whole = self._network.is_the_model and self.backbone.fixed_at is None
        if is_whole and (fused := self._model.fused_gradient(weights, self.backbone.prepared, self.targets)):
            return fused
        if self._has_closed_form:
            return self._centred_gradient(*self._centred_features(weights), weights)
        with torch.enable_grad():
            weights = weights.detach().requires_grad_()
            outputs = self.outputs(weights) if is_whole else linear_head(self.features(weights), *self.head(weights))
            loss = self.loss_of(outputs)
            return loss.detach(), torch.autograd.grad(loss.sum(), weights)[0]

    def behind_zero_head(self, w0: Tensor) -> list[Callable[[Tensor], tuple[Tensor, Tensor]]]:
        if not self._has_closed_form:
            return []
        centred, leaf = self._centred_features(w0)
        return [functools.partial(self._centred_gradient, centred, source) for source in (None, leaf)]

    def gradient(self, weights: Tensor) -> Tensor:
        if weights.requires_grad:
            return torch.autograd.grad(self.loss(weights).sum(), weights, create_graph=True)[0]
        return self.loss_and_gradient(weights)[1]

    def fused_hessian(self, weights: Tensor) -> Curvature | None:
        if self._support or self.backbone.fixed_at is not None:
            return None
        expand = self._centred_expansion if self._network.has_centred_head else self._autograd_expansion
        return self._model.fused_hessian(weights, self.backbone.prepared, functools.partial(expand, weights.detach()))

    @torch.no_grad()
    def score(
        self, weights: Tensor, statistics_from: "ModelObjective | None" = None, centre: Tensor | None = None
    ) -> dict[str, Tensor]:
        outputs = self.outputs(weights, statistics_from, centre)
        accuracy = self._model.accuracy(outputs, self.targets)
        return {"loss": self.loss_of(outputs)} | ({} if accuracy is None else {"accuracy": accuracy})

    def as_queries_of(self, support: "ModelObjective") -> "ModelObjective":
        """Queries are centred on their support's mean, and not on their own."""
        if support is self or not self._network.transforms.centres:
            return self
        queries = copy.copy(self)
        queries._support, queries._windows = support, {}
        return queries

    def window(self, start: int, count: int) -> "ModelObjective":
        start, backbone = start % self.size, self.backbone
        if (start, count) == (0, self.size):
            return self
        if (start, count) in self._windows:
            return self._windows[start, count]
        inputs, targets = (_cyclic_slice(tensor, start, count) for tensor in (backbone.inputs, self.targets))
        window = ModelObjective(self._network, inputs, targets, backbone.reduced, backbone.fixed_at)
        window._support = self._support
        # Only these come round again soon, and they total one copy of the batch.
        if count and (self.size % count == 0 or backbone.fixed_at is not None):
            self._windows[start, count] = window
        return window

    def precise(self) -> "ModelObjective":
        if not self.backbone.reduced:
            return self
        precise = ModelObjective(self._network, self.backbone.inputs, self.targets, False, self.backbone.fixed_at)
        precise._support = self._support and self._support.precise()
        return precise

    def of_head(self, w0: Tensor) -> "ModelObjective":
        if self.backbone.runs_once or (self._network.is_the_model and not self._model.has_features):
            return self
        fixed = ModelObjective(self._network, self.backbone.inputs, self.targets, self.backbone.reduced, w0)
        fixed._support = self._support and self._support.of_head(w0)
        return fixed

    @property
    def _has_closed_form(self) -> bool:
        return self._network.has_centred_head and self.size > 0 and not self.backbone.runs_once

    @torch.enable_grad()
    def _centred_features(self, weights: Tensor) -> tuple[Tensor, Tensor]:
        """With the leaf that their graph starts from."""
        leaf = weights.detach().requires_grad_()
        own = self.backbone.features(leaf)
        return own - (self._support.backbone.features(leaf) if self._support else own).mean(1, keepdim=True), leaf

    def _centred_gradient(self, centred: Tensor, leaf: Tensor | None, weights: Tensor) -> tuple[Tensor, Tensor]:
        """Under the head of `weights`. Without `leaf`, the backbone's gradient is taken to be zero."""
        head = self._centred_head(centred.detach(), weights.detach())
        if leaf is None:
            gradient = weights.new_zeros(weights.shape)
        else:
            (gradient,) = torch.autograd.grad(centred, leaf, head.centred_grad)
        for part, value in zip(self.head(gradient), (head.matrix_grad, head.bias_grad), strict=True):
            cast(Tensor, part).copy_(value)
        return head.loss, gradient

    def _centred_expansion(self, weights: Tensor, features: Tensor) -> Expansion:
        def changes(change: Tensor, direction: Tensor) -> tuple[Tensor, Tensor]:
            slope, matrix, bias = head.changes(_centred(change), *cast(tuple[Tensor, Tensor], self.head(direction)))
            ending = torch.cat([matrix.flatten(1), bias], dim=1)
            return _centred(slope), F.pad(ending, (direction.shape[1] - ending.shape[1], 0))

        head = self._centred_head(_centred(features), weights)
        return Expansion(_centred(head.centred_grad), changes)

    def _centred_head(self, centred: Tensor, weights: Tensor) -> CentredHead:
        (matrix, bias), length = self.head(weights), self._network.transforms.length
        assert bias is not None and length is not None
        return CentredHead(centred, matrix, bias, self.targets, length)

    def _autograd_expansion(self, weights: Tensor, features: Tensor) -> Expansion:
        features, weights = leaves = features.detach().requires_grad_(), weights.detach().requires_grad_()
        loss = self.loss_of(linear_head(self._transformed(features, weights, None), *self.head(weights)))
        slopes = torch.autograd.grad(loss.sum(), leaves, create_graph=True)
        return Expansion(slopes[0].detach(), lambda *both: torch.autograd.grad(slopes, leaves, both, retain_graph=True))

    def _centre_of(self, features: Tensor) -> Tensor | None:
        return self._model.feature_mean(features) if self._network.transforms.centres else None

    def _transformed(
        self, features: Tensor, weights: Tensor, support: "ModelObjective | None", centre: Tensor | None = None
    ) -> Tensor:
        if centre is None:
            centre = support.centre(weights) if support else self._centre_of(features)
        return self._network.transforms.apply(features, centre)


def _centred(values: Tensor) -> Tensor:
    return values - values.mean(1, keepdim=True)


def _required(head: tuple[str, ...]) -> tuple[str, ...]:
    if not head:
        raise MetasplitError(NO_HEAD)
    return head


def _cyclic_slice(tensor: Tensor, start: int, count: int) -> Tensor:
    part = tensor[:, start : start + count]
    return part if part.shape[1] == count else torch.cat([part, tensor[:, : count - part.shape[1]]], dim=1)

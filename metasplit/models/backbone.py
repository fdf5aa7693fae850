"""Runs a model's backbone on one batch, by the fastest way that the model has and the caller can use."""

from typing import Any

import torch
from torch import Tensor

from metasplit.models.base import Model
from metasplit.models.layout import Layout


class Backbone:
    """Weights are flat vectors. With `statistics_from`, batch norms use the statistics of that other batch."""

    def __init__(self, model: Model, layout: Layout, inputs: Tensor, reduced: bool, fixed_at: Tensor | None) -> None:
        """`reduced` allows bfloat16 activations. If it is `fixed_at` some weights, it runs once, at those."""
        self._model, self._layout = model, layout
        self.inputs, self.reduced, self.fixed_at = inputs, reduced, fixed_at
        self.runs_once = fixed_at is not None or model.is_frozen
        self._prepared: Any = None
        self._features: Tensor | None = None

    @property
    def prepared(self) -> Any:
        # Not a cached_property: before Python 3.12 that holds one lock for all instances, and tasks run on threads.
        if self._prepared is None:
            self._prepared = self._model.prepare(self.inputs, precise=not self.reduced)
        return self._prepared

    def features(self, weights: Tensor, statistics_from: "Backbone | None" = None, fused: bool = True) -> Tensor:
        """Without `fused`, second derivatives are faster."""
        if statistics_from is not None and self._model.uses_batch_statistics:
            return self._inductive_features(weights, statistics_from.prepared)
        if not self.runs_once:
            return self._own_features(weights, fused)
        if self._features is None:  # they keep their graph, so an unrolled gradient still reaches the backbone
            self._features = self._own_features(weights.detach() if self.fixed_at is None else self.fixed_at, True)
        return self._features

    def model_outputs(self, weights: Tensor, statistics_from: "Backbone | None") -> Tensor:
        """Of the whole model, with its own head."""
        statistics = statistics_from.prepared if statistics_from and self._model.uses_batch_statistics else None
        return self._model.forward(self._layout.unflatten(weights), self.prepared, statistics)

    def _own_features(self, weights: Tensor, fused: bool) -> Tensor:
        features = self._model.fused_features(weights, self.prepared, self._layout.unflatten) if fused else None
        return self._model.features(self._layout.unflatten(weights), self.prepared) if features is None else features

    def _inductive_features(self, weights: Tensor, support: Any) -> Tensor:
        is_traced = weights.requires_grad and torch.is_grad_enabled()
        features = None if is_traced else self._model.fused_inductive_features(weights, self.inputs, support)
        if features is None:
            features = self._model.features(self._layout.unflatten(weights), self.prepared, support)
        return features

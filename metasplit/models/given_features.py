"""A stand-in for a model whose backbone has already run."""

from collections import OrderedDict

import torch
from torch import Tensor, nn

from metasplit.models.base import Model, Weights


class GivenFeatures(Model):
    """Its inputs are `model`'s features. It has the same weights, and reads only the head's."""

    is_frozen = True
    uses_batch_statistics = False

    def __init__(self, model: Model) -> None:
        self._model, self.head, self.shared = model, model.head, model.shared

    def initial_weights(self, way: int, seed: int) -> Weights:
        return self._model.initial_weights(way, seed)

    def prepare(self, inputs: Tensor, precise: bool = False) -> Tensor:
        return inputs

    def features(self, weights: Weights, batch: Tensor, statistics_from: Tensor | None = None) -> Tensor:
        return batch

    def feature_mean(self, features: Tensor) -> Tensor:
        return self._model.feature_mean(features)

    def as_module(self, weights: Weights, support: Tensor) -> nn.Module:
        return nn.Sequential(OrderedDict(head=linear_layer(*(weights[name] for name in self.head))))


class HeadAlone(GivenFeatures):
    """The same with only the head's weights, so that no task carries a copy of the backbone's."""

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        self.shared = ()

    def initial_weights(self, way: int, seed: int) -> Weights:
        weights = super().initial_weights(way, seed)
        return {name: weights[name] for name in self.head}


def linear_layer(matrix: Tensor, bias: Tensor | None = None) -> nn.Linear:
    layer = nn.Linear(matrix.shape[1], len(matrix), bias is not None, device=torch.device("meta"))
    layer.weight = nn.Parameter(matrix.clone())
    if bias is not None:
        layer.bias = nn.Parameter(bias.clone())
    return layer

"""The built-in models for arrays: `projection` and `mlp`."""

import math
from abc import abstractmethod
from collections import OrderedDict
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from metasplit.meta.heads import linear_head
from metasplit.models.base import Model, Weights

PROJECTION = "projection.weight"
WEIGHTS_AT_ONCE, MOST_TASKS = 2**22, 256


class Dense(Model):
    """Linear layers on flattened examples, and a head."""

    head = ("head.weight", "head.bias")
    uses_batch_statistics = False

    def __init__(self, widths: Sequence[int], dtype: torch.dtype, are_pictures: bool, has_classes: bool) -> None:
        """`widths` begins with that of the input."""
        self._widths, self._dtype, self._are_pictures, self._has_classes = widths, dtype, are_pictures, has_classes
        size = sum(map(math.prod, pairwise(widths)))
        self.tasks_at_once = max(1, min(MOST_TASKS, WEIGHTS_AT_ONCE // size))

    @abstractmethod
    def _layers(self) -> dict[str, nn.Module]:
        """The backbone, with its initial weights."""

    def initial_weights(self, way: int, seed: int) -> Weights:
        """Classes are numbered afresh in each task, so their head starts at zero."""
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            weights = self._module(way).state_dict()
        return weights | {name: torch.zeros_like(weights[name]) for name in self.head if self._has_classes}

    def prepare(self, inputs: Tensor, precise: bool = False) -> Tensor:
        values = inputs.to(self._dtype)
        return (values.permute(0, 1, 4, 2, 3) / 255 if self._are_pictures else values).flatten(2)

    def as_module(self, weights: Weights, support: Tensor) -> nn.Module:
        with torch.device("meta"):
            module = self._module(len(weights["head.bias"]))
        module.load_state_dict({name: value.clone() for name, value in weights.items()}, assign=True)
        return module

    def _module(self, way: int) -> nn.Module:
        return nn.Sequential(OrderedDict(flatten=nn.Flatten(), **self._layers(), head=nn.Linear(self._widths[-1], way)))


class Projection(Dense):
    """A linear map that starts as the identity, so that step 0 scores the vectors as they are."""

    def __init__(self, size: int, dtype: torch.dtype, has_classes: bool) -> None:
        super().__init__((size, size), dtype, False, has_classes)

    def features(self, weights: Weights, batch: Tensor, statistics_from: Tensor | None = None) -> Tensor:
        return linear_head(batch, weights[PROJECTION])

    def _layers(self) -> dict[str, nn.Module]:
        layer = nn.Linear(self._widths[0], self._widths[1], bias=False)
        nn.init.eye_(layer.weight)
        return {"projection": layer}


class Perceptron(Dense):
    def features(self, weights: Weights, batch: Tensor, statistics_from: Tensor | None = None) -> Tensor:
        for number in range(1, len(self._widths)):
            batch = linear_head(batch, weights[f"layer{number}.weight"], weights[f"layer{number}.bias"]).relu()
        return batch

    def _layers(self) -> dict[str, nn.Module]:
        layers: dict[str, nn.Module] = {}
        for number, sizes in enumerate(pairwise(self._widths), start=1):
            layers |= {f"layer{number}": nn.Linear(*sizes), f"relu{number}": nn.ReLU()}
        return layers

"""The linear regression model of Bai et al."""

import torch
from torch import Tensor

from metasplit.models.base import Model, Weights


class Linear(Model):
    """ŷ = xᵀw with the loss ½(ŷ − y)²."""

    tasks_at_once = 256
    uses_batch_statistics = False
    readout = ("weight",)

    def __init__(self, dim: int, dtype: torch.dtype) -> None:
        self._dim, self._dtype = dim, dtype

    def initial_weights(self, way: int, seed: int) -> Weights:
        return {"weight": torch.zeros(self._dim)}

    def prepare(self, inputs: Tensor, precise: bool = False) -> Tensor:
        return inputs.to(self._dtype)

    def features(self, weights: Weights, batch: Tensor, statistics_from: Tensor | None = None) -> Tensor:
        return batch

    def forward(self, weights: Weights, batch: Tensor, statistics_from: Tensor | None = None) -> Tensor:
        return (batch @ weights["weight"][..., None])[..., 0]

    def losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return (outputs - targets.to(outputs.dtype)).square() / 2

"""What a probe runs in place of a run's own weights and network: the same on every machine, to the last bits."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from metasplit.models.base import Model, Weights


def uniform(shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
    """From -1 to 1. Other distributions are rounded differently from one CPU to the next."""
    return 2 * torch.rand(shape, generator=generator, dtype=torch.float64, device="cpu") - 1


def drawn_like(weights: Weights, generator: torch.Generator) -> Weights:
    """None is zero, which would hide the layers behind it. Vectors are positive, since some are variances."""

    def draw(value: Tensor) -> Tensor:
        noise = uniform(value.shape, generator)
        return noise * math.sqrt(3 / max(1, math.prod(value.shape[1:]))) if value.ndim > 1 else 0.55 + 0.45 * noise

    return {name: draw(value).to(value) for name, value in weights.items()}


class StandIn(Model):
    """Has a model's weights and number of features, and takes vectors of that length. It is cheap, and smooth.

    So a method can be probed on a task of the run's own shape, and no kink of a ReLU turns rounding into a difference.
    """

    uses_batch_statistics = False

    def __init__(self, model: Model, dtype: torch.dtype, length: float = 1) -> None:
        """`length` is roughly that of its features. At 1, no usual inner rate diverges."""
        self.head, self.shared = model.head, model.shared
        self.ends_in_head, self.is_frozen = model.ends_in_head, model.is_frozen
        self._model, self._dtype, self._length = model, dtype, length

    def initial_weights(self, way: int, seed: int) -> Weights:
        shapes = {name: value.shape for name, value in self._model.initial_weights(way, seed).items()}
        blank = {name: torch.empty(shape, dtype=self._dtype) for name, shape in shapes.items()}
        return drawn_like(blank, torch.Generator().manual_seed(seed))

    def prepare(self, inputs: Tensor, precise: bool = False) -> Tensor:
        return inputs.to(self._dtype)

    def features(self, weights: Weights, batch: Tensor, statistics_from: Tensor | None = None) -> Tensor:
        tasks, _, width = batch.shape
        body = [value.reshape(tasks, -1) for name, value in weights.items() if name not in self.head]
        flat = torch.cat([*body, batch.new_zeros(tasks, 1)], dim=1)
        rows = F.pad(flat, (0, -flat.shape[1] % width)).view(tasks, -1, width)
        gain = 1 + (rows.sum(1, keepdim=True) / math.sqrt(rows.shape[1])).sin() / 2
        return (gain * batch).tanh() * (2 * self._length / math.sqrt(width))

"""The contract that Conv-4, the linear model and a user's module all meet."""

from abc import ABC, abstractmethod
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

Weights = dict[str, Tensor]


def linear_head(features: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return torch.baddbmm(bias[:, None], features, weight.mT)


class Model(ABC):
    """A stateless function. In `prepare` and `forward`, every tensor and every weight leads with the task axis."""

    head: tuple[str, ...] = ()
    """The weights that have one row for each class."""

    shared: tuple[str, ...] = ()
    """The weights that only the outer loop learns."""

    @abstractmethod
    def initial_weights(self, way: int, seed: int) -> Weights:
        """The trainable weights of w0, without a task axis. The head is zero and has `way` rows."""

    @abstractmethod
    def prepare(self, inputs: Tensor, precise: bool = False) -> Any:
        """The work on a batch that does not depend on the weights. `precise` forbids reduced precision."""

    @abstractmethod
    def forward(self, weights: Weights, batch: Any, statistics_from: Any = None) -> Tensor:
        """Outputs for a prepared batch, normalised with its own statistics or with those of another."""

    def fused_gradient(self, vector: Tensor, batch: Any, targets: Tensor) -> tuple[Tensor, Tensor] | None:
        """A shortcut, where there is one, to the mean loss and its gradient at flattened weights."""
        return None

    def features(self, weights: Weights, batch: Any) -> Tensor | None:
        """The head's input, (tasks, examples, features), where the outputs are `linear_head` of it."""
        return None

    def fixed_state(self) -> Weights:
        """Frozen weights and buffers, which a checkpoint keeps beside w0."""
        return {}

    def load_fixed_state(self, state: Weights) -> None:
        return None

    def losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """The loss of each example, (tasks, examples)."""
        return -F.log_softmax(outputs, dim=-1).gather(-1, targets[..., None])[..., 0]

    def accuracy(self, outputs: Tensor, targets: Tensor) -> Tensor | None:
        """The share of right answers in each task, or None where there are no classes."""
        return (outputs.argmax(-1) == targets).to(outputs.dtype).mean(-1)

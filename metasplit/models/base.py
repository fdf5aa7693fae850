"""The contract that every model meets: a backbone that gives features, and a linear head on them."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from metasplit.errors import MetasplitError
from metasplit.meta.heads import linear_head
from metasplit.meta.task import Curvature
from metasplit.meta.update import Update, update

Weights = dict[str, Tensor]
NO_HEAD = "This method needs features and a head, which this model does not have. Use another."


class Expansion(NamedTuple):
    """A loss of the features and the weights, to second order about one point."""

    slope: Tensor
    """Its gradient in the features."""
    changes: Callable[[Tensor, Tensor], tuple[Tensor, ...]]
    """From a change of the features and of the weights to the changes of its gradients in the two."""


class Model(ABC):
    """A stateless function. In `prepare`, `features` and `forward`, every tensor leads with the task axis."""

    head: tuple[str, ...] = ()
    """The head's matrix and, if it has one, its bias. They have one row for each class."""

    ends_in_head = True
    """Whether the outputs are `linear_head` of the features, with nothing after it."""

    shared: tuple[str, ...] = ()
    """The weights that only the outer loop learns."""

    is_frozen = False
    """Whether the head is all that is trained, so that a batch has the same features at any weights."""

    brings_weights = False
    """Whether its code loads or keeps weights, which may have been trained on any classes."""

    uses_batch_statistics = True
    """Whether the examples of a batch affect one another."""

    autocasts = False
    """Whether PyTorch computes its products in bfloat16."""

    tasks_at_once: int | None = None
    """How many tasks to compute together, where that does not depend on the device."""

    @property
    def readout(self) -> tuple[str, ...]:
        """The weights that are applied to the features: the head, or a regression's one vector."""
        return self.head

    @property
    def has_features(self) -> bool:
        """Whether the outputs are a head applied to one vector for each example."""
        return bool(self.head) and self.ends_in_head

    @abstractmethod
    def initial_weights(self, way: int, seed: int) -> Weights:
        """The trainable weights of w0, without a task axis. The head has `way` rows."""

    @abstractmethod
    def prepare(self, inputs: Tensor, precise: bool = False) -> Any:
        """The work on a batch that does not depend on the weights. `precise` forbids reduced precision."""

    def features(self, weights: Weights, batch: Any, statistics_from: Any = None) -> Tensor:
        """The backbone: (tasks, examples, features), normalised with the batch's statistics or those of another."""
        raise MetasplitError(NO_HEAD)

    def forward(self, weights: Weights, batch: Any, statistics_from: Any = None) -> Tensor:
        return linear_head(self.features(weights, batch, statistics_from), *(weights[name] for name in self.head))

    @property
    def is_plain_classifier(self) -> bool:
        """Whether its weights end in a head's matrix and bias, under the cross-entropy and the usual `feature_mean`."""
        return False

    def feature_mean(self, features: Tensor) -> Tensor:
        """What a support's features are centred on."""
        return features.mean(1, keepdim=True)

    def fused_features(self, vector: Tensor, batch: Any, unflatten: Callable[[Tensor], Weights]) -> Tensor | None:
        """A shortcut, where there is one, to `features` at flattened weights. It is slower for second derivatives."""
        return None

    def fused_inductive_features(self, vector: Tensor, inputs: Tensor, support: Any) -> Tensor | None:
        """The same for `inputs` that are not prepared, with the statistics of `support`. It is not differentiable."""
        return None

    def fused_hessian(self, vector: Tensor, batch: Any, expand: Callable[[Tensor], Expansion]) -> Curvature | None:
        """A shortcut, where there is one, to the Hessian of the loss that `expand` expands at the features."""
        return None

    def fused_gradient(self, vector: Tensor, batch: Any, targets: Tensor) -> tuple[Tensor, Tensor] | None:
        """A shortcut, where there is one, to the mean loss and its gradient at flattened weights."""
        return None

    def inner_update(self) -> Update:
        """`meta.update.update`, or a shortcut to it."""
        return update

    def as_module(self, weights: Weights, support: Tensor) -> nn.Module:
        """A module with one task's weights and the statistics of `support`. Pictures are (N, C, H, W) from 0 to 1."""
        raise MetasplitError("This model is not a classifier. Give a run on classes.")

    def weight_dtype(self, activations: torch.dtype) -> torch.dtype:
        return torch.promote_types(activations, torch.float32)

    def layer_kinds(self) -> list[str]:
        """The names of its layers' classes, where the user chose them."""
        return []

    def fixed_state(self) -> Weights:
        """Frozen weights and buffers, which a checkpoint keeps beside w0."""
        return {}

    def load_fixed_state(self, state: Weights) -> None:
        return None

    def complete_fixed_state(self, weights: Weights, draw: Callable[[int, int], Tensor]) -> None:
        """Before the first episode, from `draw(index, count)`, which gives training examples as one task's inputs."""
        return None

    def losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """The loss of each example, (tasks, examples): cross-entropy for labels, and otherwise ½‖ŷ − y‖²."""
        if targets.is_floating_point():
            return (outputs - targets.to(outputs.dtype)).square().sum(-1) / 2
        # The gradient of `gather` is a scatter_add, whose deterministic form older torch cannot capture.
        right = targets[..., None] == torch.arange(outputs.shape[-1], device=outputs.device)
        return -torch.where(right, F.log_softmax(outputs, dim=-1), 0).sum(-1)

    def mean_loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """The loss of each task, which is 0 without examples."""
        return self.losses(outputs, targets).sum(1) / max(targets.shape[1], 1)

    def accuracy(self, outputs: Tensor, targets: Tensor) -> Tensor | None:
        """The share of right answers in each task, or None where there are no classes."""
        return None if targets.is_floating_point() else (outputs.argmax(-1) == targets).to(outputs.dtype).mean(-1)

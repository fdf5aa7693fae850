"""One update of the inner loop, as a function of tensors."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

ADAM_DECAY, ADAM_EPSILON = 0.999, 1e-8


class Descent(NamedTuple):
    """Where the inner loop stands."""

    weights: Tensor
    second_moment: Tensor | None = None
    """Adam's, which has no first moment. None means SGD."""
    previous: tuple[Tensor, Tensor] | None = None
    """The weights and gradient of the step before, for the safeguard."""
    lowest: Tensor | None = None
    """The lowest objective so far, on a full batch."""


class Step(NamedTuple):
    number: int
    """Counted from 0."""
    lr: float
    lam: float
    guarded: bool
    earlier: Tensor | None = None
    """For each task, the steps behind the second moment that it started from. A tensor, so that a graph can replay."""


Update = Callable[[Descent, Tensor, Tensor | None, Tensor, Step], Descent]


def update(descent: Descent, w0: Tensor, loss: Tensor | None, gradient: Tensor, step: Step) -> Descent:
    """`loss` is None for a minibatch, whose loss says little about the objective."""
    weights, second_moment, previous, lowest = descent
    displacement = weights - w0
    if loss is not None:
        value = penalised(loss, displacement, step.lam).detach()
        lowest = value if lowest is None else torch.minimum(lowest, value)
    pull = torch.add(gradient, displacement, alpha=step.lam)
    if second_moment is not None:
        second_moment = torch.lerp(pull.square(), second_moment, ADAM_DECAY)
        variance = second_moment / _bias_correction(step)
        if variance.requires_grad:
            # A weight that has had no gradient stays put. Differentiating its step would give NaN, or rounding over ε.
            pull, variance = pull.where(variance != 0, 0), variance.where(variance != 0, 1)
        return Descent(weights - step.lr * pull / (variance.sqrt() + ADAM_EPSILON), second_moment, None, lowest)
    rate = step.lr if previous is None else _capped_rate(step.lr, weights - previous[0], gradient - previous[1])
    # Equal to (w − η∇L + ηλw0)/(1 + ηλ), which is stable for any λ.
    moved = weights - rate / (1 + rate * step.lam) * pull
    return Descent(moved, None, (weights, gradient) if step.guarded else None, lowest)


def penalised(loss: Tensor, displacement: Tensor, lam: float) -> Tensor:
    return loss + lam / 2 * displacement.square().sum(1)


def _bias_correction(step: Step) -> Tensor | float:
    if step.earlier is None:
        return 1 - ADAM_DECAY ** (step.number + 1)
    return -torch.expm1((step.earlier[:, None] + (step.number + 1)) * math.log(ADAM_DECAY))


def _capped_rate(rate: float, moved: Tensor, gradient_change: Tensor) -> Tensor:
    """No more than the inverse of the curvature that the last step met."""
    distance, change = moved.norm(dim=1, keepdim=True), gradient_change.norm(dim=1, keepdim=True)
    return torch.where(rate * change > distance, distance / change, rate)

"""The inner loop: approximately argmin L(w) + (λ/2)·‖w − w0‖²."""

import math

import torch
from torch import Tensor

from metasplit.meta.settings import InnerSettings
from metasplit.meta.task import Objective, Task

ADAM_DECAY, ADAM_EPSILON = 0.999, 1e-8


def adapt(task: Task, w0: Tensor, differentiable: bool = False) -> tuple[Tensor, Tensor | None]:
    """The adapted weights and, for a full batch, the lowest objective met before the last step.

    With `differentiable`, the weights keep their graph back to w0, and the safeguard is off.
    """
    loop, lam = task.loop, task.lam
    count = minibatch_size(loop, task.inner.size)
    full_batch = count is None
    guarded = loop.safeguard and full_batch and not differentiable
    objective = task.inner.of_head(w0) if task.head_only and task.adapted is not None else task.inner
    weights, lowest = w0.view_as(w0), None  # a node of its own, or the first gradient would go through the features
    previous: tuple[Tensor, Tensor] | None = None
    second_moment = torch.zeros_like(w0) if loop.optimizer == "adam" else None
    for step in range(loop.steps):
        batch = objective if count is None else objective.window(step * count, count)
        loss, gradient = _with_graph(batch, weights) if differentiable else batch.loss_and_gradient(weights)
        if task.adapted is not None:
            gradient = gradient * task.adapted
        if full_batch:
            value = penalised(loss, weights - w0, lam).detach()
            lowest = value if lowest is None else torch.minimum(lowest, value)
        if second_moment is not None:
            weights, second_moment = adam_update(weights, w0, gradient, second_moment, step, loop.lr, lam)
        else:
            here = weights, gradient
            weights, previous = sgd_update(weights, w0, gradient, previous, loop.lr, lam), here if guarded else None
    return weights, lowest


def sgd_update(
    weights: Tensor, w0: Tensor, gradient: Tensor, previous: tuple[Tensor, Tensor] | None, lr: float, lam: float
) -> Tensor:
    """(w − η∇L + ηλw0)/(1 + ηλ), which is stable for any λ. The `previous` weights and gradient may lower η."""
    rate = lr if previous is None else _capped_rate(lr, weights - previous[0], gradient - previous[1])
    return weights - rate / (1 + rate * lam) * torch.add(gradient, weights - w0, alpha=lam)


def adam_update(
    weights: Tensor, w0: Tensor, gradient: Tensor, second_moment: Tensor, step: int, lr: float, lam: float
) -> tuple[Tensor, Tensor]:
    """The weights and the second moment after step number `step`, counted from 0. There is no first moment."""
    pull = torch.add(gradient, weights - w0, alpha=lam)
    second_moment = torch.lerp(pull.square(), second_moment, ADAM_DECAY)
    return weights - lr * pull / ((second_moment / (1 - ADAM_DECAY ** (step + 1))).sqrt() + ADAM_EPSILON), second_moment


def minibatch_size(loop: InnerSettings, examples: int) -> int | None:
    """None for the full batch."""
    count = math.ceil(examples / loop.steps) if loop.batch == "one-pass" else loop.batch
    return count if count and count < examples else None


def penalised(loss: Tensor, displacement: Tensor, lam: float) -> Tensor:
    return loss + lam / 2 * displacement.square().sum(1)


def _with_graph(batch: Objective, weights: Tensor) -> tuple[Tensor, Tensor]:
    loss = batch.loss(weights)
    return loss, torch.autograd.grad(loss.sum(), weights, create_graph=True)[0]


def _capped_rate(rate: float, moved: Tensor, gradient_change: Tensor) -> Tensor:
    """No more than the inverse of the curvature that the last step met."""
    distance, change = moved.norm(dim=1, keepdim=True), gradient_change.norm(dim=1, keepdim=True)
    return torch.where(rate * change > distance, distance / change, rate)

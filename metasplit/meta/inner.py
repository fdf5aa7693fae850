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
        displacement = weights - w0
        if full_batch:
            value = penalised(loss, displacement, lam).detach()
            lowest = value if lowest is None else torch.minimum(lowest, value)
        pull = torch.add(gradient, displacement, alpha=lam)
        if second_moment is not None:
            second_moment = torch.lerp(pull.square(), second_moment, ADAM_DECAY)
            weights = weights - loop.lr * pull / (
                (second_moment / (1 - ADAM_DECAY ** (step + 1))).sqrt() + ADAM_EPSILON
            )
            continue
        rate = _capped_rate(loop.lr, weights - previous[0], gradient - previous[1]) if previous and guarded else loop.lr
        previous = weights, gradient
        # Equal to (w − η∇L + ηλw0)/(1 + ηλ), which is stable for any λ.
        weights = weights - rate / (1 + rate * lam) * pull
    return weights, lowest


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

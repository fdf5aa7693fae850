"""The inner loop: approximately argmin L(w) + (λ/2)·‖w − w0‖²."""

import math

import torch
from torch import Tensor

from metasplit.meta.settings import InnerSettings
from metasplit.meta.task import Objective, Task
from metasplit.meta.update import Descent, Step, update


def descend(task: Task, w0: Tensor, differentiable: bool) -> tuple[Tensor, Tensor | None]:
    """The weights after the steps and, for a full batch, the lowest objective met before the last."""
    loop = task.loop
    count = minibatch_size(loop, task.inner.size)
    is_plain = count is None and not differentiable
    guarded = loop.safeguard and is_plain
    objective = task.inner.of_head(w0) if task.head_only and task.adapted is not None else task.inner
    advance = update if differentiable or w0.requires_grad else task.update
    moment, earlier = _adams_start(task, w0)
    # A node of its own, or the first gradient would go through the features.
    descent = Descent(w0.view_as(w0), moment)
    shortcuts = list(objective.behind_zero_head(w0)) if is_plain and w0 is task.zero_headed else []
    for number in range(loop.steps):
        batch = objective if count is None else objective.window(number * count, count)
        weights = descent.weights
        fast = shortcuts.pop(0) if shortcuts else batch.loss_and_gradient
        loss, gradient = _with_graph(batch, weights) if differentiable else fast(weights)
        del fast  # a shortcut holds a pass's memory
        if task.adapted is not None:
            gradient = gradient * task.adapted
        step = Step(number, loop.lr, task.lam, guarded, earlier)
        descent = advance(descent, w0, None if count else loss, gradient, step)
    if task.carried and earlier is not None and descent.second_moment is not None:
        task.carried.leave(descent.second_moment, loop.steps)
    return descent.weights, descent.lowest


def minibatch_size(loop: InnerSettings, examples: int) -> int | None:
    """None for the full batch."""
    count = math.ceil(examples / loop.steps) if loop.batch == "one-pass" else loop.batch
    return count if count and count < examples else None


def _adams_start(task: Task, w0: Tensor) -> tuple[Tensor | None, Tensor | None]:
    """The second moment, which SGD lacks, and the steps behind a carried one."""
    if task.carried:
        return task.carried.second_moment, task.carried.steps
    return None if task.loop.optimizer == "sgd" else torch.zeros_like(w0), None


def _with_graph(batch: Objective, weights: Tensor) -> tuple[Tensor, Tensor]:
    loss = batch.loss(weights)
    return loss, torch.autograd.grad(loss.sum(), weights, create_graph=True)[0]

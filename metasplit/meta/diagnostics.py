"""Measures whether the inner loop did what the rule assumes, and what the features are like."""

import torch
from torch import Tensor

from metasplit.meta.rules import relative_norm
from metasplit.meta.task import Outcome, Task
from metasplit.meta.update import penalised

RISE_TOLERANCE = 0.01  # of the starting objective; rounding alone moves a converged loop up and down


def diagnose_inner_loop(task: Task, w0: Tensor, outcome: Outcome) -> dict[str, Tensor]:
    """Costs two full-batch gradients, so it runs on logged steps only."""
    mask = 1 if task.adapted is None else task.adapted
    objective = task.inner.of_head(w0) if task.head_only else task.inner
    first_loss, first_gradient = objective.loss_and_gradient(w0)
    loss, gradient = objective.loss_and_gradient(outcome.weights)
    displacement = outcome.weights - w0
    lowest = first_loss if outcome.lowest is None else torch.minimum(outcome.lowest, first_loss)
    fell = penalised(loss, displacement, task.lam) <= lowest + RISE_TOLERANCE * first_loss
    return {
        "inner_loss": loss,
        "stationarity": relative_norm(mask * gradient + task.lam * displacement, mask * first_gradient),
        "inner_rose": (~fell).to(w0.dtype),
    }


def diagnose_movement(displacement: Tensor, head: Tensor) -> dict[str, Tensor]:
    """‖w − w0‖ outside and inside the mask `head`. Their squares share out the penalty."""
    return {"backbone_moved": (displacement * (1 - head)).norm(dim=1), "head_moved": (displacement * head).norm(dim=1)}


def diagnose_features(features: Tensor) -> dict[str, Tensor]:
    """For each task. Over the singular values s, Σs² is the Gram matrix's trace and Σs⁴ the sum of its squares."""
    centred = (features - features.mean(1, keepdim=True)).double()
    total, fourth = centred.square().sum((1, 2)), (centred @ centred.mT).square().sum((1, 2))
    return {
        "effective_rank": (total.square() / fourth.clamp_min(torch.finfo(fourth.dtype).tiny)).to(features.dtype),
        "feature_norm": features.norm(dim=2).mean(1),
    }

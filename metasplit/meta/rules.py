"""Rules for the outer gradient. Each maps a task and w0 to an `Outcome`."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from metasplit.meta.inner import adapt
from metasplit.meta.solver import conjugate_gradient, gauss_newton_product, hessian_product
from metasplit.meta.task import Outcome, Task


def envelope(task: Task, w0: Tensor) -> Outcome:
    """λ(w0 − w*), the gradient of the inner problem's own minimum (Meta-MinibatchProx, Zhou et al. 2019)."""
    weights, lowest = adapt(task, w0)
    return Outcome(task.lam * (w0 - weights), weights, lowest)


def implicit(task: Task, w0: Tensor) -> Outcome:
    """(I + C/(λ + damping))⁻¹ ∇L_outer(w*), by conjugate gradient (iMAML, Rajeswaran et al. 2019)."""
    weights, lowest = adapt(task, w0)
    _, gradient = task.outer.loss_and_gradient(weights)
    if task.solver.steps == 0:
        return Outcome(gradient, weights, lowest, {"distance_from_first_order": gradient.new_zeros(len(w0))})

    curvature_of = hessian_product if task.solver.curvature == "hessian" else gauss_newton_product
    curvature = curvature_of(task.inner.precise(), weights)
    softness = 1 / (task.lam + task.solver.damping)
    mask = 1 if task.adapted is None else task.adapted
    solution = conjugate_gradient(lambda v: v + softness * mask * curvature(v), mask * gradient, task.solver.steps)
    result = solution.value
    if task.adapted is not None:
        # A shared weight acts on the outer loss directly, and through the w* that it shifts.
        result = result + (1 - mask) * (gradient - softness * curvature(result))
    metrics = {
        "solver_residual": solution.residual,
        "solver_fallback": solution.fell_back.to(w0.dtype),
        "distance_from_first_order": _distance_from_first_order(task, result, gradient),
    }
    return Outcome(result, weights, lowest, metrics)


def reptile(task: Task, w0: Tensor) -> Outcome:
    """w0 − w (Nichol et al. 2018)."""
    weights, lowest = adapt(task, w0)
    return Outcome(w0 - weights, weights, lowest)


def unrolled(task: Task, w0: Tensor) -> Outcome:
    """The exact gradient of the outer loss through every inner step (MAML, Finn et al. 2017)."""
    w0 = w0.detach().requires_grad_()
    weights, lowest = adapt(task, w0, differentiable=True)
    _, outer_gradient = task.outer.loss_and_gradient(weights)
    (gradient,) = torch.autograd.grad(weights, w0, outer_gradient)
    distance = _distance_from_first_order(task, gradient, outer_gradient)
    return Outcome(gradient, weights.detach(), lowest, {"distance_from_first_order": distance})


def first_order(task: Task, w0: Tensor) -> Outcome:
    """∇L_outer(w), as if w − w0 did not depend on w0."""
    weights, lowest = adapt(task, w0)
    _, gradient = task.outer.loss_and_gradient(weights)
    return Outcome(gradient, weights, lowest, {"distance_from_first_order": gradient.new_zeros(len(w0))})


def _distance_from_first_order(task: Task, gradient: Tensor, first_order: Tensor) -> Tensor:
    mask = 1 if task.learned is None else task.learned
    return relative_norm(mask * (gradient - first_order), mask * first_order)


def relative_norm(vector: Tensor, reference: Tensor) -> Tensor:
    return vector.norm(dim=1) / reference.norm(dim=1).clamp_min(torch.finfo(vector.dtype).tiny)


@dataclass(frozen=True)
class Rule:
    """A rule, and what it asks of the settings. The defaults suit a user's own function."""

    function: Callable[[Task, Tensor], Outcome]
    needs_penalty: bool = False
    assumes_minimum: bool = False
    uses_solver: bool = True
    uses_outer_loss: bool = True  # if not, it cannot use a split, and shared weights would get no gradient
    plain_sgd: bool = False


RULES = {
    "envelope": Rule(envelope, needs_penalty=True, assumes_minimum=True, uses_solver=False, uses_outer_loss=False),
    "implicit": Rule(implicit, needs_penalty=True, assumes_minimum=True),
    "reptile": Rule(reptile, uses_solver=False, uses_outer_loss=False),
    "unrolled": Rule(unrolled, uses_solver=False, plain_sgd=True),
    "first-order": Rule(first_order, uses_solver=False, plain_sgd=True),
}

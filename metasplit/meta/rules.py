"""The methods that adapt with the inner loop and differ in their outer gradient, and the names of all built-in ones."""

import torch
from torch import Tensor

from metasplit.meta.baselines import R2D2, Baseline, MetaSGD, ProtoNet
from metasplit.meta.heads import adapt, head_of
from metasplit.meta.method import Method
from metasplit.meta.solver import beside_identity, conjugate_gradient, gauss_newton_product, hessian_product
from metasplit.meta.task import Outcome, Task


class Envelope(Method):
    """λ(w0 − w*), the gradient of the inner problem's own minimum (Meta-MinibatchProx, Zhou et al. 2019)."""

    needs_penalty = learns_shared_weights = True
    unused_settings = frozenset({"cg", "split_ratio"})

    def gradient(self, task: Task, w0: Tensor) -> Outcome:
        if exact := head_of(task.loop).exact_gradient(task, w0, envelope=True):
            return exact
        weights, lowest = adapt(task, w0)
        gradient = task.lam * (w0 - weights)
        if task.adapted is not None:  # a shared weight acts on the minimum through the loss alone
            gradient = gradient + (1 - task.adapted) * task.inner.gradient(weights)
        return Outcome(gradient, weights, lowest)


class Implicit(Method):
    """(I + C/(λ + damping))⁻¹ ∇L_outer(w*), by conjugate gradient (iMAML, Rajeswaran et al. 2019)."""

    needs_penalty = True

    def gradient(self, task: Task, w0: Tensor) -> Outcome:
        if exact := head_of(task.loop).exact_gradient(task, w0, envelope=False):
            return exact
        weights, lowest = adapt(task, w0)
        _, gradient = task.outer.loss_and_gradient(weights)
        if task.solver.steps == 0:
            return Outcome(gradient, weights, lowest, {"distance_from_first_order": gradient.new_zeros(len(w0))})

        curvature_of = hessian_product if task.solver.curvature == "hessian" else gauss_newton_product
        curvature = curvature_of(task.inner.precise(), weights)
        softness = 1 / (task.lam + task.solver.damping)
        mask = task.adapted
        matrix, target = beside_identity(curvature, softness, mask), gradient if mask is None else mask * gradient
        solution = conjugate_gradient(matrix, target, task.solver.steps, with_residual=task.is_logged)
        result = solution.value
        if mask is not None:
            # A shared weight acts on the outer loss directly, and through the w* that it shifts.
            result = result + (1 - mask) * (gradient - softness * curvature(result))
        if solution.residual is None:
            return Outcome(result, weights, lowest)
        metrics = {
            "solver_residual": solution.residual,
            "solver_fallback": solution.fell_back.to(w0.dtype),
            "distance_from_first_order": _distance_from_first_order(task, result, gradient),
        }
        return Outcome(result, weights, lowest, metrics)


class Reptile(Method):
    """w0 − w (Nichol et al. 2018)."""

    unused_settings = frozenset({"lam", "cg", "split_ratio"})

    def gradient(self, task: Task, w0: Tensor) -> Outcome:
        weights, lowest = adapt(task, w0)
        return Outcome(w0 - weights, weights, lowest)


class Unrolled(Method):
    """The exact gradient of the outer loss through every inner step (MAML, Finn et al. 2017)."""

    unused_settings = frozenset({"inner.optimizer", "cg"})

    def gradient(self, task: Task, w0: Tensor) -> Outcome:
        w0 = w0.detach().requires_grad_()
        weights, lowest = adapt(task, w0, differentiable=True)
        _, outer_gradient = task.outer.loss_and_gradient(weights)
        (gradient,) = torch.autograd.grad(weights, w0, outer_gradient)
        distance = _distance_from_first_order(task, gradient, outer_gradient)
        return Outcome(gradient, weights.detach(), lowest, {"distance_from_first_order": distance})


class FirstOrder(Method):
    """∇L_outer(w), as if w − w0 did not depend on w0."""

    unused_settings = frozenset({"inner.optimizer", "cg"})

    def gradient(self, task: Task, w0: Tensor) -> Outcome:
        weights, lowest = adapt(task, w0)
        _, gradient = task.outer.loss_and_gradient(weights)
        return Outcome(gradient, weights, lowest, {"distance_from_first_order": gradient.new_zeros(len(w0))})


RULES: dict[str, type[Method]] = {
    "envelope": Envelope,
    "implicit": Implicit,
    "reptile": Reptile,
    "unrolled": Unrolled,
    "first-order": FirstOrder,
    "protonet": ProtoNet,
    "r2d2": R2D2,
    "meta-sgd": MetaSGD,
    "baseline": Baseline,
}


def _distance_from_first_order(task: Task, gradient: Tensor, first_order: Tensor) -> Tensor:
    mask = 1 if task.learned is None else task.learned
    return relative_norm(mask * (gradient - first_order), mask * first_order)


def relative_norm(vector: Tensor, reference: Tensor) -> Tensor:
    return vector.norm(dim=1) / reference.norm(dim=1).clamp_min(torch.finfo(vector.dtype).tiny)

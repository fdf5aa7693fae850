"""The ridge head: the exact minimiser of ½·mean‖Wφ + b − y‖² + (λ/2)·‖W − W0‖². The bias b stays as it is."""

import torch
from torch import Tensor

from metasplit.meta.task import Objective, Outcome, Task


def ridge(features: Tensor, targets: Tensor, lam: float | Tensor) -> Tensor:
    """argmin ½·mean‖Wφ − y‖² + (λ/2)·‖W‖² for each task, as (tasks, outputs, features). It is differentiable.

    `targets` is (tasks, examples, outputs), and `lam` a number or one for each task.
    """
    # In float64 no switch can bring TF32 in, and an examples × examples system costs next to nothing.
    x, y = features.double(), targets.double()
    penalty = x.shape[1] * (lam.double()[:, None, None] if isinstance(lam, Tensor) else lam)
    system = x @ x.mT + penalty * torch.eye(x.shape[1], dtype=x.dtype, device=x.device)
    # A CUDA graph can hold these three calls. `cholesky` and `solve` check for errors on the host, and `solve_ex` and
    # `cholesky_solve` may go to MAGMA.
    lower, failure = torch.linalg.cholesky_ex(system)
    dual = torch.linalg.solve_triangular(lower.mT, torch.linalg.solve_triangular(lower, y, upper=False), upper=True)
    return (torch.where(failure == 0, 1.0, torch.nan)[:, None, None] * dual.mT @ x).to(features.dtype)


def target_rows(targets: Tensor, outputs: int, dtype: torch.dtype) -> Tensor:
    """y as (tasks, examples, outputs): one-hot for labels."""
    if targets.is_floating_point():
        return targets.reshape(*targets.shape[:2], outputs).to(dtype)
    return (targets[..., None] == torch.arange(outputs, device=targets.device)).to(dtype)


def squared_loss(residuals: Tensor) -> Tensor:
    """½·mean‖y − ŷ‖² for each task, which is 0 without examples."""
    return residuals.square().sum(-1).sum(1) / (2 * max(residuals.shape[1], 1))


def linear_head(features: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return features @ weight.mT if bias is None else torch.baddbmm(bias[:, None], features, weight.mT)


def fit_head(task: Task, w0: Tensor) -> Tensor:
    """w0 with the ridge head of the inner examples."""
    start, bias = task.inner.head(w0)
    change = _change(task.inner, task.inner.features(w0), start, bias, task.lam)
    return task.inner.with_head(w0, start + change, bias)


def exact_gradient(task: Task, w0: Tensor, envelope: bool) -> Outcome:
    """Of the outer loss at the ridge head or, for `envelope`, of the inner problem's minimum.

    Each example goes through the backbone once forward and once backward.
    """
    w0 = w0.detach().requires_grad_()
    inner, outer = task.inner.features_beside(task.inner if envelope else task.outer, w0)
    start, bias = task.inner.head(w0)
    with torch.set_grad_enabled(not envelope):  # at a minimum, the head's own movement changes nothing
        matrix = start + _change(task.inner, inner, start, bias, task.lam)
    value = (task.inner if envelope else task.outer).loss_of(linear_head(outer, matrix, bias))
    if envelope:
        value = value + task.lam / 2 * (matrix - start).square().sum((1, 2))
    (gradient,) = torch.autograd.grad(value.sum(), w0)
    with torch.no_grad():
        return Outcome(gradient, task.inner.with_head(w0, matrix, bias))


def _change(examples: Objective, features: Tensor, start: Tensor, bias: Tensor | None, lam: float) -> Tensor:
    """W − W0, which is the ridge fit to what W0 leaves unexplained."""
    return ridge(features, examples.residuals(linear_head(features, start, bias)), lam)

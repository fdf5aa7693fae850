"""The ways to find a task's head: by gradient steps, by ridge regression, or from the class means."""

from collections.abc import Callable

import torch
from torch import Tensor

from metasplit.errors import MetasplitError
from metasplit.meta.inner import descend
from metasplit.meta.settings import InnerSettings
from metasplit.meta.task import Objective, Outcome, Task


class Head:
    """Adapted by the inner loop's gradient steps, alone or with the backbone."""

    takes_steps = True
    """If not, the backbone and the head's bias stay as they are, and the head has a loss of its own."""

    def adapt(self, task: Task, w0: Tensor, differentiable: bool) -> tuple[Tensor, Tensor | None]:
        return descend(task, w0, differentiable)

    def loss(self, examples: Objective, outputs: Tensor) -> Tensor:
        return examples.model_loss(outputs)

    def exact_gradient(self, task: Task, w0: Tensor, envelope: bool) -> Outcome | None:
        """Of the outer loss at the inner minimum or, for `envelope`, of that minimum. None without a closed form."""
        return None


class RidgeHead(Head):
    """The exact minimiser of ½·mean‖Wφ + b − y‖² + (λ/2)·‖W − W0‖²."""

    takes_steps = False

    def adapt(self, task: Task, w0: Tensor, differentiable: bool) -> tuple[Tensor, None]:
        w0 = w0.detach() if w0.requires_grad and not differentiable else w0
        start, bias = task.inner.head(w0)
        return task.inner.with_head(w0, start + _change(task, task.inner.features(w0), start, bias), bias), None

    def loss(self, examples: Objective, outputs: Tensor) -> Tensor:
        residuals = examples.residuals(outputs)
        return residuals.square().sum(-1).sum(1) / (2 * max(residuals.shape[1], 1))

    def exact_gradient(self, task: Task, w0: Tensor, envelope: bool) -> Outcome:
        """Each example goes through the backbone once forward and once backward."""
        w0, scored = w0.detach().requires_grad_(), task.inner if envelope else task.outer
        inner, outer = task.inner.features_beside(scored, w0)
        start, bias = task.inner.head(w0)
        with torch.set_grad_enabled(not envelope):  # at a minimum, the head's own movement changes nothing
            matrix = start + _change(task, inner, start, bias)
        value = scored.loss_of(linear_head(outer, matrix, bias))
        if envelope:
            value = value + task.lam / 2 * (matrix - start).square().sum((1, 2))
        (gradient,) = torch.autograd.grad(value.sum(), w0)
        with torch.no_grad():
            return Outcome(gradient, task.inner.with_head(w0, matrix, bias))


class ClassMeansHead:
    """Its outputs are −`scale`·‖φ − c‖² for each class mean c, less a term that all classes share."""

    def __init__(self, scale: float) -> None:
        self._scale = scale

    def fit(self, examples: Objective, w0: Tensor) -> Tensor:
        members = one_hot(examples.targets, examples.classes, w0.dtype).mT
        means = members @ examples.features(w0) / members.sum(2, keepdim=True)
        return examples.with_head(w0, 2 * self._scale * means, -self._scale * means.square().sum(2))


def head_of(loop: InnerSettings) -> Head:
    """The one that `inner.optimizer` names."""
    return RidgeHead() if loop.optimizer == "ridge" else Head()


def adapt(task: Task, w0: Tensor, differentiable: bool = False) -> tuple[Tensor, Tensor | None]:
    """The adapted weights and, for steps on a full batch, the lowest objective met before the last.

    With `differentiable`, the weights keep their graph back to w0, and the safeguard is off.
    """
    return head_of(task.loop).adapt(task, w0, differentiable)


def ridge(features: Tensor, targets: Tensor, lam: float | Tensor) -> Tensor:
    """argmin ½·mean‖Wφ − y‖² + (λ/2)·‖W‖² for each task, as (tasks, outputs, features). It is differentiable.

    `targets` is (tasks, examples, outputs), and `lam` a number or one for each task.
    """
    # In float64 no switch can bring TF32 in, and an examples × examples system costs next to nothing.
    x = features.double()
    return (ridge_solver(x @ x.mT, lam)(targets.double()).mT @ x).to(features.dtype)


def ridge_solver(gram: Tensor, lam: float | Tensor) -> Callable[[Tensor], Tensor]:
    """From targets to their ridge head, as a combination of the examples' features. It is NaN if there is none."""
    count = gram.shape[1]
    penalty = count * (lam.double()[:, None, None] if isinstance(lam, Tensor) else lam)
    # A CUDA graph can hold these three calls. `cholesky` and `solve` check for errors on the host, and `solve_ex` and
    # `cholesky_solve` may go to MAGMA.
    lower, failure = torch.linalg.cholesky_ex(gram + penalty * torch.eye(count, dtype=gram.dtype, device=gram.device))
    solve, is_sound = torch.linalg.solve_triangular, torch.where(failure == 0, 1.0, torch.nan)[:, None, None]
    return lambda targets: is_sound * solve(lower.mT, solve(lower, targets, upper=False), upper=True)


def linear_head(features: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return features @ weight.mT if bias is None else torch.baddbmm(bias[:, None], features, weight.mT)


def one_hot(labels: Tensor, classes: int, dtype: torch.dtype) -> Tensor:
    """Unlike PyTorch's, it reads no value back."""
    if labels.is_floating_point():
        raise MetasplitError("This method needs classes, and these tasks are a regression. Use another, such as maml.")
    return (labels[..., None] == torch.arange(classes, device=labels.device)).to(dtype)


def _change(task: Task, features: Tensor, start: Tensor, bias: Tensor | None) -> Tensor:
    """W − W0, which is the ridge fit to what W0 leaves unexplained."""
    return ridge(features, task.inner.residuals(linear_head(features, start, bias)), task.lam)

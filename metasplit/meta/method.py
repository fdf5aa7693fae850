"""What a method is. The built-in ones, in `rules`, use nothing that a user's cannot."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from metasplit.meta import heads
from metasplit.meta.settings import SplitKind
from metasplit.meta.splits import Split, SplitRequest
from metasplit.meta.task import Outcome, Task


class Method:
    """Override `adapt`, `gradient` or both. The keywords of `__init__` are the settings `method.args.*`.

    One object serves all tasks, on several threads. So whatever it learns belongs in `initial_state`, not on `self`.
    """

    split: SplitKind | None = None
    """The split that it needs. None leaves the choice to `method.split`."""
    revision = 0
    """Raise it with a correction, and the runs made before no longer count as done."""
    needs_penalty = False
    """Whether `lam` must be above 0."""
    unused_settings: frozenset[str] = frozenset()
    """Among `lam`, `inner`, `inner.optimizer`, `cg`, `split_ratio` and `steps`, those that mean nothing to it.

    A user's method need not say: `train` finds out which of `lam`, `inner` and `cg` it reads.
    """

    @property
    def learns_shared_weights(self) -> bool:
        """Whether weights that do not adapt get a gradient."""
        return "split_ratio" not in self.unused_settings  # without an outer loss, nothing reaches them

    @property
    def uses_inner_loop(self) -> bool:
        """Whether it adapts by descending the penalised objective, which the inner loop's diagnostics assume."""
        return type(self).adapt is Method.adapt

    def splits(self, request: SplitRequest) -> list[Split]:
        """Which examples of a training task adapt, and which are scored. The gradient is the mean over the list."""
        return request.standard()

    def initial_state(self, w0: Tensor) -> dict[str, Tensor]:
        """What the outer loop learns besides w0, which here has no task axis. It comes back as `task.state`.

        A tensor of w0's shape has an entry for each weight, and follows the head to another number of classes.
        """
        return {}

    def adapt(self, task: Task, w0: Tensor) -> Tensor:
        """The weights for `task.inner`, in validation, testing and prediction. By default, those of the inner loop."""
        return heads.adapt(task, w0, differentiable=w0.requires_grad)[0]

    def gradient(self, task: Task, w0: Tensor) -> Outcome:
        """By default, the exact gradient of the outer loss through `adapt`, for w0 and the state."""
        w0 = w0.detach().requires_grad_()
        state = {name: value.detach().requires_grad_() for name, value in task.state.items()}
        weights = self.adapt(replace(task, state=state), w0)
        if not weights.requires_grad:  # as with a solved head on a frozen backbone
            weights = weights + 0 * w0
        _, slope = task.outer.loss_and_gradient(weights)
        gradient, *rest = torch.autograd.grad(weights, [w0, *state.values()], slope, materialize_grads=True)
        return Outcome(gradient, weights.detach(), state_gradients=dict(zip(state, rest, strict=True)))


class RuleFunction(Method):
    """A function `rule(task, w0, **args)` as a method."""

    def __init__(self, function: Callable[..., Outcome], args: dict[str, Any]) -> None:
        self._function, self._args = function, args

    def gradient(self, task: Task, w0: Tensor) -> Outcome:
        return self._function(task, w0, **self._args)

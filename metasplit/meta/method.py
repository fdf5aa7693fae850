"""What a method is. The built-in ones, in `rules`, use nothing that a user's cannot."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from metasplit.meta import inner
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
    refuses_penalty = False
    """Whether `lam` must be 0."""
    assumes_minimum = False
    """Whether to warn when the inner loop ends far from one."""
    uses_solver = True
    """Whether `cg.*` matter, and so belong to the identity of a run."""
    uses_outer_loss = True
    """If not, it cannot use a split."""
    takes_inner_steps = True
    """Whether `inner.*` and `eval.inner_steps` matter, and so belong to the identity of a run."""
    trains_on_episodes = True
    """If not, `steps` is taken as 0, and the method is its test-time adaptation alone."""
    plain_sgd = False
    """Whether its inner steps are SGD at a fixed rate, without the safeguard."""

    @property
    def learns_shared_weights(self) -> bool:
        """Whether weights that do not adapt get a gradient."""
        return self.uses_outer_loss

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
        return inner.adapt(task, w0, differentiable=w0.requires_grad)[0]

    def gradient(self, task: Task, w0: Tensor) -> Outcome:
        """By default, the exact gradient of the outer loss through `adapt`, for w0 and the state."""
        w0 = w0.detach().requires_grad_()
        state = {name: value.detach().requires_grad_() for name, value in task.state.items()}
        weights = self.adapt(replace(task, state=state), w0)
        _, slope = task.outer.loss_and_gradient(weights)
        gradient, *rest = torch.autograd.grad(weights, [w0, *state.values()], slope, materialize_grads=True)
        return Outcome(gradient, weights.detach(), state_gradients=dict(zip(state, rest, strict=True)))


class RuleFunction(Method):
    """A function `rule(task, w0, **args)` as a method."""

    def __init__(self, function: Callable[..., Outcome], args: dict[str, Any]) -> None:
        self._function, self._args = function, args

    def gradient(self, task: Task, w0: Tensor) -> Outcome:
        return self._function(task, w0, **self._args)

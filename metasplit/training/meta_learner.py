"""Meta-learning inside the user's own loop: their module, their loss, their optimiser, and no run folder."""

import contextlib
import logging
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from metasplit.config.composition import compose, own_name
from metasplit.errors import MetasplitError
from metasplit.meta.plan import find_rule, make_method, make_plan
from metasplit.meta.splits import SplitRequest
from metasplit.models.as_given import Loss, ModuleAsGiven, last_linear_to_run
from metasplit.models.calling import copy_of
from metasplit.models.problem import Learned, Problem
from metasplit.runtime.numerics import plain_attention, without_cudnn
from metasplit.training.given_tasks import joined, refuse_regression, require_labels
from metasplit.training.step import summed_gradients

logger = logging.getLogger(__name__)


class MetaLearner:
    """Gives a module the meta-gradient of any method. It replaces no layer, and leaves the buffers as they are.

    `method` is a name, a `Method` or a rule function. `lam`, `inner`, `cg` and `cv` are the keys of `train`.
    `loss(outputs, targets)` is one task's mean loss. `head` names the layer that `anil` adapts, by default the last
    `nn.Linear` to run.
    """

    def __init__(
        self,
        module: nn.Module,
        method: Any = "train-train",
        *,
        lam: float | None = None,
        inner: Mapping[str, Any] | None = None,
        cg: Mapping[str, Any] | None = None,
        cv: Mapping[str, Any] | None = None,
        loss: Loss | None = None,
        head: str | None = None,
    ) -> None:
        if not isinstance(module, nn.Module):
            raise MetasplitError(f"MetaLearner needs an nn.Module, not a {type(module).__name__}.")
        if isinstance(loss, type):
            raise MetasplitError(f"loss is the class {loss.__name__}. Give an object of it: {loss.__name__}().")
        self._has_own_loss, self._seeks_head = loss is not None, head is None
        self.module, self._loss, self._head = module, loss or F.cross_entropy, head
        self._is_named = isinstance(method, str | Mapping)
        name = own_name(getattr(method, "__name__", type(method).__name__))
        given = {"lam": lam, "inner": inner, "cg": cg, "cv": cv}
        self._settings = compose(
            {key: value for key, value in given.items() if value is not None}
            | {"method": method if self._is_named else {"name": name, "rule": name}},
            with_data=False,
        )
        chosen = self._settings.method
        self._method = make_method(find_rule(chosen.rule) if self._is_named else method, chosen.args, chosen.name)
        if not self._method.trains_on_episodes:
            raise MetasplitError(f"method={chosen.name} has no meta-gradient. Choose another, or use metasplit.train.")
        if loss and self._settings.inner.optimizer == "ridge" and self._method.takes_inner_steps:
            raise MetasplitError("The ridge head has the squared loss, inside and out. Drop loss, or use method=r2d2.")
        if self._settings.inner.optimizer == "adam-carried" and self._method.takes_inner_steps:
            raise MetasplitError("MetaLearner carries nothing between tasks. Use adam, or metasplit.train.")
        self._vectorised = True
        self._before_any_update: Learned | None = None
        self._is_watching = True
        problem = self._problem()
        state = problem.unpack(problem.pack(Learned(self._weights(), {}), torch.initial_seed())).state
        self.state = nn.ParameterDict({name: value.clone() for name, value in state.items()})
        """What the method learns besides the module's parameters, such as Meta-SGD's rates."""

    def parameters(self) -> Iterator[nn.Parameter]:
        """The module's, and the method's state. Give these to the optimiser."""
        yield from self.module.parameters()
        yield from self.state.parameters()

    def backward(
        self, x: Tensor, y: Tensor, x_val: Tensor | None = None, y_val: Tensor | None = None
    ) -> dict[str, float]:
        """Adds the mean meta-gradient of the tasks to each `.grad`. Returns their mean "loss" and the diagnostics.

        Every tensor is (tasks, examples, ...). A method without a split joins the two sets.
        """
        inputs, targets = joined(x, y, x_val, y_val)
        self._look_at(inputs, targets, x.shape[1])
        self._warn_if_the_state_is_left_out()
        try:
            gradients, figures = self._mean_gradients(inputs, targets, x.shape[1], self._vectorised)
        except RuntimeError:  # `vmap` cannot run every module and loss. Any other fault is raised again here
            gradients, figures = self._mean_gradients(inputs, targets, x.shape[1], vectorised=False)
            self._vectorised = False
        for parameters, own in zip((self._weights(), dict(self.state)), gradients, strict=True):
            for name, gradient in own.items():
                parameter = parameters[name]
                if parameter.grad is None:
                    parameter.grad = torch.zeros_like(parameter)
                parameter.grad += gradient.to(parameter)
        return figures

    def adapt(self, x: Tensor, y: Tensor) -> nn.Module:
        """A copy of the module, adapted to one task's examples. Its batch norms have the running statistics of `x`."""
        inputs, targets = joined(*(part[None] if isinstance(part, Tensor) else part for part in (x, y)))
        self._look_at(inputs, targets, len(x))
        problem = self._problem()
        with self._switches():
            weights = problem.adapt(problem.pack(self._learned()), problem.objective(inputs, targets))
        _require_finite(weights)
        adapted = copy_of(self.module)
        with torch.no_grad():
            for name, value in problem.layout.unflatten(weights[0]).items():
                adapted.get_parameter(name).copy_(value)
            _take_statistics(adapted, x)
        return adapted

    def _look_at(self, inputs: Tensor, targets: Tensor, n1: int) -> None:
        """Finds the head on the first tasks, and refuses targets that the method would misread."""
        if self._seeks_head:
            self._head, self._seeks_head = last_linear_to_run(self.module, inputs[0]), False
        chosen, is_ridge = self._settings.method, self._settings.inner.optimizer == "ridge"
        solves_for_labels = self._is_named and not self._method.takes_inner_steps
        if solves_for_labels or (is_ridge and not targets.is_floating_point()):
            classes = self._problem().objective(inputs, targets).classes
            require_labels(targets, classes, chosen.name)
            if chosen.rule == "protonet" and any(len(task.unique()) < classes for task in targets[:, :n1]):
                raise MetasplitError(f"method=protonet needs an example in x for each of the head's {classes} outputs.")
        elif not (is_ridge or self._has_own_loss):
            refuse_regression(targets)

    def _warn_if_the_state_is_left_out(self) -> None:
        """An optimiser over `module.parameters()` would quietly turn Meta-SGD into MAML."""
        if not (self.state and self._is_watching):
            return
        now = Learned(*({name: value.cpu().clone() for name, value in own.items()} for own in self._learned()))
        before = self._before_any_update = self._before_any_update or now
        weights_moved, state_moved = (
            not all(map(torch.equal, old.values(), new.values())) for old, new in zip(before, now, strict=True)
        )
        self._is_watching = not (weights_moved or state_moved)
        if weights_moved and not state_moved:
            logger.warning(
                "method=%s also learns %s, which your optimiser does not update. Give it learner.parameters().",
                self._settings.method.name,
                ", ".join(self.state),
            )

    def _mean_gradients(
        self, inputs: Tensor, targets: Tensor, n1: int, vectorised: bool
    ) -> tuple[Learned, dict[str, float]]:
        problem = self._problem((n1, inputs.shape[1] - n1), vectorised)
        with self._switches():
            totals = summed_gradients(problem, problem.pack(self._learned()), inputs, targets, diagnose=True)
        gradient = _require_finite(totals.pop("gradient")) / len(inputs)
        return problem.unpack(gradient), {name: float(value) / len(inputs) for name, value in totals.items()}

    def _problem(self, sizes: tuple[int, int] | None = None, vectorised: bool = False) -> Problem:
        """For tasks whose two sets have these sizes or, with None, for adapting. The module may have moved since."""
        settings, method = self._settings, self._method
        kind = method.split or settings.method.split
        n1, n2 = sizes or (settings.cv.folds or 2,) * 2
        if n2 and not self._is_named and method.split is None and method.uses_outer_loss:
            kind = "holdout"
        if kind == "holdout" and not n2:
            raise MetasplitError(f"method={settings.method.name} splits each task. Give x_val and y_val too.")
        request = SplitRequest(1, n1 + n2, kind, n1 / (n1 + n2), settings.cv)
        plan = make_plan(method, settings.method, request, settings.lam, settings.inner, settings.cg, None)
        model = ModuleAsGiven(self.module, self._loss, self._head, vectorised)
        weights = self._weights()
        first, way = next(iter(weights.values())), len(weights[model.head[0]]) if model.head else 1
        return Problem(model, plan, way, first.device, first.dtype)

    def _weights(self) -> dict[str, Tensor]:
        return {name: value for name, value in self.module.named_parameters() if value.requires_grad}

    def _learned(self) -> Learned:
        return Learned(
            *({name: value.detach() for name, value in own.items()} for own in (self._weights(), self.state))
        )

    @contextlib.contextmanager
    def _switches(self) -> Iterator[None]:
        """cuDNN's recurrent layers, like fused attention, have no second derivative."""
        is_recurrent = any(isinstance(layer, nn.RNNBase) for layer in self.module.modules())
        with torch.enable_grad(), plain_attention(), without_cudnn() if is_recurrent else contextlib.nullcontext():
            yield


def _take_statistics(module: nn.Module, x: Tensor) -> None:
    """For the layers that are in training mode, so that `.eval()` then gives the same outputs for `x`."""

    def take(layer: Any, arguments: tuple[Tensor, ...], _: Tensor) -> None:
        # The layer's own update would store the unbiased variance, which is not the one that it divides by.
        variance, mean = torch.var_mean(arguments[0].transpose(0, 1).flatten(1), dim=1, correction=0)
        layer.running_mean.copy_(mean)
        layer.running_var.copy_(variance)

    norms = (layer for layer in module.modules() if isinstance(layer, _BatchNorm))
    hooks = [layer.register_forward_hook(take) for layer in norms if layer.training and layer.track_running_stats]
    if hooks:
        module(x)
    for hook in hooks:
        hook.remove()


def _require_finite(values: Tensor) -> Tensor:
    if not values.isfinite().all():
        raise MetasplitError("The inner loop diverged, or the examples are not finite. Lower inner.lr, or check them.")
    return values

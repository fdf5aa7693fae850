"""The few examples on which every check calls a module."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from metasplit.device_errors import reraise_if_of_the_device
from metasplit.errors import MetasplitError
from metasplit.models.base import Weights
from metasplit.models.bridge.calling import Caller, Function, seeded
from metasplit.models.bridge.derivatives import first_to_differ, flat, leaves, nearby
from metasplit.models.bridge.naming import describe_failed, first_line
from metasplit.models.bridge.plain_forms import widened

AWAY = 0.1  # how far from the module's own weights it is tried, as a share of their size


@dataclass(frozen=True)
class Sample:
    """A module on a few examples of two tasks."""

    caller: Caller
    function: Function
    weights: Weights
    tasks: tuple[Sequence[Tensor], Sequence[Tensor]]
    """The inputs of each. Derivatives are also taken in those that require a gradient."""
    is_random: bool = True
    is_repeatable: bool = True
    """Whether one seed gives the same outputs. If not, no two calls can be compared."""
    makes_leaves: bool = False
    """Whether a call makes tensors that require a gradient, as one does to differentiate in the inputs."""
    strays: Sequence[Tensor] = ()
    """Tensors that a gradient has reached on other examples than these."""

    def but(self, **changes: Any) -> "Sample":
        return replace(self, caller=self.caller.but(**changes))

    def in_float64(self) -> "Sample":
        weights = {name: value.double() for name, value in self.weights.items()}
        with torch.enable_grad():
            first, second = ([widened(one, torch.float64) for one in task] for task in self.tasks)
        return replace(self.but(least=torch.float64), weights=weights, tasks=(first, second))

    def other_weights(self, seed: int = 1) -> Weights:
        return dict(zip(self.weights, nearby(list(self.weights.values()), AWAY, seed), strict=True))

    def same_draws(self) -> contextlib.AbstractContextManager[None]:
        device = self.tasks[0][0].device
        return seeded(self.caller.state, device) if self.is_random else contextlib.nullcontext()

    def run(self, weights: Weights, task: int = 0, then: Callable[[Any], Any] = flat) -> Any:
        """`then` is given the outputs while the module is still lent."""
        inputs = [one.detach().clone() for one in self.tasks[task]]
        with self.same_draws(), self.caller.lent(weights) as module:
            return then(self.function(module, *inputs))

    def run_with_graph(self, weights: Weights) -> Tensor:
        """`run`, for a module that is known to run without one."""
        try:
            return self.run(weights)
        except MetasplitError:
            raise
        except Exception as error:
            reraise_if_of_the_device(error)
            failed = describe_failed(self.caller.state.module, error)
            raise MetasplitError(f"{failed} cannot be differentiated: {first_line(error)}") from error

    @contextlib.contextmanager
    def watching(self, hook: Callable[..., None], before: bool = False) -> Iterator[None]:
        """`hook` sees each call of a layer: the layer, its arguments, its keywords and, unless `before`, its result."""
        with contextlib.ExitStack() as hooks:
            for layer in self.caller.state.layers.values():
                if not isinstance(layer, torch.jit.ScriptModule):
                    register = layer.register_forward_pre_hook if before else layer.register_forward_hook
                    hooks.enter_context(register(hook, with_kwargs=True))
            yield


def as_leaves(weights: Weights) -> Weights:
    return dict(zip(weights, leaves(weights.values()), strict=True))


def copies_of(weights: Weights) -> Weights:
    return {name: value.clone() for name, value in weights.items()}


def are_equal(one: Tensor, other: Tensor) -> bool:
    """A NaN equals a NaN."""
    return one.shape == other.shape and (one.is_sparse or bool(((one == other) | (other != other)).all()))


def agree(one: Tensor, other: Tensor) -> bool:
    return first_to_differ([one], [other], tolerance=1e-4) is None

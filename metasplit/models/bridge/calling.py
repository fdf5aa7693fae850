"""Calls an `nn.Module` with other weights than its own."""

import contextlib
import copy
import random
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.func import vmap

from metasplit.errors import MetasplitError
from metasplit.models.base import Weights
from metasplit.models.bridge.module_state import Cache, ModuleState
from metasplit.models.bridge.naming import describe, first_line
from metasplit.models.bridge.plain_forms import (
    AUTOCAST_FORMS,
    FORMS,
    PlainForms,
    is_narrower,
    widened,
)
from metasplit.models.bridge.switches import PLAIN_ATTENTION, PLAIN_CALLS, WITHOUT_CUDNN

Function = Callable[..., Any]
"""Of a module and one task's input tensors. It runs while the module has that task's weights."""


@dataclass(frozen=True)
class Caller:
    """A module, and what it needs to run right with other weights. Every call leaves it exactly as it was."""

    state: ModuleState
    least: torch.dtype | None = None
    """If set, nothing is computed in a narrower type."""
    autocast_on: str | None = None
    """If set, the type of the device on which it runs under autocast to bfloat16."""
    caches: frozenset[Cache] = frozenset()
    """What is emptied before a call."""
    modes: Mapping[str, bool] = field(default_factory=dict)
    """`training`, for the layers that do not run in their own mode. It does not reach the layers inside them."""
    written: frozenset[str] = frozenset()
    """The tensors that a call changes in place, so that each task needs its own copy."""
    outside: Weights = field(default_factory=dict)
    """The tensors that require a gradient and are reached in a call, but are no parameter of the module."""
    indirect: frozenset[str] = frozenset()
    """The tensors that are reached through a closure or a tuple, and so are replaced in each operation."""
    needs_graph: bool = False
    """Whether the module fails under `torch.no_grad()`, as one does that differentiates in its inputs."""
    shows_strays: bool = False
    """Whether a tensor that is neither a weight nor `outside` keeps its gradient, so that it shows in the graph."""
    forms: Mapping[Any, Callable[..., Tensor]] = field(default_factory=lambda: FORMS)
    _widened: Weights = field(default_factory=dict, init=False)

    def but(self, **changes: Any) -> "Caller":
        return replace(self, **changes)

    def held_outside(self) -> Weights:
        """`outside` as it is now. The user may have put another tensor in an attribute since."""
        return {name: self.state.tensors.get(name, value) for name, value in self.outside.items()}

    def call(self, function: Function, weights: Weights, inputs: Sequence[Tensor]) -> Any:
        inputs = [tensor.clone() for tensor in inputs]  # a layer may work in place, and the batch comes again
        with self.lent(weights) as module:
            return function(module, *inputs)

    def one_by_one(self, function: Function, weights: Weights, inputs: Sequence[Tensor]) -> Tensor:
        """The weights and the inputs lead with the task axis, and `function` gives one tensor."""
        tasks = [({name: v[k] for name, v in weights.items()}, [x[k] for x in inputs]) for k in range(len(inputs[0]))]
        return torch.stack([self.call(function, *task) for task in tasks])

    def together(
        self, function: Function, weights: Weights, inputs: Sequence[Tensor], randomness: str = "different"
    ) -> Tensor:
        """The same through `vmap`."""
        own = {name: widened(self.state.tensors[name].detach(), self.least) for name in self.written - weights.keys()}
        copies = {name: value.expand(len(inputs[0]), *value.shape).clone() for name, value in own.items()}
        return vmap(lambda *task: self.call(function, *task), randomness=randomness)(weights | copies, tuple(inputs))

    @contextlib.contextmanager
    def lent(self, weights: Weights) -> Iterator[nn.Module]:
        """The module with `weights`. No gradient reaches its other tensors, unless it `shows_strays`."""
        state, held = self.state, self.outside | self.state.tensors
        values = {name: weights[name] if name in weights else self._unchanged(name, own) for name, own in held.items()}
        stand_ins = {id(held[name]): value for name, value in values.items() if value is not held[name]}
        indirect = {id(held[name]): values[name] for name in self.indirect}
        is_recurrent = any(isinstance(layer, nn.RNNBase) for layer in state.layers.values())
        graph = torch.enable_grad if self.needs_graph else contextlib.nullcontext
        table = {**self.forms, **AUTOCAST_FORMS} if self.autocast_on else self.forms
        forms = PlainForms(table, indirect, self.least, keeps_autocast=bool(self.autocast_on))
        with PLAIN_ATTENTION, PLAIN_CALLS, WITHOUT_CUDNN if is_recurrent else contextlib.nullcontext():  # noqa: SIM117
            with state.lent(stand_ins), graph(), self._autocast(), forms:
                for cache in self.caches:
                    state.empty(*cache)
                for name, mode in self.modes.items():
                    state.layers[name].training = mode
                yield state.module

    def _autocast(self) -> contextlib.AbstractContextManager[Any]:
        if self.autocast_on is None:
            return contextlib.nullcontext()
        return torch.autocast(self.autocast_on, torch.bfloat16, cache_enabled=False)  # the weights are new each time

    def _unchanged(self, name: str, own: Tensor) -> Tensor:
        if self.shows_strays and own.requires_grad and own.is_leaf and name not in self.outside.keys() | self.written:
            return own
        if name in self.state.buffers or name in self.written or own.is_inference():
            return widened(own.detach(), self.least).clone()
        if is_narrower(own.dtype, self.least):
            if name not in self._widened:
                self._widened[name] = own.detach().to(self.least)
            return self._widened[name]
        return own.detach() if own.requires_grad and own.is_leaf else own


@contextlib.contextmanager
def seeded(state: ModuleState, device: torch.device, seed: int = 0) -> Iterator[None]:
    """The same random numbers each time, from whichever generator the module draws. None of them moves on."""
    own = [(generator, generator.get_state()) for generator in state.generators]
    pythons, numpys, gpus = random.getstate(), np.random.get_state(), [device] * (device.type == "cuda")
    try:
        with torch.random.fork_rng(gpus):
            random.seed(seed)
            np.random.seed(seed)
            on_gpu = [torch.cuda.default_generators[gpu.index] for gpu in gpus]
            for generator in (torch.default_generator, *on_gpu, *state.generators):
                generator.manual_seed(seed)
            yield
    finally:
        random.setstate(pythons)
        np.random.set_state(numpys)
        for generator, before in own:
            generator.set_state(before)


def copy_of(module: nn.Module, sharing: Iterable[Tensor] = ()) -> nn.Module:
    """A deep copy, but for the tensors in `sharing`."""
    memo: dict[int, Any] = {id(tensor): tensor for tensor in sharing}
    # What a layer has computed and kept, as `weight_norm` does, cannot be copied with its graph.
    memo |= {id(kept): kept.detach().clone() for kept in ModuleState(module).tensors.values() if not kept.is_leaf}
    try:
        return copy.deepcopy(module, dict(memo))
    except Exception as error:
        memo |= {id(layer): layer for layer in module.modules()}
        attributes = [(layer, *item) for layer in module.modules() for item in vars(layer).items()]
        layer, name = next(((o, n) for o, n, value in attributes if not _copies(value, memo)), (module, "state"))
        raise MetasplitError(
            f"{describe(module, layer)} cannot be copied, because of its {name!r}: {first_line(error)} "
            "Keep that outside the module."
        ) from error


def _copies(value: object, memo: dict[int, Any]) -> bool:
    try:
        copy.deepcopy(value, dict(memo))
    except Exception:
        return False
    return True

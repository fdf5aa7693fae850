"""Runs a module's frozen front once a batch, and not in every inner step and curvature product.

The front is all that a call does before it first uses a tensor that requires a gradient, so it is the same at any
weights. It is found anew for each task's inputs, since they may decide which layers run. Later calls still run the
module's own code, but each layer that ended within the front returns a copy of what it gave then.
"""

import contextlib
import functools
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from metasplit.device_errors import reraise_if_of_the_device
from metasplit.models.base import Weights
from metasplit.models.bridge.calling import Caller, Function
from metasplit.models.bridge.derivatives import first_to_differ, flat
from metasplit.models.bridge.module_state import ModuleState
from metasplit.models.bridge.naming import first_line
from metasplit.models.bridge.nested import Nesting, tensors_of
from metasplit.models.bridge.sample import Sample

# These read none of a tensor's values. Libraries often ask a weight for its type before any layer runs.
READ_NO_VALUE = {
    *(getattr(Tensor, name).__get__ for name in ("dtype", "device", "shape", "ndim", "is_cuda", "requires_grad")),
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.is_floating_point),
}


class Skipped(NamedTuple):
    """What one call of a layer returned."""

    form: Nesting
    blanks: list[Tensor | None]
    """None for each tensor that is kept. One that only other skipped layers receive is a blank without memory."""


class Front(NamedTuple):
    """Of one task."""

    calls: dict[str, list[Skipped | None]]
    """Each layer's first calls in turn, with None for one that must run."""
    kept: list[Tensor]
    places: tuple[tuple[int, str, int], ...] = ()
    """Where each of those came from: the call's number, its layer, and the position among its outputs."""

    def replaying(self, caller: Caller, function: Function) -> Function:
        """`function`, which then takes copies of `kept` after its inputs."""

        def replay(module: nn.Module, *tensors: Tensor) -> Any:
            count = len(tensors) - len(self.kept)
            kept = deque(tensors[count:])

            def call(waiting: deque[Skipped | None], own: Callable[..., Any], /, *args: Any, **keywords: Any) -> Any:
                if not waiting or (skipped := waiting.popleft()) is None:
                    return own(*args, **keywords)
                return skipped.form.holding([kept.popleft() if one is None else one for one in skipped.blanks])

            for name, calls in self.calls.items():
                _intercept(caller.state.layers[name], functools.partial(call, deque(calls)))
            return function(module, *tensors[:count])

        return replay


class FrozenFronts:
    """Those of one batch's tasks."""

    def __init__(self) -> None:
        self._fronts: list[Front] = []
        self._module_version: object = None

    def record(
        self, caller: Caller, function: Function, weights: Weights, inputs: Sequence[Tensor], module_version: object
    ) -> None:
        """Once for each `module_version`, which is another object whenever the frozen weights may have changed."""
        if module_version is not self._module_version:
            first = {name: value[0] for name, value in weights.items()}
            self._fronts = [front_of(caller, function, first, task) for task in zip(*inputs, strict=True)]
            self._module_version = module_version

    def replay(
        self, caller: Caller, function: Function, weights: Weights, inputs: Sequence[Tensor], together: bool
    ) -> Tensor:
        if together and len({front.places for front in self._fronts}) == 1:
            kept = map(torch.stack, zip(*(front.kept for front in self._fronts), strict=True))
            return caller.together(self._fronts[0].replaying(caller, function), weights, [*inputs, *kept])
        outputs = []
        for task, front in enumerate(self._fronts):
            own, given = {name: value[task] for name, value in weights.items()}, [one[task] for one in inputs]
            outputs.append(caller.call(front.replaying(caller, function), own, [*given, *front.kept]))
        return torch.stack(outputs)


def front_fault(sample: Sample) -> str | None:
    """Why the module must run whole, if it must. A skipped layer may have left something for a later one, say."""
    caller = sample.caller
    if sample.is_random or not sample.is_repeatable:
        return "It draws random numbers."
    frozen = {id(value) for name, value in caller.state.parameters.items() if name not in sample.weights}
    for inputs in ([one.detach() for one in task] for task in sample.tasks):
        try:
            front = front_of(caller, sample.function, sample.weights, inputs) if frozen else Front({}, [])
            if not any(id(one) in frozen for name in front.calls for one in caller.state.layers[name].parameters()):
                return "No frozen layer comes before the learned weights."
            weights = sample.other_weights()
            with torch.no_grad():
                found = caller.call(front.replaying(caller, sample.function), weights, [*inputs, *front.kept])
                if first_to_differ([flat(found)], [flat(caller.call(sample.function, weights, inputs))], 1e-6) is None:
                    continue
        except Exception as error:
            reraise_if_of_the_device(error)
            return first_line(error)
        return "It gives other outputs."
    return None


def front_of(caller: Caller, function: Function, weights: Weights, inputs: Sequence[Tensor]) -> Front:
    """Calls the module until it first uses one of the `weights`."""
    recorder = _Recorder(caller.state)

    def record(module: nn.Module, *inputs: Tensor) -> None:
        recorder.start()
        with contextlib.suppress(_EndOfFront):
            function(module, *inputs)
        recorder.is_watching = False

    # The recorder is entered first, so that it sees the stand-ins which `PlainForms` puts in.
    with torch.enable_grad(), recorder:
        caller.call(record, {name: value.detach().requires_grad_() for name, value in weights.items()}, inputs)
    return recorder.front


class _EndOfFront(BaseException):
    """Not an `Exception`, which the module's own code might catch."""


@dataclass(eq=False)
class _Output:
    original: weakref.ref[Tensor]
    copy: Tensor
    """A later layer may change the original in place."""


class _Recorder(TorchFunctionMode):
    """A layer that ends takes the place of the calls and operations inside it, since a replay will not reach those."""

    def __init__(self, state: ModuleState) -> None:
        super().__init__()
        self._state, self.is_watching, self.front = state, False, Front({}, [])
        self._calls: list[tuple[str, Nesting | None, list[_Output]]] = []
        self._read: list[weakref.ref[_Output]] = []
        self._outputs = WeakIdKeyDictionary()

    def start(self) -> None:
        for name, layer in self._state.layers.items():
            if name and not isinstance(layer, torch.jit.ScriptModule):
                _intercept(layer, functools.partial(self._call, name))
        self.is_watching = True

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self.is_watching:
            tensors = tensors_of([args, kwargs])
            self._read += [weakref.ref(self._outputs[one]) for one in tensors if one in self._outputs]
            if func not in READ_NO_VALUE and any(one.requires_grad for one in tensors):
                self._end()
        return func(*args, **kwargs or {})

    def _call(self, name: str, own: Callable[..., Any], /, *args: Any, **keywords: Any) -> Any:
        self.is_watching = False
        calls, read, before = len(self._calls), len(self._read), _versions([args, keywords])
        self._calls.append((name, None, []))
        self.is_watching = True
        result = own(*args, **keywords)
        self.is_watching = False
        tensors = tensors_of(result)
        if any(one.requires_grad for one in tensors):  # from compiled code, whose operations are not seen
            self._end()
        # A layer that changes its inputs, or returns a view of them, does more than give a result. It runs again.
        shared = {*map(_memory, tensors)} & {*map(_memory, tensors_of([args, keywords]))}
        if tensors and not shared and _versions([args, keywords]) == before:
            outputs = [_Output(weakref.ref(one), one.clone()) for one in tensors]
            self._outputs.update(zip(tensors, outputs, strict=True))
            self._calls[calls:], self._read[read:] = [(name, Nesting(result), outputs)], []
        self.is_watching = True
        return result

    def _end(self) -> None:
        """The rest can use only those outputs that the module's code has read, or still holds."""
        self.is_watching, read = False, {one() for one in self._read}
        calls: dict[str, list[Skipped | None]] = {name: [] for name, form, _ in self._calls if form}
        kept: dict[tuple[int, str, int], Tensor] = {}
        for number, (name, form, outputs) in enumerate(self._calls):
            needed = [one for one in outputs if one in read or one.original() is not None]
            blanks = [None if one in needed else one.copy.to("meta") for one in outputs]
            kept |= {(number, name, outputs.index(one)): one.copy for one in needed}
            calls.get(name, []).append(None if form is None else Skipped(form, blanks))
        self.front = Front(calls, list(kept.values()), tuple(kept))
        raise _EndOfFront


def _intercept(layer: nn.Module, call: Callable[..., Any]) -> None:
    """In place of the layer's hooks and its `forward`. The caller undoes it, as it does all that is set on a layer."""
    vars(layer)["_call_impl"] = functools.partial(call, layer._call_impl)


def _versions(value: Any) -> list[tuple[int, int]]:
    return [(id(tensor), tensor._version) for tensor in tensors_of(value)]


def _memory(tensor: Tensor) -> int:
    return id(tensor) if tensor.is_sparse else tensor.untyped_storage().data_ptr()

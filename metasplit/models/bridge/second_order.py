"""Checks a module's second derivatives against finite differences, and finds the layer to blame if they differ."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction

from metasplit.device_errors import reraise_if_of_the_device
from metasplit.models.bridge.derivatives import (
    Differences,
    by_autograd,
    by_differences,
    flat,
    graph_nodes,
    leaves,
    nearby,
)
from metasplit.models.bridge.naming import describe
from metasplit.models.bridge.nested import Nesting, tensors_of
from metasplit.models.bridge.sample import Sample

UNKNOWN, FAILS = Differences(first=False, second=True), Differences(first=True, second=False)
CALLS_OF_A_LAYER = 2  # a recurrent cell may run hundreds of times


def second_order_fault(sample: Sample) -> str | None:
    """What to say to a method that asks for second derivatives; None if they are right."""
    with torch.enable_grad():
        sample = replace(sample, weights=sample.other_weights())
        culprit = _culprit(sample, _compared(sample))
    if culprit is None:
        return None
    return (
        f"{describe(sample.caller.state.module, culprit)} cannot be differentiated twice, and this method needs that. "
        "Replace it, or use method=train-train, fomaml or reptile."
    )


def as_function(sample: Sample, run: Callable[..., Tensor] | None = None) -> tuple[Callable[..., Tensor], list[Tensor]]:
    """The outputs as a function of the weights and of the inputs that require a gradient, and their values."""
    count, inputs = len(sample.weights), sample.tasks[0]

    def function(point: Sequence[Tensor]) -> Tensor:
        varied = iter(point[count:])
        given = [next(varied) if one.requires_grad else one for one in inputs]
        weights = dict(zip(sample.weights, point, strict=False))
        with sample.same_draws():
            return (run or sample.caller.call)(lambda *arguments: flat(sample.function(*arguments)), weights, given)

    return function, [*sample.weights.values(), *(one.detach() for one in inputs if one.requires_grad)]


def _compared(sample: Sample) -> Differences:
    for in_float64 in (True, False) if sample.is_repeatable else ():
        try:
            function, point = as_function(sample.in_float64() if in_float64 else sample)
            found = by_differences(function, nearby(point, 1e-6 if in_float64 else 0), in_float64)
        except Exception as error:
            reraise_if_of_the_device(error)
            continue
        return found if in_float64 else found._replace(first=False)  # a long step crosses kinks, and proves little
    function, point = as_function(sample)
    for twice in (False, True):
        try:
            by_autograd(function, point, twice)
        except Exception:
            return FAILS if twice else UNKNOWN  # a layer that cannot be tried alone is left to the one that holds it
    return UNKNOWN


def _culprit(sample: Sample, whole: Differences) -> nn.Module | None:
    """Finite differences cannot judge a layer that stops or changes a gradient on purpose, nor those that hold it."""
    state, excused, tried = sample.caller.state, set[nn.Module](), set[nn.Module]()
    for layer, alone, has_own_backward in _calls(sample):
        inside = set(layer.modules()) - {layer}
        # In the whole, a fault may hide behind a unit that is dead on these few examples. So a backward that the user
        # wrote is always tried alone too.
        if whole.first and whole.second and not (has_own_backward and not inside & tried):
            continue
        tried.add(layer)
        found = whole if layer is state.module else _compared(alone)
        if found.second:
            excused |= set() if found.first else {layer}
        elif found is FAILS:
            return layer
        elif inside & excused or (not has_own_backward and (not found.first or _updates_buffers(sample, layer))):
            excused.add(layer)
        else:
            return layer
    return None if whole.second or (excused and whole is not FAILS) else state.module


def _calls(sample: Sample) -> list[tuple[nn.Module, Sample, bool]]:
    """Those that a gradient passes through, each layer before any that holds it, and whether it has an own backward."""
    state, counts = sample.caller.state, Counter[nn.Module]()
    calls: list[tuple[nn.Module, Sample, bool]] = []
    names = {id(value): name for name, value in state.parameters.items() if name in sample.weights}
    running: list[tuple[Nesting | None, list[Tensor], list[Any]]] = []

    def enter(_: nn.Module, arguments: Any, keywords: Any) -> None:
        inputs = [one.clone() for one in tensors_of([arguments, keywords])]  # the layer may work in place
        try:
            nesting = Nesting([arguments, keywords])
        except Exception:
            nesting = None
        running.append((nesting, inputs, [one.grad_fn for one in tensors_of([arguments, keywords])]))

    def leave(layer: nn.Module, _: Any, __: Any, result: Any) -> None:
        (nesting, inputs, earlier), outputs = running.pop(), flat(result)
        counts[layer] += 1
        if nesting and inputs and outputs.requires_grad and counts[layer] <= CALLS_OF_A_LAYER:

            def function(_: nn.Module, *tensors: Tensor) -> Any:
                arguments, keywords = nesting.holding(tensors)
                return layer(*arguments, **keywords)

            given = [one.detach().requires_grad_(one.requires_grad) for one in inputs]
            alone = replace(sample, function=function, weights=own[layer], tasks=(given, given))
            nodes = graph_nodes([outputs], stops=earlier)
            calls.append((layer, alone, any(isinstance(node, BackwardCFunction) for node in nodes)))

    own = {
        layer: {names[id(one)]: sample.weights[names[id(one)]] for one in layer.parameters() if id(one) in names}
        for layer in state.layers.values()
    }
    function, point = as_function(sample)
    with sample.watching(enter, before=True), sample.watching(leave):
        function(leaves(point))
    return calls


def _updates_buffers(sample: Sample, layer: nn.Module) -> bool:
    """As `spectral_norm` does in training mode. Autograd takes them for constants, as it does in ordinary training."""
    written = {id(sample.caller.state.tensors[name]) for name in sample.caller.written}
    return any(id(buffer) in written for buffer in layer.buffers(recurse=False))

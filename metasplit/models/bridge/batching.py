"""Checks that `torch.vmap` gives each task what it gets alone: the outputs, and the first and second derivatives."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.modules.batchnorm import _NormBase

from metasplit.device_errors import reraise_if_of_the_device
from metasplit.models.base import Weights
from metasplit.models.bridge.calling import Function
from metasplit.models.bridge.derivatives import by_autograd, first_to_differ
from metasplit.models.bridge.naming import describe, describe_failed, describe_owner
from metasplit.models.bridge.sample import Sample
from metasplit.models.bridge.second_order import as_function


def batching_fault(sample: Sample) -> str | None:
    """The layer that keeps the tasks from running together, as the subject of a sentence; None if none does."""
    state = sample.caller.state
    if not sample.is_repeatable:
        return describe(state.module, state.module)
    # The plain forms do not reach into TorchScript, and a few examples may not show a fault, such as that of padding.
    if scripted := [layer for layer in state.layers.values() if isinstance(layer, torch.jit.ScriptModule)]:
        return describe(state.module, scripted[0])
    if sample.is_random:  # a GPU's dropout draws other numbers under `vmap`
        calm = {name: False for name, layer in state.layers.items() if not isinstance(layer, _NormBase)}
        if _fault(sample.but(modes=calm | dict(sample.caller.modes))) is None:
            return None
    return _fault(sample)


def _fault(sample: Sample) -> str | None:
    module = sample.caller.state.module
    with torch.enable_grad():
        try:
            name = _first_to_differ(sample)
        except Exception as error:
            reraise_if_of_the_device(error)
            return describe_failed(module, error)
        if name is not None:  # in float32, rounding may have carried one value over a kink
            with contextlib.suppress(Exception):
                name = _first_to_differ(sample.in_float64())
    return None if name is None else describe_owner(module, name)


def _first_to_differ(sample: Sample) -> str | None:
    """The name of a weight, or an empty one for anything else."""
    first, second = sample.other_weights(1), sample.other_weights(2)
    weights = {name: torch.stack([first[name], second[name]]) for name in first}
    inputs = [torch.stack(pair) for pair in zip(*sample.tasks, strict=True)]
    both = replace(sample, weights=weights, tasks=(inputs, inputs))

    def alone(function: Function, weights: Weights, inputs: Sequence[Tensor]) -> Tensor:
        def with_same_draws(*arguments: object) -> Tensor:
            with sample.same_draws():
                return function(*arguments)

        return sample.caller.one_by_one(with_same_draws, weights, inputs)

    def together(function: Function, weights: Weights, inputs: Sequence[Tensor]) -> Tensor:
        return sample.caller.together(function, weights, inputs, randomness="same")

    try:
        expected, twice = by_autograd(*as_function(both, alone), twice=True), True
    except RuntimeError:  # a method that needs second derivatives is refused when it asks for them
        expected, twice = by_autograd(*as_function(both, alone), twice=False), False
    found = by_autograd(*as_function(both, together), twice=twice)
    count = len(weights) + sum(one.requires_grad for one in inputs)
    for start, size in ((0, 1), (1, count), (1 + count, count), (1 + 2 * count, 1)):
        # Backwards, since a fault spreads to the layers before it.
        position = first_to_differ(found[start : start + size][::-1], expected[start : start + size][::-1])
        if position is not None:
            return dict(enumerate(weights)).get(size - 1 - position, "") if start % (2 * count + 1) else ""
    return None

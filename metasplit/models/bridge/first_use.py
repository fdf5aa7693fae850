"""Finds what a module needs to run right with other weights, and checks its gradient against plain autograd."""

import contextlib
import warnings
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from metasplit.device_errors import reraise_if_of_the_device
from metasplit.errors import MetasplitError
from metasplit.models.bridge.caches import refuse_outside_caches, with_caches_emptied, with_caching_layers_training
from metasplit.models.bridge.calling import seeded
from metasplit.models.bridge.derivatives import first_to_differ, flat, gradients, leaves, leaves_reached
from metasplit.models.bridge.naming import describe, describe_failed, describe_owner, first_line
from metasplit.models.bridge.plain_forms import widened
from metasplit.models.bridge.sample import Sample, agree, are_equal, as_leaves, copies_of


class InputsError(MetasplitError):
    """The module raises an error of its own on the examples."""


def prepared(sample: Sample, training: bool) -> Sample:
    """With a caller that suits the module. Unless it is for `training`, only a module that cannot run is refused."""
    with torch.enable_grad(), warnings.catch_warnings(action="ignore"):
        sample = _with_own_copies(sample, training)
        sample = with_caches_emptied(sample)
        if training:
            sample = _with_every_path(sample)
        sample = with_caching_layers_training(sample)
        if training and sample.is_repeatable:
            _require_plain_gradient(sample)
    return sample


def _with_own_copies(sample: Sample, training: bool) -> Sample:
    """Runs the module on copies of all its tensors, to see which it changes and whether it draws random numbers."""
    state, least = sample.caller.state, sample.caller.least
    own = {name: widened(value.detach(), least) for name, value in (state.tensors | sample.weights).items()}
    # With a graph first, or a cache outside the module would pass for a constant from then on.
    for graph in (True, False)[not training :]:
        copies = copies_of(own | (as_leaves(sample.weights) if graph else {}))
        try:
            sample.but(forms={}).run(copies)
            break
        except MetasplitError:
            raise
        except Exception as error:
            reraise_if_of_the_device(error)
            if not graph:
                shapes = " and ".join(str(tuple(one.shape)) for one in sample.tasks[0])
                failed = describe_failed(state.module, error)
                raise InputsError(f"{failed} fails on inputs of shape {shapes}: {first_line(error)}") from error
    written = frozenset(name for name in own if copies[name]._version or not are_equal(copies[name], own[name]))
    if training and (name := next((name for name in sample.weights if name in written), None)):
        raise MetasplitError(
            f"{describe_owner(state.module, name)} changes its weight {name!r} as it runs, as max_norm does, so a "
            "task's steps are not gradient steps. Freeze it, or constrain it after your optimiser's step instead."
        )
    sample = sample.but(written=written)
    with torch.no_grad():
        try:
            sample.run(copies_of(sample.weights))
        except RuntimeError as error:
            reraise_if_of_the_device(error)
            sample = sample.but(needs_graph=True)
        outputs, again = (sample.run(copies_of(sample.weights)) for _ in range(2))
        with seeded(state, outputs.device, seed=1):
            before = _draws(outputs.device)
            other = replace(sample, is_random=False).run(copies_of(sample.weights))
            is_random = before != _draws(outputs.device) or not agree(other, outputs) or bool(state.generators)
    return replace(sample, is_random=is_random, is_repeatable=agree(again, outputs))


def _with_every_path(sample: Sample) -> Sample:
    """Follows the graph to what a gradient would reach besides the stand-ins, and gives that stand-ins too."""
    state = sample.caller.state

    def results(sample: Sample) -> list[tuple[nn.Module, dict[int, Tensor]]]:
        """What the result of each layer reaches, and last that of the module."""
        sources, found = as_leaves(sample.weights), []
        own = {name: value for name, value in state.tensors.items() if value.requires_grad}  # a call would detach them
        with sample.watching(lambda layer, _, __, result: found.append((layer, flat(result)))):
            found.append((state.module, sample.run_with_graph(own | copies_of(sources))))
        if not leaves_reached([found[-1][1]], sources.values()):
            return [(state.module, {})]
        return [(layer, {id(leaf): leaf for leaf in leaves_reached([one], sources.values())}) for layer, one in found]

    def strays(sample: Sample) -> tuple[list[Tensor], nn.Module, bool]:
        """The tensors, the first layer to reach one, and whether the module also makes leaves of its own."""
        if not (first := results(sample))[-1][1]:
            return [], state.module, False
        again = results(sample)[-1][1]
        lasting = [leaf for key, leaf in first[-1][1].items() if key in again]
        layer = next((layer for layer, reached in first if reached.keys() & again.keys()), state.module)
        return lasting, layer, len(lasting) < len(again)

    found, _, makes_leaves = strays(sample)
    found = list({id(value): value for value in (*found, *sample.strays)}.values())
    sample = replace(sample, makes_leaves=makes_leaves)
    if not found:
        return sample
    names = {id(value): name for name, value in state.tensors.items()}
    reached = {names.get(id(value), f"<tensor {number}>"): value for number, value in enumerate(found)}
    outside = {name: value for name, value in reached.items() if name not in sample.weights}
    weights = sample.weights | {name: widened(value.detach(), sample.caller.least) for name, value in outside.items()}
    sample = replace(sample.but(outside=outside, indirect=frozenset(reached)), weights=weights)
    found, layer, _ = strays(sample)
    if found:
        raise MetasplitError(
            f"{describe(state.module, layer)} uses a tensor that was computed before the call and requires a "
            "gradient, such as a state that it carries on or a cache outside the module. Compute it in the call, or "
            "detach it."
        )
    return sample


def _require_plain_gradient(sample: Sample) -> None:
    module = sample.caller.state.module
    refuse_outside_caches(sample)
    fault = _gradient_fault(sample)
    if fault is not None:  # in float32, rounding may have carried one value over a kink
        with contextlib.suppress(RuntimeError, MetasplitError):
            fault = _gradient_fault(sample.in_float64())
    if fault is not None:
        raise MetasplitError(
            f"{describe_owner(module, fault)} gives {f'{fault!r} another gradient' if fault else 'other outputs'} "
            "with a task's weights than it does as its own. Replace it, or freeze it."
        )


def _gradient_fault(sample: Sample) -> str | None:
    """The name of a weight whose gradient is not plain autograd's, or an empty one if the outputs differ."""
    module, point = sample.caller.state.module, list(sample.other_weights().values())

    def with_gradients(outputs: Any) -> list[Tensor]:
        return [flat(outputs).detach(), *gradients(flat(outputs), sources)]

    def refuse(layer: nn.Module, *_: Any) -> None:  # by now the layer has its own weights again
        raise MetasplitError(
            f"{describe(module, layer)} runs again in the backward pass. Turn its gradient checkpointing off, or use "
            "torch.utils.checkpoint."
        )

    sources = leaves(point)
    outputs = sample.run_with_graph(dict(zip(sample.weights, sources, strict=True)))
    try:
        with sample.watching(refuse, before=True):
            found = with_gradients(outputs)
    except MetasplitError:
        raise
    except Exception as error:
        reraise_if_of_the_device(error)
        layer = _first_without_gradient(sample)
        raise MetasplitError(f"{describe(module, layer)} cannot be differentiated: {first_line(error)}") from error
    # As in ordinary training: PyTorch's own operations, and a backward pass while the module still has the weights.
    sources = leaves(point)
    expected = sample.but(forms={}).run(dict(zip(sample.weights, sources, strict=True)), then=with_gradients)
    if not agree(found[0], expected[0]):
        return ""
    position = first_to_differ(found[:0:-1], expected[:0:-1])  # a fault spreads to the layers before it
    return None if position is None else list(sample.weights)[-1 - position]


def _first_without_gradient(sample: Sample) -> nn.Module:
    """The first layer from whose result the backward pass fails."""
    results: list[tuple[nn.Module, Tensor]] = []
    with sample.watching(lambda layer, _, __, result: results.append((layer, flat(result)))):
        sample.run(sources := as_leaves(sample.weights))
    for layer, result in results:
        try:
            if result.requires_grad:
                torch.autograd.grad(result.sum(), list(sources.values()), retain_graph=True, allow_unused=True)
        except Exception:
            return layer
    return sample.caller.state.module


def _draws(device: torch.device) -> bytes:
    return (torch.cuda.get_rng_state(device) if device.type == "cuda" else torch.get_rng_state()).numpy().tobytes()

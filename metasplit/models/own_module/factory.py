"""Calls the class or function that makes a run's module."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from metasplit.errors import MetasplitError
from metasplit.importing import locate
from metasplit.models.bridge.calling import copy_of
from metasplit.models.bridge.naming import first_line


class Instance(NamedTuple):
    """A module that a run may change."""

    module: nn.Module
    originals: Mapping[int, str] = {}
    """If it is a copy, the names of the original's parameters by their ids."""
    brings_weights: bool = False
    """Whether most of its weights do not come from the seed, as when its code loads them."""


def own_instance(target: str, args: Mapping[str, Any], seed: int) -> Instance:
    """A second call, with another seed, shows whether the factory loads weights or returns layers that it keeps."""
    factory, seeds = locate("model._target_", target), []

    def watched(**args: Any) -> Any:
        module = factory(**args)
        seeds.append(torch.initial_seed())
        return module

    module, other = (instantiate(f"model._target_={target}", watched, args, one) for one in (seed, seed ^ 1))
    brings_weights = seeds == [seed, seed ^ 1] and _mostly_equal(module, other)  # unless it sets a seed of its own
    parts, others = ({*map(id, [*one.modules(), *one.parameters()])} for one in (module, other))
    if not parts & others:
        return Instance(module, {}, brings_weights)
    return Instance(copy_of(module), {id(value): name for name, value in module.named_parameters()}, brings_weights)


def instantiate(name: str, factory: Callable[..., Any], args: Mapping[str, Any], seed: int) -> nn.Module:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        try:
            module = factory(**args)
        except MetasplitError:
            raise
        except Exception as error:
            raise MetasplitError(f"Calling {name} failed: {first_line(error)} Check model.args.") from error
    if not isinstance(module, nn.Module):
        raise MetasplitError(f"{name} gives a {type(module).__name__}. It must give an nn.Module.")
    if any(nn.parameter.is_lazy(weight) for weight in module.parameters()):
        raise MetasplitError(f"{name} has lazy layers. Give them sizes, or run it once where it is made.")
    return module


def _mostly_equal(first: nn.Module, second: nn.Module) -> bool:
    pairs = zip(first.parameters(), second.parameters(), strict=False)
    # A constant, as in a fresh batch norm or a zero head, says nothing either way.
    varied = [(one, other) for one, other in pairs if one.numel() and (one != one.flatten()[0]).any()]
    same = sum(one.numel() for one, other in varied if torch.equal(one, other))
    return 2 * same > sum(one.numel() for one, _ in varied)

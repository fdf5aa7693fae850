"""Calls an `nn.Module` with other weights than its own, for one task."""

import torch
from torch import Tensor, nn
from torch.func import functional_call

from metasplit.errors import MetasplitError
from metasplit.models.base import Weights


def call(module: nn.Module, weights: Weights, inputs: Tensor) -> Tensor:
    return functional_call(module, weights, (inputs,))


def head_input(head: str, module: nn.Module, weights: Weights, inputs: Tensor) -> Tensor:
    """The features: what the layer named `head` receives."""
    seen: list[Tensor] = []
    with module.get_submodule(head).register_forward_pre_hook(lambda _, arguments: seen.extend(arguments)):
        call(module, weights, inputs)
    if len(seen) != 1 or seen[0].shape[:-1] != inputs.shape[:1]:
        raise MetasplitError(
            f"This method needs features, so the head {head!r} must run once, on one vector for each example."
        )
    return seen[0]


def passes_head_on(head: str, module: nn.Module, inputs: Tensor) -> bool:
    """Whether the module returns the very tensor that a plain head gave, so that the head can be run without it."""
    layer, seen = module.get_submodule(head), []
    plain = type(layer) is nn.Linear and not layer._forward_hooks
    with layer.register_forward_hook(lambda _, __, result: seen.append((result, result._version))), torch.no_grad():
        outputs = module(inputs)
    return plain and len(seen) == 1 and seen[0][0] is outputs and seen[0][1] == outputs._version

"""Calls an `nn.Module` with other weights than its own, for one task."""

import copy
import traceback
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call

from metasplit.errors import MetasplitError
from metasplit.models.base import Weights
from metasplit.models.outputs import Place, pick


def call(module: nn.Module, weights: Weights, inputs: Tensor) -> Any:
    return functional_call(module, weights, (inputs,))


def logits(place: Place, module: nn.Module, weights: Weights, inputs: Tensor) -> Tensor:
    return pick(call(module, weights, inputs), place)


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


def passes_head_on(head: str, place: Place, module: nn.Module, inputs: Tensor) -> bool:
    """Whether the module returns the very tensor that a plain head gave, so that the head can be run without it."""
    layer, seen = module.get_submodule(head), []
    plain = type(layer) is nn.Linear and not layer._forward_hooks
    with layer.register_forward_hook(lambda _, __, result: seen.append((result, result._version))), torch.no_grad():
        outputs = pick(module(inputs), place)
    return plain and len(seen) == 1 and seen[0][0] is outputs and seen[0][1] == outputs._version


def copy_of(module: nn.Module, sharing: Iterable[Tensor] = ()) -> nn.Module:
    """A deep copy, but for the tensors in `sharing`."""
    memo: dict[int, Any] = {id(tensor): tensor for tensor in sharing}
    attributes = [(layer, *item) for layer in module.modules() for item in vars(layer).items()]
    # What a layer has computed and kept, as `weight_norm` does, cannot be copied with its graph.
    memo |= {id(v): v.detach() for _, _, v in attributes if isinstance(v, Tensor) and not v.is_leaf}
    try:
        return copy.deepcopy(module, dict(memo))
    except Exception as error:
        memo |= {id(layer): layer for layer in module.modules()}
        layer, name = next(((o, n) for o, n, value in attributes if not _copies(value, memo)), (module, "state"))
        raise MetasplitError(
            f"{describe(module, layer)} cannot be copied, because of its {name!r}: {first_line(error)} "
            "Keep that outside the module."
        ) from error


def describe(module: nn.Module, layer: nn.Module) -> str:
    """The subject of a sentence about one of the module's layers."""
    name = next((name for name, other in module.named_modules() if other is layer), "")
    kind = type(getattr(layer, "wrapped", layer)).__name__
    return f"The layer {name!r} ({kind})" if name else f"The model ({kind})"


def layer_that_raised(module: nn.Module, error: BaseException) -> nn.Module | None:
    layers = {id(layer): layer for layer in module.modules()}
    running = [id(frame.f_locals.get("self")) for frame, _ in traceback.walk_tb(error.__traceback__)]
    return next((layers[key] for key in reversed(running) if key in layers), None)


def first_line(error: BaseException) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0][:300].rstrip(".") + "."


def _copies(value: object, memo: dict[int, Any]) -> bool:
    try:
        copy.deepcopy(value, dict(memo))
    except Exception:
        return False
    return True

"""Watches a module's last `nn.Linear` during one call."""

from typing import Any

from torch import Tensor, nn

from metasplit.errors import MetasplitError
from metasplit.models.calling import Function
from metasplit.models.nested import Place, pick


def head_input(head: str, call: Function, module: nn.Module, *inputs: Tensor) -> Tensor:
    """The features: what the layer named `head` receives."""
    seen: list[Tensor] = []

    def keep(_: nn.Module, arguments: Any, keywords: Any) -> None:
        seen.extend([*arguments, *keywords.values()])

    with module.get_submodule(head).register_forward_pre_hook(keep, with_kwargs=True):
        call(module, *inputs)
    if len(seen) != 1 or seen[0].shape[:-1] != inputs[0].shape[:1]:
        raise MetasplitError(
            f"This method needs features, so the head {head!r} must run once, on one vector for each example."
        )
    return seen[0]


def passes_head_on(head: str, place: Place, module: nn.Module, inputs: Tensor) -> bool:
    """Whether the module returns the very tensor that a plain head gave, so that the head can be run without it."""
    layer, seen = module.get_submodule(head), []
    plain = type(layer) is nn.Linear and not layer._forward_hooks
    with layer.register_forward_hook(lambda _, __, result: seen.append((result, result._version))):
        outputs = pick(module(inputs), place)
    return plain and len(seen) == 1 and seen[0][0] is outputs and seen[0][1] == outputs._version

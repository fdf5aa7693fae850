"""A module's head, which is one of its `nn.Linear` layers, and the features that it receives."""

from typing import Any

from torch import Tensor, nn

from metasplit.errors import MetasplitError
from metasplit.models.bridge.calling import Function


def linear_layers(module: nn.Module) -> dict[str, nn.Linear]:
    """Under each of their names."""
    named = module.named_modules(remove_duplicate=False)
    return {name: layer for name, layer in named if isinstance(layer, nn.Linear)}


def layer_tied_to(head: nn.Module, module: nn.Module) -> str | None:
    """The name of another layer that has one of the head's weights, and so would change with a new head."""
    own = set(head.parameters(recurse=False))
    others = [(name, layer) for name, layer in module.named_modules() if layer is not head]
    return next((name for name, layer in others if own & set(layer.parameters(recurse=False))), None)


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

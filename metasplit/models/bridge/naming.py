"""Names a module's layer in a message."""

import traceback

from torch import nn


class Unnamed(nn.Module):
    """A wrapper of ours, which a message calls by its `subject`."""

    subject: str


def describe(module: nn.Module, layer: nn.Module) -> str:
    """The subject of a sentence about one of the module's layers."""
    if isinstance(module, Unnamed):
        return module.subject
    name = next((name for name, other in module.named_modules() if other is layer), "")
    kind = type(getattr(layer, "wrapped", layer)).__name__
    return f"The layer {name!r} ({kind})" if name else f"The model ({kind})"


def describe_owner(module: nn.Module, tensor: str) -> str:
    """The same for the layer that holds the tensor of this name."""
    layers = dict(module.named_modules())
    owner = max((name for name in layers if tensor.startswith(f"{name}.")), key=len, default="")
    return describe(module, layers[owner])


def describe_failed(module: nn.Module, error: BaseException) -> str:
    """The same for the innermost layer that was running when `error` was raised."""
    layers = {id(layer): layer for layer in module.modules()}
    running = [id(frame.f_locals.get("self")) for frame, _ in traceback.walk_tb(error.__traceback__)]
    return describe(module, next((layers[key] for key in reversed(running) if key in layers), module))


def first_line(error: BaseException) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0][:300].rstrip(".") + "."

"""A user's inputs or targets: one tensor, or a mapping or a tuple of them."""

import inspect
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor, nn


@dataclass(frozen=True)
class Examples:
    kind: Any
    """Of what the user gave."""
    tensors: dict[Any, Tensor]
    """By key or position."""
    constants: dict[Any, Any]
    """The other entries, such as a flag."""

    @classmethod
    def of(cls, value: Any) -> "Examples":
        is_sequence = isinstance(value, tuple | list)
        parts = value if isinstance(value, Mapping) else dict(enumerate(value if is_sequence else [value]))
        tensors = {key: part for key, part in parts.items() if isinstance(part, Tensor)}
        return cls(type(value), tensors, {key: part for key, part in parts.items() if key not in tensors})

    @property
    def alone(self) -> Tensor | None:
        """The tensor, if that is what the user gave."""
        return self.tensors[0] if issubclass(self.kind, Tensor) else None

    def form(self) -> Hashable:
        """All but the tensors' shapes and values."""
        tensors = [(key, one.dtype, one.ndim, one.requires_grad) for key, one in self.tensors.items()]
        return self.kind, *tensors, *self.constants

    def each(self, change: Callable[[Tensor], Tensor]) -> "Examples":
        return replace(self, tensors={key: change(tensor) for key, tensor in self.tensors.items()})

    def holding(self, tensors: Sequence[Tensor]) -> Any:
        """What the user gave, with other tensors. Any mapping becomes a dict."""
        parts = self.constants | dict(zip(self.tensors, tensors, strict=True))
        if issubclass(self.kind, Mapping):
            return parts
        values = [parts[position] for position in range(len(parts))]
        return values[0] if issubclass(self.kind, Tensor) else getattr(self.kind, "_make", self.kind)(values)

    def call(self, module: nn.Module, *tensors: Tensor) -> Any:
        """A mapping gives keywords and a tuple gives arguments, unless `forward` takes it only whole."""
        value = self.holding(tensors)
        if isinstance(value, Tensor):
            return module(value)
        arguments, keywords = ((), value) if isinstance(value, Mapping) else (value, {})
        if not _takes(module, *arguments, **{str(key): part for key, part in keywords.items()}) and _is_unary(module):
            return module(value)
        return module(*arguments, **keywords)


def _takes(module: nn.Module, /, *arguments: Any, **keywords: Any) -> bool:
    try:
        inspect.signature(module.forward).bind(*arguments, **keywords)
    except TypeError:
        return False
    except ValueError:  # TorchScript does not say
        return True
    return True


def _is_unary(module: nn.Module) -> bool:
    return _takes(module, None) and not _takes(module, None, None)

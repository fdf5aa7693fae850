"""Tensors inside tuples, lists, mappings and records."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from types import FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

Place = tuple[Any, ...]
"""The keys, positions and attribute names that lead to one tensor."""

DEPTH = 6  # records may refer to one another
OPAQUE = (type, ModuleType, FunctionType, MethodType, nn.Module)


class Nesting:
    """The form of a value, without its tensors."""

    def __init__(self, value: Any) -> None:
        own = tensors_of(value)
        self._marks = [torch.empty(0) for _ in own]
        self._is_tensor = isinstance(value, Tensor)
        self._form = None if self._is_tensor else _replaced(value, own, self._marks)

    def holding(self, tensors: Sequence[Tensor]) -> Any:
        """A value of that form, with these tensors in the order of `tensors_of`."""
        return tensors[0] if self._is_tensor else _replaced(self._form, self._marks, tensors)


def pick(value: Any, place: Place) -> Tensor:
    for key in place:
        value = _parts(value)[key]
    return value


def tensors_in(value: Any, place: Place = ()) -> Iterator[tuple[Place, Tensor]]:
    if isinstance(value, Tensor):
        yield place, value
    elif len(place) < DEPTH:
        for key, part in _parts(value).items():
            yield from tensors_in(part, (*place, key))


def tensors_of(value: Any) -> list[Tensor]:
    """Each tensor once."""
    return list({id(tensor): tensor for _, tensor in tensors_in(value)}.values())


def _replaced(value: Any, old: Sequence[Tensor], new: Sequence[Tensor]) -> Any:
    return copy.deepcopy(value, dict(zip(map(id, old), new, strict=True)))


def _parts(value: Any) -> Mapping[Any, Any]:
    if isinstance(value, Mapping):
        return value
    if isinstance(value, tuple | list):
        return dict(zip(getattr(value, "_fields", range(len(value))), value, strict=True))
    if isinstance(value, OPAQUE):
        return {}
    names = [*getattr(value, "__dict__", ()), *getattr(type(value), "__slots__", ())]
    return {name: getattr(value, name, None) for name in names}

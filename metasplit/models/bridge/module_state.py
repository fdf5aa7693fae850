"""Everything that a module holds, so that it can run with other tensors and then be exactly as it was."""

import contextlib
import copy
import operator
import sys
from collections import deque
from collections.abc import Hashable, Iterator, Mapping
from typing import Any, Literal

import torch
from torch import Tensor, nn

from metasplit.models.base import Weights
from metasplit.models.bridge.nested import OPAQUE, tensors_of

PYTORCHS_OWN = frozenset(vars(nn.Module()))
DEPTH, LONGEST = 4, 512  # what lies deeper or in a longer collection, such as a vocabulary, is not looked into
Cache = tuple[str, str, Literal["empty", "delete", "flip"]]
"""A layer, an attribute, and what makes the layer compute its cache again. What is flipped is the cache's flag."""


class ModuleState:
    """Found once. It stays true while no layer, tensor or collection of the module is replaced."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.layers: dict[str, nn.Module] = dict(module.named_modules())
        self.parameters: Weights = dict(module.named_parameters())
        self.buffers: Weights = dict(module.named_buffers())
        self.tensors: Weights = self.parameters | self.buffers
        """Those, and the tensors in plain attributes."""
        self.kept: set[tuple[str, str]] = set()
        """The layer and the name of each attribute that holds a floating-point tensor which is no parameter."""
        self.generators: list[torch.Generator] = []
        self._is_parameter = {id(value) for value in self.parameters.values()}
        self._places: dict[int, list[tuple[Any, Any]]] = {id(value): [] for value in self.tensors.values()}
        self._collections: list[Any] = []
        self._settings: list[Hashable] = []
        self._seen = {id(layer) for layer in self.layers.values()}
        for name, layer in self.layers.items():
            self._look_at_layer(name, layer)

    def signature(self) -> Hashable:
        """Differs when the module may run other code, or hold other tensors. The tensors' values do not count."""
        layers = [
            (name, id(layer), type(layer), layer.training, len(layer._forward_hooks), len(layer._forward_pre_hooks))
            for name, layer in self.layers.items()
        ]
        parameters = [
            (id(one), one.requires_grad, one.shape, one.dtype, one.device) for one in self.parameters.values()
        ]
        return (*layers, *parameters, *self._settings, frozenset(self.kept))

    @contextlib.contextmanager
    def lent(self, stand_ins: Mapping[int, Tensor]) -> Iterator[None]:
        """Puts each stand-in wherever the tensor with that `id` is held. Then undoes that, and all that was set."""
        contents = [(one, _copy(one)) for one in self._collections]
        places = [
            (holder, key, holder[key], value)
            for identity, value in stand_ins.items()
            for holder, key in self._places.get(identity, ())
        ]
        try:
            for holder, key, _, value in places:
                holder[key] = value
            yield
        finally:
            for one, before in contents:
                _put_back(one, before)
            for holder, key, own, _ in places:  # TorchScript's tables are no collections
                holder[key] = own

    def empty(self, layer_name: str, attribute: str, how: str) -> None:
        """Makes an attribute what it would be before a layer first caches something."""
        layer = self.layers[layer_name]
        table: Any = layer._buffers if attribute in layer._buffers else vars(layer)
        if how == "flip":
            table[attribute] = not value if isinstance(value := table[attribute], bool) else 0
        elif isinstance(value := table.get(attribute), dict | list):
            table[attribute] = _emptied(value)
        elif _is_helper(value):
            table[attribute] = helper = copy.copy(value)
            vars(helper).update({key: _emptied(part) for key, part in vars(value).items() if tensors_of(part)})
        elif how == "delete" or hasattr(type(layer), attribute):  # a default, or a cached_property
            table.pop(attribute, None)
        else:
            table[attribute] = None

    def _look_at_layer(self, name: str, layer: nn.Module) -> None:
        prefix = f"{name}." if name else ""
        for table in (layer._parameters, layer._buffers, layer._modules):
            self._collections += [table] * isinstance(table, dict)
            for key, value in table.items():
                if isinstance(value, Tensor) and self._look_at(value, prefix + key, table, key, 0):
                    self.kept.add((name, key))
        if isinstance(layer, torch.jit.ScriptModule):
            return
        self._collections.append(table := vars(layer))
        for key in sorted(table.keys() - PYTORCHS_OWN):
            if isinstance(value := table[key], bool | str):
                self._settings.append((name, key, value))
            elif isinstance(value, int | float):  # such as a rate of dropout, which a schedule may turn on
                self._settings.append((name, key, value == 0))
            elif self._look_at(value, prefix + key, table, key, 0):
                self.kept.add((name, key))

    def _look_at(self, value: Any, path: str, holder: Any, key: Any, depth: int) -> bool:
        """Whether `value` is, or holds, a floating-point tensor which is no parameter."""
        if isinstance(value, Tensor):
            if id(value) not in self._places:
                self.tensors[path], self._places[id(value)] = value, []
            self._places[id(value)] += [(holder, key)] * (not isinstance(holder, tuple | deque))
            return value.is_floating_point() and id(value) not in self._is_parameter
        if isinstance(value, int | float | str | None) or depth > DEPTH or id(value) in self._seen:
            return False
        self._seen.add(id(value))
        if isinstance(value, torch.Generator):
            self.generators.append(value)
        elif isinstance(value, nn.Module):  # one that is not registered
            for name, layer in value.named_modules(prefix=path):
                if layer is value or id(layer) not in self._seen:
                    self._look_at_layer(name, layer)
        elif isinstance(value, dict | list | tuple | deque | set):
            self._collections += [value] * (not isinstance(value, tuple))
            if len(value) <= LONGEST and not isinstance(value, set):
                parts = list(value.items() if isinstance(value, dict) else enumerate(value))
                return sum(self._look_at(part, f"{path}[{k!r}]", value, k, depth + 1) for k, part in parts) > 0
        elif depth == 0 and _is_helper(value):
            return self._look_at(vars(value), path, None, None, DEPTH - 2)
        return False


def _is_helper(value: Any) -> bool:
    """An object that a layer may keep things in. Not Python's own, such as a queue, which other threads fill."""
    is_pythons = type(value).__module__.partition(".")[0] in sys.stdlib_module_names - {"types", "__main__"}
    return not (is_pythons or isinstance(value, (Tensor, *OPAQUE))) and type(getattr(value, "__dict__", None)) is dict


def _emptied(value: Any) -> Any:
    if not isinstance(value, dict | list):
        return None
    (emptied := copy.copy(value)).clear()
    return emptied


def _copy(collection: Any) -> Any:
    return dict(collection.items()) if isinstance(collection, dict) else list(collection)


def _put_back(collection: Any, before: Any) -> None:
    """Leaves alone what has not changed, since another thread may be reading it."""
    is_same = len(collection) == len(before) and all(map(operator.is_, collection, before))
    if isinstance(collection, dict):
        if not (is_same and all(map(operator.is_, collection.values(), before.values()))):
            collection.clear()
            for key, value in before.items():
                collection[key] = value
    elif not is_same:
        collection.clear()
        (collection.update if isinstance(collection, set) else collection.extend)(before)

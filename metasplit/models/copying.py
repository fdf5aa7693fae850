"""Copies a user's module."""

import copy
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from metasplit.errors import MetasplitError
from metasplit.models.module_state import ModuleState
from metasplit.models.naming import describe, first_line


def copy_of(module: nn.Module, sharing: Iterable[Tensor] = ()) -> nn.Module:
    """A deep copy, but for the tensors in `sharing`."""
    memo: dict[int, Any] = {id(tensor): tensor for tensor in sharing}
    # What a layer has computed and kept, as `weight_norm` does, cannot be copied with its graph.
    memo |= {id(kept): kept.detach().clone() for kept in ModuleState(module).tensors.values() if not kept.is_leaf}
    try:
        return copy.deepcopy(module, dict(memo))
    except Exception as error:
        memo |= {id(layer): layer for layer in module.modules()}
        attributes = [(layer, *item) for layer in module.modules() for item in vars(layer).items()]
        layer, name = next(((o, n) for o, n, value in attributes if not _copies(value, memo)), (module, "state"))
        raise MetasplitError(
            f"{describe(module, layer)} cannot be copied, because of its {name!r}: {first_line(error)} "
            "Keep that outside the module."
        ) from error


def _copies(value: object, memo: dict[int, Any]) -> bool:
    try:
        copy.deepcopy(value, dict(memo))
    except Exception:
        return False
    return True

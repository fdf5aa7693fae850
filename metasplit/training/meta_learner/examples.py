"""A user's inputs and targets, each one tensor or a mapping or a tuple of them, and the checks on them."""

import inspect
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from metasplit.errors import MetasplitError
from metasplit.models.bridge.plain_forms import widened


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


def joined(
    x: Any, y: Any, x_val: Any = None, y_val: Any = None, one_task: bool = False
) -> tuple[Examples, Examples, int]:
    """The inputs and the targets of both sets, in 32 bits or more, and how many examples the first set has."""
    sets = [(x, y)] if x_val is None and y_val is None else [(x, y), (x_val, y_val)]
    inputs, targets = ([_examples(part, one_task) for part in parts] for parts in zip(*sets, strict=True))
    leading = [
        {one.shape[:2] for part in pair for one in part.tensors.values()} for pair in zip(inputs, targets, strict=True)
    ]
    if not (all(len(shapes) == 1 for shapes in leading) and _are_alike(inputs) and _are_alike(targets)):
        parts = [part for pair in zip(inputs, targets, strict=True) for part in pair]
        shapes = ", ".join(str(tuple(one.shape[one_task:])) for part in parts for one in part.tensors.values())
        raise MetasplitError(
            f"The tensors have the shapes {shapes}. Inputs and targets must both lead with (tasks, examples), "
            "which for `adapt` is (examples) alone, and two sets may differ only in their number of examples."
        )
    return _concatenated(inputs), _concatenated(targets), leading[0].pop()[1]


def _examples(value: Any, one_task: bool) -> Examples:
    examples = Examples.of(value)
    if not examples.tensors or not all(
        isinstance(one, int | float | str | None) for one in examples.constants.values()
    ):
        raise MetasplitError(
            "x and y must be tensors, or mappings or tuples of tensors, and so must both of x_val and y_val if either "
            "is given."
        )
    return examples.each(lambda tensor: tensor.detach()[None]) if one_task else examples


def _are_alike(sets: list[Examples]) -> bool:
    forms = [({k: one.shape[:1] + one.shape[2:] for k, one in part.tensors.items()}, part.constants) for part in sets]
    return forms[0] == forms[-1] and all(one.ndim > 1 and one.shape[:2].numel() for one in sets[0].tensors.values())


def _concatenated(sets: list[Examples]) -> Examples:
    tensors = {key: torch.cat([part.tensors[key] for part in sets], dim=1) for key in sets[0].tensors}
    return replace(sets[0], tensors=tensors).each(lambda tensor: widened(tensor, torch.float32))


def require_labels(targets: Tensor, classes: int, method: str) -> None:
    """A solved head makes its targets one-hot, and anything but a label would become a row of zeros."""
    if targets.is_floating_point() or targets.ndim != 2 or not ((targets >= 0) & (targets < classes)).all():
        raise MetasplitError(
            f"method={method} fits a head of {classes} outputs, so each example needs one whole number from 0 to "
            f"{classes - 1} as its target. For regression, use train-val with floats and the ridge head."
        )


def refuse_regression(targets: Tensor) -> None:
    """Cross-entropy takes any floats for probabilities. Over one output it is always 0."""
    if targets.is_floating_point() and not are_probabilities(targets):
        raise MetasplitError(
            "The default loss is cross-entropy, and these targets are floats but not probabilities. Give labels as "
            "torch.long, or a loss such as loss=torch.nn.functional.mse_loss."
        )


def are_probabilities(targets: Tensor) -> bool:
    has_classes = targets.ndim > 2 and targets.shape[2] > 1
    return has_classes and bool((targets >= 0).all() and ((targets.sum(2) - 1).abs() < 0.02).all())

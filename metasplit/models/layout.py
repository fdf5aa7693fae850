"""Named weights as one vector, which is how `meta` sees them."""

from collections.abc import Collection

import torch
from torch import Tensor

from metasplit.models.base import Weights


class Layout:
    def __init__(self, weights: Weights) -> None:
        self._shapes = {name: value.shape for name, value in weights.items()}
        self._sizes = [value.numel() for value in weights.values()]

    def flatten(self, weights: Weights) -> Tensor:
        return torch.cat([weights[name].flatten() for name in self._shapes])

    def unflatten(self, vector: Tensor) -> Weights:
        """Views of `vector`, which keep any leading task axis."""
        parts = zip(self._shapes.items(), vector.split(self._sizes, dim=-1), strict=True)
        return {name: part.view((*vector.shape[:-1], *shape)) for (name, shape), part in parts}

    def mask(self, names: Collection[str]) -> Tensor | None:
        """1 at the named weights and 0 elsewhere; None if that is all of them."""
        if all(name in names for name in self._shapes):
            return None
        return self.flatten({name: torch.full(shape, float(name in names)) for name, shape in self._shapes.items()})


def resize_head(weights: Weights, head: Collection[str], way: int) -> Weights:
    """A task with `way` classes takes the first rows of the head. Any further rows start at the mean row."""
    resized = dict(weights)
    for name in head:
        rows = weights[name]
        extra = rows.mean(0, keepdim=True).expand(max(0, way - len(rows)), *rows.shape[1:])
        resized[name] = torch.cat([rows[:way], extra])
    return resized

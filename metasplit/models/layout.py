"""Named weights as one vector, which is how `meta` sees them."""

from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from metasplit.models.base import Weights


class Layout:
    def __init__(self, weights: Weights) -> None:
        self.shapes = {name: value.shape for name, value in weights.items()}
        self._sizes = [value.numel() for value in weights.values()]
        self.size = sum(self._sizes)

    def flatten(self, weights: Weights, tasks: int | None = None) -> Tensor:
        """With `tasks`, every weight leads with an axis of that length, and so does the result."""
        leading = () if tasks is None else (tasks,)
        return torch.cat([weights[name].reshape(*leading, -1) for name in self.shapes], dim=-1)

    def unflatten(self, vector: Tensor) -> Weights:
        """Views of `vector`, which keep any leading task axis."""
        if not self.shapes:
            return {}
        parts = zip(self.shapes.items(), vector.split(self._sizes, dim=-1), strict=True)
        return {name: part.view((*vector.shape[:-1], *shape)) for (name, shape), part in parts}

    def mask(self, names: Collection[str]) -> Tensor | None:
        """1 at the named weights and 0 elsewhere; None if that is all of them."""
        if all(name in names for name in self.shapes):
            return None
        return self.flatten({name: torch.full(shape, float(name in names)) for name, shape in self.shapes.items()})


def resize_head(weights: Weights, head: Sequence[str], way: int) -> Weights:
    """A task with `way` classes takes the first rows of the head. Any further rows start at the mean row."""
    resized = dict(weights)
    if not head or weights[head[0]].shape[:1] in ((way,), ()):
        return resized
    for name in head:
        rows = weights[name]
        extra = rows.mean(0, keepdim=True).expand(max(0, way - len(rows)), *rows.shape[1:])
        resized[name] = torch.cat([rows[:way], extra])
    return resized

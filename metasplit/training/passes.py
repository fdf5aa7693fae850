"""Counts the images that go through a backward pass, by watching the method work on one task."""

from collections.abc import Callable
from typing import Any, cast

from torch import Tensor

from metasplit.data.episodes import Batch
from metasplit.meta.task import Curvature
from metasplit.models.base import Expansion, Model
from metasplit.models.meta_model import MetaModel
from metasplit.training.step import summed_gradients

FORWARD_PASSES = ("forward", "features", "fused_features")


def backward_passes(meta_model: MetaModel, parameters: Tensor, task: Batch) -> int:
    """An image counts each time. All tasks take as many, since a method cannot branch on a value."""
    if meta_model.model.is_frozen:
        return 0
    watched = _Watched(meta_model.model)
    summed_gradients(meta_model.with_model(cast(Model, watched)), parameters, *task)
    return watched.images


class _Watched:
    def __init__(self, model: Model) -> None:
        self._model, self.images = model, 0

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._model, name)
        return (lambda *arguments: self._watch(found(*arguments))) if name in FORWARD_PASSES else found

    def fused_gradient(self, vector: Tensor, batch: Any, targets: Tensor) -> tuple[Tensor, Tensor] | None:
        if result := self._model.fused_gradient(vector, batch, targets):
            self._count(targets)
        return result

    def fused_hessian(self, vector: Tensor, batch: Any, expand: Callable[[Tensor], Expansion]) -> Curvature | None:
        """As through autograd: one pass for the gradient, and one for each of the solver's steps."""
        earlier = self.images

        def counted(features: Tensor) -> Expansion:
            self._count(features)
            return expand(features)

        if (product := self._model.fused_hessian(vector, batch, counted)) is None:
            return None
        each = self.images - earlier

        def watched(direction: Tensor) -> Tensor:
            self.images += each
            return product(direction)

        return Curvature(watched)

    def _watch(self, outputs: Tensor | None) -> Tensor | None:
        if outputs is not None and outputs.requires_grad:
            outputs.register_hook(self._count)
        return outputs

    def _count(self, per_image: Tensor) -> None:
        self.images += per_image.shape[1]

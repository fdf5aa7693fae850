"""Adapts a run's weights to a few labelled images."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from metasplit.errors import MetasplitError
from metasplit.models.objective import ModelObjective
from metasplit.models.transforms import Transforms, insert_before
from metasplit.runs.folder import RunFolder
from metasplit.runtime.numerics import numerics
from metasplit.scoring.balancing import balanced_reference, balanced_tasks, levelling
from metasplit.scoring.reopening import ADAPTATION_KEYS, Reopened

IMAGES_AT_ONCE = 128


class Adapter:
    """Its images run from 0 to 255, as (images, rows, columns, channels). Each class weighs the same."""

    def __init__(self, folder: RunFolder, overrides: Mapping[str, Any]) -> None:
        run = Reopened(folder)
        self.data = run.checkpoint.settings.data
        if self.data.array_shape or not self.data.has_classes:
            raise MetasplitError(
                f"{folder.path} was trained on data={self.data.name}, which has no images. Give a run on images."
            )
        self._components, self._learned = (
            run.build_components(run.settings(overrides, ADAPTATION_KEYS)),
            run.checkpoint.learned,
        )
        self._hardware = self._components.hardware

    def fit(self, images: Tensor, labels: Tensor) -> None:
        """Where the classes differ in size, the result stands for the mean of several balanced tasks' outputs.

        It has the mean of their weights, and a last linear map restores their mean output and levels the classes.
        """
        self._meta_model = self._components.meta_model(int(labels.max()) + 1)
        self._correction: tuple[Tensor, Tensor] | None = None
        tasks, parameters = balanced_tasks(labels), self._meta_model.pack(self._learned)

        def examples(rows: Tensor) -> ModelObjective:
            return self._meta_model.objective(
                *(each[rows][None].to(self._hardware.device) for each in (images, labels))
            )

        def adapted(support: ModelObjective) -> Tensor:
            with numerics(self._components.settings.compute, self._hardware.device), torch.enable_grad():
                return _require_finite(self._meta_model.adapt(parameters, support))

        if len(tasks) == 1:
            self._support = examples(tasks[0])
            self._weights = adapted(self._support)
            return
        self._support = examples(balanced_reference(labels))
        total, outputs = torch.zeros((), dtype=parameters.dtype), []
        for support in map(examples, tasks):
            weights = adapted(support)
            total = total + weights
            outputs.append(self._outputs(self._support, weights, support))
        self._weights = total / len(tasks)
        shift = torch.cat(outputs).mean(0) - self._outputs(self._support, self._weights, self._support).mean(0)
        matrix, bias = levelling(
            torch.cat([self.logits(some) for some in images.split(IMAGES_AT_ONCE)]) + shift, labels
        )
        self._correction = matrix, matrix @ shift + bias

    def logits(self, images: Tensor) -> Tensor:
        """With the support's statistics, so no image affects another."""
        images = images[None].to(self._hardware.device)
        queries = self._meta_model.objective(images, images.new_zeros(images.shape[:2], dtype=torch.int64))
        outputs = self._outputs(queries, self._weights, self._support)
        return outputs if self._correction is None else F.linear(outputs, *self._correction)

    def _outputs(self, queries: ModelObjective, weights: Tensor, support: ModelObjective) -> Tensor:
        with numerics(self._components.settings.compute, self._hardware.device), torch.no_grad():
            return _require_finite(queries.outputs(weights, support)[0])

    def module(self) -> nn.Module:
        """The same function, of (N, C, H, W) from 0 to 1."""
        support = self._support.backbone.inputs[0].to(self._weights).permute(0, 3, 1, 2).contiguous() / 255
        model, transforms = self._components.model, self._components.transforms
        with numerics(self._components.settings.compute, self._hardware.device):
            module = model.as_module(self._meta_model.layout.unflatten(self._weights[0]), support)
            if transforms != Transforms():
                layers = transforms.layers(model.feature_mean(self._support.backbone.features(self._weights))[0, 0])
                insert_before(model.head[0].removesuffix(".weight"), module, layers)
        if self._correction is not None:
            last = nn.Linear(len(self._correction[0]), len(self._correction[0]), device="meta")
            last.weight, last.bias = map(nn.Parameter, self._correction)
            module = nn.Sequential(module, last)
        return module.eval()


def adapted_module(
    folder: RunFolder, images: Any, labels: Tensor | Sequence[int] | Sequence[str], overrides: Mapping[str, Any]
) -> nn.Module:
    adapter = Adapter(folder, overrides)
    images = _checked_images(images, adapter.data.channels, adapter.data.size)
    classes, numbers = _numbered(labels, len(images))
    adapter.fit(images.detach().permute(0, 2, 3, 1).double().contiguous() * 255, numbers)
    module = adapter.module().to(images)
    module.classes = classes  # type: ignore[assignment]
    return module


def _checked_images(given: Any, channels: int, size: int) -> Tensor:
    try:
        images = torch.stack(list(map(torch.as_tensor, given))) if isinstance(given, list) else torch.as_tensor(given)
    except (RuntimeError, TypeError, ValueError) as error:
        raise MetasplitError(
            f"images must be one tensor of (N, {channels}, {size}, {size}), or a list of its rows. For files, use "
            "metasplit.predict."
        ) from error
    if images.shape[1:] != (channels, size, size):
        raise MetasplitError(
            f"images has shape {tuple(images.shape)}, but this run takes (N, {channels}, {size}, {size}). "
            "Resize them, with the channels first."
        )
    # Resizing overshoots a little.
    if not images.is_floating_point() or not ((images > -0.25) & (images < 1.25)).all():
        raise MetasplitError("images must be floats from 0 to 1. Divide bytes by 255, and do not normalise them.")
    return images


def _numbered(labels: Any, count: int) -> tuple[list[Any], Tensor]:
    """The class of each output, and the output of each label."""
    given = labels.tolist() if hasattr(labels, "tolist") else list(labels)
    given = [label.tolist() if hasattr(label, "tolist") else label for label in given]
    if len(given) != count or not any(all(isinstance(label, kind) for label in given) for kind in (int, str)):
        raise MetasplitError(f"labels must be {count} whole numbers or names, one for each image.")
    classes = sorted(set(given))
    if len(classes) < 2:
        raise MetasplitError(f"labels has {len(classes)} classes. Give images of at least two.")
    if isinstance(classes[0], int) and classes != list(range(len(classes))):
        raise MetasplitError(
            f"labels has the classes {classes}, but output k stands for label k. Number them from 0, or give names."
        )
    return classes, torch.tensor([classes.index(label) for label in given])


def _require_finite(values: Tensor) -> Tensor:
    if not values.isfinite().all():
        raise MetasplitError("The inner loop diverged on these examples. Lower inner.lr.")
    return values

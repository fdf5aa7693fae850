"""`run.adapt`: a classifier as a plain module, from examples that are tensors."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from metasplit.errors import MetasplitError
from metasplit.models.encoders import TimmEncoder
from metasplit.models.resizing import Resize
from metasplit.runs.folder import RunFolder
from metasplit.scoring.adaptation import Adapter, open_classifying_run


def adapted_module(
    folder: RunFolder, examples: Any, labels: Tensor | Sequence[int] | Sequence[str], overrides: Mapping[str, Any]
) -> nn.Module:
    components, learned = open_classifying_run(folder, overrides)
    settings, device, front = components.settings, components.hardware.device, []
    data = settings.data
    if settings.encoder.name:
        given = _checked_images(examples, (3, "H", "W"))
    else:
        shape = data.array_shape
        given = (
            _checked_arrays(examples, shape) if shape else _checked_images(examples, (data.channels, *[data.size] * 2))
        )
    classes, numbers = _numbered(labels, len(given))
    if settings.encoder.name:
        encoder = TimmEncoder(settings.encoder, device)
        front = [Resize(encoder.resizing), encoder.module]
        inputs = torch.cat([nn.Sequential(*front)(some.to(device).float()) for some in given.split(encoder.batch)])
    else:
        inputs = given if data.array_shape else given.permute(0, 2, 3, 1).double().contiguous() * 255
    module = Adapter(components, learned, inputs, numbers).network().plain()
    module = (nn.Sequential(*front, module) if front else module).eval().to(given)
    module.classes = classes  # type: ignore[assignment]
    return module


def _stacked(given: Any, name: str, shape: Sequence[int | str], remedy: str) -> Tensor:
    """A length that is a letter may be any."""
    wanted = f"(N, {', '.join(map(str, shape))})"
    try:
        stacked = torch.stack(list(map(torch.as_tensor, given))) if isinstance(given, list) else torch.as_tensor(given)
    except (RuntimeError, TypeError, ValueError) as error:
        raise MetasplitError(
            f"{name} must be one tensor of {wanted}, or a list of its rows. For files, use metasplit.predict."
        ) from error
    lengths = zip(stacked.shape[1:], shape, strict=False)
    if stacked.ndim != 1 + len(shape) or not all(isinstance(one, str) or one == found for found, one in lengths):
        raise MetasplitError(f"{name} has shape {tuple(stacked.shape)}, but this run takes {wanted}. {remedy}.")
    return stacked.detach()


def _checked_images(given: Any, shape: Sequence[int | str]) -> Tensor:
    images = _stacked(given, "images", shape, "Resize them, with the channels first")
    # Resizing overshoots a little.
    if not images.is_floating_point() or not ((images > -0.25) & (images < 1.25)).all():
        raise MetasplitError("images must be floats from 0 to 1. Divide bytes by 255, and do not normalise them.")
    return images


def _checked_arrays(given: Any, shape: Sequence[int]) -> Tensor:
    arrays = _stacked(given, "examples", shape, "Give arrays like those that it was trained on")
    if len(rows := (~arrays.isfinite()).flatten(1).any(1).nonzero()):
        raise MetasplitError(f"Row {int(rows[0])} of the examples holds NaN or infinity. Fill it in, or leave it out.")
    return arrays if arrays.is_floating_point() else arrays.float()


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

"""Refuses, by their keys, values that could only overflow or run until memory ends."""

import contextlib
import math
import operator
import os
from pathlib import Path

import torch

from metasplit.config.settings import Settings
from metasplit.errors import MetasplitError
from metasplit.models.plain_conv4 import last_side

LIMITS = {
    2048: ("data.size",),
    4096: ("model.filters", "compute.workers"),
    10**4: ("cv.folds",),
    10**5: ("way", "shot", "train_way", "train_shot", "train_queries", "meta_batch", "compute.chunk", "eval.val_way"),
    10**6: ("data.dim", "data.n", "inner.steps", "cg.steps", "eval.inner_steps", "eval.queries", "eval.val_batches"),
    10**7: ("eval.episodes", "eval.val_episodes", "eval.test_queries", "most_epochs"),
    10**15: ("steps",),
}
# These are multiplied into float32 tensors, where anything further out is infinite or zero.
RATES = (
    *("lam", "inner.lr", "outer.lr", "outer.weight_decay", "cg.damping", "data.noise", "model.feature_length"),
    *("pretrain.weight_decay", "pretrain.cosine_scale"),
)
SMALLEST_RATE, LARGEST_RATE = 1e-38, 1e38
COPIES_OF_THE_WEIGHTS = 6  # w0, the optimiser's two moments, and a task's weights, gradient and sum


def check_limits(settings: Settings) -> None:
    """Not the settings' own check, so that whatever a stored run holds can still be read."""
    for limit, keys in LIMITS.items():
        for key in keys:
            if (value := operator.attrgetter(key)(settings) or 0) > limit:
                raise MetasplitError(f"{key}={value} is above its limit of {limit:,}. Lower it.")
    for key in RATES:
        if (value := operator.attrgetter(key)(settings)) and not SMALLEST_RATE <= value <= LARGEST_RATE:
            raise MetasplitError(f"{key}={value:g} is outside its limits, {SMALLEST_RATE:g} to {LARGEST_RATE:g}.")
    if settings.method.split == "folds" and not settings.cv.folds and (count := settings.train_shape[1]) > 10**4:
        key = "data.n" if not settings.data.has_classes else "train_shot" if settings.train_shot else "shot"
        raise MetasplitError(
            f"Leaving one out makes {count:,} folds, above the limit of 10,000. Lower {key}, or set cv.folds."
        )


def check_memory(settings: Settings, device: torch.device, training: bool) -> None:
    """By a lower bound, so nothing that fits is refused. A GPU that runs out says so by itself."""
    way, shot = settings.support_shape("test")
    shapes = {"way, shot, eval.queries": (way, shot + settings.eval.queries)}
    if training:
        keys = "train_way" if settings.train_way else "way", "train_shot" if settings.train_shot else "shot"
        shapes[", ".join([*keys, "train_queries"])] = settings.train_shape
    for task_keys, (classes, per_class) in shapes.items():
        needed, size_keys = _least_bytes(settings, classes, per_class, device)
        if needed > (available := host_memory()):
            named = f"{size_keys}, {task_keys if settings.data.has_classes else 'data.n, eval.queries'}".split(", ")
            values = ", ".join(f"{key}={operator.attrgetter(key)(settings)}" for key in named)
            raise MetasplitError(
                f"One task needs at least {needed / 1e9:,.0f} GB, and this machine has {available / 1e9:,.0f} GB. "
                f"Lower some of {values}."
            )


def host_memory() -> float:
    """Bytes of this machine, or of its container. Infinite where the system does not say."""
    found = [math.inf]
    with contextlib.suppress(AttributeError, ValueError, OSError):
        found.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    with contextlib.suppress(ValueError, OSError):
        found.append(int(Path("/sys/fs/cgroup/memory.max").read_bytes()))
    return min(found)


def _least_bytes(settings: Settings, classes: int, per_class: int, device: torch.device) -> tuple[int, str]:
    data, filters, examples = settings.data, settings.model.filters, classes * per_class
    if not data.has_classes:
        return 16 * examples * data.dim, "data.dim"  # float64, drawn and then stacked
    if device.type != "cpu":
        return 0, "data.size"
    pixels = examples * data.size**2
    if settings.model.name != "conv4":
        return 5 * pixels * data.channels, "data.size"
    weights = 27 * filters**2 + classes * filters * last_side(data.size) ** 2
    maps = 3 * pixels * filters // 2  # the first block's output, and those after it
    return 4 * (pixels * data.channels + maps + COPIES_OF_THE_WEIGHTS * weights), "data.size, model.filters"

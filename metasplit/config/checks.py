"""What is checked before the first step: that the settings suit the data, the stored weights and the machine."""

import contextlib
import logging
import math
import operator
import os
from collections.abc import Iterable
from pathlib import Path

import torch

from metasplit.config.automatic import inner_rate_for
from metasplit.config.settings import Settings
from metasplit.data.episodes import EpisodeSource
from metasplit.errors import MetasplitError
from metasplit.meta.algorithm import Algorithm
from metasplit.models.base import Model, Weights
from metasplit.models.plain_conv4 import last_side

COPIES_OF_THE_WEIGHTS = 6  # w0, the optimiser's two moments, and a task's weights, gradient and sum
OVERSHOOTING = 3  # times the inverse curvature. Descent is stable up to 2, and the curvature is an estimate

logger = logging.getLogger(__name__)


def check_splits(settings: Settings, episodes: EpisodeSource, splits: Iterable[str]) -> None:
    for split in splits:
        if split == "train":
            way, per_class = settings.train_shape
            way_key = "train_way" if settings.train_way else "way"
            shot_keys = "train_shot + " if settings.train_shot else "shot + "
            shot_keys += "1" if settings.train_queries == 1 else "train_queries"
        else:
            way, shot = settings.support_shape(split)
            per_class, way_key, shot_keys = shot + settings.eval.queries, "way", "shot + eval.queries"
            way_key = "eval.val_way" if split == "val" and settings.eval.val_way else way_key
        most, smallest = episodes.capacity(split)
        if way > most.way:
            remedy = (
                f"set eval.val_way={most.way}" if (split, way_key) == ("val", "way") and most.way > 1 else "add classes"
            )
            raise MetasplitError(
                f"{way_key}={way}, but the {split} split has only {most.way} classes. Lower it, or {remedy}."
            )
        if per_class > most.per_class:
            raise MetasplitError(
                f"{shot_keys} needs {per_class} examples of each class, but the {split} class {smallest!r} has only "
                f"{most.per_class}. Lower {shot_keys.removesuffix(' + 1').replace('+', 'or')}, or add examples."
            )


def check_model_keys(settings: Settings, episodes: EpisodeSource) -> None:
    model = settings.model
    if ignored := [key for key in ("feature_blur", "prior_images") if getattr(model, key) and not model.uses(key)]:
        logger.warning("model=%s ignores model.%s, which it cannot use.", model.name, " and model.".join(ignored))
    if model.has("prior_images"):
        if not episodes.training_images():
            raise MetasplitError(
                "model.prior_images needs classes of images, and this data has only tasks. Set it to 0."
            )
        if not (settings.pretrain.epochs or settings.init_from or settings.extend):
            logger.warning("model.prior_images will keep the statistics of untrained weights. Add pretrain.epochs.")


def inner_rate_warnings(settings: Settings, algorithm: Algorithm, *ways: int) -> list[str]:
    """For training, and for scored tasks of these `ways`. A rate that overshoots leaves no sign but the score."""
    length, inner = settings.model.feature_length, settings.inner
    if not (length and inner.optimizer == "sgd" and algorithm.method.uses_inner_loop and settings.data.has_classes):
        return []
    rates = [(settings.train_shape[0], inner.lr)]
    if not settings.lam:  # with a penalty, a test task's further steps settle at the same minimum
        rates += [(way, algorithm.test_loop_at(way).lr) for way in ways]
    excess, classes = max((rate / inner_rate_for(length, classes), classes) for classes, rate in rates)
    warning = (
        f"inner.lr={inner.lr:g} overshoots on features of length {length:g}, where {classes}-way tasks suit about "
        f"{inner.lr / excess:.2g}. Lower it, or train with model.feature_length=null for the plain network."
    )
    return [warning] if excess > OVERSHOOTING else []


def check_weights_fit(model: Model, weights: Weights, run: str, needed: str = "") -> None:
    """`needed` has the settings that would make them fit, if those are known."""
    wanted, found = (
        {name: value.shape[name in model.head :] for name, value in some.items()}
        for some in (model.initial_weights(2, 0), weights)
    )
    if wanted != found:
        remedy = f"Set {needed}" if needed else "Use the model, data.size and data.channels that it had"
        raise MetasplitError(f"{run} holds another network. {remedy}.")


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
            named = f"{size_keys}, {'data.n, eval.queries' if settings.data.task_size else task_keys}".split(", ")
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
    if data.task_size:
        return 16 * examples * data.dim, "data.dim"  # float64, drawn and then stacked
    if data.array_shape:
        return 4 * examples * math.prod(data.array_shape), "data.shape"
    if device.type != "cpu":
        return 0, "data.size"
    pixels = examples * data.size**2
    if settings.model.name != "conv4":
        return 5 * pixels * data.channels, "data.size"
    weights = 27 * filters**2 + classes * filters * last_side(data.size) ** 2
    maps = 3 * pixels * filters // 2  # the first block's output, and those after it
    return 4 * (pixels * data.channels + maps + COPIES_OF_THE_WEIGHTS * weights), "data.size, model.filters"

"""The defaults that follow from other settings. A run stores the numbers that they come to."""

import math
import re
from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

from metasplit.config.settings import Settings
from metasplit.data.episodes import EpisodeSource
from metasplit.errors import MetasplitError
from metasplit.models.encoders import LOCAL
from metasplit.models.settings import ModelSettings
from metasplit.models.timm_models import pretrained_crop, pretrained_size
from metasplit.paths import user_path
from metasplit.schema import build, flatten, merge

AUTO = "auto"
DERIVED = ("inner.lr", "inner.steps", "cg.steps", "eval.inner_steps", "eval.inner_way")
"""The keys that may be `auto`."""
RATE = 7.2
"""Over features of length r, a zero head's loss has a curvature near r²/(RATE · way), whose inverse is the rate."""
BACKBONE_CURVATURE = 2000
"""What the solver meets besides, at any way. Without it, 20-way tasks at λ = 50 left a residual of 0.36."""
MOST_STEPS = 40
EPOCHS, FEWEST_STEPS, VALIDATIONS = 50.0, 100, 4  # recipe=paper passes 50 times over miniImageNet


def settings_from(values: Mapping[str, Any]) -> Settings:
    """From nested values, in which some may be left open.

    The `DERIVED` and `data.augment` may be `auto`, `steps` and `inner.lr` may be `up-to-N`, and `data.size`
    `pretrained-or-N`.
    """
    flat = flatten(values)
    if str(name := flat.get("model.args.model_name")).startswith(LOCAL):  # so that the run opens from any folder
        folder = user_path("model.args.model_name", str(name).removeprefix(LOCAL)).resolve()
        values = merge(values, {"model.args.model_name": f"{LOCAL}{folder}"})
    if size := re.fullmatch(r"pretrained-or-([0-9]{1,15})", str(flat.get("data.size"))):
        own_size = pretrained_size(model := build(ModelSettings, values["model"]))
        values = merge(values, {"data.size": own_size or int(size[1])})
    if flat.get("data.crop") == "pretrained":  # which goes with the model's own size
        values = merge(values, {"data.crop": pretrained_crop(model) if size and own_size else None})
    if budget := re.fullmatch(r"up-to-([0-9]{1,15})", str(flat.get("steps"))):
        values = merge(values, {"steps": int(budget[1]), "most_epochs": flat.get("most_epochs") or EPOCHS})
    usual = flatten(asdict(Settings()))
    if flat.get("data.augment") == AUTO:  # a frozen model's features are kept, and an augmented picture has new ones
        is_frozen = flat.get("model.adapt") in ([], ()) and not flat.get("model.shared")
        values = merge(values, {"data.augment": not is_frozen})
    open_keys = {key: usual[key] for key in DERIVED if flat.get(key) == AUTO}
    if limit := re.fullmatch(r"up-to-([0-9]*\.?[0-9]+(e-[0-9]+)?)", str(flat.get("inner.lr"))):
        open_keys["inner.lr"] = float(limit[1])
    settings = build(Settings, merge(values, open_keys))
    if not open_keys or (length := settings.model.feature_length) is None:
        return settings
    # The rate suits the head. On short features it would wreck a backbone that no penalty holds back.
    most = open_keys.get("inner.lr", math.inf) if limit or not settings.lam else math.inf
    derived = inner_loop_for(settings.lam, length, settings.train_shape[0], most)
    return build(Settings, merge(values, {key: derived[key] for key in open_keys}))


def inner_rate_for(feature_length: float, train_way: int) -> float:
    return float(f"{RATE * train_way / min(max(feature_length, 1e-9), 1e9) ** 2:.3g}")


def inner_loop_for(lam: float, feature_length: float, train_way: int, most_rate: float = math.inf) -> dict[str, float]:
    """What the `DERIVED` come to. The steps grow with the root of the inner problem's condition number."""
    rate = min(suited := inner_rate_for(feature_length, train_way), most_rate)
    root = math.sqrt(1 + 1 / max(rate * lam, 1e-9))
    steps = min(math.ceil(root) + 1, MOST_STEPS)
    solver_steps = min(math.ceil(max(root, math.sqrt(BACKBONE_CURVATURE / max(lam, 1e-9)))), MOST_STEPS)
    way = max(2, round(train_way * rate / suited))
    return dict(zip(DERIVED, (rate, steps, solver_steps, max(10, steps), way), strict=True))


def within_most_epochs(settings: Settings, episodes: EpisodeSource) -> Settings:
    """With `steps` cut to `most_epochs`, and still a few validations among them."""
    assert settings.most_epochs
    if not (training_images := episodes.training_images()):
        raise MetasplitError("This data has only tasks, and so no epochs. Give steps as a number alone.")
    images_a_step = settings.meta_batch * math.prod(settings.train_shape)
    steps = max(FEWEST_STEPS, math.ceil(settings.most_epochs * training_images / images_a_step))
    if steps >= settings.steps:
        return replace(settings, most_epochs=None)
    every = min(settings.eval.every, math.ceil(steps / VALIDATIONS))
    return replace(settings, most_epochs=None, steps=steps, eval=replace(settings.eval, every=every))

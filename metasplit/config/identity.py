"""Which settings make a run what it is, and the folder name that follows from them."""

import hashlib
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
import yaml

from metasplit.config.defining_source import own_code, source_digest
from metasplit.config.settings import Settings
from metasplit.errors import MetasplitError
from metasplit.meta.algorithm import Algorithm
from metasplit.models.base import Weights
from metasplit.models.settings import SHORT_NAMES
from metasplit.schema import TEST_SCORE, recorded, roles

CLASS_KEYS = ("way", "train_way", "data.augment", "data.rotations")
SHOT_KEYS = ("shot", "train_shot", "train_queries")
LONGEST_WORD = 48  # of a folder's name, which a disk limits to 255 bytes
STEP_KEYS = ("inner.steps", "inner.lr", "inner.batch", "inner.safeguard", "eval.inner_steps", "eval.inner_way")


@dataclass(frozen=True)
class Identity:
    entries: dict[str, Any]
    """Everything that affects the weights, the choice of checkpoint or the scores, by dotted key."""

    def folder_name(self) -> str:
        entries = self.entries
        words = [entries["method.name"], entries["data.name"], model_label(entries)]
        if "shot" in entries:
            words.append(f"{entries['way']}w{entries['shot']}s" if "way" in entries else f"{entries['shot']}s")
        if entries["method.split"] != "whole":
            words.append(f"split{entries['n1']}-{entries['n2']}")
        if entries.get("lam"):
            words.append(f"lam{entries['lam']:g}")
        words += [f"steps{entries['steps']}", f"seed{entries['seed']}", short_hash(entries)]
        return _as_file_name("_".join(word[:LONGEST_WORD] for word in words))

    def folder_pattern(self) -> str:
        """Of every run of this method, data set and seed, as any release has named it."""
        method, data = (_as_file_name(self.entries[key][:LONGEST_WORD]) for key in ("method.name", "data.name"))
        return f"{method}*_{data}_*_seed{self.entries['seed']}_*"


def model_label(entries: Mapping[str, Any]) -> str:
    """A short name for the model of an identity, after its encoder's if it has one."""
    model = entries.get("model.args.model_name") if entries["model.name"] == "timm" else None
    model = str(model or entries["model.name"].rpartition(".")[2]).rpartition("/")[2]
    if not (encoder := entries.get("encoder.name")):
        return model
    short = next((short for short, (name, _) in SHORT_NAMES.items() if name == encoder), encoder.rpartition("/")[2])
    return f"{short}+{model}"


def identity_of(
    settings: Settings,
    algorithm: Algorithm,
    data_fingerprint: str,
    init_from: str | None,
    extended_from: str | None = None,
    left_out: Mapping[str, list[str]] | None = None,
) -> Identity:
    """The settings whose roles say so, each as what it comes to, less those that this run ignores.

    A run of a module or of a user's method also gets the labels of its probes, once it knows its `out`.
    """
    train_way, per_class = settings.train_shape
    entries = recorded(settings) | recorded(algorithm.loop)
    entries |= {f"{part}.source": source_digest(target) for part, target in own_code(settings).items()}
    entries |= {
        "method.split": algorithm.split,
        "n1": algorithm.n1,
        "n2": algorithm.n2,
        "cv.folds": len(algorithm.splits),
    }
    entries |= {"train_way": train_way, "train_shot": per_class - settings.train_queries}
    entries |= {"data.fingerprint": data_fingerprint, "init_from": init_from}
    entries = {key: value for key, value in entries.items() if not is_ignored(key, settings, algorithm)}
    later = {
        "method.revision": algorithm.method.revision,
        "method.windows": algorithm.split == "own" and algorithm.splits,
        "extended_from": extended_from,
    }
    entries |= {key: value for key, value in later.items() if value}
    entries |= {f"left_out.{split}": short_hash(names) for split, names in (left_out or {}).items()}
    return Identity(json.loads(json.dumps(entries, default=_plain_text)))


def before_the_test(entries: Mapping[str, Any]) -> dict[str, Any]:
    """Two runs that agree in these train the same weights, and choose the same checkpoint."""
    affects = {key: role.affects for key, role in roles(Settings).items()} | {"left_out.test": TEST_SCORE}
    kept = {key: value for key, value in entries.items() if affects.get(key) != TEST_SCORE}
    if way := kept.pop("way", None):  # `train_way` is spelled out in an identity
        kept["eval.val_way"] = kept.get("eval.val_way") or way
    return kept


def before_the_episodes(entries: Mapping[str, Any]) -> dict[str, Any]:
    """Two runs that agree in these, and in the number of images, pre-train the same weights."""
    groups, keys = ("pretrain", "model", "encoder", "data"), ("seed", "init_from")
    others = {"model.feature_length", "model.feature_blur", "model.prior_images", "data.augment"}
    others |= {"pretrain.epochs", "pretrain.most_images"}
    return {k: v for k, v in entries.items() if (k.partition(".")[0] in groups or k in keys) and k not in others}


def short_hash(described: Any) -> str:
    return hashlib.sha256(json.dumps(described, sort_keys=True).encode()).hexdigest()[:10]


def weights_fingerprint(weights: Weights) -> str:
    digest = hashlib.sha256()
    for name, value in weights.items():
        digest.update(name.encode() + value.detach().to("cpu", torch.float64).numpy().tobytes())
    return digest.hexdigest()[:16]


def is_ignored(key: str, settings: Settings, algorithm: Algorithm) -> bool:
    group, _, name = key.partition(".")
    if key in CLASS_KEYS:
        return not settings.data.has_classes
    if key in SHOT_KEYS:
        return bool(settings.data.task_size)
    if key in STEP_KEYS:
        return "inner" in algorithm.unused
    if group == "pretrain":
        return not settings.pretrain.epochs
    if group == "encoder":
        return not settings.encoder.name
    if group == "model" and name != "name":
        return not settings.model.uses(name.partition(".")[0])
    if group == "cg":
        return bool({group, key} & algorithm.unused)
    if key == "lam":  # a built-in method without a penalty has λ = 0
        return key in algorithm.unused - algorithm.method.unused_settings
    return group == "cv" and algorithm.split not in ("folds", "own")


def _as_file_name(text: str) -> str:
    return re.sub(r"[^\w.+-]", "-", text)


def _plain_text(value: Any) -> str:
    """Of a date, say. The `repr` of any other object need not show all that it holds."""
    try:
        yaml.safe_dump(value)
    except yaml.YAMLError:
        raise MetasplitError(
            f"method.args and model.args are stored with the run, so they cannot hold a {type(value).__name__}. "
            "Give numbers, text and lists, and build the object in your code."
        ) from None
    return repr(value)

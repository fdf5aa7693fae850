"""Which settings make a run what it is, and the folder name that follows from them."""

import hashlib
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import yaml

from metasplit.config.defining_source import own_code, source_digest
from metasplit.config.settings import Settings
from metasplit.errors import MetasplitError
from metasplit.meta.plan import Plan
from metasplit.meta.rules import RULES
from metasplit.models.base import Weights
from metasplit.schema import TEST_SCORE, Affects, recorded, roles

CLASS_KEYS = (
    *("way", "shot", "train_way", "train_shot", "train_queries"),
    *("data.augment", "data.rotations", "model.filters"),
)
STEP_KEYS = ("inner.steps", "inner.lr", "inner.batch", "inner.safeguard", "eval.inner_steps")


class Correction(NamedTuple):
    """A released fault that gave wrong results. The runs that it touched get a new hash, and so are made again."""

    name: str
    affects: Affects
    where: Mapping[str, Any]
    """The entries of an identity that pick out those runs; none for all."""


# Append, and never remove. A fault in one method's own code raises its `revision` instead.
CORRECTIONS: list[Correction] = []


@dataclass(frozen=True)
class Identity:
    entries: dict[str, Any]
    """Everything that affects the weights, the choice of checkpoint or the scores, by dotted key."""

    def folder_name(self) -> str:
        return self.folder_prefix() + short_hash(self.entries)

    def folder_prefix(self) -> str:
        entries = self.entries
        words = [entries["method.name"], entries["data.name"]]
        if "way" in entries:
            words.append(f"{entries['way']}w{entries['shot']}s")
        if entries["method.split"] != "whole":
            words.append(f"split{entries['n1']}-{entries['n2']}")
        words += [f"lam{entries['lam']:g}", f"steps{entries['steps']}", f"seed{entries['seed']}", ""]
        return re.sub(r"[^\w.-]", "-", "_".join(words))


def identity_of(
    settings: Settings,
    plan: Plan,
    data_fingerprint: str,
    init_from: str | None,
    extended_from: str | None = None,
    left_out: Mapping[str, list[str]] | None = None,
) -> Identity:
    """The settings whose roles say so, each as what it comes to, less those that this run ignores.

    A run of a module or of a user's method also gets the labels of its probes, once it knows its `out`.
    """
    train_way, per_class = settings.train_shape
    entries = recorded(settings) | recorded(plan.loop)
    entries |= {f"{part}.source": source_digest(target) for part, target in own_code(settings).items()}
    entries |= {"method.split": plan.split, "n1": plan.n1, "n2": plan.n2, "cv.folds": len(plan.splits)}
    entries |= {"train_way": train_way, "train_shot": per_class - settings.train_queries}
    entries |= {"data.fingerprint": data_fingerprint, "init_from": init_from}
    entries = {key: value for key, value in entries.items() if not _is_ignored(key, settings, plan)}
    later = {
        "method.revision": plan.method.revision,
        "method.windows": plan.split == "own" and plan.splits,
        "extended_from": extended_from,
    }
    entries |= {key: value for key, value in later.items() if value}
    entries |= {f"left_out.{split}": short_hash(names) for split, names in (left_out or {}).items()}
    for correction in CORRECTIONS:
        if all(entries.get(key) == value for key, value in correction.where.items()):
            entries[f"corrected.{correction.name}"] = True
    return Identity(json.loads(json.dumps(entries, default=_plain_text)))


def before_the_test(entries: Mapping[str, Any]) -> dict[str, Any]:
    """Two runs that agree in these train the same weights, and choose the same checkpoint."""
    affects = {key: role.affects for key, role in roles(Settings).items()} | {"left_out.test": TEST_SCORE}
    affects |= {f"corrected.{correction.name}": correction.affects for correction in CORRECTIONS}
    kept = {key: value for key, value in entries.items() if affects.get(key) != TEST_SCORE}
    if way := kept.pop("way", None):  # `train_way` is spelled out in an identity
        kept["eval.val_way"] = kept.get("eval.val_way") or way
    return kept


def before_the_episodes(entries: Mapping[str, Any]) -> dict[str, Any]:
    """Two runs that agree in these, and in the number of images, pre-train the same weights."""
    groups, keys = ("pretrain", "model", "data", "corrected"), ("seed", "init_from")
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


def _is_ignored(key: str, settings: Settings, plan: Plan) -> bool:
    group, _, name = key.partition(".")
    if key in CLASS_KEYS and not settings.data.has_classes:
        return True
    if group == "pretrain":
        return not settings.pretrain.epochs
    if group == "model" and name != "name":
        return not settings.model.uses(name.partition(".")[0])
    is_built_in = settings.method.rule in RULES  # a user's rule may read any setting
    if key in STEP_KEYS:
        return not plan.method.takes_inner_steps or (plan.is_ridge and is_built_in)
    if group == "cg":
        first_order = settings.cg.steps == 0 and is_built_in
        return not plan.method.uses_solver or (plan.is_ridge and is_built_in) or (first_order and name != "steps")
    return group == "cv" and plan.split not in ("folds", "own")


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

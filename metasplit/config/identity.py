"""Which settings make a run what it is, and the folder name that follows from them."""

import hashlib
import json
import re
from dataclasses import asdict
from typing import Any

import torch

from metasplit.config.settings import Settings
from metasplit.importing import locate, source_fingerprint
from metasplit.meta.rules import RULES
from metasplit.models.base import Weights
from metasplit.schema import flatten
from metasplit.training.method import Method


def identity(settings: Settings, method: Method, data_fingerprint: str, start: Weights | None) -> dict[str, Any]:
    """Every setting that affects the weights, the choice of checkpoint or the scores.

    Users' folders are found by its hash. So a key that is added later must be left out while it has its default.
    """
    data, model = settings.data, settings.model
    described: dict[str, Any] = {
        "method": asdict(settings.method),
        "model": {"name": model.name},
        "data": {"name": data.name, "fingerprint": data_fingerprint},
        "n1": method.n1,
        "n2": method.n2,
        **{key: getattr(settings, key) for key in ("lam", "train_tasks", "steps", "meta_batch", "seed", "precision")},
        "inner": asdict(method.loop),
        "outer": asdict(settings.outer),
        "eval": asdict(settings.eval),
        "compute": {"tf32": settings.compute.tf32},
        "init_from": None if start is None else weights_fingerprint(start),
    }
    if data.name != "linear":
        train_way, per_class = settings.train_shape
        described |= {"way": settings.way, "shot": settings.shot, "train_way": train_way, "train_shot": per_class - 1}
        described["data"] |= {"augment": data.augment, "rotations": data.rotations}
        described["model"] |= {"filters": model.filters}
    if model._target_ is not None:
        described["model"] = {key: value for key, value in asdict(model).items() if key != "filters"}
        described["model"]["source"] = source_fingerprint(locate("model._target_", model._target_))
    if settings.method.rule not in RULES:
        described["method"]["source"] = source_fingerprint(method.rule.function)
    if method.rule.uses_solver:
        described["cg"] = (
            asdict(settings.cg) if settings.cg.steps or settings.method.rule not in RULES else {"steps": 0}
        )
    if settings.method.split == "folds":
        described["cv"] = {"folds": len(method.splits), "train_on": settings.cv.train_on}
    return json.loads(json.dumps(flatten(described), default=repr))


def folder_name(described: dict[str, Any]) -> str:
    words = [described["method.name"], described["data.name"]]
    if "way" in described:
        words.append(f"{described['way']}w{described['shot']}s")
    if described["method.split"] != "whole":
        words.append(f"split{described['n1']}-{described['n2']}")
    words += [
        f"lam{described['lam']:g}",
        f"steps{described['steps']}",
        f"seed{described['seed']}",
        short_hash(described),
    ]
    return re.sub(r"[^\w.-]", "-", "_".join(words))


def short_hash(described: Any) -> str:
    return hashlib.sha256(json.dumps(described, sort_keys=True).encode()).hexdigest()[:10]


def weights_fingerprint(weights: Weights) -> str:
    digest = hashlib.sha256()
    for name, value in weights.items():
        digest.update(name.encode() + value.detach().to("cpu", torch.float64).numpy().tobytes())
    return digest.hexdigest()[:16]

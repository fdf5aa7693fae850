"""Scores a finished run's best weights again, perhaps on other tasks, into a file of its own."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from fnmatch import fnmatchcase
from typing import Any

from metasplit.config.identity import short_hash
from metasplit.config.settings import Settings
from metasplit.data.episodes import EpisodeSource
from metasplit.data.open_episodes import open_episodes
from metasplit.errors import MetasplitError
from metasplit.importing import locate, source_fingerprint
from metasplit.models.base import Model
from metasplit.runs.folder import RunFolder
from metasplit.runs.results import describe_scoring
from metasplit.runtime.hardware import resolve_hardware
from metasplit.schema import build, flatten, keys, merge
from metasplit.scoring.checks import check_splits, check_weights_fit
from metasplit.scoring.evaluation import evaluate_split
from metasplit.training.engine import Engine

ADAPTATION_KEYS = ("lam", "inner.lr", "eval.inner_steps", "device", "precision", "compute.*")
EPISODE_KEYS = ("way", "shot", "eval.*", "data.root", "data.lists", "data.cache")

logger = logging.getLogger(__name__)


def reopen(
    folder: RunFolder, overrides: Mapping[str, Any], adjustable: Sequence[str]
) -> tuple[Settings, dict[str, Any]]:
    """The best checkpoint, and its settings with changes to the `adjustable` keys."""
    trained, checkpoint = folder.load_best("run")
    for key in flatten(overrides):
        known = key in keys(Settings) or key in ("method", "data", "model")
        if known and not any(fnmatchcase(key, pattern) for pattern in adjustable):
            raise MetasplitError(f"{key} is fixed for this command. Here you can set {', '.join(adjustable)}.")
    # The training shape is pinned, so that the method's split stays valid at any way and shot.
    pinned: dict[str, Any] = {
        "train_way": trained.train_way or trained.way,
        "train_shot": trained.train_shot or trained.shot,
        "device": "auto",
    }
    if "way" in overrides:
        pinned["eval.val_way"] = None
    if trained.compute.kernels == "native":
        pinned["compute.kernels"] = "auto"
    return build(Settings, merge(merge(asdict(trained), pinned), overrides)), checkpoint


def restore_model(model: Model, settings: Settings, checkpoint: dict[str, Any], folder: RunFolder) -> str | None:
    """Loads the frozen weights. Returns the fingerprint of an own model's source as it is now."""
    check_weights_fit(model, checkpoint["weights"], f"run={folder.path}")
    model.load_fixed_state(checkpoint["fixed"])
    target = settings.model._target_
    source = target and source_fingerprint(locate("model._target_", target))
    if source != folder.read(folder.results)["identity"].get("model.source"):
        logger.warning("The file that defines %s has changed since this run was trained.", target)
    return source


def rescore(
    folder: RunFolder, split: str, overrides: Mapping[str, Any], episodes: EpisodeSource | None = None
) -> dict[str, Any]:
    if split not in ("val", "test"):
        raise MetasplitError(f"split must be val or test, not {split!r}.")
    settings, checkpoint = reopen(folder, overrides, ADAPTATION_KEYS + EPISODE_KEYS)
    hardware = resolve_hardware(settings, checkpoint)
    if episodes is None and settings.data.name == "taskset":
        raise MetasplitError(f"{folder.path} was trained on Tasksets. Score it from Python, with the same `episodes`.")
    episodes = episodes or open_episodes(settings.data)
    if episodes.fingerprint != checkpoint["data_fingerprint"]:
        raise MetasplitError(
            f"The data at {settings.data.root} is not what {folder.path} was trained on. Set data.root to that data."
        )
    check_splits(settings, episodes, [split])
    engine = Engine(settings, episodes, hardware)
    source = restore_model(engine.model, settings, checkpoint, folder)
    with engine.running():
        scores = evaluate_split(engine, checkpoint["weights"], split)
        scoring = describe_scoring(engine)
    scoring["way"] = scoring["way"] and settings.support_shape(split)[0]
    protocol = {key: scoring[key] for key in ("way", "shot", "lam", "precision", "tf32")}
    protocol |= {"model.source": source, "inner.lr": settings.inner.lr, **flatten(asdict(settings.eval), "eval.")}
    path = folder.path / "evaluations" / f"{split}-{short_hash(protocol)}.json"
    content = scoring | {split: scores.summary, "best_step": checkpoint["step"], "protocol": protocol}
    if engine.processes.writes:
        folder.write(path, content | {"per_episode": scores.episodes})
    return content | {"path": str(path)}

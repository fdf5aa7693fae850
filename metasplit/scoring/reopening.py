"""Brings a stored run back as a method, a model and its weights."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from fnmatch import fnmatchcase
from typing import Any

from metasplit.config.checks import check_weights_fit
from metasplit.config.components import Components, build_components, hardware_of
from metasplit.config.composition import GROUPS, nested
from metasplit.config.settings import Settings
from metasplit.errors import MetasplitError
from metasplit.runs.checkpoint import Checkpoint
from metasplit.runs.folder import RunFolder
from metasplit.runs.own_code import changed_code
from metasplit.runtime.hardware import resolve_device
from metasplit.schema import build, flatten, merge, roles

ADAPTATION_KEYS = ("lam", "inner.lr", "eval.inner_steps", "device", "precision", "compute.*")

logger = logging.getLogger(__name__)


class Reopened:
    """A run's best checkpoint. For an unfinished run that is the best so far, and a warning says so."""

    def __init__(self, folder: RunFolder, overrides: Mapping[str, Any]) -> None:
        self.folder, self.is_finished = folder, folder.is_finished
        self.checkpoint: Checkpoint = folder.load_best("run", unfinished=True)
        trained, record = self.checkpoint.settings, folder.record()
        self.identity: dict[str, Any] = record["identity"]
        asked = self.settings({"device": overrides.get("device", "auto")}, ADAPTATION_KEYS).device
        self.changed_code = changed_code(trained, record, resolve_device(asked if trained.device != "cpu" else "cpu"))
        self.warnings = [
            f"The code of {name} has changed since this run was trained."
            for key, name in (("method.source", trained.method.rule), ("model.source", trained.model._target_))
            if key in self.changed_code
        ]
        if not self.is_finished:
            self.warnings.append(
                f"{folder.path} is unfinished. These are its weights from step {self.checkpoint.step} of "
                f"{trained.steps}."
            )
        for warning in self.warnings:
            logger.warning(warning)

    def settings(self, overrides: Mapping[str, Any], adjustable: Sequence[str]) -> Settings:
        """The run's, with changes to the `adjustable` keys."""
        trained = self.checkpoint.settings
        if trained.encoder.name:  # it may have moved, and its fingerprint tells whether it is the same
            overrides, adjustable = nested(overrides), (*adjustable, "encoder.name")
        for key in flatten(overrides):
            known = key in (*roles(Settings), *GROUPS) or ".args." in key
            if known and not any(fnmatchcase(key, pattern) for pattern in adjustable):
                raise MetasplitError(f"{key} is fixed for this command. Here you can set {', '.join(adjustable)}.")
        # The training shape is pinned, so that the method's split stays valid at any way and shot.
        pinned: dict[str, Any] = {
            "train_way": trained.train_way or trained.way,
            "train_shot": trained.train_shot or trained.shot,
            "device": "auto",
            "compute.kernels": "portable" if trained.compute.kernels == "portable" else "auto",
        }
        if "way" in overrides:
            pinned["eval.val_way"] = None
        settings = build(Settings, merge(merge(asdict(trained), pinned), overrides))
        if trained.encoder.name and settings.encoder.name in (None, "none"):
            raise MetasplitError(f"{self.folder.path} needs its encoder, {trained.encoder.name}. Drop encoder=.")
        return settings

    def build_components(self, settings: Settings) -> Components:
        components = build_components(settings, hardware_of(settings, self.checkpoint.precision), trained=True)
        check_weights_fit(components.model, self.checkpoint.learned.weights, f"run={self.folder.path}")
        components.model.load_fixed_state(self.checkpoint.fixed)
        return components

"""`extend=RUN`: a new run with RUN's settings, which goes on from RUN's last checkpoint."""

from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

from metasplit.config.composition import CHOICES, nested
from metasplit.config.settings import Settings
from metasplit.data.settings import READING_KEYS
from metasplit.errors import MetasplitError
from metasplit.paths import user_path
from metasplit.runs.checkpoint import Resumable
from metasplit.runs.folder import RunFolder
from metasplit.schema import TEST_SCORE, build, flatten, merge, roles

# The fingerprint tells whether these give the same data.
PLACES = ("data.root", "data.lists", "data.look_beside", *(f"data.{key}" for key in READING_KEYS))


def extended_settings(overrides: Mapping[str, Any]) -> Settings:
    """Those of the run `extend`, with the `overrides` that change no weight so far. Others must equal the run's."""
    changes = flatten(nested(overrides))
    folder = RunFolder(user_path("extend", changes["extend"]))
    last = load_last(folder)
    if "steps" not in changes:
        raise MetasplitError(f"extend needs steps=, the number of steps in all. {folder.path} has made {last.step}.")
    if choices := [choice for choice in CHOICES if choice in changes]:
        raise MetasplitError(f"extend takes its settings from {folder.path}. Drop {choices[0]}=.")
    earlier = last.settings
    usual = {
        "out": str(folder.path.resolve().parent if folder.path.name in ("", "..") else folder.path.parent),
        "device": "cpu" if earlier.device == "cpu" else "auto",
        "precision": last.precision if last.precision == "bfloat16" else earlier.precision,
    }
    settings = build(Settings, merge(merge(asdict(earlier), usual), changes))
    free = {key for key, role in roles(Settings).items() if role.affects <= TEST_SCORE} | {"extend", "steps", *PLACES}
    before, now = flatten(asdict(earlier)), flatten(asdict(settings))
    for key in changes.keys() - free:
        if now.get(key) != before.get(key):
            raise MetasplitError(
                f"extend keeps the settings of {folder.path}, which has {key}={before.get(key)}. Drop {key}, or use "
                "init_from to start from its weights with other settings."
            )
    return settings


def load_last(folder: RunFolder) -> Resumable:
    folder.require_run("extend")
    if folder.is_export:
        raise MetasplitError(f"extend={folder.path} is an export, which has no optimiser state. Use init_from.")
    return folder.as_trained(Resumable.load(folder.last))


def continuation(settings: Settings, last: Resumable, lineage: str | None) -> tuple[Resumable, str | None]:
    """The checkpoint to go on from, and how the result differs from a run that was never shorter: None if not at all.

    `lineage` is the same of the earlier run.
    """
    if settings.steps <= last.step:
        raise MetasplitError(
            f"steps counts from the start, and extend={settings.extend} has made {last.step}. Give more than that."
        )
    if settings.outer.schedule == "constant":
        scheduled = last.step % settings.eval.every == 0
        progress = last.progress
        if straight := progress if scheduled or not progress.is_validated else progress.without_closing_validation():
            return replace(last, progress=straight), lineage
    return last, ", then ".join(filter(None, [lineage, f"step {last.step} of {last.settings.steps}"]))

"""What a search adds to Hydra's Optuna sweeper: several seeds in a trial, and its winner as a config."""

import logging
import uuid
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.experimental.callback import Callback
from omegaconf import flag_override

from metasplit.analysis.winners import winner
from metasplit.config.settings import Settings
from metasplit.errors import MetasplitError
from metasplit.files import read_versioned_json, write_json
from metasplit.schema import build

NEVER_TUNED = (
    *("seed", "method", "column", "arm", "data", "data.root", "data.n", "way", "shot"),
    *("eval.seed", "eval.queries", "eval.val_way", "eval.val_episodes", "eval.batch_norm"),
)
TRIAL_FORMAT_VERSION = 1

logger = logging.getLogger(__name__)


def with_seeds_in_each_trial(arguments: Sequence[str]) -> list[str]:
    """Optuna would pick the luckiest seed or the easiest task. Seeds become the list `seeds`; the rest is refused."""
    changed = list(arguments)
    for index, argument in enumerate(arguments):
        key = _key_of(argument)
        if key in NEVER_TUNED and (override := OverridesParser.create().parse_override(argument)).is_sweep_override():
            if key != "seed" or not override.is_discrete_sweep():
                raise MetasplitError(f"A search would tune {argument} as a setting. Run it once for each {key}.")
            changed[index] = f"++seeds=[{','.join(override.sweep_string_iterator())}]"
    return changed


def search_callbacks() -> dict[str, Any]:
    """For Hydra's config. Searches that start in the same second share a folder, so each has a name."""
    return {
        "space": {"_target_": f"{__name__}.GuardSpace"},
        "winner": {"_target_": f"{__name__}.WriteWinner", "trials": f"trials-{uuid.uuid4().hex[:8]}"},
    }


def record_trial(context: Any, settings: Settings, score: float) -> None:
    """In a file, since a launcher's jobs run elsewhere."""
    if _is_a_search(context):
        path = Path(context.sweep.dir, context.callbacks.winner.trials, f"{context.job.num}.json")
        trial = {"number": int(context.job.num), "score": score, "settings": asdict(settings)}
        write_json(path, {"format_version": TRIAL_FORMAT_VERSION, **trial})


class GuardSpace(Callback):
    """Only the composed config tells whether a sweep is a search, since a user's own file may make it one."""

    def on_multirun_start(self, config: Any, **_: Any) -> None:
        if not _is_a_search(config.hydra):
            return
        typed, space = list(config.hydra.overrides.task), config.hydra.sweeper.get("params") or {}
        with flag_override(config.hydra, ["readonly", "struct"], False):
            listed = {key: space.pop(key) for key in list(space) if _key_of(key) in NEVER_TUNED}
            stored = [f"{key}={value}" for key, value in listed.items() if _key_of(key) not in map(_key_of, typed)]
            try:
                config.hydra.overrides.task = with_seeds_in_each_trial(stored + typed)
            except MetasplitError as error:  # Hydra would turn it into a warning, and go on
                raise SystemExit(f"error: {error}") from None


class WriteWinner(Callback):
    def __init__(self, trials: str) -> None:
        self._trials = trials

    def on_multirun_end(self, config: Any, **_: Any) -> None:
        paths = Path(config.hydra.sweep.dir, self._trials).glob("*.json")
        if trials := [read_versioned_json(path, TRIAL_FORMAT_VERSION) for path in paths]:
            best = max(trials, key=lambda trial: (trial["score"], -trial["number"]))
            settings = build(Settings, best["settings"])
            command = winner(settings).write(Path(settings.out).expanduser())
            logger.info(
                "The best of %d trials scored %.4f on validation. To test it:\n%s", len(trials), best["score"], command
            )


def _is_a_search(context: Any) -> bool:
    return not context.sweeper._target_.endswith("BasicSweeper")


def _key_of(argument: str) -> str:
    return argument.partition("=")[0].lstrip("+")

"""Trains one run, or with -m a sweep. Hydra composes the settings from `configs/` and the command line."""

import logging
import os
import shlex
import statistics
import sys
import traceback
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import hydra
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, ListConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from metasplit.api import Run
from metasplit.commands.hydra_arguments import (
    explain,
    lazy_help_allowed,
    quote_paths,
    refuse_what_hydra_trips_on,
    with_implied_choices,
)
from metasplit.commands.output import show_progress_messages
from metasplit.commands.search import record_trial, search_callbacks
from metasplit.commands.sweeps import JobFailed, failure_log, on_free_gpu, one_training_at_a_time, parallel_jobs
from metasplit.config import composition
from metasplit.config.automatic import settings_from
from metasplit.config.composition import CHOICES, CONFIGS, GROUPS, options
from metasplit.config.settings import Settings
from metasplit.errors import MetasplitError, command_failed
from metasplit.files import refuse_inside, write_atomically
from metasplit.paths import user_path
from metasplit.runs.results import KEPT_THE_START, kept_the_start
from metasplit.runtime.processes import is_one_of_several
from metasplit.schema import flatten
from metasplit.scoring.evaluation import format_score, score_lines
from metasplit.training.extension import extended_settings
from metasplit.training.forecast import SHORT_TASKS
from metasplit.training.trainer import run_training

HELP = {"-h", "--help"}

logger = logging.getLogger(__name__)


def main(arguments: Sequence[str]) -> None:
    register()
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Hydra then raises, instead of printing a traceback
    if asks_for_help := bool(HELP & set(arguments)):  # Hydra's own takes seconds to list its groups
        print(_usage())
        arguments = [*(word for word in arguments if word not in HELP), "--cfg", "job"]
    sys.argv = [sys.argv[0], *quote_paths(with_implied_choices(arguments))]
    try:
        refuse_what_hydra_trips_on(sys.argv[1:])
        with lazy_help_allowed():
            hydra.main(str(CONFIGS), "config", version_base="1.3")(job)()
    except JobFailed as error:
        raise MetasplitError(f"Not every job of the sweep succeeded. The causes are in {error}") from None
    except (HydraException, OmegaConfBaseException) as error:
        raise MetasplitError(explain(error)) from None
    except ValueError as error:
        if "No trials are completed" not in str(error):  # Optuna's words
            raise
        raise MetasplitError("Every trial of the search failed, for the causes above.") from None
    if asks_for_help:
        sys.exit(0)


def _usage() -> str:
    groups = {group: options(group) for group in (*GROUPS, "recipe", "experiment", "column", "arm")}
    listed = "".join(f"{group}: {', '.join(names)}\n" for group, names in groups.items())
    return (
        "usage: metasplit train [-m] [key=value ...]\n\nWith -m, a list such as seed=0,1,2 is a sweep.\n"
        f"--hydra-help lists Hydra's flags. These keys choose files of settings:\n\n{listed}\n"
        "Any of the settings can be given as key=value:\n"
    )


def register() -> None:
    composition.register()
    ConfigStore.instance().store("schema", asdict(Settings()) | {"hydra": {"callbacks": search_callbacks()}})
    OmegaConf.register_new_resolver("parallel_jobs", parallel_jobs, replace=True)
    OmegaConf.register_new_resolver("outside", _outside, replace=True)


def job(config: DictConfig) -> float:
    """Returns the validation score for a sweeper to maximise: the accuracy or, without classes, minus the loss."""
    show_progress_messages()  # a launcher's process has not been through `main`
    context = HydraConfig.get()
    if context.mode != RunMode.MULTIRUN:
        return _mean_over_seeds(settings_of(config, context.overrides.task), config)
    command = " ".join(context.overrides.task)
    log = failure_log(Path(str(config.out)), command)
    try:
        settings = settings_of(config, context.overrides.task)
        with one_training_at_a_time(settings), on_free_gpu(settings, context) as settings:
            score = _mean_over_seeds(settings, config)
    except Exception as error:
        cause = str(error) if isinstance(error, MetasplitError) else traceback.format_exc()
        print(f"error: {command}: {cause}", file=sys.stderr)
        write_atomically(log, f"{command}\n{cause}\n".encode(errors="replace"))
        if is_one_of_several():
            command_failed.set()
            sys.exit(1)  # after any other exception, Hydra starts the next job
        raise JobFailed(log.parent) from None
    log.unlink(missing_ok=True)
    record_trial(context, settings, score)
    return score


def settings_of(config: DictConfig, overrides: Sequence[str] = ()) -> Settings:
    """With `extend`, the defaults are the extended run's, and only the `overrides` of the command line count."""
    values: Any = OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
    values.pop("seeds", None)
    settings = settings_from(values)
    if settings.extend is None:
        return settings
    typed = {override.partition("=")[0].lstrip("+~") for override in overrides}
    if "extend" not in typed:  # a config file has it, and then `steps` too
        typed = typed - set(CHOICES) | {"extend", "steps"}
    keys = {f"{key}.name" if key in GROUPS else key for key in typed}
    given = {key: value for key, value in flatten(values).items() if {key, key.partition(".")[0]} & keys}
    return extended_settings(given | dict.fromkeys(typed & set(CHOICES)))


def _mean_over_seeds(settings: Settings, config: DictConfig) -> float:
    """`seeds` is how a search trains several in one trial."""
    seeds = config.get("seeds", [settings.seed])
    if not (isinstance(seeds, list | ListConfig) and seeds):
        raise MetasplitError(f"seeds must be a list such as [0,1,2], not {seeds}.")
    return statistics.fmean(map(_train, [replace(settings, seed=seed) for seed in seeds]))


def _train(settings: Settings) -> float:
    run = Run(run_training(settings))
    results = run.results
    lines = []
    if results["data"] == "glyphs":
        lines.append("This is the starter set (generated glyphs), not a benchmark. For one, set data= and data.root=.")
    if results["data_details"].get("standard") is False:
        lines.append(f"This is not the standard {results['data']}: its classes, images or image size differ.")
    if _is_from_scratch(settings) and 0 < results["tasks"] <= SHORT_TASKS:
        lines.append(f"This run is short: {results['tasks']:,} tasks from scratch. Add steps, or use recipe=fast.")
    if kept_the_start(results):
        lines.append(KEPT_THE_START)
    way = f"{settings.eval.val_way}-way, " if settings.eval.val_way else ""
    lines.append(f"val:  {format_score(results['val'])} ({way}the best checkpoint, step {results['best_step']})")
    if results["test"]:
        lines += score_lines(results, "test")
    lines += [f"run:  {run.path}", f"view: tensorboard --logdir {shlex.quote(str(run.path.parent))}"]
    logger.info("\n".join(lines))
    return -results["val"]["loss"] if results["val"]["accuracy"] is None else results["val"]["accuracy"]


def _is_from_scratch(settings: Settings) -> bool:
    return not (settings.pretrain.epochs or settings.init_from) and settings.model.is_built_in("conv4")


def _outside(out: str, root: str | None) -> str:
    """Hydra writes its record of a sweep before any job can check where."""
    folder = user_path("out", out)
    refuse_inside("out", out, root and user_path("data.root", root))
    return str(folder)

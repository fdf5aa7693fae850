"""`evaluate`: scores stored weights again, perhaps on other tasks or other data, into files of their own."""

import itertools
import logging
from collections.abc import Callable, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from metasplit.config.checks import check_splits, inner_rate_warnings
from metasplit.config.components import encoder_of
from metasplit.config.composition import compose, nested
from metasplit.config.identity import short_hash
from metasplit.config.settings import Settings
from metasplit.data.episodes import ALL, EpisodeSource
from metasplit.data.open_episodes import removed_if_refused
from metasplit.data.settings import READING_KEYS
from metasplit.data.standards import STANDARDS
from metasplit.errors import MetasplitError
from metasplit.files import RUN_FORMAT_VERSION, json_bytes, refuse_inside
from metasplit.outputs import check_output, write_output
from metasplit.runs.checkpoint import EXPORTED_CLASSES
from metasplit.runs.folder import RunFolder, folders_under
from metasplit.runs.leaks import possible_leaks
from metasplit.runs.lineage import beside, seen_by
from metasplit.runs.results import describe_scoring
from metasplit.runtime.processes import Processes, is_one_of_several
from metasplit.schema import flatten, merge, recorded
from metasplit.scoring.evaluation import TRANSDUCTIVE, Scorer
from metasplit.scoring.frozen_features import FrozenFeatures
from metasplit.scoring.new_classes import classes_to_leave_out, left_out_warnings, without
from metasplit.scoring.reopening import ADAPTATION_KEYS, Reopened

EPISODE_KEYS: tuple[str, ...] = (
    *("way", "shot", "eval.*"),
    *("data.name", "data.root", "data.lists", "data.cache", "data.look_beside"),
    *(f"data.{key}" for key in READING_KEYS),  # the fingerprint tells whether they give the same data
)
OTHER_DATA_KEYS = ("data.seed", "data.holdout", "data.noise", "data.first_label", "data.legacy")

Evaluation = dict[str, Any]

logger = logging.getLogger(__name__)


def rescore(
    path: Path,
    split: str,
    overrides: Mapping[str, Any],
    episodes: EpisodeSource | None = None,
    output: Path | None = None,
    show: Callable[[Evaluation], None] = lambda evaluation: None,
) -> Evaluation | list[Evaluation]:
    """A list where `path` is a folder of runs, or `way` or `shot` is a list. One run's failure stops no other."""
    if split not in ("val", "test", ALL):
        raise MetasplitError(f"split must be val, test or all, not {split!r}.")
    if output and (output.suffix.lower() != ".json" or _is_part_of_a_run(output)):
        raise MetasplitError(f"output={output} must name a .json file, and not one that a run consists of.")
    if output:
        check_output(output)
    changes = nested(overrides)
    listed = {key: changes[key] for key in ("way", "shot") if isinstance(changes.get(key), list | tuple | range)}
    variants = [changes | dict(zip(listed, values, strict=True)) for values in itertools.product(*listed.values())]
    if not variants:
        raise MetasplitError("A list of ways or shots is empty. Give at least one.")
    is_one_run = RunFolder(path).is_run
    folders, evaluations, failures = _runs_under(path), [], []
    for folder in folders:
        try:
            evaluations += _evaluate(Reopened(folder, changes), split, variants, episodes, output, show)
        except MetasplitError as error:
            if is_one_run or is_one_of_several():
                raise
            failures.append((folder.path, str(error)))
    is_single = is_one_run and not listed
    if output and evaluations and Processes(torch.device("cpu")).is_rank_zero:
        content = evaluations[0] if is_single else {"evaluations": evaluations}
        write_output(output, json_bytes({"format_version": RUN_FORMAT_VERSION, **content}))
    if failures:
        causes = "".join(f"\n  {run}: {cause}" for run, cause in failures)
        raise MetasplitError(f"{len(failures)} of {len(folders)} runs were not scored:{causes}")
    summaries = [{key: value for key, value in one.items() if not key.startswith("per_episode")} for one in evaluations]
    return summaries[0] if is_single else summaries


def _runs_under(path: Path) -> list[RunFolder]:
    root = RunFolder(path)
    runs = [root] if root.is_run else [RunFolder(folder) for folder, _ in sorted(folders_under(root.path))]
    if root.is_run or not any(run.is_run for run in runs):
        root.require_run("run")
    for run in runs:
        if run.is_run and not (run.is_finished or run.has_weights):
            logger.warning("%s is left out: it is unfinished, and has no checkpoint yet.", run.path)
    if not (scorable := [run for run in runs if run.is_run and (run.is_finished or run.has_weights)]):
        raise MetasplitError(f"No run under {path} has a checkpoint yet. Let them train first.")
    return scorable


def _evaluate(
    run: Reopened,
    split: str,
    variants: list[dict[str, Any]],
    given: EpisodeSource | None,
    output: Path | None,
    show: Callable[[Evaluation], None],
) -> list[Evaluation]:
    names_data = "data.name" in flatten(variants[0])
    all_settings = [_settings(run, changes, names_data) for changes in variants]
    data = all_settings[0].data
    if output:
        refuse_inside("output", output, data.root)
    if given is not None and names_data:
        raise MetasplitError("Give `episodes` or `data`, not both.")
    if given is None and data.is_given:
        raise MetasplitError(
            f"{run.folder.path} was trained on a program's tasks. Score it from Python, with the same `episodes`."
        )
    all_components = [run.build_components(settings) for settings in all_settings]
    seen = seen_by(run.checkpoint, run.folder, data.cache)
    if given is not None and all_settings[0].encoder.name:
        raise MetasplitError(f"{run.folder.path} has an encoder, which cannot take `episodes`. Give `data` instead.")
    encoder = encoder_of(all_settings[0], all_components[0].hardware.device)
    with removed_if_refused(data, given, encoder) as episodes:
        if episodes.array_shape != data.array_shape:
            given_shape, taken = (
                f"arrays of shape {one}" if one else "pictures" for one in (episodes.array_shape, data.array_shape)
            )
            raise MetasplitError(
                f"{run.folder.path} takes {taken}, and this data has {given_shape}. Choose other data."
            )
        is_other = episodes.fingerprint != run.checkpoint.data_fingerprint
        if is_other and not (names_data or run.folder.is_export):  # few have the very copy that it was trained on
            or_other = f", or add data={data.name} to score the run on the classes there that are new to it"
            raise MetasplitError(
                f"The data at {data.root} is not what {run.folder.path} was trained on. Set data.root to that "
                f"data{or_other * (not seen.unrecorded)}."
            )
        seen = beside(seen, episodes, data, run.checkpoint.settings.data.name)
        left_out = classes_to_leave_out(seen, all_settings[0], episodes, [split])
        # Another copy of a benchmark may have only numbers for names, and its pixels may be rounded otherwise.
        is_own_benchmark = data.name in STANDARDS and data.name == run.checkpoint.settings.data.name
        if split == ALL and seen.trained and (is_own_benchmark or (left_out and not is_other)):
            raise MetasplitError("split=all would score the classes that this run was trained on. Set split=test.")
        for settings in all_settings:
            check_splits(settings, without(left_out, settings, episodes), [split])
    episodes = without(left_out, all_settings[0], episodes)
    leaks = possible_leaks(seen, all_settings[0], episodes)
    warnings = [*episodes.leaks(), *filter(None, leaks.values()), *left_out_warnings(left_out)]
    for warning in (warnings := list(dict.fromkeys(warnings))):
        logger.warning(warning)

    evaluations = []
    for components in all_components:
        executor, processes = components.executor(), Processes(components.hardware.device)
        shape, settings = components.settings.support_shape(split), components.settings
        for warning in (of_rate := inner_rate_warnings(settings, components.algorithm, shape[0])):
            logger.warning(warning)
        served = FrozenFeatures(components, episodes).serve(components.meta_model(shape[0]), split)
        with components.running(episodes, executor):
            scorer = Scorer(*served, executor, split, shape, settings.eval, True)
            scores = scorer(run.checkpoint.learned)
            scoring = describe_scoring(components, episodes, executor, split)
        protocol = _protocol(run, components.settings, scoring, is_other)
        path = output or run.folder.evaluations / f"{split}-{short_hash(protocol)}.json"
        evaluation = scoring | {
            "split": split,
            split: scores.summary,
            split + TRANSDUCTIVE: scores.transductive and scores.transductive.summary,
            "best_step": run.checkpoint.step,
            "finished": run.is_finished,
            "trained_on": run.checkpoint.settings.data.name,
            "warnings": run.warnings + warnings + of_rate,
            "possible_leaks": [leak.value for leak in leaks],
            "left_out_classes": left_out,
            "protocol": protocol,
            "per_episode": scores.episodes,
            "per_episode" + TRANSDUCTIVE: scores.transductive and scores.transductive.episodes,
        }
        is_kept = bool(output) or not processes.is_rank_zero or _keep(run.folder, path, evaluation)
        evaluations.append(evaluation | {"run": str(run.folder.path), "path": str(path) if is_kept else None})
        show(evaluations[-1])
    return evaluations


def _keep(folder: RunFolder, path: Path, evaluation: Evaluation) -> bool:
    """A run that cannot be written to, such as a colleague's, still gives its score."""
    if folder.is_shipped:
        return False
    try:
        folder.write(path, evaluation)
    except MetasplitError as error:
        cause = getattr(error.__cause__, "strerror", error)
        logger.warning(
            "Cannot write in %s (%s), so the score is only shown. output=FILE.json keeps it.", folder.path, cause
        )
        return False
    return True


def _settings(run: Reopened, changes: dict[str, Any], names_data: bool) -> Settings:
    """Another data set starts from its own defaults, but in the shape that the network takes."""
    trained, adjustable = run.checkpoint.settings.data, ADAPTATION_KEYS + EPISODE_KEYS
    if not names_data:
        return run.settings(changes, adjustable)
    adjustable += OTHER_DATA_KEYS
    if changes["data"]["name"] != trained.name:
        other = compose({"data": changes["data"]["name"]}).data
        if other.outputs != trained.outputs or "linear" in (other.name, trained.name):
            raise MetasplitError(f"A run on data={trained.name} cannot be scored on data={other.name}. Choose another.")
        defaults = {key: value for key, value in asdict(other).items() if f"data.{key}" in adjustable}
        changes = merge({"data": defaults | {"cache": trained.cache}}, changes)
    return run.settings(changes, adjustable)


def _protocol(run: Reopened, settings: Settings, scoring: dict[str, Any], is_other: bool) -> dict[str, Any]:
    """All that sets this score apart from the run's others. Its hash names the file."""
    protocol = {key: scoring[key] for key in ("way", "shot", "lam", "precision", "tf32")}
    protocol |= {
        "model.source": run.identity.get("model.source"),
        "inner.lr": settings.inner.lr,
        **recorded(settings.eval),
    }
    protocol |= run.changed_code
    if is_other:
        protocol["data.fingerprint"] = scoring["data_fingerprint"]
    if not run.is_finished:
        protocol["unfinished_at"] = run.checkpoint.step
    return protocol


def _is_part_of_a_run(path: Path) -> bool:
    folder = RunFolder(path.parent)
    return folder.is_run and path in (
        folder.results,
        folder.episodes,
        folder.description,
        folder.path / EXPORTED_CLASSES,
    )

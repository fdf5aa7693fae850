"""Finds the runs under a folder, and what went wrong with those that have no result."""

import functools
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from metasplit.analysis.scorings import LEFT_OUT, ScoreKey, Scoring, left_out, score_names, scoring_of
from metasplit.config.behaviour import comparable_identities
from metasplit.errors import MetasplitError
from metasplit.runs.checkpoint import FROM_THE_LAST
from metasplit.runs.folder import RunFolder, folders_under


class Score(NamedTuple):
    """The accuracy in percent or, without classes, the loss."""

    mean: float
    ci95: float | None
    episodes: np.ndarray | None
    """None where only `results.json` was kept."""
    fingerprint: str
    """Of its episodes."""
    leaks: tuple[str, ...]
    """Why the weights may have seen its classes."""


@dataclass(frozen=True)
class FinishedRun:
    path: Path
    results: dict[str, Any]
    scores: dict[ScoreKey, Score]
    """For "val", and any of "test", "test_transductive" and those from `evaluate`."""
    evaluations: dict[Scoring, dict[str, Any]]
    """The record of each score from `evaluate`."""

    @functools.cached_property
    def identity(self) -> dict[str, Any]:
        run = self.results["identity"]
        if lacking := left_out(self.results, "val", "test"):
            run = run | {LEFT_OUT: lacking}
        if "way" in run:  # a model without batch statistics is inductive, whatever was asked for
            return run | {"eval.batch_norm": self.results["batch_norm"]}
        # A linear run records its task size only as the sizes of the split.
        return run | {"data.n": run["n1"] + run["n2"] * (run["method.split"] != "whole")}


class Failure(NamedTuple):
    name: str
    cause: str


def collect(root: Path) -> tuple[list[FinishedRun], list[str]]:
    """The finished runs, and a line for each failed, unfinished or unreadable one."""
    if not root.is_dir():
        raise MetasplitError(f"runs={root} is not a folder. Give the `out` folder of your runs.")
    finished: list[FinishedRun] = []
    problems: list[str] = []
    failed_runs: list[Failure] = []
    failed_jobs: list[Failure] = []
    for folder, files in sorted(folders_under(root, each_run_once=False)):
        name = folder.relative_to(root) if folder != root else root.name
        if "results.json" in files:
            try:
                finished.append(_load(RunFolder(folder), problems))
            except MetasplitError as error:
                problems.append(f"unreadable: {error}")
            except (AttributeError, KeyError, TypeError, ValueError) as error:
                problems.append(f"unreadable: {name} has incomplete or edited results ({error})")
        elif "error.txt" in files:
            failed_runs.append(Failure(str(name), _cause(folder / "error.txt")))
        elif "run.json" in files:
            problems.append(f"unfinished: {name}")
        elif folder.name == "failed":
            logs = [folder / file for file in files if file.endswith(".txt")]
            failed_jobs += [Failure(_lines(log)[0], _cause(log)) for log in logs]
    identities = comparable_identities([run.results for run in finished])
    finished = [
        replace(run, results=run.results | {"identity": one}) for run, one in zip(finished, identities, strict=True)
    ]
    return finished, [*_failure_lines(failed_runs, failed_jobs), *problems]


def _failure_lines(runs: list[Failure], jobs: list[Failure]) -> list[str]:
    """A sweep's job that fails in training leaves both records. The job's is kept, since it has the command."""
    unexplained = Counter(run.cause for run in runs) - Counter(job.cause for job in jobs)
    return [
        *(f"failed: {run.name}: {run.cause}" for run in runs if run.cause in unexplained),
        *(f"failed job: {job.name}: {job.cause}" for job in jobs),
    ]


def _load(folder: RunFolder, problems: list[str]) -> FinishedRun:
    results = folder.read(folder.results)
    names, leaks = ["val", *score_names(results, "test")], tuple(results["possible_leaks"])
    episodes = {}
    if folder.episodes.exists():
        try:
            stored = folder.read(folder.episodes)
            episodes = {name: _scores(results[name], stored[name]) for name in names}
        except MetasplitError as error:
            problems.append(f"unreadable: {error}")
        except (KeyError, TypeError):
            problems.append(f"unreadable: {folder.episodes} lacks the episodes of its scores. {FROM_THE_LAST}")
    scores: dict[ScoreKey, Score] = {name: _score(results[name], episodes.get(name), leaks) for name in names}
    evaluations = {}
    for scoring, score, content in _evaluations(folder.path, results, problems):
        scores[scoring], evaluations[scoring] = score, content
    return FinishedRun(folder.path, results, scores, evaluations)


def _evaluations(
    folder: Path, results: dict[str, Any], problems: list[str]
) -> Iterator[tuple[Scoring, Score, dict[str, Any]]]:
    """Those of the run's final weights. One made while it was unfinished may be of others."""
    for path in sorted((folder / "evaluations").glob("[!.]*.json")):
        try:
            content = RunFolder(folder).read(path)
            split = next(split for split in ("val", "test", "all") if split in content)
            if "unfinished_at" in content["protocol"] or content["best_step"] != results["best_step"]:
                continue
            leaks = tuple(dict.fromkeys(results["possible_leaks"] + content["possible_leaks"]))
            for name in score_names(content, split):
                episodes = _scores(content[name], content["per_episode" + name.removeprefix(split)])
                yield scoring_of(content, name, results), _score(content[name], episodes, leaks), content
        except (MetasplitError, AttributeError, KeyError, TypeError, ValueError, StopIteration):
            problems.append(f"unreadable: {path} is not what `evaluate` writes")


def _score(summary: dict[str, Any], episodes: np.ndarray | None, leaks: tuple[str, ...]) -> Score:
    mean, ci95, unit = ("loss", "loss_ci95", 1) if summary["accuracy"] is None else ("accuracy", "ci95", 100)
    spread = summary[ci95] and unit * summary[ci95]
    return Score(unit * float(summary[mean]), spread, episodes, summary["fingerprint"], leaks)


def _scores(summary: dict[str, Any], episodes: dict[str, list[float]]) -> np.ndarray:
    metric, unit = ("loss", 1) if summary["accuracy"] is None else ("accuracy", 100)
    values = np.array(episodes[metric], dtype=float)
    if len(values) != summary["episodes"] or not np.isclose(values.mean(), summary[metric]):
        raise ValueError("the episodes do not give the score")
    return unit * values


def _lines(path: Path) -> list[str]:
    return path.read_text(encoding="utf-8", errors="replace").strip().splitlines() or [""]


def _cause(path: Path) -> str:
    return _lines(path)[-1].removeprefix(f"{MetasplitError.__name__}: ")

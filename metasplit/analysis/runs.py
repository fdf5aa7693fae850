"""Reads the runs under a folder with all their scores, and says what went wrong with those that have none."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from metasplit.config.behaviour import comparable_identities, stored_probes
from metasplit.errors import MetasplitError
from metasplit.runs.checkpoint import FROM_THE_LAST
from metasplit.runs.folder import RunFolder, folders_under
from metasplit.runs.leaks import Leak

Keys = dict[str, Any]

TRANSDUCTIVE = "test_transductive"
TESTS = "test", TRANSDUCTIVE
# A run records these only if its method reads them.
OPTIONAL = ("lam", "cg.", "cv.", "inner.steps", "inner.lr", "inner.batch", "inner.safeguard", "eval.inner_")
# An evaluation's task has fields of its own, and the rest of these leave its score as it is.
NO_CHANGE = ("way", "shot", "eval.episodes", "eval.val_", "eval.batch_norm", "eval.every", "data.fingerprint")


class Scoring(NamedTuple):
    """How `evaluate` made a score. It is equal for runs that were scored in the same way on the same episodes."""

    data: str
    split: str
    batch_norm: str
    episodes: int
    way: int | None
    shot: int | None
    changes: tuple[tuple[str, Any], ...]
    """The other settings in which it departs from the run's own test."""
    fingerprint: str

    @property
    def protocol(self) -> tuple[str, str, str, int]:
        """Equal for scores that can share a table."""
        return self.data, self.split, self.batch_norm, self.episodes


ScoreKey = str | Scoring
"""One of a run's own scores by its name in `results.json`, or one that `evaluate` added."""


class Score(NamedTuple):
    """The accuracy in percent or, for a regression, the loss."""

    mean: float
    ci95: float | None
    episodes: np.ndarray | None
    """None where only `results.json` was kept."""
    fingerprint: str
    leaks: tuple[str, ...]
    """Why the weights may have seen its classes."""


@dataclass
class FinishedRun:
    path: Path
    results: Keys
    identity: Keys = field(default_factory=dict)
    """The settings, in a form that can be compared with those of the other runs."""
    scores: dict[ScoreKey, Score] = field(default_factory=dict)
    evaluations: dict[Scoring, Keys] = field(default_factory=dict)
    """The records of the scores that `evaluate` added."""


def collect(root: Path) -> tuple[list[FinishedRun], list[str]]:
    """The finished runs, and a line for each failed, unfinished or unreadable one."""
    if not root.is_dir():
        raise MetasplitError(f"runs={root} is not a folder. Give the `out` folder of your runs.")
    finished, problems, failed_runs, failed_jobs = [], list[str](), [], []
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
            failed_runs.append((name, _first_and_last_line(folder / "error.txt")[1]))
        elif "run.json" in files:
            problems.append(f"unfinished: {name}")
        elif folder.name == "failed":
            failed_jobs += [_first_and_last_line(folder / file) for file in files if file.endswith(".txt")]
    _make_comparable(finished)
    for settings in (run.identity for run in finished):
        if "inner.steps" not in settings and settings.get("inner.optimizer") != "ridge":  # it has no inner loop
            settings.pop("inner.optimizer", None)
    # A sweep's job that fails in training leaves both records. The job's is listed, since it has the command.
    unexplained = Counter(cause for _, cause in failed_runs) - Counter(cause for _, cause in failed_jobs)
    failures = [f"failed: {name}: {cause}" for name, cause in failed_runs if cause in unexplained]
    return finished, [*failures, *(f"failed job: {command}: {cause}" for command, cause in failed_jobs), *problems]


def left_out(record: Keys, *splits: str) -> str:
    """How many classes its scores lack, because the weights had seen them."""
    lacking = record.get("left_out_classes") or {}
    counts = " and ".join(f"{len(lacking[split])} {split}" for split in splits if lacking.get(split))
    return counts and f" (without {counts} classes)"


def _make_comparable(runs: list[FinishedRun]) -> None:
    """Earlier releases hashed a user's code in another way. Where each side has one version, the two count as one."""
    earlier, later = ([run for run in runs if bool(stored_probes(run.results)) == side] for side in (False, True))
    for side in (earlier, later):
        for run, identity in zip(side, comparable_identities([run.results for run in side]), strict=True):
            run.identity = identity | run.identity
    for part, target in (("model", "model.name"), ("method", "method.rule")):
        code = f"{part}.source", f"{part}.behaviour"
        for name in {run.identity.get(target) for run in later}:
            old, new = ([run for run in side if run.identity.get(target) == name] for side in (earlier, later))
            if all(len({tuple(map(run.identity.get, code)) for run in side}) == 1 for side in (old, new)):
                recorded = {key for run in new for key in run.identity}
                for run in old:
                    unread = [key for key in run.identity.keys() - recorded if key.startswith(OPTIONAL)]
                    for key in [*code, *(unread if part == "method" and code[0] in recorded else [])]:
                        run.identity.pop(key, None)
                    run.identity |= {key: new[0].identity[key] for key in code if key in recorded}


def _load(folder: RunFolder, problems: list[str]) -> FinishedRun:
    results = folder.read(folder.results)
    names, settings, leaks = ["val", *_score_names(results, "test")], results["identity"], results["possible_leaks"]
    # A model without batch statistics is inductive, whatever was asked for.
    run = FinishedRun(folder.path, results, {"eval.batch_norm": results["batch_norm"]})
    if "shot" not in settings:  # a linear run records its task's size only as those of the split
        run.identity["data.n"] = settings["n1"] + settings["n2"] * (settings["method.split"] != "whole")
    run.scores = {name: _score(results[name], None, leaks) for name in names}
    if folder.episodes.exists():
        try:
            episodes = folder.read(folder.episodes)
            run.scores = {name: _score(results[name], episodes[name] or {}, leaks) for name in names}
        except MetasplitError as error:
            problems.append(f"unreadable: {error}")
        except (KeyError, TypeError):
            problems.append(f"unreadable: {folder.episodes} lacks the episodes of its scores. {FROM_THE_LAST}")
    for scoring, score, record in _evaluations(folder, results, problems):
        run.scores[scoring], run.evaluations[scoring] = score, record
    for name in names[1:]:  # a table of evaluations also shows the run's own task
        own = _scoring(results, name, results)
        alike = [one for one in run.evaluations if one.protocol == own.protocol and not one.changes]
        if alike and all((one.way, one.shot) != (own.way, own.shot) for one in alike):
            run.scores[own] = run.scores[name]
    return run


def _evaluations(folder: RunFolder, results: Keys, problems: list[str]) -> Iterator[tuple[Scoring, Score, Keys]]:
    """Those of the run's final weights. One that was made while it was unfinished may be of others."""
    for path in sorted(folder.evaluations.glob("[!.]*.json")):
        try:
            record = folder.read(path)
            split = next(split for split in ("val", "test", "all") if split in record)
            if "unfinished_at" not in record["protocol"] and record["best_step"] == results["best_step"]:
                # Copies belong to the episodes, and not to the weights.
                leaks = [one for one in results["possible_leaks"] if one != Leak.COPIES] + record["possible_leaks"]
                for name in _score_names(record, split):
                    episodes = record["per_episode" + name.removeprefix(split)]
                    yield _scoring(record, name, results), _score(record[name], episodes, leaks), record
        except (MetasplitError, AttributeError, KeyError, TypeError, ValueError, StopIteration):
            problems.append(f"unreadable: {path} is not what `evaluate` writes")


def _score_names(record: Keys, split: str) -> list[str]:
    """Under transductive batch norm the second score would repeat the first."""
    names = [split, f"{split}_transductive"] if record["batch_norm"] == "inductive" else [split]
    return [name for name in names if record.get(name)]


def _scoring(record: Keys, name: str, results: Keys) -> Scoring:
    split, protocol, data = name.partition("_")[0], record.get("protocol", {}), record["data"]
    if "data.fingerprint" in protocol:
        data += f" (other data {protocol['data.fingerprint'][:6]})"
    own = results["identity"] | {key: results[key] for key in ("precision", "tf32")}
    changed = [(key, value) for key, value in protocol.items() if value != own.get(key, value)]
    changes = tuple((key, value) for key, value in changed if not key.startswith(NO_CHANGE) and key != "eval.test")
    batch_norm, score = record["batch_norm"] if name == split else "transductive", record[name]
    task = score["episodes"], record["way"], record["shot"]
    return Scoring(data + left_out(record, split), split, batch_norm, *task, changes, score["fingerprint"])


def _score(summary: Keys, episodes: Keys | None, leaks: list[str]) -> Score:
    metric, ci95, unit = ("loss", "loss_ci95", 1) if summary["accuracy"] is None else ("accuracy", "ci95", 100)
    mean, values = unit * float(summary[metric]), None if episodes is None else unit * np.array(episodes[metric], float)
    if values is not None and (len(values) != summary["episodes"] or not np.isclose(values.mean(), mean)):
        raise ValueError("the episodes do not give the score")
    return Score(mean, summary[ci95] and unit * summary[ci95], values, summary["fingerprint"], tuple(leaks))


def _first_and_last_line(path: Path) -> tuple[str, str]:
    lines = path.read_text(encoding="utf-8", errors="replace").strip().splitlines() or [""]
    return lines[0], lines[-1].removeprefix(f"{MetasplitError.__name__}: ")

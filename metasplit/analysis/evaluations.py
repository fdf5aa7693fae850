"""The scores that `evaluate` added to the runs of a report."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from metasplit.analysis.grouping import Row, group
from metasplit.analysis.labels import labels, shown
from metasplit.analysis.runs import Evaluation, FinishedRun
from metasplit.intervals import Estimate, estimate

SHOWN_APART = ("way", "shot", "eval.episodes", "eval.val_episodes", "eval.val_way", "eval.batch_norm")
IRRELEVANT = ("eval.every", "eval.test", "data.fingerprint", "model.source")


class FurtherScore(NamedTuple):
    method: str
    data: str
    split: str
    way: int | None
    shot: int | None
    batch_norm: str
    changes: str
    """The other settings in which it departs from the run's own test."""
    episodes: int
    seeds: int
    score: Estimate

    def protocol(self) -> tuple[str, str, str, int]:
        """Equal for scores that can share a table."""
        return self.data, self.split, self.batch_norm, self.episodes


def further_scores(rows: list[Row]) -> Iterator[FurtherScore]:
    """Of the trials that validation chose, so that no trial is picked by one of these scores."""
    for row, method in labels(rows).items():
        found = [(run, one) for run in row.chosen.runs.values() for one in run.evaluations]
        scores = []
        for members in group(found, lambda pair: _key(*pair)):
            by_seed = {run.identity["seed"]: one.scores for run, one in members}
            score = estimate(np.stack(list(by_seed.values())))
            data, split, way, shot, batch_norm, changes, _ = _key(*members[0])
            counts = len(members[0][1].scores), len(by_seed)
            scores.append(FurtherScore(method, data, split, way, shot, batch_norm, changes, *counts, score))
        yield from sorted(scores, key=lambda one: (one.data, one.split, one.way or 0, one.shot or 0, one[5:8]))


def with_own_tests(same: list[FurtherScore], rows: Mapping[str, Row]) -> Iterator[FurtherScore]:
    """Adds each run's own test score where it has the protocol of these, so that a table has all its tasks."""
    yield from same
    for method in dict.fromkeys(one.method for one in same if not one.changes):
        trial = rows[method].chosen
        own, seeds, score = trial.settings, len(trial.seeds("test")), trial.estimate("test")
        task = own["data.name"], "test", own.get("way"), own.get("shot"), own["eval.batch_norm"], ""
        if score and "way" in own:
            test = FurtherScore(method, *task, own["eval.episodes"], seeds, score)
            if test.protocol() == same[0].protocol() and all(one[:7] != test[:7] for one in same):
                yield test


def _key(run: FinishedRun, evaluation: Evaluation) -> tuple[Any, ...]:
    """Equal for seeds that were scored in the same way on the same episodes."""
    content, split = evaluation.content, evaluation.split
    protocol, data = content["protocol"], content["data"]
    if "data.fingerprint" in protocol:
        data += f" (other data, {protocol['data.fingerprint'][:6]})"
    own = run.identity | {key: run.results[key] for key in ("precision", "tf32")}
    changes = [
        f"{key}={shown(value)}"
        for key, value in protocol.items()
        if key not in SHOWN_APART + IRRELEVANT and value != own.get(key, value)  # its method may ignore a key
    ]
    changes += ["edited model"] * (protocol["model.source"] != own.get("model.source"))
    task = content["way"], content["shot"], content["batch_norm"]
    return data, split, *task, " ".join(changes), content[split]["fingerprint"]

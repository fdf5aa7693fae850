"""How a score was made: on which classes and episodes, and under which batch norm."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from metasplit.analysis.tables import shown
from metasplit.config.identity import short_hash

TRANSDUCTIVE = "test_transductive"
TESTS = "test", TRANSDUCTIVE
LEFT_OUT = "left_out_classes"
SHOWN_APART = ("way", "shot", "eval.episodes", "eval.val_episodes", "eval.val_way", "eval.batch_norm")
IRRELEVANT = ("eval.every", "eval.test", "data.fingerprint", "model.source")


class Scoring(NamedTuple):
    """Equal for runs that were scored in the same way on the same episodes."""

    data: str
    split: str
    way: int | None
    shot: int | None
    batch_norm: str
    changes: str
    """The other settings in which it departs from the run's own test."""
    episodes: int
    fingerprint: str

    def protocol(self) -> tuple[str, str, str, int]:
        """Equal for scores that can share a table."""
        return self.data, self.split, self.batch_norm, self.episodes

    def columns(self) -> dict[str, Any]:
        return {key: value for key, value in self._asdict().items() if key != "fingerprint"}


ScoreKey = str | Scoring
"""One of a run's own scores by its name in `results.json`, or one that `evaluate` added."""


def scoring_of(record: Mapping[str, Any], name: str, results: Mapping[str, Any]) -> Scoring:
    """Of the score `name` in an evaluation of the run with these `results`, or in those results themselves."""
    split, protocol, data = name.partition("_")[0], record.get("protocol", {}), record["data"]
    if "data.fingerprint" in protocol:
        data += f" (other data, {protocol['data.fingerprint'][:6]})"
    if lacking := left_out(record, split):
        data += f" ({lacking})"
    task = record["way"], record["shot"], record["batch_norm"] if name == split else "transductive"
    changes = " ".join(_changes(protocol, results) if protocol else [])
    return Scoring(data, split, *task, changes, record[name]["episodes"], record[name]["fingerprint"])


def score_names(record: Mapping[str, Any], split: str) -> list[str]:
    """Under transductive batch norm the second score repeats the first."""
    names = [split, f"{split}_transductive"] if record["batch_norm"] == "inductive" else [split]
    return [name for name in names if record.get(name)]


def left_out(record: Mapping[str, Any], *splits: str) -> str:
    """How many classes its scores lack, and a hash that tells which."""
    lacking = {split: sorted(names) for split in splits if (names := (record.get(LEFT_OUT) or {}).get(split))}
    counts = " and ".join(f"{len(names)} {split}" for split, names in lacking.items())
    return counts and f"without {counts} classes, {short_hash(lacking)[:6]}"


def _changes(protocol: Mapping[str, Any], results: Mapping[str, Any]) -> list[str]:
    where_absent = {"eval.test_queries": 1}
    own = where_absent | results["identity"] | {key: results[key] for key in ("precision", "tf32")}
    changes = [
        f"{key}={shown(value)}"
        for key, value in {**where_absent, **protocol}.items()
        if key not in SHOWN_APART + IRRELEVANT and value != own.get(key, value)  # its method may ignore a key
    ]
    return changes + ["edited model"] * (protocol["model.source"] != own.get("model.source"))

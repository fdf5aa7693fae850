"""Compares probes, and gives one label to those that agree to rounding.

A label is the hash of the first probe that had it. So it is never computed from rounded numbers, which a last bit can
tip: a later probe takes it over by agreeing with that one.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from metasplit.config.identity import short_hash

Probe = dict[str, Any]
"""Figures, each a list of numbers, and text that must be equal. One that could not be run has a "failure"."""
Probes = dict[str, Probe]
"""Of the "model" and the "method"."""

LABELS = {"model": "model.behaviour", "method": "method.behaviour"}
INITIAL_WEIGHTS = ("weights", "scales", "start")
STEEP = "steep."
"""Begins the name of a figure that a probe has only where rounding does not decide it."""
STEEP_TOLERANCE = 1e-2
# Relative to a figure's length. Initial weights are drawn in float32, and their last bits depend on the CPU.
TOLERANCES = {
    "float64": defaultdict(lambda: 1e-5, weights=3e-6, scales=3e-6, start=1e-3, backward=1e-3),
    "float32": defaultdict(lambda: 1e-3, weights=3e-6, scales=3e-6, backward=5e-2),  # rounding can switch a ReLU
}


def agree(first: Probe, second: Probe, at_any_weights: bool = False) -> bool:
    """With `at_any_weights` the initial ones may differ, as they may for a model that has a checkpoint."""

    def same(key: str) -> bool:
        one, other = first[key], second[key]
        if not isinstance(one, list):
            return bool(one == other)
        return are_close(one, other, STEEP_TOLERANCE if key.startswith(STEEP) else TOLERANCES[first["precision"]][key])

    compared = (key for key in first if key in second and not (at_any_weights and key in INITIAL_WEIGHTS))
    try:
        return all(key.startswith(STEEP) for key in first.keys() ^ second.keys()) and all(map(same, compared))
    except (AttributeError, KeyError, TypeError, ValueError):  # an edited record
        return False


def are_close(one: Sequence[float], other: Sequence[float], tolerance: float) -> bool:
    return math.dist(one, other) <= tolerance * math.hypot(*one) + 1e-12


def labels_for(probe: Probe, part: str, records: Iterable[Mapping[str, Any]]) -> list[str]:
    """The labels of the stored `records` whose probe agrees with this one, and then a label of its own."""
    known = (one for one in records if agree(probe, stored_probes(one).get(part, {})))
    labels = [one["identity"].get(LABELS[part]) for one in known]
    return list(dict.fromkeys(filter(None, [*labels, short_hash(probe)])))


def stored_probes(record: Mapping[str, Any]) -> Probes:
    """Empty for a run from before there were probes."""
    probes = record.get("probes")
    return probes if isinstance(probes, dict) else {}


def is_verified(probe: Probe | None) -> bool:
    return isinstance(probe, dict) and "failure" not in probe


def comparable_identities(results: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """The identities of these runs, for comparing them with one another.

    Runs whose probes agree get one label, wherever they were made. A label also changes with settings such as `lam`, so
    it stays only where some runs of that code have equal settings and differ in it.
    """
    identities = [dict(one["identity"]) for one in results]
    for part, key in LABELS.items():
        firsts: list[Mapping[str, Any]] = []
        for one, identity in zip(results, identities, strict=True):
            if key in identity and (probe := stored_probes(one).get(part)):
                identity[key], *others = labels_for(probe, part, firsts)
                firsts += [] if others else [{"identity": dict(identity), "probes": {part: probe}}]
        found: dict[tuple[str, str], set[str | None]] = defaultdict(set)
        for identity in identities:
            found[identity.get(f"{part}.name", ""), short_hash(_what_shapes(part, identity))].add(identity.get(key))
        varying = {name for (name, _), labels in found.items() if len(labels) > 1}
        for identity in identities:
            if identity.get(f"{part}.name", "") not in varying:
                identity.pop(key, None)
    return identities


def _what_shapes(part: str, identity: Mapping[str, Any]) -> dict[str, Any]:
    if part == "model":
        keys = [key for key in identity if key.startswith(("model.", "data.fingerprint"))]
    else:
        keys = [key for key in identity if key not in ("seed", "eval.test")]
    return {key: identity[key] for key in keys if key != LABELS[part]}

"""Compares a user's model and method with those of stored runs, so that a run is reused only by the same code."""

import contextlib
import itertools
import logging
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from metasplit.config.behaviour import LABELS, Probes, agree, is_verified, labels_for, stored_probes
from metasplit.config.components import Components
from metasplit.config.defining_source import file_digest, own_code, source_digest
from metasplit.config.identity import Identity, short_hash
from metasplit.config.probe import probed_parts, probes_of
from metasplit.config.settings import Settings
from metasplit.errors import MetasplitError
from metasplit.runs.folder import RunFolder
from metasplit.runtime.processes import Processes

logger = logging.getLogger(__name__)


def with_behaviour(identity: Identity, components: Components) -> tuple[Identity, Probes]:
    """The identity with a label for each probe: that of a run or a pre-training in `out` which agrees, or a new one."""
    if not probed_parts(components.settings):
        return identity, {}
    processes = Processes(components.hardware.device)
    return processes.gather(_labelled(identity, components) if processes.is_rank_zero else (identity, {}))[0]


def changed_code(settings: Settings, record: Mapping[str, Any], device: torch.device) -> dict[str, str]:
    """For "method.source" and "model.source", where they have changed, a hash of what they are now.

    Other initial weights are no change, since the checkpoint replaces them.
    """
    code, before, changed = own_code(settings), stored_probes(record), {}
    now = probes_of(settings, device) if code and before else {}
    for part, target in code.items():
        source = source_digest(target) if before else file_digest(target)
        is_edited = source is not None and source != record["identity"].get(f"{part}.source", source)
        is_comparable = is_verified(before.get(part)) and is_verified(now.get(part))
        if is_edited or (is_comparable and not agree(before[part], now[part], at_any_weights=True)):
            changed[f"{part}.source"] = short_hash([source, now.get(part)])
    return changed


def _labelled(identity: Identity, components: Components) -> tuple[Identity, Probes]:
    out, probes = Path(components.settings.out).expanduser(), probes_of(components.settings, components.hardware.device)
    for part, probe in probes.items():
        if not is_verified(probe):
            logger.warning(
                "The %s fails on the small task that identifies it (%s), so this run will not be resumed or reused.",
                *(part, probe["failure"]),
            )
    stored = dict(_records(out))
    choices = [
        Identity(identity.entries | {LABELS[part]: label for part, label in zip(probes, labels, strict=True)})
        for labels in itertools.product(*(labels_for(probe, part, stored.values()) for part, probe in probes.items()))
    ]
    # Jobs that began at once on different CPUs have given one behaviour several labels.
    if found := [one for one in choices if RunFolder(out / one.folder_name()).is_run]:
        return found[0], probes
    _explain_new_run(choices[0], stored)
    return choices[0], probes


def _records(out: Path) -> Iterator[tuple[Path, dict[str, Any]]]:
    for path in [*sorted(out.glob("*/run.json")), *sorted(out.glob("pretraining/*/pretraining.json"))]:
        with contextlib.suppress(MetasplitError):  # a damaged neighbour only means training afresh
            if isinstance((record := RunFolder(path.parent).read(path)).get("identity"), dict):
                yield path.parent, record


def _explain_new_run(identity: Identity, stored: Mapping[Path, dict[str, Any]]) -> None:
    for folder, record in stored.items():
        before, now = record["identity"], identity.entries
        differing = {key for key in before | now if before.get(key) != now.get(key)}
        if differing and all(key.endswith((".source", ".behaviour")) for key in differing):
            parts = " and ".join(sorted({key.partition(".")[0] for key in differing}))
            reason = f"had another {parts}" if stored_probes(record) else "has no record of what your code did"
            logger.info("%s has these settings but %s, so this is a new run.", folder, reason)
            return

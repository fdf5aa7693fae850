"""Names a run of a user's code by what the code does, so that it finds only the stored runs that did the same."""

import contextlib
import itertools
import logging
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from metasplit.config.behaviour import LABELS, Probes, is_verified, labels_for, stored_probes
from metasplit.config.identity import Identity
from metasplit.config.probe import probed_parts, probes_of
from metasplit.config.setup import Setup
from metasplit.errors import MetasplitError
from metasplit.runs.folder import RunFolder
from metasplit.runtime.processes import Processes

logger = logging.getLogger(__name__)


def with_behaviour(identity: Identity, setup: Setup) -> tuple[Identity, Probes]:
    """The identity with a label for each probe: that of a run or a pre-training in `out` which agrees, or a new one."""
    if not probed_parts(setup.settings):
        return identity, {}
    processes = Processes(setup.hardware.device)
    return processes.gather(_labelled(identity, setup) if processes.is_rank_zero else (identity, {}))[0]


def _labelled(identity: Identity, setup: Setup) -> tuple[Identity, Probes]:
    out, probes = Path(setup.settings.out).expanduser(), probes_of(setup.settings, setup.hardware.device)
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
        if differing and all(key.endswith((".source", ".reaches", ".behaviour")) for key in differing):
            parts = " and ".join(sorted({key.partition(".")[0] for key in differing}))
            reason = f"had another {parts}" if stored_probes(record) else "has no record of what your code did"
            logger.info("%s has these settings but %s, so this is a new run.", folder, reason)
            return

"""Which run this is, which classes its weights have seen, and what it goes on from."""

import contextlib
import logging
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from metasplit.config.behaviour import LABELS, Probes, is_verified, stored_probes
from metasplit.config.components import Components
from metasplit.config.identity import Identity, before_the_test, identity_of, is_ignored
from metasplit.config.probe import probed_parts
from metasplit.config.settings import Settings
from metasplit.data.episodes import EpisodeSource
from metasplit.errors import MetasplitError
from metasplit.runs.checkpoint import Checkpoint, Resumable
from metasplit.runs.folder import RunFolder
from metasplit.runs.leaks import Leak, possible_leaks
from metasplit.runs.lineage import beside, seen_by, seen_in_training
from metasplit.runs.own_code import changed_code, with_behaviour
from metasplit.runs.seen_classes import Seen
from metasplit.scoring.new_classes import LeftOut, classes_to_leave_out, left_out_warnings
from metasplit.training.extension import continuation, load_last
from metasplit.training.init_from import warn_of_changes, what_applies

# What an extension need not share with its run. `changed_code` compares the code, also of earlier releases.
MAY_DIFFER = r"steps|extended_from|precision|(method|model)\.(source|behaviour)"

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Provenance:
    identity: Identity
    probes: Probes
    seen: Seen
    """By the end of the run."""
    left_out: LeftOut
    leaks: dict[Leak, str | None]
    start: Checkpoint | None
    """Where to begin without a checkpoint of its own: `Resumable` for `extend`, and weights alone for `init_from`."""

    def described(self) -> dict[str, Any]:
        """What `run.json` and `results.json` both record."""
        probes = {"probes": self.probes} if self.probes else {}
        leaks = [leak.value for leak in self.leaks]
        return {"left_out_classes": self.left_out, "possible_leaks": leaks, "identity": self.identity.entries} | probes

    def warnings(self) -> list[str]:
        return [*filter(None, self.leaks.values()), *left_out_warnings(self.left_out)]


def starting_checkpoint(settings: Settings) -> Checkpoint | None:
    """With a record of what it has seen, even if it was stored without one."""
    if (path := settings.init_from if settings.extend is None else settings.extend) is None:
        return None
    folder = RunFolder(path)
    start = folder.load_best("init_from") if settings.extend is None else load_last(folder)
    return replace(start, seen=seen_by(start, folder, settings.data.cache))


def provenance_of(
    components: Components, episodes: EpisodeSource, start: Checkpoint | None, pretrains: bool
) -> Provenance:
    settings = components.settings
    inherited = (
        beside(start.seen, episodes, settings.data, start.settings.data.name) if start and start.seen else Seen()
    )
    seen = inherited | seen_in_training(settings, components.model, episodes, pretrains)
    left_out = classes_to_leave_out(seen, settings, episodes, ["val", "test"] if settings.eval.test else ["val"])
    if isinstance(start, Resumable):
        identity, probes, start = _extension(components, episodes, start, left_out)
    else:
        start = start and what_applies(start, components, episodes.fingerprint)
        init_from = start.fingerprint if start else None
        identity = _identity(components, episodes, init_from, None, left_out)
        if start:
            warn_of_changes(start, RunFolder(str(settings.init_from)), components, identity)
        identity, probes = with_behaviour(identity, components)
    return Provenance(identity, probes, seen, left_out, possible_leaks(seen, settings, episodes), start)


def folder_of(identity: Identity, out: str) -> RunFolder:
    """A run is found by its identity, even if its folder was named in another way."""
    named = RunFolder(Path(out, identity.folder_name()))
    same = (other for other, entries in _neighbours(named, identity) if entries == identity.entries)
    return named if named.is_run else next(same, named)


def furthest_start(provenance: Provenance, folder: RunFolder, precision: str) -> Checkpoint | None:
    """Its own checkpoint, or else that of the furthest run beside it which differs in the test alone."""
    if folder.last.is_file():
        return Resumable.load(folder.last)
    wanted, found = before_the_test(provenance.identity.entries), {}
    for other, entries in _neighbours(folder, provenance.identity):
        with contextlib.suppress(MetasplitError):
            if before_the_test(entries) == wanted:
                found[other.path] = Resumable.load(other.last)
    if not (usable := [path for path in found if found[path].precision == precision]):
        return provenance.start
    furthest = max(usable, key=lambda path: (found[path].step, found[path].progress.is_validated))
    logger.info("Taking the weights of %s, which was trained in the same way.", furthest)
    return found[furthest]


def _neighbours(folder: RunFolder, identity: Identity) -> Iterator[tuple[RunFolder, dict[str, Any]]]:
    """The runs of that method, data set and seed, with their identities. A damaged one only means training afresh."""
    for other in map(RunFolder, sorted(folder.path.parent.glob(identity.folder_pattern()))):
        with contextlib.suppress(MetasplitError):
            yield other, other.read(other.description)["identity"]


def _identity(
    components: Components, episodes: EpisodeSource, init_from: str | None, extended_from: str | None, left_out: LeftOut
) -> Identity:
    entries = identity_of(
        components.settings, components.algorithm, episodes.fingerprint, init_from, extended_from, left_out
    ).entries
    return Identity(entries | ({"eval.copies_left_out": True} if episodes.leaves_out_copies else {}))


def _extension(
    components: Components, episodes: EpisodeSource, last: Resumable, left_out: LeftOut
) -> tuple[Identity, Probes, Resumable]:
    settings, folder = components.settings, RunFolder(str(components.settings.extend))
    record = folder.record()
    earlier, probes = record["identity"], stored_probes(record)
    start, lineage = continuation(settings, last, earlier.get("extended_from"))
    identity = _identity(components, episodes, earlier["init_from"], lineage, left_out)
    before, now = before_the_test(earlier), before_the_test(identity.entries)
    differing = {
        key
        for key in before | now
        if before.get(key) != now.get(key)
        if not (re.fullmatch(MAY_DIFFER, key) or is_ignored(key, settings, components.algorithm))
    }
    if changed := sorted(differing.union(changed_code(settings, record, components.hardware.device))):
        is_safe = "data.fingerprint" not in changed or not (last.seen and last.seen.unrecorded)
        named = ", ".join(dict.fromkeys("choice of classes" if key.startswith("left_out") else key for key in changed))
        raise MetasplitError(
            f"extend={folder.path} was trained with other data or code: its {named} has changed. "
            f"Restore that, or {'use init_from to start from its weights' if is_safe else 'train afresh'}."
        )
    if probes and all(map(is_verified, probes.values())):  # it began with the initial weights that those describe
        return (
            Identity(identity.entries | {key: earlier[key] for key in LABELS.values() if key in earlier}),
            probes,
            start,
        )
    if probed_parts(settings):  # nothing shows that today's code would reach this checkpoint, so it names the run
        identity = Identity(identity.entries | {"extended_from": f"step {last.step} with weights {last.fingerprint}"})
    return *with_behaviour(identity, components), start

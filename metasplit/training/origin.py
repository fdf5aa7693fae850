"""Where a run belongs, and what it goes on from: its own checkpoint, another run's, other weights, or nothing."""

import contextlib
import logging
import re
from dataclasses import dataclass, replace
from typing import Any

from metasplit.config.behaviour import LABELS, Probes, is_verified, stored_probes
from metasplit.config.changed_code import changed_code
from metasplit.config.identity import Identity, before_the_test, identity_of
from metasplit.config.probe import probed_parts
from metasplit.config.setup import Setup
from metasplit.data.episodes import EpisodeSource
from metasplit.errors import MetasplitError
from metasplit.runs.checkpoint import Checkpoint, Resumable
from metasplit.runs.folder import RunFolder
from metasplit.runs.lineage import beside, leak_warnings, seen_by, seen_in_training
from metasplit.runs.seen_classes import Seen
from metasplit.scoring.new_classes import LeftOut, classes_to_leave_out, left_out_warnings
from metasplit.training.extension import continuation, load_last
from metasplit.training.init_from import load_start, warn_of_changes, what_applies
from metasplit.training.same_behaviour import with_behaviour

# What an extension need not share with its run. `changed_code` compares the code, also of earlier releases.
MAY_DIFFER = r"steps|extended_from|precision|(method|model)\.(source|reaches|behaviour)"

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Origin:
    identity: Identity
    probes: Probes
    seen: Seen
    """By the end of the run."""
    left_out: LeftOut
    warnings: list[str]
    start: Checkpoint | None
    """Where to begin without a checkpoint of its own: `Resumable` for `extend`, and weights alone for `init_from`."""

    def described(self) -> dict[str, Any]:
        """What `run.json` and `results.json` both record."""
        probes = {"probes": self.probes} if self.probes else {}
        return {"left_out_classes": self.left_out, "identity": self.identity.entries} | probes


def starting_checkpoint(setup: Setup) -> Checkpoint | None:
    """With a record of what it has seen, even if it was stored without one."""
    settings = setup.settings
    if (path := settings.init_from if settings.extend is None else settings.extend) is None:
        return None
    folder = RunFolder(path)
    start = load_start(setup, folder) if settings.extend is None else load_last(folder)
    return replace(start, seen=seen_by(start, folder, settings.data.cache))


def origin_of(setup: Setup, episodes: EpisodeSource, start: Checkpoint | None, pretrains: bool) -> Origin:
    settings = setup.settings
    inherited = (
        beside(start.seen, episodes, settings.data, start.settings.data.name) if start and start.seen else Seen()
    )
    seen = inherited | seen_in_training(settings, episodes, pretrains)
    left_out = classes_to_leave_out(seen, settings, episodes, ["val", "test"] if settings.eval.test else ["val"])
    if isinstance(start, Resumable):
        identity, probes, start = _extension(setup, episodes, start, left_out)
    else:
        start = start and what_applies(start, setup, episodes.fingerprint)
        init_from = start.fingerprint if start else None
        identity = _identity(setup, episodes, init_from, None, left_out)
        if start:
            warn_of_changes(start, RunFolder(str(settings.init_from)), setup, identity)
        identity, probes = with_behaviour(identity, setup)
    warnings = leak_warnings(seen, setup, episodes.fingerprint) + left_out_warnings(left_out)
    return Origin(identity, probes, seen, left_out, warnings, start)


def find_twin(identity: Identity, folder: RunFolder, precision: str) -> tuple[RunFolder, Resumable] | None:
    """The furthest run beside `folder` that differs from it in the test alone."""
    wanted, twins = before_the_test(identity.entries), []
    at_any_way = re.sub(r"_\d+w(?=\d+s_)", "_*w", identity.folder_prefix()) + "*"
    for path in sorted(folder.path.parent.glob(at_any_way)):
        other = RunFolder(path)
        with contextlib.suppress(MetasplitError, KeyError):  # a damaged neighbour only means training afresh
            if before_the_test(other.record()["identity"]) == wanted:
                twins.append((other, Resumable.load(other.last)))
    usable = [(other, last) for other, last in twins if last.precision == precision]
    return max(usable, key=lambda twin: (twin[1].step, twin[1].progress.is_validated), default=None)


def _identity(
    setup: Setup, episodes: EpisodeSource, init_from: str | None, extended_from: str | None, left_out: LeftOut
) -> Identity:
    entries = identity_of(setup.settings, setup.plan, episodes.fingerprint, init_from, extended_from, left_out).entries
    return Identity(entries | ({"eval.copies_left_out": True} if episodes.leaves_out_copies else {}))


def _extension(
    setup: Setup, episodes: EpisodeSource, last: Resumable, left_out: LeftOut
) -> tuple[Identity, Probes, Resumable]:
    settings, folder = setup.settings, RunFolder(str(setup.settings.extend))
    record = folder.record()
    earlier, probes = record["identity"], stored_probes(record)
    start, lineage = continuation(settings, last, earlier.get("extended_from"))
    identity = _identity(setup, episodes, earlier["init_from"], lineage, left_out)
    before, now = before_the_test(earlier), before_the_test(identity.entries)
    differing = {key for key in before | now if before.get(key) != now.get(key) and not re.fullmatch(MAY_DIFFER, key)}
    if changed := sorted(differing.union(changed_code(settings, record, setup.hardware.device))):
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
    return *with_behaviour(identity, setup), start

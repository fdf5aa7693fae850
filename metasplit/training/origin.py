"""Where a run belongs, and what it goes on from: its own checkpoint, another run's, other weights, or nothing."""

import contextlib
import logging
import re
from dataclasses import dataclass, field
from pathlib import Path

from metasplit.config.identity import Identity, before_the_test, identity_of
from metasplit.config.setup import Setup
from metasplit.errors import MetasplitError
from metasplit.runs.checkpoint import Checkpoint, Resumable
from metasplit.runs.folder import RunFolder
from metasplit.runs.lineage import OTHER_DATA, inherited_warnings
from metasplit.training.extension import continuation, load_last
from metasplit.training.init_from import load_start, warn_of_changes, what_applies

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Origin:
    identity: Identity
    start: Checkpoint | None = None
    """Where to begin without a checkpoint of its own: `Resumable` for `extend`, and weights alone for `init_from`."""
    warnings: list[str] = field(default_factory=list)


def starting_checkpoint(setup: Setup) -> Checkpoint | None:
    settings = setup.settings
    if settings.extend is not None:
        return load_last(RunFolder(settings.extend))
    return None if settings.init_from is None else load_start(setup, RunFolder(settings.init_from))


def origin_of(setup: Setup, data_fingerprint: str, start: Checkpoint | None) -> Origin:
    if isinstance(start, Resumable):
        return _extension(setup, data_fingerprint, start)
    settings = setup.settings
    if start is None:
        return Origin(identity_of(settings, setup.plan, data_fingerprint, None))
    start, folder = what_applies(start, setup, data_fingerprint), RunFolder(str(settings.init_from))
    identity = identity_of(settings, setup.plan, data_fingerprint, start.fingerprint)
    warn_of_changes(start, folder, setup, identity)
    is_other = start.data_fingerprint != data_fingerprint
    return Origin(identity, start, inherited_warnings(folder) + [OTHER_DATA] * is_other)


def find_folder(identity: Identity, out: str) -> RunFolder:
    folder, older = (RunFolder(Path(out, one.folder_name())) for one in (identity, identity.in_first_release()))
    if not folder.is_run and older.description.is_file() and "warnings" not in older.read(older.description):
        logger.warning(
            "%s is from the first release, which did not record the modules and values that your code uses. "
            "If those have changed since, move that folder away.",
            older.path,
        )
        return older
    return folder


def refuse_unverified(identity: Identity, folder: RunFolder) -> None:
    if identity.unreadable:
        raise MetasplitError(
            f"{folder.path} may have been trained with other code: yours uses {', '.join(identity.unreadable)}, whose "
            "content cannot be read. Define the code in a file, or choose another `out` and train afresh."
        )


def find_twin(identity: Identity, folder: RunFolder, precision: str) -> tuple[RunFolder, Resumable] | None:
    """The furthest run beside `folder` that differs from it in the test alone."""
    wanted, twins = before_the_test(identity.entries), []
    at_any_way = re.sub(r"_\d+w(?=\d+s_)", "_*w", identity.folder_prefix()) + "*"
    for path in [] if identity.unreadable else sorted(folder.path.parent.glob(at_any_way)):
        other = RunFolder(path)
        with contextlib.suppress(MetasplitError, KeyError):  # a damaged neighbour only means training afresh
            if before_the_test(other.record()["identity"]) == wanted:
                twins.append((other, Resumable.load(other.last)))
    usable = [(other, last) for other, last in twins if last.precision == precision]
    return max(usable, key=lambda twin: (twin[1].step, twin[1].progress.is_validated), default=None)


def _extension(setup: Setup, data_fingerprint: str, last: Resumable) -> Origin:
    settings, folder = setup.settings, RunFolder(str(setup.settings.extend))
    earlier = folder.record()["identity"]
    start, lineage = continuation(settings, last, earlier.get("extended_from"))
    identity = identity_of(settings, setup.plan, data_fingerprint, earlier["init_from"], lineage)
    refuse_unverified(identity, folder)
    comparable = identity if "method.reaches" in earlier or "model.reaches" in earlier else identity.in_first_release()
    before, now = before_the_test(earlier), before_the_test(comparable.entries)
    differing = {key for key in before | now if before.get(key) != now.get(key)}
    if changed := sorted(differing - {"steps", "extended_from", "precision"}):
        raise MetasplitError(
            f"extend={folder.path} was trained with other data or code: its {', '.join(changed)} has changed. "
            "Restore that, or use init_from to start from its weights."
        )
    return Origin(identity, start, inherited_warnings(folder))

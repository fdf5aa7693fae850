"""Writing to a place that the user names, without losing what is there.

A file is replaced or removed only if a record shows that we wrote exactly its content. Any other is first renamed,
to NAME.backup1.SUFFIX. So a record that is missing or damaged costs a backup, and never a file.
"""

import contextlib
import hashlib
import itertools
import json
import logging
import os
from collections.abc import Mapping
from pathlib import Path, PurePosixPath

from metasplit.errors import MetasplitError
from metasplit.files import unwritable, write_atomically, write_json

RECORD, RECORD_FORMAT_VERSION = ".written.json", 2

logger = logging.getLogger(__name__)


def write_output(path: Path, content: bytes) -> None:
    """One file. Its record is in the user's state folder, since the file may lie beside their data, or travel."""
    check_output(path)
    record = _record_of(path)
    _replace(path, content, _read(record).get(path.name) if record else None)
    if record:
        with contextlib.suppress(MetasplitError):  # a home folder may be read-only
            _save(record, {path.name: _digest(content)})


def write_output_folder(folder: Path, files: Mapping[str, bytes]) -> None:
    """Files that belong together, by their relative paths. Their record is in the folder, and moves with it.

    What an earlier call wrote and this one does not would pass for current, so it goes.
    """
    for name in files:
        check_output(folder / name)
    written = _read(folder / RECORD)
    try:
        for name, content in files.items():
            _replace(folder / name, content, written.get(name))
            written[name] = _digest(content)
        for name in sorted(written.keys() - files.keys()):
            _remove(folder / name, written.get(name))
            written.pop(name, None)
    except BaseException:
        with contextlib.suppress(MetasplitError):
            _save(folder / RECORD, written)
        raise
    _save(folder / RECORD, written)


def check_output(path: Path) -> None:
    """For a command to call before long work."""
    if os.path.exists(path) and not os.path.isfile(path):
        raise MetasplitError(f"Cannot write {path}: it is a folder or a device. Move it, or choose another output.")


def _replace(path: Path, content: bytes, recorded: str | None) -> None:
    found = _digest_of(path)
    if found == _digest(content):
        return
    backup = _back_up(path) if os.path.lexists(path) and not _is_ours(path, found, recorded) else None
    try:
        write_atomically(path, content)
    except BaseException:
        if backup and not os.path.lexists(path):
            backup.rename(path)
        raise
    if backup:
        _announce(path, backup, recorded)


def _remove(path: Path, recorded: str | None) -> None:
    if _is_ours(path, _digest_of(path), recorded):
        try:
            path.unlink()
        except OSError as error:
            raise unwritable(path, error) from error
    elif os.path.isfile(path):
        _announce(path, _back_up(path), recorded)


def _is_ours(path: Path, found: str | None, recorded: str | None) -> bool:
    return found is not None and found == recorded and not path.is_symlink()


def _back_up(path: Path) -> Path:
    names = (path.with_name(f"{path.stem}.backup{number}{path.suffix}") for number in itertools.count(1))
    try:
        return path.rename(next(name for name in names if not os.path.lexists(name)))
    except OSError as error:
        raise unwritable(path, error) from error


def _announce(path: Path, backup: Path, recorded: str | None) -> None:
    reason = "has changed since metasplit wrote it" if recorded else "is not on record as written by metasplit"
    logger.warning("%s %s, so it is kept as %s.", path, reason, backup.name)


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _digest_of(path: Path) -> str | None:
    with contextlib.suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return hashlib.file_digest(file, "sha256").hexdigest()
    return None


def _record_of(path: Path) -> Path | None:
    """None for a user without a home folder."""
    state = Path(os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state"))
    name = _digest(os.fsencode(os.path.join(os.path.realpath(path.parent), path.name)))
    return state / "metasplit" / "outputs" / f"{name[:32]}.json" if state.is_absolute() else None


def _read(record: Path) -> dict[str, str | None]:
    """The digests by name. Version 1 has only the names."""
    try:
        files = json.loads(record.read_bytes())["files"]
        digests = files if isinstance(files, dict) else dict.fromkeys(files)
        return {name: digest for name, digest in digests.items() if _stays_inside(PurePosixPath(name))}
    except (OSError, ValueError, KeyError, TypeError, RecursionError):
        return {}


def _stays_inside(name: PurePosixPath) -> bool:
    return not name.is_absolute() and ".." not in name.parts


def _save(record: Path, digests: Mapping[str, str | None]) -> None:
    write_json(record, {"format_version": RECORD_FORMAT_VERSION, "files": digests})

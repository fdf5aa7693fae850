"""One job at a time in a folder, without waiting for ever on a job that is gone."""

import contextlib
import itertools
import logging
import os
import platform
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock, Timeout

from metasplit.errors import MetasplitError
from metasplit.files import unwritable

BEAT, PATIENCE = 5.0, 60.0  # seconds

logger = logging.getLogger(__name__)


@contextlib.contextmanager
def locked(path: Path) -> Iterator[None]:
    """Waits for any other process that holds `path`, as long as that shows signs of life.

    On a local disk a lock ends with its process. A network disk may keep the lock of a machine that has crashed.
    """
    lock, pulse = FileLock(path), path.with_name(f"{path.name}.alive")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        if not _acquired(lock, 0):
            logger.info("Waiting for another job that holds %s", path)
            _wait(lock, path, pulse)
    except NotImplementedError as error:
        raise MetasplitError(f"The disk of {path.parent} has no file locks. Choose a folder on another.") from error
    except OSError as error:
        raise unwritable(path.parent, error) from error
    try:
        with _beating(pulse):
            yield
    finally:
        lock.release()


def _acquired(lock: FileLock, seconds: float) -> bool:
    try:
        lock.acquire(timeout=seconds)
    except Timeout:
        return False
    return True


def _wait(lock: FileLock, path: Path, pulse: Path) -> None:
    """Never takes the lock over: a suspended job may wake and write. Only this machine's clock is trusted."""
    last, since = "", time.monotonic()
    while not _acquired(lock, BEAT):
        with contextlib.suppress(OSError):
            if (text := pulse.read_text(encoding="utf-8", errors="replace")) and text != last:
                last, since = text, time.monotonic()
        if time.monotonic() - since > PATIENCE:
            holder = last.partition("\n")[0][:100] or "a job"
            raise MetasplitError(
                f"{path} is held by {holder}, which has shown no sign of life for {PATIENCE:.0f} s. If that job is "
                "suspended, resume or end it. If it is gone, delete the file and try again."
            )


@contextlib.contextmanager
def _beating(pulse: Path) -> Iterator[None]:
    done = threading.Event()

    def beat() -> None:
        for count in itertools.count():
            with contextlib.suppress(OSError):  # a full disk is the job's to report
                pulse.write_text(f"process {os.getpid()} on {platform.node()}\n{count}\n", encoding="utf-8")
            if done.wait(BEAT):
                return

    thread = threading.Thread(target=beat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
        with contextlib.suppress(OSError):
            pulse.unlink()

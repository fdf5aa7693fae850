"""One job at a time in a folder."""

import contextlib
import logging
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock, Timeout

from metasplit.errors import MetasplitError
from metasplit.files import unwritable

logger = logging.getLogger(__name__)


@contextlib.contextmanager
def locked(path: Path) -> Iterator[None]:
    """Waits for any other process that holds `path`. On a local disk a lock ends with its process."""
    lock = FileLock(path)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire(timeout=0)
        except Timeout:
            logger.info("Waiting for another job that holds %s. If its machine has crashed, delete that file.", path)
            lock.acquire()
    except NotImplementedError as error:
        raise MetasplitError(f"The disk of {path.parent} has no file locks. Choose a folder on another.") from error
    except OSError as error:
        raise unwritable(path.parent, error) from error
    try:
        yield
    finally:
        lock.release()

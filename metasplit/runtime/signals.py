"""Holds back a request to stop until the run has saved, unless Ctrl-C comes twice."""

import contextlib
import ctypes
import logging
import math
import signal
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

# Slurm and submitit announce a pre-emption with one of the last two.
SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1", "SIGUSR2") if hasattr(signal, name)]
ECHO = 0.1  # seconds in which a launcher may pass on the Ctrl-C that the terminal has already sent
T = TypeVar("T")

logger = logging.getLogger(__name__)


class Terminated(SystemExit):
    """Like KeyboardInterrupt, for a signal that had no handler."""

    def __init__(self, number: int) -> None:
        super().__init__(128 + number)


class DeferredSignals:
    def __init__(self) -> None:
        self.pending: list[int] = []
        self._earlier: dict[int, Any] = {}
        self._interrupted_at = math.inf

    def __enter__(self) -> "DeferredSignals":
        if threading.current_thread() is threading.main_thread():
            self._earlier = {number: signal.signal(number, self._hold) for number in SIGNALS}
        return self

    def __exit__(self, error_type: Any, *details: Any) -> None:
        for number, handler in self._earlier.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
        if error_type is None and self.pending:
            self.deliver()

    def deliver(self) -> None:
        """Passes the signals to the handlers that they had before. Returns only if those chose to go on."""
        # With nothing pending here, it was another process of the same run that was told to stop.
        numbers, self.pending = self.pending or [signal.SIGTERM], []
        for number in numbers:
            handler = self._earlier.get(number)
            if callable(handler):
                handler(number, None)
            elif number == signal.SIGINT:
                raise KeyboardInterrupt
            else:
                raise Terminated(number)

    def _hold(self, number: int, frame: Any) -> None:
        if number == signal.SIGINT and number in self.pending:
            if time.monotonic() - self._interrupted_at > ECHO:
                _say("Stopping at once. The same command continues from the last checkpoint.")
                raise KeyboardInterrupt
            return
        self.pending.append(number)
        if number == signal.SIGINT:
            self._interrupted_at = time.monotonic()
            _say("Saving after this step. Press Ctrl-C again to stop at once.")


@contextlib.contextmanager
def interruptible(function: Callable[..., T]) -> Iterator[Callable[..., T]]:
    """`function` for other threads, where Ctrl-C does not reach. Calls still running at the end are interrupted."""
    running: set[int] = set()
    lock, over = threading.Lock(), threading.Event()

    def watched(*arguments: Any) -> T:
        try:
            with lock:
                if over.is_set():
                    raise KeyboardInterrupt
                running.add(threading.get_ident())
            return function(*arguments)
        finally:
            with lock:
                running.discard(threading.get_ident())

    try:
        yield watched
    finally:
        with lock:
            over.set()
            for thread in running:
                ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), ctypes.py_object(KeyboardInterrupt))


def _say(message: str) -> None:
    with contextlib.suppress(RuntimeError):  # the signal came in the middle of another write
        logger.info(message)

"""Holds back a request to stop until the run has saved."""

import signal
import threading
from typing import Any

# Slurm and submitit announce a pre-emption with one of the last two.
SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1", "SIGUSR2") if hasattr(signal, name)]


class Terminated(SystemExit):
    """Like KeyboardInterrupt, for a signal that had no handler."""

    def __init__(self, number: int) -> None:
        super().__init__(128 + number)


class DeferredSignals:
    def __init__(self) -> None:
        self.pending: list[int] = []
        self._earlier: dict[int, Any] = {}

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
        self.pending.append(number)

"""Messages on the terminal."""

import io
import logging
import os
import sys
from typing import Any, TextIO

from tqdm import tqdm

from metasplit.runtime.processes import is_first_process


class _AboveProgressBars(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        warning = record.levelno >= logging.WARNING
        tqdm.write("warning: " * warning + record.getMessage(), file=sys.stderr if warning else sys.stdout)
        sys.stdout.flush()


class _Lasting:
    """A standard stream that writes UTF-8 whatever the locale, and outlives its reader, as under `| head`."""

    def __init__(self, stream: TextIO | None) -> None:
        self._stream = stream or io.StringIO()  # None if it was closed from the start
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="surrogateescape")  # a file's name keeps its bytes

    def write(self, text: str) -> int:
        try:
            self._stream.write(text)
        except UnicodeEncodeError:
            self.write(text.encode(errors="backslashreplace").decode())
        except BrokenPipeError:
            self._discard()
        return len(text)

    def flush(self) -> None:
        try:
            self._stream.flush()
        except BrokenPipeError:
            self._discard()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def _discard(self) -> None:
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), self._stream.fileno())


def show_progress_messages() -> None:
    for name in ("stdout", "stderr"):
        if not isinstance(stream := getattr(sys, name), _Lasting):
            setattr(sys, name, _Lasting(stream))
    logger = logging.getLogger("metasplit")
    logger.handlers, logger.propagate = [_AboveProgressBars()], False
    logger.setLevel(logging.INFO if is_first_process() else logging.ERROR)  # one voice under torchrun

"""Messages on the terminal."""

import logging
import os
import sys

from tqdm import tqdm


class _AboveProgressBars(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        warning = record.levelno >= logging.WARNING
        tqdm.write("warning: " * warning + record.getMessage(), file=sys.stderr if warning else sys.stdout)
        sys.stdout.flush()


def show_progress_messages() -> None:
    logger = logging.getLogger("metasplit")
    logger.handlers, logger.propagate = [_AboveProgressBars()], False
    logger.setLevel(logging.INFO if os.environ.get("RANK", "0") == "0" else logging.ERROR)  # one voice under torchrun

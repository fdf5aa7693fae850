"""The readers' warnings, which are shown at once and also kept with the store, for every run that uses it."""

import contextlib
import logging
import os
import re
from collections.abc import Iterator
from contextvars import ContextVar
from pathlib import Path

_kept: ContextVar[list[tuple[str, tuple[object, ...]]] | None] = ContextVar("remarks", default=None)

logger = logging.getLogger(__name__)


def remark(message: str, *arguments: object) -> None:
    """As `logger.warning`. Give each path as an argument of its own."""
    logger.warning(message, *arguments)
    if (kept := _kept.get()) is not None:
        kept.append((message, arguments))


@contextlib.contextmanager
def keeping_remarks(root: Path | None, lists: str | None) -> Iterator[list[str]]:
    """When the block ends, the list has its remarks, without the paths of this machine."""
    kept: list[tuple[str, tuple[object, ...]]] = []
    texts: list[str] = []
    token = _kept.set(kept)
    try:
        yield texts
    finally:
        _kept.reset(token)

    def portable(argument: object) -> object:
        if not isinstance(argument, str | Path):
            return argument
        text = without_places(str(argument), root, lists)
        return os.path.basename(text) if os.path.isabs(text) else text

    texts += dict.fromkeys(message % tuple(map(portable, arguments)) for message, arguments in kept)


def without_places(text: str, root: Path | None, lists: str | None) -> str:
    """With paths that start at `data.root` or `data.lists`, since an export takes the text to other people."""
    places = {}
    if lists:
        places = {lists: "data.lists"} if os.path.isdir(lists) else {os.path.dirname(lists): "data.lists/.."}
    if root:
        places[str(root)] = "data.root"
    for place in sorted(places, key=len, reverse=True):
        text = re.sub(rf"(?<!\S){re.escape(place)}(?=[/\\,]|$)", places[place], text)
    return text.replace("data.lists/../", "")

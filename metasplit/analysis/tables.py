"""A table of text, for the terminal, Markdown and a notebook."""

import html
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tabulate import tabulate


@dataclass(frozen=True)
class Table:
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]

    def text(self) -> str:
        return f"{self.title}\n{self._in('simple')}"

    def markdown(self) -> str:
        return f"**{markdown_text(self.title)}**\n\n{self._in('github', markdown_text)}"

    def html(self) -> str:
        return f"<p><b>{html.escape(self.title)}</b></p>\n{self._in('html')}"

    def _in(self, style: str, escape: Callable[[str], str] = str) -> str:
        """The cells are formatted already, so `tabulate` must not read them as numbers."""
        header, *rows = ([escape(cell) for cell in line] for line in (self.header, *self.rows))
        return tabulate(rows, header, style, disable_numparse=True)


def shown(value: Any) -> str:
    return "null" if value is None else f"{value:g}" if isinstance(value, float) else str(value)


def markdown_text(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&])", r"\\\1", " ".join(text.split()))

"""A table of text, for the terminal, Markdown, a notebook and LaTeX."""

import functools
import html
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from pylatexenc import latexencode
from tabulate import tabulate

# What fits on a page of the article class.
MOST_COLUMNS, MOST_LINES, LINE_CHARACTERS, NAME_CHARACTERS, FLOATS_AT_ONCE = 3, 32, 76, 16, 8
LATIN_GREEK_AND_SIGNS = re.compile("[ -~¡-žΑ-ω–—‘’“”†‡→−∞≤≥]")
NEEDS_A_PACKAGE = re.compile(r"\\(k|dh|dj|th|ng|guillemot\w+|fontencoding|nument)\b", re.I)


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

    def latex(self, label: str = "") -> Iterator[str]:
        """As many floats as it takes. Each repeats the header and the names of its rows."""
        caption = rf"\caption{{{latex_text(self.title)}}}" + rf"\label{{tab:{label}}}" * bool(label)
        for left in range(1, len(self.header), MOST_COLUMNS):
            header, *rows = ([line[0], *line[left : left + MOST_COLUMNS]] for line in (self.header, *self.rows))
            ends = itertools.accumulate(1 + len(row[0]) // NAME_CHARACTERS for row in rows)  # if the names wrap
            for _, page in itertools.groupby(zip(ends, rows, strict=True), lambda one: one[0] // MOST_LINES):
                tabular = Table("", header, [row for _, row in page])._in("latex_raw", latex_text)
                if sum(max(map(len, column)) + 3 for column in zip(header, *rows, strict=True)) > LINE_CHARACTERS:
                    figures = len(header) - 1
                    widths = [0.96 - 0.22 * figures, *[0.185] * figures]
                    wrapped = "".join(rf"p{{{width:.3f}\linewidth}}" for width in widths)
                    tabular = tabular.replace("{" + "l" * len(header) + "}", f"{{{wrapped}}}", 1)
                start = r"\begin{table}[htbp]\centering\footnotesize\sloppy"
                yield "\n".join([start, caption + r"\smallskip", tabular, r"\end{table}"])
                caption = r"\caption{Continued.}"

    def _in(self, style: str, escape: Callable[[str], str] = str) -> str:
        """The cells are formatted already, so `tabulate` must not read them as numbers."""
        header, *rows = ([escape(cell) for cell in line] for line in (self.header, *self.rows))
        return tabulate(rows, header, style, disable_numparse=True)


def markdown_text(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&])", r"\\\1", " ".join(text.split()))


def latex_text(text: str) -> str:
    """It needs no package. A character that plain LaTeX lacks becomes its code, so that names stay distinct."""
    encode = _encoder().unicode_to_latex
    words = re.sub(r"(?<!\S)-(?=[\d ])", "−", text).split()
    parts = (re.findall(".{1,2}", word) if len(encode(word)) > 2 * NAME_CHARACTERS else [word] for word in words)
    return " ".join(r"\allowbreak{}".join(map(encode, own)) for own in parts)


def latex_document(tables: Iterable[Table], notes: Sequence[str] = (), label: str = "") -> str:
    floats = [one for table in tables for one in table.latex(label)]
    # LaTeX stops when too many floats wait for a page.
    parts = [one + "\n\\clearpage" * (count % FLOATS_AT_ONCE == 0) for count, one in enumerate(floats, 1)]
    return "\n\n".join([*parts, *(rf"{{\footnotesize\raggedright {latex_text(note)}\par}}" for note in notes)]) + "\n"


@functools.cache
def _encoder() -> latexencode.UnicodeToLatexEncoder:
    known = latexencode.get_builtin_uni2latex_dict().items()
    plain = {c: tex for c, tex in known if LATIN_GREEK_AND_SIGNS.match(chr(c)) and not NEEDS_A_PACKAGE.search(tex)}
    plain |= {ord("["): "{[}", ord("*"): "{*}", ord("|"): r"\textbar"}  # the first two would continue a row's \\
    rule = latexencode.UnicodeToLatexConversionRule(latexencode.RULE_DICT, plain)
    return latexencode.UnicodeToLatexEncoder(
        conversion_rules=[rule], unknown_char_policy="unihex", unknown_char_warning=False
    )

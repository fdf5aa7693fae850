"""Tables for a paper. They need no package, compile with any engine, and fit a page of the article class."""

import re
import unicodedata
from collections.abc import Iterator, Sequence

from metasplit.analysis.tables import Table

# Points, at \footnotesize.
PAGE_WIDTH, CHARACTER_WIDTH, COLUMN_GAP, NARROWEST_NAMES, WIDEST_COLUMN = 340, 4.3, 8, 95, 85
PAGE_LINES = 34
FLOATS_AT_ONCE = 8
LONGEST_WORD = 22

SYMBOLS = {
    **{character: "\\" + character for character in "&%$#_{}"},
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"},
    **{"<": "$<$", ">": "$>$", "|": "$|$", "[": "{[}", "]": "{]}", "*": "$^*$", "†": r"$^\dagger$"},
    **{"‡": r"$^\ddagger$"},
    **{"±": r"$\pm$", "−": "$-$", "×": r"$\times$", "·": r"$\cdot$", "→": r"$\to$", "≤": r"$\le$", "≥": r"$\ge$"},
    **{"∞": r"$\infty$", "–": "--", "—": "---", "‘": "`", "’": "'", "“": "``", "”": "''", "²": "$^2$", "³": "$^3$"},
    **{"ß": r"\ss{}", "ø": r"\o{}", "Ø": r"\O{}", "æ": r"\ae{}", "Æ": r"\AE{}", "ł": r"\l{}", "Ł": r"\L{}"},
    **{letter: f"$\\{unicodedata.name(letter).split()[-1].lower()}$" for letter in "αβγδεζηθικμνξπρστυφχψω"},
    **{letter: f"$\\{unicodedata.name(letter).split()[-1].title()}$" for letter in "ΓΔΘΞΠΣΥΦΨΩ"},
    **{"λ": r"$\lambda$", "Λ": r"$\Lambda$"},  # which Unicode spells without its b
}
ACCENTS = dict(
    zip("\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030a\u030b\u030c\u0327", "`'^~=u.\"rHvc", strict=True)
)


def latex_text(text: str) -> str:
    """A character that plain LaTeX lacks becomes its code, such as [U+4E2D], so that names stay distinct."""
    words = []
    for word in unicodedata.normalize("NFC", re.sub(r"(?<!\S)-(?=[\d ])", "−", text)).split():
        characters = [_character(character) for character in word]
        is_long = sum(8 if "U+" in character else 1 for character in characters) > LONGEST_WORD
        words.append((r"\allowbreak{}" * is_long).join(characters))
    return " ".join(words)


def latex_tables(table: Table) -> list[str]:
    """As many floats as it takes. Each repeats the names and the header."""
    floats: list[str] = []
    lines = [table.header, *table.rows]
    widths = [CHARACTER_WIDTH * max(map(_length, column)) for column in zip(*lines, strict=True)]
    capped = [min(width, WIDEST_COLUMN) + COLUMN_GAP for width in widths[1:]]
    for part in _parts(capped, PAGE_WIDTH - COLUMN_GAP - min(widths[0], NARROWEST_NAMES)):
        room = PAGE_WIDTH - COLUMN_GAP - sum(capped[index] for index in part)
        columns = [0, *(index + 1 for index in part)]
        limits = [room, *[WIDEST_COLUMN] * len(part)]
        wrapped = {column: limit for column, limit in zip(columns, limits, strict=True) if widths[column] > limit}
        heights = [1 + 1.3 * CHARACTER_WIDTH * _length(row[0]) // room for row in table.rows]
        for rows in _parts(heights, PAGE_LINES):
            caption = table.title + " (Continued.)" * bool(floats)
            floats.append(_float(caption, [table.header, *(table.rows[row] for row in rows)], columns, wrapped))
    return floats


def latex_document(tables: Sequence[Table], remarks: Sequence[str], label: str = "") -> str:
    """A fragment to \\input. LaTeX holds only so many floats, so it lets them out now and then."""
    floats = [one for table in tables for one in latex_tables(table)]
    if label:
        floats[0] = floats[0].replace(r"\smallskip", rf"\label{{tab:{re.sub('[^A-Za-z0-9]+', '-', label)}}}\smallskip")
    parts = [one + "\n\\clearpage" * (number % FLOATS_AT_ONCE == 0) for number, one in enumerate(floats, 1)]
    return "\n\n".join([*parts, *(rf"{{\raggedright\footnotesize {latex_text(text)}\par}}" for text in remarks)]) + "\n"


def _float(caption: str, lines: list[Sequence[str]], columns: list[int], wrapped: dict[int, float]) -> str:
    kinds = [f"p{{{wrapped[column]:.0f}pt}}" if column in wrapped else "r" if column else "l" for column in columns]
    header, *rows = (
        " & ".join(r"\raggedright " * (column in wrapped) + latex_text(line[column]) for column in columns)
        + r" \tabularnewline"
        for line in lines
    )
    return "\n".join(
        [
            r"\begin{table}[htbp]\centering\footnotesize\setlength{\tabcolsep}{4pt}\renewcommand{\arraystretch}{1.15}",
            r"\emergencystretch=5em",
            rf"\caption{{{latex_text(caption)}}}\smallskip",
            rf"\begin{{tabular}}{{{''.join(kinds)}}}",
            *(r"\hline", header, r"\hline", *rows, r"\hline"),
            r"\end{tabular}",
            r"\end{table}",
        ]
    )


def _parts(sizes: Sequence[float], room: float) -> Iterator[range]:
    """Runs of consecutive items that fit."""
    start, used = 0, 0.0
    for index, size in enumerate(sizes):
        if used + size > room and index > start:
            yield range(start, index)
            start, used = index, 0.0
        used += size
    yield range(start, len(sizes))


def _length(text: str) -> float:
    """Roughly, in digits."""

    def width(character: str) -> float:
        if "U+" in _character(character):
            return 11
        return 2 if character.isupper() or character in "mw±+%&" else 0.7 if character in " .,il" else 1

    return sum(map(width, text))


def _character(character: str) -> str:
    if character in SYMBOLS:
        return SYMBOLS[character]
    base, *marks = list(unicodedata.normalize("NFKD", character))
    if character.isascii() and character.isprintable():
        return character
    if base != character and not marks:
        return _character(base)
    if base.isascii() and base.isalpha() and len(marks) == 1 and marks[0] in ACCENTS:
        return f"\\{ACCENTS[marks[0]]}{{{base}}}"
    return f"{{[}}U+{ord(character):04X}{{]}}"

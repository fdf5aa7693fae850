"""Lists in CSV and text files, as their authors published them or as a spreadsheet saved them again."""

import contextlib
import csv
import io
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from metasplit.data.images import SUFFIXES
from metasplit.data.readers.listing import (
    CLASS_NUMBER_KEYS,
    FILE_KEYS,
    LABEL_KEYS,
    RARER_FILE_KEYS,
    RARER_LABEL_KEYS,
    SPLIT_KEYS,
    Entry,
    as_path,
    key_of,
    read_text,
    short,
)
from metasplit.data.readers.triples import split_named
from metasplit.errors import MetasplitError

NO_LABEL_KEYS = (*SPLIT_KEYS, "width", "height", "size")
TITLE_ROWS = 10
IMAGE_THEN_SPACE = re.compile(rf"(.+?(?:{'|'.join(map(re.escape, SUFFIXES))})) +(\S.*)", re.IGNORECASE)


class Row(NamedTuple):
    line: int
    cells: list[str]


class Columns(NamedTuple):
    start: int
    """The position of the first row of data."""
    header: list[str]
    file: int | None
    label: int | None


def read_table(path: Path, all_splits: bool = False) -> list[Entry]:
    """Images with their classes, or classes alone. With `all_splits`, a column may give each row's split."""
    rows = read_rows(path)
    if all_splits and (listed := _column_for_each_split(path, rows)):
        return listed
    if len(rows) == 1 and not _image_cells(rows[0].cells) and not _named(rows[0].cells, (*FILE_KEYS, *LABEL_KEYS)):
        rows = [Row(rows[0].line, [cell]) for cell in rows[0].cells if cell]  # all the classes on one line
    split = _split_column(rows) if all_splits else None
    columns = _image_columns(path, rows, split) or _class_columns(rows, split)
    body = rows[columns.start :]
    if not body:
        raise MetasplitError(f"{path} has a header and no rows. Get the split list again.")
    if columns.file is not None:
        _refuse_stray_cells(path, body, columns)
    listed = []
    for line, cells in body:
        file, label, word = (_cell(cells, column) for column in (columns.file, columns.label, split))
        if file == "" or label == "":
            lacking = "a class" if file is None else "a file name or a label"
            raise MetasplitError(f"{path}, line {line}, lacks {lacking}. Complete or delete the row.")
        named = None if word is None else split_named(word)
        if word is not None and named is None:
            raise MetasplitError(f"{path}, line {line}, names the split {short(word)}. Write train, val or test.")
        if file is None:
            header = not listed and key_of(label or "") in (*LABEL_KEYS, *RARER_LABEL_KEYS, "name")
            header = header or (label or "").startswith("#")
            listed.append(Entry(path, f"line {line}", as_path(label or ""), split=named, may_be_header=header))
        else:
            listed.append(Entry(path, f"line {line}", as_path(file), label, True, named, guessed=not columns.header))
    return listed


def _column_for_each_split(path: Path, rows: list[Row]) -> list[Entry]:
    for at, header in enumerate(rows[:TITLE_ROWS]):
        splits = {column: split for column, cell in enumerate(header.cells) if (split := split_named(cell))}
        if len(splits) == len(set(splits.values())) == 3:
            return [
                Entry(path, f"line {row.line}", as_path(name), is_image=bool(_image_cells([name])), split=split)
                for column, split in splits.items()
                for row in rows[at + 1 :]
                if (name := _cell(row.cells, column))
            ]
    return []


def read_rows(path: Path) -> list[Row]:
    """The rows that are not empty, with cells stripped."""
    text = read_text(path)
    lines = text.splitlines()
    delimiter = max(",;\t", key=lambda candidate: sum(candidate in line for line in lines))
    rows = _parse(path, text, delimiter)
    if path.suffix.lower() not in (".csv", ".tsv") and not _is_table(rows):
        rows = _parse(path, text, "\t")  # a class's name may hold commas
    if rows and rows[0].cells[0].lower().startswith("sep="):  # Excel's hint
        del rows[0]
    if not rows:
        raise MetasplitError(f"{path} is empty. Get the split list again.")
    for _, cells in rows:
        if len(cells) == 1 and (match := IMAGE_THEN_SPACE.fullmatch(cells[0])):
            cells[:] = match.groups()
    return rows


def _parse(path: Path, text: str, delimiter: str) -> list[Row]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    try:
        rows = [Row(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
    except csv.Error as error:
        raise MetasplitError(f"{path}, line {reader.line_num}: {error}. Check its quotes.") from error
    return [row for row in rows if any(row.cells)]


def _is_table(rows: list[Row]) -> bool:
    top = [row.cells for row in rows[: 2 * TITLE_ROWS] if len(row.cells) > 1]
    return any(map(_image_cells, top)) or _split_column(rows) is not None


def _split_column(rows: list[Row]) -> int | None:
    for row in rows[:TITLE_ROWS]:
        if len(row.cells) > 1 and (named := _named(row.cells, SPLIT_KEYS)):
            return named[0]
    for column in range(len(rows[-1].cells)) if rows and len(rows[-1].cells) > 1 else ():
        splits = [split_named(_cell(row.cells, column) or "") for row in rows[-200:]]
        if splits.count(None) <= len(splits) // 5:
            return column
    return None


def _image_columns(path: Path, rows: list[Row], split: int | None) -> Columns | None:
    first = next((at for at, row in enumerate(rows[: 2 * TITLE_ROWS]) if _image_cells(row.cells)), None)
    above = rows[: min(TITLE_ROWS, len(rows) if first is None else first)]
    vocabularies = [*_declared_columns(path), (FILE_KEYS, LABEL_KEYS)]
    for keys in (LABEL_KEYS, RARER_LABEL_KEYS, CLASS_NUMBER_KEYS):
        vocabularies.append(((*FILE_KEYS, *RARER_FILE_KEYS), keys))
    for file_keys, label_keys in vocabularies:
        for at, row in enumerate(above):
            files, labels = _named(row.cells, file_keys), _named(row.cells, label_keys)
            if first is not None and len(files) != 1:
                files = _image_cells(rows[first].cells)
            if len(files) == 1 and labels and files[0] not in labels and len(row.cells) > files[0]:
                return Columns(at + 1, row.cells, files[0], _one_label(path, rows[at + 1 :], row.cells, labels))
    if first is None:
        return None
    cells = rows[first].cells
    file, *more_files = _image_cells(cells)
    others = [column for column, cell in enumerate(cells) if cell and column not in (file, split)]
    if above and len(above[-1].cells) == len(cells):  # a header that names no label may still say what is none
        others = [column for column in others if key_of(above[-1].cells[column]) not in NO_LABEL_KEYS]
    # A row above the first image that looks like a file is data, such as a picture of another format.
    if more_files or len(others) > 1 or any(re.search(r"\.\w{2,4}$", _cell(row.cells, file) or "") for row in above):
        raise MetasplitError(
            f"{path} starts with {short(rows[0].cells[:4])}, not with the header `filename,label`. Add that line."
        )
    return Columns(first, [], file, others[0] if others else None)


def _class_columns(rows: list[Row], split: int | None) -> Columns:
    if len(rows[0].cells) == 2 and not rows[0].cells[0]:  # as pandas saves one column, after its index
        return Columns(1, rows[0].cells, None, 1)
    for at, row in enumerate(rows[:TITLE_ROWS]):
        if sum(map(bool, row.cells)) > 1:
            labels = _named(row.cells, ("wnid", *LABEL_KEYS, *RARER_LABEL_KEYS, "name"))
            if labels or (split is not None and not split_named(_cell(row.cells, split) or "")):
                return Columns(at + 1, row.cells, None, labels[0] if labels else int(split == 0))
            break
    return Columns(0, [], None, int(split == 0))


def _declared_columns(table: Path) -> list[tuple[Sequence[str], Sequence[str]]]:
    """Meta-Album names the columns in an info.json. Any other file of that name means nothing here."""
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
        info = json.loads(table.with_name("info.json").read_bytes())
        return [([key_of(info["image_column_name"])], [key_of(info["category_column_name"])])]
    return []


def _one_label(path: Path, body: list[Row], header: list[str], labels: list[int]) -> int:
    """Several columns may give the class, as a name and as a number, if they agree."""
    for other in labels[1:]:
        pairs = {(_cell(row.cells, labels[0]), _cell(row.cells, other)) for row in body}
        if any(len(set(values)) != len(pairs) for values in zip(*pairs, strict=True)):
            raise MetasplitError(
                f"The columns {header[labels[0]]} and {header[other]} of {path} give different classes. Rename one."
            )
    return labels[0]


def _refuse_stray_cells(path: Path, body: list[Row], columns: Columns) -> None:
    """An unquoted separator would cut a name short. FEAT's last column spans many cells, but the same in each row."""
    widths = [max(column for column, cell in enumerate(row.cells) if cell) + 1 for row in body]
    width = len(columns.header) or widths[0]
    if width - 1 not in (columns.file, columns.label) and len(set(widths)) == 1:
        return
    for row, found in zip(body, widths, strict=True):
        if found > width:
            raise MetasplitError(
                f"{path}, line {row.line}, has more cells than the {'header' if columns.header else 'first row'}. "
                "Quote names that hold the separator."
            )


def _named(cells: list[str], keys: Sequence[str]) -> list[int]:
    """The columns with one of these names, in the order of `keys`."""
    names = [key_of(cell) for cell in cells]
    return [column for key in dict.fromkeys(keys) for column, name in enumerate(names) if name == key]


def _image_cells(cells: list[str]) -> list[int]:
    return [column for column, cell in enumerate(cells) if cell.lower().endswith(SUFFIXES)]


def _cell(cells: list[str], column: int | None) -> str | None:
    return None if column is None else cells[column] if column < len(cells) else ""

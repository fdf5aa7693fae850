"""Tables of numbers with a column of labels, for data=arrays."""

import contextlib
import functools
import itertools
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from metasplit.data.readers.examples import floats_of, label_of
from metasplit.data.readers.listing import NO_VALUE, label_key, refuse_lookalikes
from metasplit.data.readers.places import name_files, split_named
from metasplit.data.readers.tables import LABEL_KEYS, SPLIT_KEYS, TITLE_ROWS, Line, key_of, read_lines, short
from metasplit.data.remarks import remark
from metasplit.data.rows import Row, Source, class_sizes
from metasplit.data.settings import DataSettings
from metasplit.data.store import refuse_shared_classes
from metasplit.errors import MetasplitError

SUFFIXES = (".csv", ".tsv", ".txt", ".data")
IDENTIFIER = re.compile(r"(?i:(unnamed: \d+|id|index|idx|row|no\.?|#|name|file(name)?|path|.*[\s_.-]id)?)|.*[a-z]I[Dd]")
SPLITTING = re.compile(r"fold|(is)?(train|val|test|base|novel|(un)?seen)")
THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}([,.]\d{3})+")
IGNORE = "If it is no feature, add it to data.ignore_columns"


class Table(NamedTuple):
    path: Path
    columns: list[str]
    """The names of the features."""
    features: np.ndarray
    lines: list[int]
    labels: list[str]
    splits: list[str | None]


def table_source(files: Mapping[Any, Path], settings: DataSettings) -> Source:
    """`files` are by split, which is None for one file that has all the classes."""
    where = "the classes of " * (None in files) + name_files(files.values())
    if settings.lists and None not in files:
        raise MetasplitError(f"{files['train']} brings its own split, so data.lists would be ignored. Drop it.")

    def rows() -> list[Row]:
        first, *others = tables = [_read(path, split, settings) for split, path in files.items()]
        for other in (table for table in others if sorted(table.columns) != sorted(first.columns)):
            odd = short(sorted({*other.columns} ^ {*first.columns})[:5])
            raise MetasplitError(f"{other.path} and {first.path.name} differ in the columns {odd}. Give them the same.")
        features = np.vstack([first.features, *(t.features[:, _order(t.columns, first.columns)] for t in others)])
        places = [f"{table.path.name}, line {line}" for table in tables for line in table.lines]
        labels = _class_names([label for table in tables for label in table.labels], places)
        if settings.ignore_columns is None:
            _refuse_telling_columns(first, features, labels)
        splits = [split for table in tables for split in table.splits]
        loads = (functools.partial(floats_of, *each) for each in zip(features, (f"{p}," for p in places), strict=True))
        found = list(map(Row, places, labels, splits, loads))
        if None in files:
            remedy = "add the column of the splits to data.ignore_columns, to split the classes at random"
            refuse_shared_classes(class_sizes(found), first.path, remedy)
        return found

    return Source("a table of features and labels", where, rows, list(files.values()), is_packed=True)


def _read(path: Path, split: str | None, settings: DataSettings) -> Table:
    delimiter, lines = read_lines(path)
    declared = [key_of(settings.label_column)] if settings.label_column else []
    opening = list(itertools.islice(lines, TITLE_ROWS + 2))
    header, top = _header(path, opening, declared)
    names = header or [str(at + 1) for at in range(len(top[0].cells))]
    keys, ignored = list(map(key_of, names)), {key_of(name) for name in settings.ignore_columns or ()}
    for key in (key for key in (*declared, *ignored) if key not in keys):
        raise MetasplitError(f"{path} has no column {key}, only {short(names)}. Check the setting that names it.")
    kept = [at for at, key in enumerate(keys) if key not in ignored or key in declared]
    splits = [
        at for at in kept if header and keys[at] in SPLIT_KEYS and split_named("".join(top[0].cells[at : at + 1]))
    ]
    labels = [at for at in kept if keys[at] in (*declared, *LABEL_KEYS)] or [at for at in kept if names[at] == "y"]
    ids = [at for at in kept if header and IDENTIFIER.fullmatch(names[at]) and at not in labels]
    if not labels or (names[labels[0]] == "y" and "x" in names and not declared):  # y may be a coordinate
        first = dict(enumerate(top[0].cells))
        labels = [at for at in kept if at not in (*ids, *splits) and first.get(at) and not _is_number(first[at])]
        if len(labels) != 1:
            raise MetasplitError(
                f"{path} does not say which column is the class. Head it `label`, or set data.label_column to its "
                "name or, if there is no header, its number from 1."
            )
    blank = [at for at in kept if not (header or top[0].cells[at])]  # as after a separator that ends each line
    used = [at for at in kept if at not in (*labels, *ids, *splits, *blank)]
    if not used:
        raise MetasplitError(f"{path} has no columns of numbers. For a table of pictures, set data=folder.")
    numbers = _Numbers(path, [names[at] for at in used])
    last, features, numbered, texts = (
        max(*used, *labels),
        [],
        [],
        {at: list[str]() for at in (*labels, *splits, *ids, *blank)},
    )
    for number, cells in itertools.chain(top, lines):
        if len(cells) <= last or any(cells[len(names) :]):
            raise MetasplitError(
                f"{path}, line {number}, has {len(cells)} cells, and the {'header' if header else 'first row'} has "
                f"{len(names)}. Complete or delete the row, and quote cells that hold the separator."
            )
        features.append(numbers.parse(number, [cells[at] for at in used]))
        numbered.append(number)
        for at, column in texts.items():
            column.append("".join(cells[at : at + 1]))
    numbers.refuse_ambiguous(delimiter)
    by_key = {keys[at] + " again" * (keys[at] in keys[:at]): texts[at] for at in labels}
    label = label_key(path, by_key, declared) or keys[labels[0]]
    for at in (at for at in blank if any(texts[at])):
        raise MetasplitError(
            f"{path}, line {top[0].number}, has no value in column {at + 1}. Complete or delete the row."
        )
    label_at = next(at for at in labels if texts[at] is by_key[label])
    _check_first_rows(path, opening[: opening.index(top[0])], top[0], bool(header), label_at, by_key[label])
    _check_unused(path, {names[at]: texts[at] for at in (*labels, *ids) if at != label_at})
    words = texts[splits[0]] if splits and not split else [split] * len(numbered)
    for number, word in (each for each in zip(numbered, words, strict=True) if each[1] is not None):
        if not split_named(word or ""):
            raise MetasplitError(f"{path}, line {number}, names the split {short(word)}. Write train, val or test.")
    own = [word and split_named(word) for word in words]
    return Table(path, [names[at] for at in used], np.stack(features), numbered, by_key[label], own)


def _check_first_rows(path: Path, above: list[Line], first: Line, has_header: bool, at: int, labels: list[str]) -> None:
    """Data without numbers looks like a title or a header, and a header of numbers looks like data."""
    counts = Counter(labels)
    for number, cells in above:
        if (cell := "".join(cells[at : at + 1])) in counts and not _is_number(cell) and key_of(cell) not in LABEL_KEYS:
            raise MetasplitError(f"{path}, line {number}, has a class but no numbers. Complete or delete the row.")
    if not has_header and counts[labels[0]] == 1 and sum(count == 1 for count in counts.values()) == 1:
        raise MetasplitError(
            f"{path}, line {first.number}, could be a header, since no other row has the class {short(labels[0])}. If "
            "it is one, give that name as data.label_column. If not, delete the row."
        )


def _check_unused(path: Path, columns: Mapping[str, list[str]]) -> None:
    """Of the columns that their names alone keep out of the features."""
    for name, cells in columns.items():
        if all(map(_is_number, cells)) and not all(float(_plain(cell)).is_integer() for cell in cells):
            raise MetasplitError(
                f"The column {short(name)} of {path} is named like an identifier or a label, but holds measurements. "
                f"If it is a feature, rename it. {IGNORE}."
            )
    if named := [name for name in columns if key_of(name) and not key_of(name).startswith("unnamed")]:
        remark("Took %s of %s to identify the rows or their classes, and not for a feature.", short(named), path)


def _header(path: Path, top: list[Line], declared: Sequence[str]) -> tuple[list[str], list[Line]]:
    """The header's cells, if there is one, and the lines of data. Titles may stand above them."""

    def names_the_label(cells: list[str]) -> bool:
        return any(key_of(cell) in (*declared, *LABEL_KEYS) and not _is_number(cell) for cell in cells)

    def is_data(cells: list[str]) -> bool:
        numbers = list(filter(_is_number, cells))
        only_counts = len(numbers) > 2 and numbers == list(map(str, range(len(numbers))))  # as pandas heads an array
        return sum(map(bool, cells)) > 1 and bool(numbers) and not (only_counts or names_the_label(cells))

    start = next((at for at, line in enumerate(top) if is_data(line.cells)), None)
    if start is None:
        raise MetasplitError(
            f"{path} has no rows of numbers that commas, semicolons or tabs divide. For pictures, set data=folder."
        )
    headers = [line for line in top[:start] if sum(map(bool, line.cells)) > 1]
    header = next((line for line in headers if names_the_label(line.cells)), headers[-1] if headers else None)
    return (header.cells, top[top.index(header) + 1 :]) if header else ([], top[start:])


class _Numbers:
    """Reads one table's numbers, all of which have either decimal points or decimal commas."""

    def __init__(self, path: Path, columns: list[str]) -> None:
        self._path, self._columns = path, columns
        self._first: dict[str, str] = {}  # where each mark first stands
        self._decimal: set[str] = set()  # the marks that have stood where no thousands could

    def parse(self, line: int, cells: list[str]) -> np.ndarray:
        def where(at: int) -> str:
            return f"{self._path}, line {line}, has {short(cells[at])} in the column {short(self._columns[at])}"

        joined = "".join(cells)
        for mark in {mark for mark in ".," if mark in joined} - self._decimal:
            marked = [at for at, cell in enumerate(cells) if mark in cell]
            self._first.setdefault(mark, where(marked[0]))
            self._decimal |= {mark for at in marked if not THOUSANDS.fullmatch(cells[at])}
        with contextlib.suppress(ValueError):
            plain = cells if joined.isascii() and "," not in joined else map(_plain, cells)
            if np.isfinite(values := np.array(list(map(float, plain)))).all() and "_" not in joined:
                return values
        at = next(at for at, cell in enumerate(cells) if not _is_number(cell) or not np.isfinite(float(_plain(cell))))
        raise MetasplitError(f"{where(at)}, where a plain, finite number belongs. Correct the row. {IGNORE}.")

    def refuse_ambiguous(self, delimiter: str) -> None:
        """Semicolons come from countries that write a thousand as 1.000."""
        unsure = self._first.keys() - self._decimal - ({"."} if delimiter != ";" else set())
        for mark in {","} if len(self._first) > 1 else unsure:
            raise MetasplitError(
                f"{self._first[mark]}, where `{mark}` could mark decimals or thousands. Save the table with commas "
                "between cells, decimal points, and no separator of thousands."
            )


def _plain(cell: str) -> str:
    return cell.replace(",", ".").replace("\N{MINUS SIGN}", "-")


def _is_number(cell: str) -> bool:
    with contextlib.suppress(ValueError):
        float(_plain(cell))
        return "_" not in cell
    return False


def _order(columns: list[str], wanted: list[str]) -> list[int]:
    return list(range(len(wanted))) if columns == wanted else list(map(columns.index, wanted))


def _class_names(labels: list[str], places: list[str]) -> list[str]:
    """Numbers are named as in an npz file, so that the same data gets the same split in either form."""
    first = dict(zip(labels[::-1], places[::-1], strict=True))
    for label in (label for label in reversed(first) if not label or NO_VALUE.fullmatch(label)):
        raise MetasplitError(f"{first[label]}, has {short(label)} for a label. Complete or delete the row.")
    refuse_lookalikes(((label, f"{place},") for label, place in first.items()), any_case=True)
    if all(map(str.isdecimal, first)) or not all(map(_is_number, first)):
        return labels
    names = {label: str(label_of(float(_plain(label)), f"{first[label]},")) for label in dict.fromkeys(labels)}
    return [names[label] for label in labels]


def _refuse_telling_columns(table: Table, features: np.ndarray, labels: list[str]) -> None:
    """A row number in a sorted table, or the label as a number, would give every class away."""
    _, classes, sizes = np.unique(labels, return_inverse=True, return_counts=True)
    by_class, starts = np.argsort(classes), np.cumsum(sizes) - sizes
    for name, values in zip(table.columns, features.T, strict=True) if len(labels) > max(10, len(sizes)) else ():
        low, high = (extreme.reduceat(values[by_class], starts) for extreme in (np.minimum, np.maximum))
        steps, is_whole = np.diff(values[: len(table.lines)]), (values == values.round()).all()
        is_count = (steps > 0).all() or (steps < 0).all() or (is_whole and (np.diff(np.sort(values)) == 1).all())
        tells_class = (is_whole or (low == high).all()) and (np.sort(low)[1:] > np.sort(high)[:-1]).all()
        is_split = (key_of(name) in SPLIT_KEYS or SPLITTING.fullmatch(key_of(name))) and (low == high).all()
        if is_count or (tells_class and len(sizes) > 1) or is_split:
            what = "a split" if is_split else "the class as a number" if (low == high).all() else "a row's number"
            raise MetasplitError(
                f"The column {short(name)} of {table.path} looks like {what}, and could give the classes away. "
                f"{IGNORE}. If it is one, set data.ignore_columns=[]."
            )

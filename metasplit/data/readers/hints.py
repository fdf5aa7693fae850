"""Tells a split from other files beside the classes, where it cannot be followed because of how it is written."""

import re
from pathlib import Path

from metasplit.data.readers.listing import key_of
from metasplit.data.readers.tables import SPLIT_KEYS, read_rows
from metasplit.data.readers.triples import split_named
from metasplit.errors import MetasplitError

LARGEST_TABLE = 1 << 27


def loosely(name: str) -> str:
    """001.Black_footed_Albatross and "black-footed albatross" are one class."""
    return re.sub(r"^\d+[._ ]+(?=\D)|[\W_]+", "", name).casefold()


def numbers_classes(text: str, classes: int, is_one_split: bool) -> bool:
    """Whether it holds only the names of splits and, once each, numbers that could count into the classes."""
    words = re.findall(r"[\w.]+", text[: 100 * classes + 1000])
    splits = {split_named(word) for word in words if not word.isdecimal()}
    numbers = [int(word[:20]) for word in words if word.isdecimal()]
    if None in splits or len(set(numbers)) < len(numbers) or max(numbers, default=0) > classes:
        return False
    return len(numbers) > 1 if is_one_split else len(splits) > 1 and len(numbers) > max(3, classes // 2)


def splits_by_column(table: Path, classes: set[str]) -> bool:
    """Whether a column such as `fold` puts each class wholly on one side, in words that name no split."""
    columns = _columns(table)
    labels = next((cells for _, cells in columns if len(classes.intersection(cells)) > max(1, len(classes) // 2)), None)
    for name, cells in columns if labels else ():
        sides = {cell.lower() for cell in cells}
        is_split = key_of(name) in (*SPLIT_KEYS, "fold") or {"seen", "unseen"} <= sides
        by_class = len(set(zip(labels or (), cells, strict=True))) == len(set(labels or ())) > len(sides) > 1
        if is_split and by_class and not all(map(split_named, sides)):
            return True
    return False


def counts_images(table: Path, classes: set[str]) -> bool:
    """Whether it says how many images each class has in each split. Ones among zeros would be a split."""
    columns = _columns(table)
    counts = [cells for name, cells in columns if split_named(name)]
    names_classes = any(classes.issuperset(cells) for name, cells in columns if not split_named(name))
    return names_classes and len(counts) > 1 and all(re.fullmatch(r"[1-9]\d*", n) for cells in counts for n in cells)


def _columns(table: Path) -> list[tuple[str, tuple[str, ...]]]:
    """Each column's first cell and the rest, or nothing if the file is no table."""
    try:
        if table.suffix.lower() not in (".csv", ".tsv") or table.stat().st_size > LARGEST_TABLE:
            return []
        rows = [row.cells for row in read_rows(table)]
    except (MetasplitError, OSError):
        return []
    return [(cells[0], cells[1:]) for cells in zip(*rows, strict=False)]

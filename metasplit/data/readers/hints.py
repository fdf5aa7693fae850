"""Tells a split from other files beside the classes, where it cannot be followed because of how it is written."""

import functools
import json
import re
from collections import defaultdict
from pathlib import Path

from metasplit.data.readers.listing import SPLIT_KEYS, key_of, read_text
from metasplit.data.readers.tables import read_rows
from metasplit.data.readers.triples import split_named
from metasplit.errors import MetasplitError

LARGEST_TABLE = 1 << 27
CELL_ENDS = re.compile(r"""[\n\t,;:=<>/\\"'()\[\]{}]""")
FLAGS = {"0", "1", "true", "false", "yes", "no"}


def loosely(name: str) -> str:
    """001.Black_footed_Albatross and "black-footed albatross" are one class."""
    return re.sub(r"^\d+[._ ]+(?=\D)|[\W_]+", "", name).casefold()


def words_of(text: str) -> list[str]:
    return re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", text).lower())


def shares_out_classes(text: str, classes: set[str]) -> bool:
    """Whether keys such as `train_ids` and `TEST_BIRDS` are each followed by classes of their own, as no scores are."""
    after: dict[str | None, set[str]] = defaultdict(set)
    split = None
    for cell in (cell.strip(" -*#") for cell in CELL_ENDS.split(text)):
        if cell in classes and not cell.isdigit():
            after[split].add(cell)
        elif cell.isidentifier() and len(cell) < 40:
            split = _split_in(cell) or split
    groups = [names for split, names in after.items() if split and len(names) > 1]
    return len(groups) > 1 and sum(map(len, groups)) == len(set().union(*groups))


def numbers_classes(text: str, classes: int, is_one_split: bool) -> bool:
    """Whether it holds only the names of splits and, once each, numbers that could count into the classes."""
    words = re.findall(r"[\w.]+", text[: 100 * classes + 1000])
    splits = {split_named(word) for word in words if not word.isdecimal()}
    numbers = [int(word[:20]) for word in words if word.isdecimal()]
    if None in splits or len(set(numbers)) < len(numbers) or max(numbers, default=0) > classes:
        return False
    return len(numbers) > 1 if is_one_split else len(splits) > 1 and len(numbers) > max(3, classes // 2)


def splits_by_column(table: Path, classes: set[str]) -> bool:
    """Whether a column such as `fold` or `is_novel` puts each class wholly on one side."""
    columns = _columns(table)
    labels = next((cells for _, cells in columns if len(classes.intersection(cells)) > max(1, len(classes) // 2)), None)
    for name, cells in columns if labels else ():
        sides = {cell.lower() for cell in cells}
        is_split = key_of(name) in (*SPLIT_KEYS, "fold") or {"seen", "unseen"} <= sides
        is_split = is_split or (sides <= FLAGS and bool(_split_in(name) or {"seen", "unseen"} & {*words_of(name)}))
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


@functools.lru_cache(1024)  # a long table repeats its cells
def _split_in(key: str) -> str | None:
    return next(filter(None, map(split_named, words_of(key))), None)


def _columns(table: Path) -> list[tuple[str, tuple[str, ...]]]:
    """Each column's first cell and the rest, or nothing if the file is neither a table nor a list of records."""
    try:
        if table.suffix.lower() not in (".csv", ".tsv", ".json") or table.stat().st_size > LARGEST_TABLE:
            return []
        if table.suffix.lower() == ".json":
            records = json.loads(read_text(table))
            return [(key, tuple(str(record.get(key)) for record in records)) for key in list(records[0].keys())[:100]]
        rows = [row.cells for row in read_rows(table)]
    except (MetasplitError, OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return []
    return [(cells[0], cells[1:]) for cells in zip(*rows, strict=False)]

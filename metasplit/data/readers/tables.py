"""Split lists, as their authors published them or as a spreadsheet saved them again."""

import csv
import io
from pathlib import Path
from typing import NamedTuple

from metasplit.data.readers.base import Request, find_splits, normalised, subfolders
from metasplit.errors import MetasplitError


class Row(NamedTuple):
    line: int
    cells: list[str]


def _list_folders(request: Request) -> list[Path]:
    """Where split lists may be."""
    if request.settings.lists:
        return [Path(request.settings.lists).expanduser()]
    splits = request.root / "splits"
    return [request.root, request.root / "split", splits, *(subfolders(splits) if splits.is_dir() else [])]


def find_lists(request: Request, *patterns: str) -> dict[str, Path] | None:
    found = [lists for folder in _list_folders(request) if (lists := find_splits(folder, *patterns))]
    if len(found) > 1:
        first, second = (lists["train"].parent for lists in found[:2])
        raise MetasplitError(f"Both {first} and {second} hold split lists. Choose one with data.lists.")
    return found[0] if found else None


def find_class_lists(request: Request) -> dict[str, Path] | None:
    lists = find_lists(request, "{}.txt") or find_lists(request, "{}.csv")
    if lists is None and request.settings.lists:
        raise MetasplitError(
            f"data.lists={request.settings.lists} has no train, val and test lists (.txt or .csv). Check the path."
        )
    return lists


def read_class_names(path: Path) -> list[tuple[int, str]]:
    """The line and name of each class: a whole line of a text file, or the first column of a CSV file."""
    rows = read_rows(path, "\t" if path.suffix.lower() == ".txt" else ",;\t")
    return [(line, cells[0].replace("\\", "/").rstrip("/")) for line, cells in rows]


def read_rows(path: Path, delimiters: str = ",;\t") -> list[Row]:
    """The rows that are not empty, with cells stripped."""
    try:
        text = normalised(path.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError:
        raise MetasplitError(f"{path} is not UTF-8 text. Save it again as UTF-8 (in Excel, “CSV UTF-8”).") from None
    except OSError as error:
        raise MetasplitError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    if "\0" in text:
        raise MetasplitError(f"{path} is not UTF-8 text. Save it again as UTF-8.")
    if text.lstrip().lower().startswith(("<!doctype", "<html")):
        raise MetasplitError(f"{path} is a web page, not a split list. Download the raw file again.")
    lines = text.splitlines()
    delimiter = max(delimiters, key=lambda candidate: sum(candidate in line for line in lines))
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    try:
        rows = [Row(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
    except csv.Error as error:
        raise MetasplitError(f"{path}, line {reader.line_num}: {error}. Check its quotes.") from error
    rows = [row for row in rows if any(row.cells)]
    if rows and rows[0].cells[0].lower().startswith("sep="):  # Excel's hint
        del rows[0]
    if not rows:
        raise MetasplitError(f"{path} is empty. Get the split list again.")
    return rows

"""What a list says: which of its columns give the picture, the class and the split."""

import contextlib
import json
import re
import unicodedata
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from metasplit.data.readers.places import split_named
from metasplit.data.readers.tables import (
    FILE_KEYS,
    LABEL_KEYS,
    LABEL_TIERS,
    SPLIT_KEYS,
    is_picture,
    key_of,
    read_records,
    short,
)
from metasplit.errors import MetasplitError

NO_LABEL_KEYS = (*SPLIT_KEYS, "width", "height", "size", "")
NO_VALUE = re.compile(r"(?i:nan|-?inf|#?n/a)|<NA>|NA|NULL|#[A-Z/0]+[!?]")  # as pandas, R and spreadsheets write it
ROTATION = re.compile(r"/rot(\d+)$")  # Snell et al. list each character once for each quarter turn


class Entry(NamedTuple):
    source: Path
    place: str
    name: str
    """The path of an image or of a class folder, as far as the list gives it."""
    label: str | None
    """None where the folder's name is the class."""
    split: str | None
    is_image: bool
    may_be_header: bool = False
    is_unheaded: bool = False
    """Nothing in the list calls `label` the class: it only stands beside the file."""
    names: tuple[str, ...] = ()
    """The list that `number` counts into. Until all splits are known, `label` is the name if it counts from 0."""
    number: int = 0

    @property
    def where(self) -> str:
        return f"{self.source}, {self.place},"

    @property
    def parts(self) -> list[str]:
        return [part for part in self.name.split("/") if part not in ("", ".")]

    @property
    def class_name(self) -> str:
        """As far as the list alone can say."""
        return self.label or "/".join(self.parts[:-1] if self.is_image else self.parts)

    def missing(self, cause: str) -> MetasplitError:
        return MetasplitError(f"{self.where} lists {short(self.name)}, but {cause}. Add it, or delete the entry.")


def read_entries(path: Path, split: str | None, label_column: str | None = None) -> list[Entry]:
    """Images with their classes, or classes alone. Unless the whole file is of one `split`, a column may give it."""
    declared = [key_of(label_column)] if label_column else _declared_label(path)
    records = read_records(path, declared)
    keys = dict.fromkeys(key for record in records for key in record.fields)
    columns = {key: cells for key in keys if any(cells := [record.fields.get(key, "") for record in records])}
    splits = None if split else _split_key(columns)
    file, label, is_unheaded = _file_and_label(path, {key: columns[key] for key in columns if key != splits}, declared)
    is_image, listed = file not in (None, "folder", "classroot"), list[Entry]()
    if label_column and is_image and label != declared[0]:
        raise MetasplitError(
            f"{path} has no column {label_column}, only {short(list(columns))}. Check data.label_column."
        )
    for place, fields, names in records:
        name, text, word = (key and fields.get(key, "") for key in (file or label, file and label, splits))
        if not name or text == "":
            raise MetasplitError(f"{path}, {place}, lacks a file name or a class. Complete or delete the row.")
        if word is not None and not split_named(word):
            raise MetasplitError(f"{path}, {place}, names the split {short(word)}. Write train, val or test.")
        may_be_header = name.startswith("#") or (not listed and key_of(name) in (*LABEL_KEYS, "name"))
        name = name.replace("\\", "/") if is_image else ROTATION.sub("", name.replace("\\", "/").rstrip("/"))
        number = int(text) if names and text else 0
        text = names[number] if number < len(names) else text
        own = split or (word and split_named(word))
        listed.append(Entry(path, place, name, text, own, is_image, may_be_header, is_unheaded, names, number))
    return listed


def label_key(path: Path, columns: dict[str, list[str]], declared: Sequence[str] = ()) -> str | None:
    """Several columns may give the class, as a name and as a number, if they agree."""
    first, *others = next(filter(None, ([k for k in tier if k in columns] for tier in (declared, *LABEL_TIERS))), [""])
    for other in [*others, f"{first} again"] if f"{first} again" in columns else others:
        pairs = set(zip(columns[first], columns[other], strict=True))
        if not len(pairs) == len(set(columns[first])) == len(set(columns[other])):
            raise MetasplitError(
                f"The columns {first} and {other} of {path} give different classes. Choose with data.label_column."
            )
    return first or None


def refuse_lookalikes(labels: Iterable[tuple[str, str]], any_case: bool = False) -> None:
    """Labels that a spreadsheet or a paste has made two of. Each comes with its place."""
    first: dict[str, tuple[str, str]] = {}
    for label, where in dict(reversed(list(labels))).items():
        key = " ".join(re.sub("[\u200b\ufeff]", "", label).split())
        if any_case and len(key) > 1:  # `A` and `a` are two classes of letters
            key = unicodedata.normalize("NFKC", key).casefold().rstrip(".")
        if number := re.fullmatch(r"(\d+)(\.0+)?", key):
            key = unicodedata.normalize("NFKC", number[1])
        if (other := first.setdefault(key, (label, where)))[0] != label:
            raise MetasplitError(
                f"{where} has the label {short(label)}, and {other[1]} has {short(other[0])}. Spell them alike if "
                "they are one class, and clearly apart if not."
            )


def _split_key(columns: dict[str, list[str]]) -> str | None:
    """A `set` or a `phase` may be something else altogether."""
    values = {key: set(cells) for key, cells in columns.items()} if len(columns) > 1 else {}
    headed = (
        key for key in SPLIT_KEYS if key in values and (key in SPLIT_KEYS[:3] or any(map(split_named, values[key])))
    )
    return next(headed, None) or next((key for key in values if all(map(split_named, values[key]))), None)


def _file_and_label(
    path: Path, columns: dict[str, list[str]], declared: Sequence[str]
) -> tuple[str | None, str | None, bool]:
    """Their keys, and whether no header calls the second a label."""
    pictured = [key for key, cells in columns.items() if any(map(is_picture, cells))]
    headed = [key for key in FILE_KEYS if key in (pictured or columns)]
    if len(pictured) != 1 and not (headed and (pictured or any(key in columns for key in (*LABEL_KEYS, *declared)))):
        if pictured:
            raise MetasplitError(f"{path} has several columns of pictures. Give it the header `filename,label`.")
        wnid = () if path.suffix.lower().startswith(".json") else ("wnid",)  # beside it, a CSV file has English names
        names = (key for key in (*declared, *wnid, *LABEL_KEYS, "name", *columns) if key and key in columns)
        folder = next((key for key in ("folder", "classroot") if key in columns), None)
        return folder, next((key for key in names if key != folder), None), False
    file = (headed or pictured)[0]
    if label := label_key(path, {key: columns[key] for key in columns if key != file}, declared):
        return file, label, False
    others = [key for key in columns if key != file and key not in NO_LABEL_KEYS]
    others = [key for key in others if key == "name"] if path.suffix.lower().startswith(".json") else others
    if len(others) > 1:
        raise MetasplitError(
            f"{path} does not say which column is the class. Give it the header `filename,label`, or set "
            "data.label_column to that column's name or number."
        )
    return file, others[0] if others else None, True


def _declared_label(table: Path) -> list[str]:
    """Meta-Album names the column in an info.json. Any other file of that name means nothing here."""
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return [key_of(json.loads(table.with_name("info.json").read_bytes())["category_column_name"])]
    return []

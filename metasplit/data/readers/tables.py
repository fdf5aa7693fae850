"""Makes records of a table in any syntax: CSV, text or JSON, as published or as a spreadsheet saved it again."""

import contextlib
import csv
import io
import itertools
import json
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from metasplit.data.filesystem import normalised, refuse_failed_download
from metasplit.data.images import SUFFIXES
from metasplit.data.readers.places import split_named
from metasplit.errors import MetasplitError

# The names of columns, as `key_of` spells them, with the surest first.
FILE_KEYS = (
    *("filename", "file", "image", "imagename", "path", "filepath", "imagepath", "imagefile", "imageid"),
    *("img", "imgpath", "imgname", "fname"),
)
LABEL_TIERS = (
    ("classname", "class", "label"),
    ("labelname", "categoryname", "category", "wnid", "synset", "species", "classid", "target"),
    ("categoryid", "labelid", "classidx", "classindex", "labelidx", "labelindex"),
)
LABEL_KEYS = tuple(itertools.chain(*LABEL_TIERS))
SPLIT_KEYS = ("metasplit", "split", "subset", "set", "partition", "phase")
TITLE_ROWS = 10
IMAGE_THEN_SPACE = re.compile(rf"(.+?(?:{'|'.join(map(re.escape, SUFFIXES))})) +(\S.*)", re.IGNORECASE)


class Line(NamedTuple):
    number: int
    cells: list[str]


class Record(NamedTuple):
    place: str
    """In its file: "line 3"."""
    fields: dict[str, str]
    """By the key of each column or, where there is no header, by its number from 1."""
    names: tuple[str, ...] = ()
    """The class names that its label counts into."""


def key_of(text: str) -> str:
    """FILE_NAME, "File name" and file_names are one key."""
    key = re.sub(r"[\s_-]", "", text.lower())
    return {"classes": "class", "categories": "category"}.get(key) or re.sub(r"(?<=[^s])(?<!specie)s$", "", key)


def is_picture(name: str) -> bool:
    return name.lower().endswith(SUFFIXES)


def short(value: object) -> str:
    text = repr(value)
    return text if len(text) <= 100 else f"{text[:48]}...{text[-48:]}"


def read_lines(path: Path, delimiters: str = "\t;,") -> tuple[str, Iterator[Line]]:
    """The first of the `delimiters` that all lines have, titles aside, and the lines that are not empty."""
    text = _read_text(path)
    lines = [line for line in re.sub('"[^"]*"', "q", text).splitlines() if line.strip()]
    starts = range(min(TITLE_ROWS, len(lines)))
    shared = (one for start in starts for one in delimiters if all(one in line for line in lines[start:]))
    delimiter = next(itertools.chain(shared, (one for line in lines for one in delimiters if one in line)), "\t")
    return delimiter, _parsed(path, text, delimiter)


def _parsed(path: Path, text: str, delimiter: str) -> Iterator[Line]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    try:
        for cells in ([cell.strip() for cell in row] for row in reader):
            if any(cells) and not (reader.line_num == 1 and cells[0].lower().startswith("sep=")):  # Excel's hint
                yield Line(reader.line_num, cells)
    except csv.Error as error:
        raise MetasplitError(f"{path}, line {reader.line_num}: {error}. Check its quotes.") from error


def read_records(path: Path, known: Collection[str] = ()) -> list[Record]:
    """`known` are further keys that mark a header."""
    if path.suffix.lower() not in (".json", ".jsonl"):
        records = _text_records(path, {*FILE_KEYS, *LABEL_KEYS, *SPLIT_KEYS, "name", *known})
    else:
        try:
            text = _read_text(path)
            if path.suffix.lower() == ".jsonl":  # blank lines stay, so that an error has the right line
                text = "[" + re.sub(r"(?<=\S)(?=[ \t]*\n\s*\S)", ",", text) + "]"
            records = list(_json_splits(json.loads(text, object_pairs_hook=_without_repeats)))
        except json.JSONDecodeError as error:
            raise MetasplitError(f"{path}, line {error.lineno}, is not JSON: {error.msg}. Correct it.") from error
        except (ValueError, RecursionError) as error:
            raise MetasplitError(f"{path} is no list of classes or images: {str(error)[:200]}. Correct it.") from error
    if not records:
        raise MetasplitError(f"{path} has no rows. Get the list again.")
    return records


def _read_text(path: Path) -> str:
    refuse_failed_download(path)
    with contextlib.suppress(UnicodeDecodeError):
        if "\0" not in (text := path.read_text(encoding="utf-8-sig")):
            return normalised(text)
    raise MetasplitError(f"{path} is not UTF-8 text. Save it again as UTF-8 (in Excel, “CSV UTF-8”).")


def _text_records(path: Path, known: Collection[str]) -> list[Record]:
    lines = list(read_lines(path)[1])
    has_columns = any(is_picture(c) or split_named(c) for _, cells in lines if len(cells) > 1 for c in cells)
    if path.suffix.lower() not in (".csv", ".tsv") and not has_columns:
        lines = list(read_lines(path, "\t")[1])  # a class's name may hold commas
    for _, cells in lines:
        if len(cells) == 1 and (match := IMAGE_THEN_SPACE.fullmatch(cells[0])):
            cells[:] = match.groups()
    if len(lines) == 1 and not any(is_picture(cell) or key_of(cell) in known for cell in lines[0].cells):
        lines = [Line(lines[0].number, [cell]) for cell in lines[0].cells if cell]  # all the classes on one line
    header, body = _header(path, lines, known)
    if len(splits := {at: split for at, cell in enumerate(header) if (split := split_named(cell))}) == 3:
        cells_by_split = ((n, cells[at], splits[at]) for at in splits for n, cells in body if any(cells[at : at + 1]))
        return [Record(f"line {number}", {"1": cell, "split": split}) for number, cell, split in cells_by_split]
    keys = list(map(key_of, header))
    widths = [max(at for at, cell in enumerate(cells) if cell) + 1 for _, cells in body]
    # An unquoted separator would cut a name short. FEAT's last column spans many cells, but the same in each row.
    may_span = len(set(widths)) == 1 and keys and keys[-1] not in known
    if not may_span and any(is_picture(cell) for _, cells in body for cell in cells):
        for number in (
            line.number for line, width in zip(body, widths, strict=True) if width > (len(keys) or widths[0])
        ):
            raise MetasplitError(
                f"{path}, line {number}, has more cells than the {'header' if header else 'first row'}. "
                "Quote names that hold the separator."
            )
    keys = [key if key not in keys[:at] else f"{key} again" for at, key in enumerate(keys)]
    keys = keys or [str(at + 1) for at in range(max(widths, default=0))]
    return [Record(f"line {number}", dict(zip(keys, cells, strict=False))) for number, cells in body]


def _header(path: Path, lines: list[Line], known: Collection[str]) -> tuple[list[str], list[Line]]:
    """The header's cells, if there is one, and the lines of data."""
    first = next((at for at, line in enumerate(lines) if any(map(is_picture, line.cells))), None)
    above, known = lines[:first], {*known} - {*FILE_KEYS} if first is None else known
    for at, (_, cells) in enumerate(above[:TITLE_ROWS]):
        splits, filled = set(map(split_named, cells)) - {None}, sum(map(bool, cells))
        is_named = filled > 1 and len(splits) != 1 and any(key_of(cell) in known for cell in cells)
        if first is None and len(splits) < 3 and any(sum(map(bool, line.cells)) >= filled for line in lines[:at]):
            continue  # what is above is no title, so this is a class that is called `label` or the like
        is_from_pandas = at == 0 and len(cells) == 2 and not cells[0]
        later = zip(*(line.cells for line in lines[at + 1 :]), strict=False)
        heads_splits = filled > 1 and not splits and any(all(map(split_named, column)) for column in later)
        if is_named or len(splits) == 3 or is_from_pandas or (heads_splits and first is None):
            return cells, lines[at + 1 :]
    if first is None:
        return [], lines
    column = next(at for at, cell in enumerate(lines[first].cells) if is_picture(cell))
    # A row above the first image that looks like a file is data, such as a picture of another format.
    if first > 2 * TITLE_ROWS or any(re.search(r"\.\w{2,4}$", "".join(c[column : column + 1])) for _, c in above):
        raise MetasplitError(
            f"{path} starts with {short(lines[0].cells[:4])}, not with the header `filename,label`. Add that line."
        )
    return above[-1].cells if above and len(above[-1].cells) == len(lines[first].cells) else [], lines[first:]


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    content = {normalised(key): value for key, value in pairs}
    if len(content) < len(pairs):
        raise ValueError(
            f"it has the key {short(Counter(normalised(key) for key, _ in pairs).most_common()[0][0])} twice"
        )
    return content


def _json_splits(content: Any) -> Iterator[Record]:
    """The keys of the splits may lie at any depth, as long as there is one set of them."""

    def holders(node: Any, fewest: int) -> list[dict[str, Any]]:
        nested = {key: value for key, value in node.items() if isinstance(value, list | dict)}
        if len(parts := {key: value for key, value in nested.items() if split_named(key)}) >= fewest:
            return [parts]
        return [found for value in nested.values() if isinstance(value, dict) for found in holders(value, 3)]

    if isinstance(content, dict) and len(found := holders(content, 2)) == 1:
        if len(set(map(split_named, found[0]))) < len(found[0]):
            raise ValueError(f"two of its keys {short(list(found[0]))} name one split")
        for key, part in found[0].items():
            yield from (r._replace(fields=r.fields | {"metasplit": key}) for r in _json_records(part, f" of {key}"))
    elif isinstance(content, dict) and (inner := [key for key in content if key_of(key).endswith("split")]):
        yield from _json_splits(content[inner[0]]) if isinstance(content[inner[0]], dict) else _json_records(content)
    else:
        yield from _json_records(content)


def _json_records(content: Any, within: str = "", above: tuple[str, ...] = ()) -> Iterator[Record]:
    if isinstance(content, list):
        yield from (Record(f"item {at}{within}", _fields(item, above)) for at, item in enumerate(content, 1))
    elif not isinstance(content, dict):
        raise ValueError(f"it has {short(content)} where a list belongs")
    elif not above and (table := _coco(content) or _parallel_lists(content)):
        yield from (record._replace(names=table[1]) for record in _json_records(table[0], within))
    else:
        gives_splits = all(isinstance(value, str) and split_named(value) for value in content.values())
        for key, value in content.items():
            if isinstance(value, list | dict):  # a class with its images, or a group with its classes
                yield from _json_records(value, f" of {short(key)}{within}", (*above, key))
            else:  # an image and its class, a class and its split or number, or a number and its class
                name = value if key.isdigit() and isinstance(value, str) and not gives_splits else key
                fields = _fields([key, value] if is_picture(key) and not gives_splits else name, above)
                yield Record(f"key {short(key)}{within}", fields | ({"split": value} if gives_splits else {}))


def _coco(content: dict[str, Any]) -> tuple[list[Any], tuple[str, ...]] | None:
    """COCO's form, which iNaturalist has too, if it puts every image in exactly one category."""
    with contextlib.suppress(LookupError, TypeError, ValueError):
        names = {category["id"]: category["name"] for category in content["categories"]}
        if len(set(names.values())) < len(names):  # a plant and an animal may share a name
            names = {number: number for number in names}
        labels = defaultdict(set)
        for annotation in content["annotations"]:
            labels[annotation["image_id"]].add(names[annotation["category_id"]])
        return [image | {"classname": name} for image in content["images"] for (name,) in [labels[image["id"]]]], ()
    return None


def _parallel_lists(content: dict[str, Any]) -> tuple[list[Any], tuple[str, ...]] | None:
    """One item for each class or image, and the class names that the labels count into."""
    lists = {key_of(key): value for key, value in content.items() if isinstance(value, list)}
    if len(lists) > 1 and all(value and is_picture(str(value[0])) for value in lists.values()):
        return None  # from each class to its images, whatever the classes are called

    def first(*keys: str) -> Any:
        return next((lists[key] for key in keys if key in lists), None)

    names = first("classname", "labelname", "categoryname", "class", "category", "wnid", "label")
    kind, paths = ("folder", lists["classroot"]) if "classroot" in lists else ("file", first(*FILE_KEYS))
    if paths is None or not all(isinstance(path, str) for path in paths):
        items = paths or names or first("sample", "data", "item")
        return None if items is None else (items, ())
    labels = (kind == "file" and first("imagelabel", "label", "target", "classid")) or names
    if labels is None:
        return [{kind: path} for path in paths], ()
    if len(labels) != len(paths):
        raise ValueError(f"it has {len(paths)} paths and {len(labels)} classes for them")
    counts = names is not None and labels is not names and all(_text(label).isdecimal() for label in labels)
    items = [{kind: path, "label": label} for path, label in zip(paths, labels, strict=True)]
    return items, tuple(map(_text, names)) if counts else ()


def _fields(item: Any, above: Sequence[str]) -> dict[str, str]:
    if isinstance(item, dict):
        return {key_of(key): _text(value) for key, value in item.items() if not isinstance(value, list | dict)}
    words = list(map(_text, item if isinstance(item, list) and item else [item]))
    if not is_picture(words[0]):
        return {"class": "/".join([*above, *words]) if all(words) else ""}
    # After an image may come its class's number and name.
    return {"file": words[0]} | ({"name": words[-1]} if words[1:] else {"label": "/".join(above)} if above else {})


def _text(value: Any) -> str:
    if isinstance(value, list | dict):
        raise ValueError(f"it has {short(value)} where a name belongs")
    value = int(value) if isinstance(value, float) and value.is_integer() else value
    return "" if value is None else normalised(str(value).strip())

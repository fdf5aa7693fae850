"""Lists in JSON files: of classes or of images, as plain lists, parallel lists, records or a mapping from classes."""

import contextlib
import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from metasplit.data.filesystem import normalised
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

FILES = (*FILE_KEYS, *RARER_FILE_KEYS)
LABELS = (*LABEL_KEYS, *RARER_LABEL_KEYS)
DEEPEST = 4


class _NotUnderstood(Exception):
    """Its text completes "but ..."."""


class _Numbered(NamedTuple):
    """An item whose label counts into a list of names."""

    item: Any
    names: tuple[str, ...]
    number: int


def read_json(path: Path, all_splits: bool = False) -> list[Entry]:
    """With `all_splits`, the file is expected to say which split each entry is in."""
    try:
        text = read_text(path)
        if path.suffix.lower() == ".jsonl":  # blank lines stay, so that an error has the right line
            text = "[" + re.sub(r"(?<=\S)(?=[ \t]*\n\s*\S)", ",", text) + "]"
        content = json.loads(text, object_pairs_hook=_without_repeats)
        listed = list(_splits(path, content) if all_splits else _entries(path, content, ""))
        if not listed:
            raise _NotUnderstood("it names no class")
        return listed
    except json.JSONDecodeError as error:
        raise MetasplitError(f"{path}, line {error.lineno}, is not JSON: {error.msg}. Correct it.") from error
    except (_NotUnderstood, ValueError, RecursionError) as error:
        raise MetasplitError(
            f"{path} looks like a split, but {error if isinstance(error, _NotUnderstood) else 'is not plain JSON'}. "
            "Make it a list of class names, give other lists at data.lists, or rename it if it is none."
        ) from error


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    content = {normalised(key): value for key, value in pairs}
    if len(content) < len(pairs):
        repeated = Counter(normalised(key) for key, _ in pairs).most_common(1)[0][0]
        raise _NotUnderstood(f"it has the key {short(repeated)} twice")
    return content


def _splits(path: Path, content: Any) -> Iterator[Entry]:
    if not isinstance(content, dict):
        yield from _entries(path, content, "")
        return
    keys = {key: split for key in content if (split := split_named(key)) and isinstance(content[key], list | dict)}
    if len(keys) > 1:
        if len(set(keys.values())) < len(keys):
            raise _NotUnderstood(f"two of its keys {short(list(keys))} name one split")
        for key, split in keys.items():
            yield from (entry._replace(split=split) for entry in _entries(path, content[key], f" of {key}"))
    elif content and all(isinstance(value, str) for value in content.values()) and _mostly_splits(content):
        for name, word in content.items():
            yield Entry(path, f"key {short(name)}", as_path(name), split=_split(word))
    elif inner := [value for key, value in content.items() if key_of(key) in ("split", "classsplit", "metasplit")]:
        yield from _splits(path, inner[0])
    elif len(holders := list(_with_three_splits(content))) == 1:
        yield from _splits(path, holders[0])
    else:
        yield from _entries(path, content, "")


def _with_three_splits(content: dict[str, Any], depth: int = DEEPEST) -> Iterator[dict[str, Any]]:
    if len({split_named(key) for key, value in content.items() if isinstance(value, list | dict)} - {None}) == 3:
        yield content
    elif depth:
        for value in content.values():
            yield from _with_three_splits(value, depth - 1) if isinstance(value, dict) else ()


def _mostly_splits(content: dict[str, str]) -> bool:
    return 2 * sum(split_named(value) is not None for value in content.values()) > len(content)


def _entries(path: Path, content: Any, within: str, above: tuple[str, ...] = ()) -> Iterator[Entry]:
    if len(above) > DEEPEST:
        raise _NotUnderstood("it is nested too deeply")
    if isinstance(content, list):
        for number, item in enumerate(content, 1):
            yield _item(path, f"item {number}{within}", item, above)
    elif not isinstance(content, dict):
        raise _NotUnderstood(f"it has {short(content)} where a list belongs")
    elif not above and (rows := _coco_images(content) or _parallel_lists(content)) is not None:
        yield from _entries(path, rows, within)
    else:
        for key, value in content.items():
            if isinstance(value, list | dict):  # a class with its images, or a group with its classes
                yield from _entries(path, value, f" of {short(key)}{within}", (*above, key))
            else:
                yield _item(path, f"key {short(key)}{within}", _pair(key, value), above)


def _coco_images(content: dict[str, Any]) -> list[Any] | None:
    """COCO's form, which iNaturalist has too, if it puts every image in exactly one category."""
    with contextlib.suppress(LookupError, TypeError, ValueError):
        names = {category["id"]: category["name"] for category in content["categories"]}
        if len(set(names.values())) < len(names):  # a plant and an animal may share a name
            names = {number: number for number in names}
        labels = defaultdict(set)
        for annotation in content["annotations"]:
            labels[annotation["image_id"]].add(names[annotation["category_id"]])
        return [image | {"classname": name} for image in content["images"] for (name,) in [labels[image["id"]]]]
    return None


def _parallel_lists(content: dict[str, Any]) -> list[Any] | None:
    """As one item for each class or image."""
    lists = {key_of(key): value for key, value in content.items() if isinstance(value, list)}
    if len(lists) > 1 and all(value and _is_image(str(value[0])) for value in lists.values()):
        return None  # from each class to its images, whatever the classes are called

    def first(*keys: str) -> list[Any] | None:
        return next((lists[key] for key in keys if key in lists), None)

    names = first("classname", "labelname", "categoryname", "class", "category", "wnid", "label")
    if (roots := first("classroot")) is not None:
        return _zipped("folder", roots, names)
    if (files := first(*FILES)) is None or not all(isinstance(file, str) for file in files):
        return first(*FILES, "sample", "data", "item") if names is None or files is not None else names
    labels = first("imagelabel", "label", "target", "classid")
    if labels is None or names is None or labels is names:
        return _zipped("file", files, names if labels is None else labels)
    texts, known = [_text(label) for label in labels], tuple(map(_text, names))
    if not all(text.isdecimal() for text in texts):
        return _zipped("file", files, labels)
    numbers = list(map(int, texts))
    from_zero = [known[number] for number in numbers] if max(numbers, default=0) < len(known) else labels
    return [_Numbered(row, known, n) for row, n in zip(_zipped("file", files, from_zero), numbers, strict=True)]


def _zipped(kind: str, paths: list[Any], labels: list[Any] | None) -> list[Any]:
    if labels is None:
        return [{kind: path} for path in paths]
    if len(labels) != len(paths):
        raise _NotUnderstood(f"it has {len(paths)} paths and {len(labels)} classes for them")
    return [{kind: path, "label": label} for path, label in zip(paths, labels, strict=True)]


def _pair(key: str, value: Any) -> Any:
    """An image and its class, a class and its number, or a number and its class."""
    if _is_image(key):
        return [key, value]
    return value if key.isdigit() and isinstance(value, str) else key


def _item(path: Path, place: str, item: Any, above: tuple[str, ...]) -> Entry:
    if isinstance(item, _Numbered):
        return _item(path, place, item.item, above)._replace(names=item.names, number=item.number)
    if isinstance(item, dict):
        fields = {key_of(key): value for key, value in item.items()}
        labels = LABELS if fields.keys().isdisjoint(FILES) else (*LABELS, *CLASS_NUMBER_KEYS)
        # A `set` or a `phase` may be something else altogether.
        splits = [key for key in SPLIT_KEYS if key in ("split", "subset") or split_named(str(fields.get(key)))]
        file, folder, label, word = (
            next((fields[key] for key in keys if key in fields), None)
            for keys in (FILES, ("folder", "classroot"), (*labels, "name"), splits)
        )
        if file is None and folder is None:
            folder, label = label, None
        if file is None and folder is None:
            raise _NotUnderstood(f"its {place} has none of the keys `filename`, `class` and `label`")
        name, split = as_path(_text(folder if file is None else file)), None if word is None else _split(word)
        text, guessed = None if label is None else _text(label), fields.keys().isdisjoint(labels)
        return Entry(path, place, name, text, file is not None, split, guessed=guessed)
    words = [_text(word) for word in item] if isinstance(item, list) and item else [_text(item)]
    if _is_image(words[0]):  # then perhaps its class's number and name
        label = words[-1] if words[1:] else "/".join(above) or None
        return Entry(path, place, as_path(words[0]), label, True, guessed=len(words) > 1)
    return Entry(path, place, as_path("/".join([*above, *words])))


def _text(value: Any) -> str:
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if type(value) not in (str, int) or not str(value).strip():
        raise _NotUnderstood(f"it has {short(value)} where a name belongs")
    return normalised(str(value).strip())


def _split(word: Any) -> str:
    if (split := split_named(_text(word))) is None:
        raise _NotUnderstood(f"it names the split {short(word)}")
    return split


def _is_image(name: str) -> bool:
    return name.lower().endswith(SUFFIXES)

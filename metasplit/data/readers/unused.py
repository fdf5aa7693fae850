"""Makes sure that no split is passed over in silence."""

import contextlib
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path

from metasplit.data.filesystem import entries, is_folder, normalised
from metasplit.data.readers.base import Found, Request
from metasplit.data.readers.hints import (
    CELL_ENDS,
    counts_images,
    loosely,
    numbers_classes,
    shares_out_classes,
    splits_by_column,
    words_of,
)
from metasplit.data.readers.listing import Entry
from metasplit.data.readers.lists import LARGEST_GUESS, classes_by_split, labels_images, read_if_lists, read_list
from metasplit.data.readers.places import (
    ARRAY_SUFFIXES,
    CODE_SUFFIXES,
    LIST_SUFFIXES,
    UNREAD_BINARY_SUFFIXES,
    documents,
    list_folders,
)
from metasplit.data.readers.triples import SPELLINGS, SPLIT_OF, find_splits, split_named, triples_among
from metasplit.data.remarks import remark
from metasplit.errors import MetasplitError

PLAIN_WORDS = {word for known in SPELLINGS.values() for word in known}
PACKED = (".gz", ".zip", ".tgz", ".tar")
PACKED_OR_PROSE = (*PACKED, ".md", ".rst", ".pdf", ".docx")
DIVIDES_IMAGES = "%s divides the images of each class, not the classes, so it is no few-shot split."


def refuse_unread_splits(request: Request, classes: Collection[str], understood: Path | None = None) -> None:
    """Called before classes are dealt at random, when no list beside them could be followed."""
    for folder in list_folders(request.root):
        for entry in entries(folder, lambda entry: _is_named_as_a_split(Path(entry.name)) and not is_folder(entry)):
            raise _unread(Path(entry.path))
        files = documents(folder)
        for file in suspected_splits(folder, [file for file in files if file != understood], set(classes), remark):
            if file != folder and not splits_by_column(file, set(classes)):  # its own fault, if it has one, says more
                if file.stem.lower() in PLAIN_WORDS:
                    find_splits(folder, "{}" + file.suffix)
                if file.suffix.lower() in LIST_SUFFIXES:
                    read_list(file, all_splits=not splits_in_name(file))
            raise _unread(file)
        if understood and understood in files:
            if splits_by_column(understood, set(classes)):
                raise _unread(understood)
            if len(classes_by_split(read_list(understood, all_splits=True))) > 1:
                remark(DIVIDES_IMAGES, understood)


def suspected_splits(
    folder: Path, files: list[Path], classes: set[str], say: Callable[..., None] = lambda *_: None
) -> Iterator[Path]:
    """Which of these files of a folder look like a split of the classes. `say` is told why others are passed over."""
    if folder.name.lower() in PLAIN_WORDS and len(files) > 1 and {file.stem for file in files} < classes:
        yield folder  # it has a file for each of its classes
    lists = read_if_lists(files)
    of_images = _dividing_images(lists, classes)
    if of_images:
        say(DIVIDES_IMAGES, of_images[0])
    for file in (file for file in files if file not in of_images):
        listed = lists.get(file)
        if splits_by_column(file, classes):
            yield file
        elif listed and labels_images(listed) and (len(classes_by_split(listed)) > 1 or not splits_in_name(file)):
            if len(classes_by_split(listed)) > 1:
                say(DIVIDES_IMAGES, file)
            elif listed[0].label and not {entry.label for entry in listed} & classes:
                say("The folders are the classes. To take them from %s, give it as data.lists.", file)
        elif _looks_like_a_split(file, files, classes, say):
            yield file


def _unread(file: Path) -> MetasplitError:
    return MetasplitError(
        f"{file} looks like a split, but not like one that can be followed, and dealing the classes at random would "
        "ignore it. Name each split's classes in train.txt, val.txt and test.txt at data.lists, or move the file if "
        "it is no split."
    )


def _is_named_as_a_split(file: Path) -> bool:
    """For files that are not looked into: splits.zip and train.csv.gz, but not train.zip, which holds images."""
    packed_list = Path(file.stem).suffix.lower() in LIST_SUFFIXES and bool(splits_in_name(file))
    return file.suffix.lower() in PACKED_OR_PROSE and (packed_list or bool({"split", "splits"} & {*_words(file)}))


def is_packed_split(file: Path) -> bool:
    return file.suffix.lower() in PACKED and _is_named_as_a_split(file)


def report_contrary_lists(found: Found, folders: Collection[Path]) -> None:
    """Where one split was taken, and another beside it says otherwise."""
    if not isinstance(found.layout, Mapping):
        return
    taken = {name: split for split, classes in found.layout.items() for name in classes}
    used = {file for file in found.files if isinstance(file, Path)}
    for folder in folders:
        for file, classes in other_splits([file for file in documents(folder) if file not in used]):
            if any(split and taken.get(name, split) != split for split, names in classes.items() for name in names):
                remark("%s gives another split, which is not used. To use it, give it as data.lists.", file)


def other_splits(files: list[Path]) -> Iterator[tuple[Path, dict[str | None, set[str]]]]:
    files = [file for file in files if file.suffix.lower() in LIST_SUFFIXES]
    for triple in triples_among(files).values():
        with contextlib.suppress(MetasplitError):
            listed = [entry._replace(split=split) for split, file in triple.items() for entry in read_list(file)]
            if not labels_images(listed):
                yield triple["train"], classes_by_split(listed)
    for file in files:
        with contextlib.suppress(MetasplitError, OSError):
            if file.stat().st_size < LARGEST_GUESS and not labels_images(listed := read_list(file, all_splits=True)):
                yield file, classes_by_split(listed)


def _dividing_images(lists: Mapping[Path, list[Entry]], classes: set[str]) -> list[Path]:
    """Lists for two or more splits that each have several images of every class, as Food-101's and DTD's do."""

    def named(entry: Entry) -> set[str]:
        return classes & {*entry.parts[:-1], entry.label or ""}

    found = [
        file
        for file, listed in lists.items()
        if splits_in_name(file) and all(map(named, listed)) and set().union(*map(named, listed)) == classes
    ]
    return found if len(set().union(*map(splits_in_name, found))) > 1 else []


def _looks_like_a_split(file: Path, neighbours: list[Path], classes: set[str], say: Callable[..., None]) -> bool:
    words, splits = _words(file), splits_in_name(file)
    by_name = bool({"split", "splits"} & {*words, file.parent.name.lower()}) or file.stem.lower() in PLAIN_WORDS
    if file.suffix.lower() in CODE_SUFFIXES:  # train.py is no split, unless its text is one
        words, splits, by_name = [], set(), False
    if words[:1] in (["readme"], ["license"], ["licence"]):
        return False
    if file.suffix.lower() in (*ARRAY_SUFFIXES, *UNREAD_BINARY_SUFFIXES):
        others = [other for other in neighbours if other.suffix == file.suffix and splits_in_name(other) - splits]
        return by_name or "partition" in words or bool(splits and others) or (bool(splits) and "classes" in words)
    try:
        text = text_of(file)
    except OSError:
        return by_name or bool(splits)
    if by_name and _flags_each_image(text, classes):
        say(DIVIDES_IMAGES, file)
        return False
    if numbers_classes(text, len(classes), is_one_split=bool(splits)) or shares_out_classes(text, classes):
        return True
    if not by_name and counts_images(file, classes):
        return False
    cells = {cell.strip(" -*#") for cell in CELL_ENDS.split(text)}
    for row in filter(None, map(str.split, text.splitlines())):
        cells.update(row if len(row) == 2 or split_named(row[0].rstrip(":")) else ())
    lines = {line.strip() for line in text.splitlines()}
    # A log is full of numbers, so a class that is one counts only on a line of its own.
    named = {name for name in classes & cells if not name.isdigit() or name in lines or f'"{name}"' in text}
    spellings = set(map(loosely, cells)) - {""}
    named |= {name for name in classes if not loosely(name).isdigit() and loosely(name) in spellings}
    keys = {split_named(cell) or _group_named(cell) for cell in cells - classes if len(cell) < 30} - {None}
    splits |= {*filter(_group_named, words), *PLAIN_WORDS & {file.parent.name.lower()}}
    if splits and (len(named) < len(classes) or "classes" in words) and (len(named) > 1 or "classes" in words):
        return True
    return by_name or (len(keys) > 1 and len(named) > 1)


def _group_named(text: str) -> str | None:
    """Other words by which people divide classes. They do not say which split is meant."""
    match = re.fullmatch(r"((un)?(seen|known)|source|target|held.?out|hold.?out|fold.?\d+)(.?classes)?", text.lower())
    return match and match[1]


def _flags_each_image(text: str, classes: set[str]) -> bool:
    """As CUB's train_test_split.txt does: an image's number, then 0 or 1."""
    rows = [line.split() for line in text.splitlines() if line.strip()]
    return len(rows) > 2 * len(classes) and all(len(row) == 2 and row[1] in ("0", "1") for row in rows)


def text_of(file: Path, most: int = LARGEST_GUESS) -> str:
    """To look into a file of any encoding."""
    with file.open(encoding="utf-8-sig", errors="replace") as stream:
        return normalised(stream.read(most)).replace("\0", "")


def _words(file: Path) -> list[str]:
    return words_of(file.stem)


def splits_in_name(file: Path) -> set[str]:
    words = [word.removesuffix("classes").removesuffix("set").removesuffix("list") for word in _words(file)]
    return {SPLIT_OF[word] for word in words if word in SPLIT_OF}

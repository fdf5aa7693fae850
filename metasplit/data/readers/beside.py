"""Stops where a split of the data's classes lies just outside `data.root`, as when the root is the folder of images."""

import contextlib
import itertools
import os
import re
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

from metasplit.data.filesystem import entries, subfolders, walk
from metasplit.data.images import is_image
from metasplit.data.readers.hints import CELL_ENDS, loosely, numbers_classes, words_of
from metasplit.data.readers.places import (
    ARRAY_SUFFIXES,
    MANY_DOCUMENTS,
    UNREAD_BINARY_SUFFIXES,
    documents,
    holds_few_shot_splits,
)
from metasplit.data.readers.triples import SPLIT_OF
from metasplit.data.readers.unused import is_packed_split, other_splits, splits_in_name, suspected_splits, text_of
from metasplit.errors import MetasplitError

LEVELS_ABOVE, LEVELS_BELOW = 2, 3
FOR_LISTS = re.compile(
    "((split|(file)?list|meta(data)?|annotation|label|protocol|fold|partition|imageset|fewshot|classe?"
    f"|{'|'.join(SPLIT_OF)})s?)+"
)
# A store's manifest, a run's files and the output of `predict` name classes and splits too.
OUR_OWN = re.compile('"format_version"|^path,label,confidence')

Classes = Mapping[str, Collection[str]]


def refuse_split_beside(root: Path, classes: Classes, is_dealt: bool) -> None:
    """`classes` are those of each split. Where the data brought that split, only one that contradicts it counts."""
    found = _any_split(root, classes) if is_dealt else _contrary_splits(root, classes)
    for path in found:
        follow = f"Give {path} as data.root" if path.is_dir() else "Give it as data.lists"
        instead = "the classes would be dealt at random" if is_dealt else "the root has another"
        raise MetasplitError(
            f"{path} looks like a split of these classes, but it lies outside data.root, and {instead}. "
            f"{follow} to follow it, or set data.look_beside=false to do without it."
        )


def _any_split(root: Path, classes: Classes) -> Iterator[Path]:
    names = {part for own in classes.values() for name in own for part in (name, *name.split("/"))}
    for folder in _folders_beside(root):
        with contextlib.suppress(MetasplitError, OSError):  # a neighbour that cannot be read is not ours
            if _has_split_folders(folder, root, names):
                yield folder
            is_near = folder == root.parent or (folder.parent == root.parent and "split" in folder.name.lower())
            if is_near:
                yield from (Path(entry.path) for entry in entries(folder, lambda one: is_packed_split(Path(one.name))))
            ours = [file for file in documents(folder) if _is_about(file, names, root, is_near)]
            yield from suspected_splits(folder, ours, names) if ours else ()


def _contrary_splits(root: Path, classes: Classes) -> Iterator[Path]:
    taken = {name: split for split, own in classes.items() for name in own}
    for folder in _folders_beside(root):
        with contextlib.suppress(MetasplitError, OSError):
            ours = [file for file in documents(folder) if _is_about(file, set(taken), root, is_near=False)]
            for file, other in other_splits(ours):
                given = {name: split for split, own in other.items() for name in own if split}
                if given.keys() == taken.keys() and given != taken:
                    yield file


def _folders_beside(root: Path) -> Iterator[Path]:
    """The root may lie in a home folder, so only its siblings, and folders that are named for lists, are entered."""

    def within(folder: Path, depth: int, all_count: bool) -> Iterator[Path]:
        yield folder
        with contextlib.suppress(MetasplitError):
            inner = [path for path in subfolders(folder) if not root.is_relative_to(path)] if depth else []
            named = [path for path in inner if FOR_LISTS.fullmatch("".join(words_of(path.name)))]
            others = [path for path in inner[: MANY_DOCUMENTS * all_count] if path not in named and _has_no_data(path)]
            for path in [*named[:MANY_DOCUMENTS], *others]:
                yield from within(path, depth - 1, all_count=bool(re.search("split|list", path.name.lower())))

    for above in root.parents[:LEVELS_ABOVE]:
        yield from within(above, LEVELS_BELOW, all_count=above == root.parent)


def _has_no_data(folder: Path) -> bool:
    """The lists of a neighbour that has images are about those."""
    return not any(is_image(entry.name) for entry in itertools.islice(walk(folder), 2 * MANY_DOCUMENTS))


def _has_split_folders(folder: Path, root: Path, names: set[str]) -> bool:
    """Those of which the root is one, or those that share the root's classes out as links."""
    if not holds_few_shot_splits(folder):
        return False
    splits = [path for path in subfolders(folder) if path.name.lower() in SPLIT_OF]
    return any(
        path.name in names and path.resolve().is_relative_to(root.resolve())
        for split in splits
        for path in subfolders(split)
    )


def _is_about(file: Path, names: set[str], root: Path, is_near: bool) -> bool:
    """Whether it names these classes. A split that cannot name any counts if it `is_near`."""
    says_split = bool({"split", "splits"} & {*words_of(file.stem), file.parent.name.lower()})
    if file.suffix.lower() in (*ARRAY_SUFFIXES, *UNREAD_BINARY_SUFFIXES):
        return is_near and (says_split or bool(splits_in_name(file) and "classes" in file.stem.lower()))
    if not os.access(file, os.R_OK) or OUR_OWN.search((text := text_of(file, 1 << 20))[:100]):
        return False
    cells = {word for cell in set(CELL_ENDS.split(text)) for word in (cell, *cell.split())}
    if (
        len({loosely(cell) for cell in cells} & {loosely(name) for name in names if not loosely(name).isdigit()} - {""})
        > 1
    ):
        return True
    if not is_near:
        return False
    if numbers_classes(text, len(names), is_one_split=bool(splits_in_name(file))) or len(cells & names) > 1:
        return True
    first = text.lstrip().partition("\n")[0].strip()
    return bool(splits_in_name(file)) and is_image(first) and any(entry.name == first for entry in walk(root))

"""Data that brings no split of its classes, so that `data.seed` deals one."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

import numpy as np

from metasplit.data.filesystem import ClassFiles, holds_images, named_subfolders, refuse_broken_links, subfolders
from metasplit.data.readers.base import Found, Request, from_files
from metasplit.data.readers.folders import characters, classes_in
from metasplit.data.readers.lists import labelled_images
from metasplit.data.readers.matching import report_unlisted_images
from metasplit.data.readers.places import FEWEST_CLASSES, OMNIGLOT_FOLDERS, holds_few_shot_splits, levels, list_folders
from metasplit.data.readers.unused import refuse_unread_splits, report_lists_above
from metasplit.errors import MetasplitError

T = TypeVar("T")

logger = logging.getLogger(__name__)


def read_unsplit(request: Request) -> Found | None:
    """A benchmark has a published split, so only own images are dealt, and Omniglot, which has several."""
    inner = levels(request.root)
    for level in inner:
        if any((level / name).is_dir() for name in OMNIGLOT_FOLDERS):
            return _omniglot_folders(level, request)
    pictured = {level: [path for path in subfolders(level) if holds_images(path)] for level in inner}
    parent = next((level for level in inner if len(pictured[level]) >= FEWEST_CLASSES), inner[-1])
    if request.settings.name == "folder" and (request.settings.lists or len(pictured[parent]) < FEWEST_CLASSES):
        table = labelled_images(request, list_folders(request.root))
        if table is not None:
            refuse_unread_splits(request, table[1], understood=table[0])
            report_unlisted_images([table[1]], request)
            return _deal_classes("images with a table of labels", table[0], table[1], request, [table[0]])
    for level in inner[: inner.index(parent) + 1]:
        refuse_broken_links(level)
    if request.settings.name not in ("folder", "omniglot") or request.settings.lists:
        return None
    if len(subfolders(parent)) < 2 or not pictured[parent]:
        return None
    beside = [path for level in inner[: inner.index(parent)] for path in pictured[level] if path not in inner]
    refuse_unread_splits(request, _names(parent))
    if holder := next((path for path in beside if holds_few_shot_splits(path)), None):
        raise MetasplitError(
            f"{holder} holds split folders, and dealing the classes at random would ignore them. Give it as data.root, "
            f"or give {parent} to deal them."
        )
    report_lists_above(request.root)
    if beside:
        logger.warning("Took the classes from %s, and passed over the images in %s.", parent, beside[0])
    if request.settings.name == "omniglot":
        return _merged_omniglot(parent, request)
    return _deal_classes("one folder of classes", parent, classes_in(parent, request), request)


def _names(parent: Path) -> set[str]:
    """All that a list could call a class."""
    outer = named_subfolders(parent)
    return {*outer, *(name for path in outer.values() for name in named_subfolders(path) if name != "images")}


def _deal_classes(form: str, source: Path, classes: ClassFiles, request: Request, lists: Sequence[Path] = ()) -> Found:
    held_out = max(min(5, len(classes) // 3), round(request.settings.holdout * len(classes)))
    if held_out < 2 or len(classes) - 2 * held_out < 2:
        raise MetasplitError(
            f"{source} has {len(classes)} {'classes' if lists else 'class folders'}, too few for three splits of two "
            "or more. If the classes lie further in, give that folder as data.root. Otherwise add classes, lower "
            "data.holdout, or train on other data and give these to `predict`."
        )
    parts = _three_parts(_shuffled(sorted(classes), request), held_out)
    splits = {split: {name: classes[name] for name in part} for split, part in parts.items()}
    return from_files(form, f"the classes of {source}, {_dealt(request)}", splits, request, lists)


def _merged_omniglot(parent: Path, request: Request) -> Found:
    alphabets = _shuffled(list(named_subfolders(parent).items()), request)
    held_out = max(1, round(request.settings.holdout * len(alphabets)))
    if len(alphabets) <= 2 * held_out:
        raise MetasplitError(
            f"{parent} has {len(alphabets)} alphabets, too few for three splits. Add some, or give lists at data.lists."
        )
    splits = {split: _characters(part) for split, part in _three_parts(alphabets, held_out).items()}
    return from_files("merged Omniglot by alphabets", f"the alphabets of {parent}, {_dealt(request)}", splits, request)


def _omniglot_folders(level: Path, request: Request) -> Found:
    if missing := [name for name in OMNIGLOT_FOLDERS if not (level / name).is_dir()]:
        refuse_broken_links(level)
        raise MetasplitError(f"{level} has only one of Omniglot's two folders. Unpack {missing[0]}.zip there too.")
    # Windows unzips each into a folder of its own name.
    folders = [level / name / name if (level / name / name).is_dir() else level / name for name in OMNIGLOT_FOLDERS]
    refuse_unread_splits(request, _names(folders[0]) | _names(folders[1]))
    background, evaluation = (list(named_subfolders(folder).items()) for folder in folders)
    dealt, held_out = _shuffled(background, request), max(1, len(background) // 6)
    parts = {"train": dealt[held_out:], "val": dealt[:held_out], "test": evaluation}
    split_from = f"{folders[1]} is test, and a sixth of {OMNIGLOT_FOLDERS[0]} is val, {_dealt(request)}"
    splits = {split: _characters(part) for split, part in parts.items()}
    return from_files("Omniglot by alphabets", split_from, splits, replace(request, root=level))


def _characters(alphabets: Sequence[tuple[str, Path]]) -> ClassFiles:
    return {name: files for alphabet, path in alphabets for name, files in characters(alphabet, path).items()}


def _shuffled(items: list[T], request: Request) -> list[T]:
    return [items[index] for index in np.random.default_rng(request.settings.seed).permutation(len(items))]


def _three_parts(dealt: list[T], held_out: int) -> dict[str, list[T]]:
    return {"test": dealt[:held_out], "val": dealt[held_out : 2 * held_out], "train": dealt[2 * held_out :]}


def _dealt(request: Request) -> str:
    return f"dealt at random by data.seed={request.settings.seed}"

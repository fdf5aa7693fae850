"""Data that brings no split of its classes, so that `data.seed` deals one."""

import hashlib
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from metasplit.data.filesystem import ClassFiles, holds_images, named_subfolders, refuse_broken_links, subfolders
from metasplit.data.readers.base import Found, Request, from_files
from metasplit.data.readers.folders import characters, classes_in
from metasplit.data.readers.lists import labelled_images
from metasplit.data.readers.matching import report_unlisted_images
from metasplit.data.readers.places import FEWEST_CLASSES, OMNIGLOT_FOLDERS, holds_few_shot_splits, levels, list_folders
from metasplit.data.readers.unused import refuse_unread_splits
from metasplit.data.remarks import remark
from metasplit.errors import MetasplitError


def read_unsplit(request: Request) -> Found | None:
    found = _deal(request)
    return found and replace(found, is_dealt=True)


def _deal(request: Request) -> Found | None:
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
    if not request.settings.may_be_dealt or request.settings.lists:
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
    if beside:
        remark("Took the classes from %s, and passed over the images in %s.", parent, beside[0])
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
    parts = _three_parts(sorted(classes), held_out, request)
    splits = {split: {name: classes[name] for name in part} for split, part in parts.items()}
    return from_files(form, f"the classes of {source}, {_dealt(request)}", splits, request, lists)


def _merged_omniglot(parent: Path, request: Request) -> Found:
    alphabets = named_subfolders(parent)
    held_out = max(1, round(request.settings.holdout * len(alphabets)))
    if len(alphabets) <= 2 * held_out:
        raise MetasplitError(
            f"{parent} has {len(alphabets)} alphabets, too few for three splits. Add some, or give lists at data.lists."
        )
    parts = _three_parts(list(alphabets), held_out, request)
    splits = {split: _characters(alphabets, part) for split, part in parts.items()}
    return from_files("merged Omniglot by alphabets", f"the alphabets of {parent}, {_dealt(request)}", splits, request)


def _omniglot_folders(level: Path, request: Request) -> Found:
    if missing := [name for name in OMNIGLOT_FOLDERS if not (level / name).is_dir()]:
        refuse_broken_links(level)
        raise MetasplitError(f"{level} has only one of Omniglot's two folders. Unpack {missing[0]}.zip there too.")
    # Windows unzips each into a folder of its own name.
    folders = [level / name / name if (level / name / name).is_dir() else level / name for name in OMNIGLOT_FOLDERS]
    refuse_unread_splits(request, _names(folders[0]) | _names(folders[1]))
    background, evaluation = map(named_subfolders, folders)
    dealt, held_out = _shuffled(list(background), request), max(1, len(background) // 6)  # a published set never grows
    parts = {"train": (background, dealt[held_out:]), "val": (background, dealt[:held_out])}
    splits = {split: _characters(*part) for split, part in (parts | {"test": (evaluation, list(evaluation))}).items()}
    split_from = f"{folders[1]} is test, and a sixth of {OMNIGLOT_FOLDERS[0]} is val, {_dealt(request)}"
    return from_files("Omniglot by alphabets", split_from, splits, replace(request, root=level))


def _characters(folders: dict[str, Path], alphabets: Collection[str]) -> ClassFiles:
    return {name: files for alphabet in alphabets for name, files in characters(alphabet, folders[alphabet]).items()}


def _shuffled(items: list[str], request: Request) -> list[str]:
    return [items[index] for index in np.random.default_rng(request.settings.seed).permutation(len(items))]


def _three_parts(names: list[str], held_out: int, request: Request) -> dict[str, list[str]]:
    """Test and val are the two ends of an order that no other name affects, so a new name displaces one at most."""
    if request.settings.legacy:
        dealt = _shuffled(names, request)
        return {"test": dealt[:held_out], "val": dealt[held_out : 2 * held_out], "train": dealt[2 * held_out :]}
    dealt = sorted(names, key=lambda name: hashlib.sha256(ascii((request.settings.seed, name)).encode()).digest())
    return {"test": dealt[:held_out], "val": dealt[-held_out:], "train": dealt[held_out:-held_out]}


def _dealt(request: Request) -> str:
    return f"dealt at random by data.seed={request.settings.seed}" + " and data.legacy=true" * request.settings.legacy

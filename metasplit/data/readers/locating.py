"""Finds what a list names. Lists come from other machines, so only the end of a path can be relied on."""

import functools
import os
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path

from metasplit.data.filesystem import entries, is_folder, name_of, same_name_twice, walk
from metasplit.data.images import is_image
from metasplit.data.readers.listing import Entry
from metasplit.data.readers.places import OMNIGLOT_FOLDERS, SPLIT_OF, holds_few_shot_splits, levels, split_named
from metasplit.data.readers.tables import short
from metasplit.errors import MetasplitError
from metasplit.paths import describe_broken_link

WNID = re.compile(r"n\d{8}")
BESIDE_A_NAME = [re.compile(pattern) for pattern in (r"^\d+ +", r" +\d+$", r"(?<=^n\d{8}) .*")]
ILSVRC_FOLDERS = ("", "train", "ILSVRC2012_img_train", "ILSVRC/Data/CLS-LOC/train")

Located = list[tuple[Entry, list[str]]]
"""Each with its image's file, or its class's folder. A copy that divides the images has several for a class."""


class Locator:
    def __init__(self, root: Path) -> None:
        self.root = root
        ilsvrc = (root / name for name in ILSVRC_FOLDERS if next((root / name).glob("n[0-9]*/n*_*.JPEG"), None))
        self.ilsvrc = None if holds_few_shot_splits(root) else next(ilsvrc, None)
        omniglot = [path for name in OMNIGLOT_FOLDERS[::-1] for path in (root / name / name, root / name)]
        rest = [self.ilsvrc, *(level / name for level in levels(root) for name in ("data", "images", ""))]
        self.class_homes, self.image_homes = (
            [str(folder) for folder in dict.fromkeys([*first, *rest]) if folder and folder.is_dir()]
            for first in (omniglot, [root / "images"])
        )
        self._listing, self._image_folders = functools.cache(_listing), functools.cache(self._folders_for)

    def locate(self, listed: Sequence[Entry]) -> Located | None:
        """In one way for a whole list, so that a missing file is never made up for by a namesake somewhere else.

        Numbers or words beside the names are dropped if only then do the names mean anything here.
        """
        ways: list[Callable[[Entry], list[str]]] = [self._in_a_home, self._anywhere, _where_it_says]
        patterns = [each for each in BESIDE_A_NAME if all(each.search(e.name) or e.may_be_header for e in listed)]
        for spelt in [listed, *([e._replace(name=each.sub("", e.name)) for e in listed] for each in patterns)]:
            for way in ways:
                located = [(entry, way(entry) if entry.parts else []) for entry in spelt]
                if any(paths for _, paths in located):
                    return located
        return None

    def _in_a_home(self, entry: Entry) -> list[str]:
        parts = entry.parts
        if not entry.is_image:
            found = (self._folder(home, parts[cut:]) for cut in range(len(parts)) for home in self.class_homes)
            return next(([folder] for folder in found if folder), [])
        for name in _names_of(entry):
            for folder in self._image_folders(tuple(parts[:-1]), entry.label):
                if files := [child.path for child in self._children(folder, name) if is_image(child.name)]:
                    return _single(entry, files)
        return []

    def _folders_for(self, parts: tuple[str, ...], label: str | None) -> list[str]:
        own = tuple((label or "").split("/"))
        tails = [
            *(tail for cut in range(len(parts) + 1) for tail in (parts[cut:], own + parts[cut:])),
            (*own, "images"),
        ]
        return list(
            filter(None, dict.fromkeys(self._folder(home, tail) for tail in tails for home in self.image_homes))
        )

    def _anywhere(self, entry: Entry) -> list[str]:
        parts, (folders, files) = entry.parts, self._index
        names = _names_of(entry) if entry.is_image else parts[-1:]
        paths = next(filter(None, map((files if entry.is_image else folders).get, names)), [])
        if len(parts) > 1:  # it must lie in a folder of the name given, or else have been moved to a home
            shared = {path: shared_ending(parts[:-1], os.path.dirname(path)) for path in paths}
            best = max(shared.values(), default=0)
            paths = [p for p in paths if shared[p] == best and (best or os.path.dirname(p) in self.class_homes)]
        if entry.is_image and entry.label in folders and (len(paths) > 1 or len(parts) == 1):
            paths = [path for path in paths if path.startswith(tuple(f + os.sep for f in folders[entry.label]))]
        if entry.is_image and len(paths) > 1 and entry.split:  # the names may start again in each split's folder
            paths = [path for path in paths if split_named(Path(path).parent.name) == entry.split] or paths
        if not entry.is_image and WNID.fullmatch(parts[-1]):  # ILSVRC's own validation images are in no benchmark
            paths = [path for path in paths if not any(e.name.startswith("ILSVRC2012_val") for e in entries(path))]
        is_divided = not entry.is_image and all(Path(path).parent.name.lower() in SPLIT_OF for path in paths)
        return sorted(paths) if is_divided and len({Path(p).parents[1] for p in paths}) == 1 else _single(entry, paths)

    @functools.cached_property
    def _index(self) -> tuple[dict[str, list[str]], dict[str, list[str]]]:
        """All folders and images under the root, by name."""
        folders: dict[str, list[str]] = defaultdict(list)
        files: dict[str, list[str]] = defaultdict(list)
        for entry in walk(self.root):
            for name in _spellings(entry) if is_image(entry.name) or is_folder(entry) else ():
                (folders if is_folder(entry) else files)[name].append(entry.path)
        return dict(folders), dict(files)

    def _folder(self, home: str, parts: Sequence[str]) -> str | None:
        for part in parts:
            if not (found := list(filter(is_folder, self._children(home, part)))):
                return None
            home = found[0].path
        return home

    def _children(self, folder: str, name: str) -> list[os.DirEntry[str]]:
        found = self._listing(folder).get(name, [])
        if len(found) > 1 and name_of(found[0]) == name_of(found[1]):
            raise same_name_twice(Path(found[0].path), Path(found[1].path))
        if found and found[0].is_symlink() and not os.path.exists(found[0].path):
            raise MetasplitError(describe_broken_link(found[0].path))
        return found


def shared_ending(parts: Sequence[str], folder: str) -> int:
    count = 0
    while count < len(parts) and name_of(Path(folder)) == parts[-1 - count]:
        count, folder = count + 1, os.path.dirname(folder)
    return count


def _listing(folder: str) -> dict[str, list[os.DirEntry[str]]]:
    found = defaultdict(list)
    for entry in entries(folder):
        for name in _spellings(entry):
            found[name].append(entry)
    return found


def _spellings(entry: os.DirEntry[str]) -> list[str]:
    """An image also goes by its stem and a slash, which no name can hold."""
    name = name_of(entry)
    return [name, name.rpartition(".")[0] + "/"] if is_image(name) else [name]


def _names_of(entry: Entry) -> list[str]:
    """Some lists leave the suffix out, and ImageNet's lists do not agree on it."""
    if not is_image(name := entry.parts[-1]):
        return [name + "/"]
    return [name, name.rpartition(".")[0] + "/"] if WNID.fullmatch(entry.label or "") else [name]


def _where_it_says(entry: Entry) -> list[str]:
    """An absolute path, or one from the project's folder, which is some way above the list."""
    name = os.fsdecode(entry.name.encode("utf-8", "replace"))
    exists = os.path.isfile if entry.is_image else os.path.isdir
    paths = (os.path.abspath(os.path.join(parent, name)) for parent in entry.source.parents)
    return next(([path] for path in paths if exists(path)), []) if len(entry.parts) > 1 else []


def _single(entry: Entry, paths: list[str]) -> list[str]:
    if len(paths) > 1:
        raise MetasplitError(
            f"{entry.where} lists {short(entry.name)}, which could be {' or '.join(sorted(paths)[:2])}. "
            "Remove one, or point data.root further in."
        )
    return paths

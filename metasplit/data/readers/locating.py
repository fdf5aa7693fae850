"""Finds what a list names. Lists come from other machines, so only the end of a path can be relied on."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path

from metasplit.data.filesystem import (
    entries,
    images_under,
    is_folder,
    name_of,
    twins,
    walk,
)
from metasplit.data.images import is_image
from metasplit.data.readers.listing import Entry, short
from metasplit.data.readers.places import OMNIGLOT_FOLDERS, holds_few_shot_splits, levels
from metasplit.data.readers.triples import SPLIT_OF, split_named
from metasplit.errors import MetasplitError
from metasplit.paths import describe_broken_link

WNID = re.compile(r"n\d{8}")
BESIDE_A_NAME = [re.compile(pattern) for pattern in (r"^\d+ +", r" +\d+$", r"(?<=^n\d{8}) .*")]
SAMPLE = 50

Method = Callable[[Entry], list[str]]
"""The file of an image, or the folders of a class: one, unless a copy divides its images into train/ and test/."""


class Locator:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.ilsvrc = None if holds_few_shot_splits(root) else _ilsvrc_folder(root)
        inner = levels(root)
        omniglot = [path for name in OMNIGLOT_FOLDERS[::-1] for path in (root / name / name, root / name)]
        rest = [level / name for level in inner for name in ("data", "images", "")]
        self.class_homes = _existing([*omniglot, self.ilsvrc, *rest])
        self.image_homes = _existing([root / "images", self.ilsvrc, *rest])
        self._listings: dict[str, dict[str, list[os.DirEntry[str]]]] = {}
        self._stems: dict[str, dict[str, list[str]]] = {}
        self._folders: dict[tuple[str, str | None], list[str]] = {}

    def method_for(self, listed: Sequence[Entry]) -> Method | None:
        """One way for a whole list, so that a missing file is never made up for by a namesake somewhere else."""
        sample = listed[:: max(1, len(listed) // SAMPLE)]
        for method in (self._in_a_home, self._anywhere_under_root, self._where_it_says):
            if any(method(entry) for entry in sample if entry.parts):
                return method
        return None

    def respelt(self, listed: Sequence[Entry]) -> Sequence[Entry]:
        """Without the numbers or words that stand beside the names, if only then do they name anything here."""
        for pattern in BESIDE_A_NAME:
            if all(pattern.search(entry.name) or entry.may_be_header for entry in listed):
                bare = [entry._replace(name=pattern.sub("", entry.name)) for entry in listed]
                if not self.method_for(listed) and self.method_for(bare):
                    return bare
        return listed

    def home(self, entry: Entry) -> str:
        return (self.image_homes if entry.is_image else self.class_homes)[0]

    def _in_a_home(self, entry: Entry) -> list[str]:
        parts = entry.parts
        if not entry.is_image:
            found = (self._folder(home, parts[cut:]) for cut in range(len(parts)) for home in self.class_homes)
            return next(([folder] for folder in found if folder), [])
        key = "/".join(parts[:-1]), entry.label
        if key not in self._folders:
            label = (entry.label or "").split("/")
            tails = [tail for cut in range(len(parts)) for tail in (parts[cut:-1], label + parts[cut:-1])]
            tails.append([*label, "images"])
            found = (self._folder(home, tail) for tail in tails for home in self.image_homes)
            self._folders[key] = [folder for folder in dict.fromkeys(found) if folder]
        for folder in self._folders[key]:
            if (child := self._child(folder, parts[-1])) and is_image(child.name):
                return [child.path]
        stem = _stem(entry)
        for folder in self._folders[key] if stem else ():
            if files := self._by_stem(folder).get(stem or ""):
                return _single(entry, files)
        return []

    def _anywhere_under_root(self, entry: Entry) -> list[str]:
        parts, stem = entry.parts, entry.is_image and _stem(entry)
        folders, files, stems = self._index
        paths = (files.get(parts[-1]) or stems.get(stem or "", [])) if entry.is_image else folders.get(parts[-1], [])
        if len(parts) > 1:  # it must lie in a folder of the name given, or else have been moved to a home
            shared = {path: _shared_ending(parts[:-1], os.path.dirname(path)) for path in paths}
            best = max(shared.values(), default=0)
            paths = [path for path in paths if shared[path] == best and (best or self._is_at_home(path))]
        if entry.is_image and entry.label in folders and (len(paths) > 1 or len(parts) == 1):
            paths = [path for path in paths if path.startswith(tuple(f + os.sep for f in folders[entry.label]))]
        if entry.is_image and len(paths) > 1:  # the names may start again in each split's folder
            split = entry.split or split_named(entry.source.stem) or split_named(entry.source.parent.name)
            paths = [path for path in paths if split and split_named(Path(path).parent.name) == split] or paths
        if not entry.is_image and WNID.fullmatch(parts[-1]):  # ILSVRC's own validation images are in no benchmark
            paths = [path for path in paths if not any(e.name.startswith("ILSVRC2012_val") for e in entries(path))]
        if not entry.is_image and len({Path(path).parent.parent for path in paths}) == 1 and _in_split_folders(paths):
            return sorted(paths)
        return _single(entry, paths)

    def _where_it_says(self, entry: Entry) -> list[str]:
        """An absolute path, or one from the project's folder, which is some way above the list."""
        name = os.fsdecode(entry.name.encode("utf-8", "replace"))
        exists = os.path.isfile if entry.is_image else os.path.isdir
        paths = (os.path.abspath(os.path.join(parent, name)) for parent in entry.source.parents)
        return next(([path] for path in paths if exists(path)), []) if len(entry.parts) > 1 else []

    def _is_at_home(self, path: str) -> bool:
        return os.path.dirname(path) in self.class_homes

    @cached_property
    def _index(self) -> tuple[dict[str, list[str]], ...]:
        """Folders and images by name, and images by stem."""
        folders, files, stems = defaultdict(list), defaultdict(list), defaultdict(list)
        for entry in walk(self.root):
            if is_folder(entry):
                folders[name_of(entry)].append(entry.path)
            elif is_image(entry.name):
                files[name_of(entry)].append(entry.path)
                stems[name_of(entry).rpartition(".")[0]].append(entry.path)
        return dict(folders), dict(files), dict(stems)

    def _folder(self, home: str, parts: Sequence[str]) -> str | None:
        for part in parts:
            child = self._child(home, part)
            if child is None or not is_folder(child):
                return None
            home = child.path
        return home

    def _child(self, folder: str, name: str) -> os.DirEntry[str] | None:
        found = self._listing(folder).get(name)
        if found and len(found) > 1:
            raise twins(Path(found[0].path), Path(found[1].path))
        if found and found[0].is_symlink() and not os.path.exists(found[0].path):
            raise MetasplitError(describe_broken_link(found[0].path))
        return found[0] if found else None

    def _listing(self, folder: str) -> dict[str, list[os.DirEntry[str]]]:
        if folder not in self._listings:
            self._listings[folder] = {}
            for entry in entries(folder):
                self._listings[folder].setdefault(name_of(entry), []).append(entry)
        return self._listings[folder]

    def _by_stem(self, folder: str) -> dict[str, list[str]]:
        if folder not in self._stems:
            self._stems[folder] = {}
            for name, found in self._listing(folder).items():
                if is_image(name):
                    self._stems[folder].setdefault(name.rpartition(".")[0], []).extend(entry.path for entry in found)
        return self._stems[folder]


def in_imagenet_order(folders: Sequence[str]) -> list[str]:
    """A class's files <wnid>_<n>.JPEG, by n."""
    files = [file for folder in folders for file in images_under(folder)]
    numbered = [(int(match[1]), file) for file in files if (match := re.search(r"_(\d+)\.\w+$", file))]
    return [file for _, file in sorted(numbered)]


def _ilsvrc_folder(root: Path) -> Path | None:
    """The folder of <wnid>/<wnid>_<n>.JPEG, if `root` is one or holds one in a usual place."""
    for folder in (root, root / "train", root / "ILSVRC2012_img_train", root / "ILSVRC/Data/CLS-LOC/train"):
        if next(folder.glob("n[0-9]*/n*_*.JPEG"), None):
            return folder
    return None


def _existing(folders: Sequence[Path | None]) -> list[str]:
    return [str(folder) for folder in dict.fromkeys(folders) if folder and folder.is_dir()]


def _stem(entry: Entry) -> str | None:
    """Some lists leave the suffix out, and ImageNet's lists do not agree on it."""
    name = entry.parts[-1]
    if not is_image(name):
        return name
    return name.rpartition(".")[0] if WNID.fullmatch(entry.label or "") else None


def _shared_ending(parts: Sequence[str], folder: str) -> int:
    count = 0
    while count < len(parts) and name_of(Path(folder)) == parts[-1 - count]:
        count, folder = count + 1, os.path.dirname(folder)
    return count


def _in_split_folders(paths: Sequence[str]) -> bool:
    return all(Path(path).parent.name.lower() in SPLIT_OF for path in paths)


def _single(entry: Entry, paths: list[str]) -> list[str]:
    if len(paths) > 1:
        first, second = sorted(paths)[:2]
        raise MetasplitError(
            f"{entry.where} lists {short(entry.name)}, which could be {first} or {second}. "
            "Remove one, or point data.root further in."
        )
    return paths

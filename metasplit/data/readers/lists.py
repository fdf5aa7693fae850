"""Chooses the lists that give a split (three files, or one with all three splits) or that give images their labels."""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from metasplit.data.filesystem import entries, subfolders
from metasplit.data.readers import places
from metasplit.data.readers.listed_rows import class_rows, image_rows, split_by_lists
from metasplit.data.readers.listing import Entry, read_entries
from metasplit.data.readers.locating import Locator
from metasplit.data.readers.places import LIST_SUFFIXES, Triple
from metasplit.data.rows import Source
from metasplit.data.settings import DataSettings
from metasplit.data.store import SPLITS
from metasplit.errors import MetasplitError

LARGEST = 1 << 27  # bytes of a file that is read only to see what it is


class Lists:
    """Those of the data under one root."""

    def __init__(self, root: Path, settings: DataSettings) -> None:
        self.root, self.settings = root, settings

    def usual(self) -> list[Entry] | None:
        """{train,val,test}.csv or .txt in the root, in split/ or in splits/."""
        root, splits = self.root, self.root / "splits"
        beside_folders = places.holds_few_shot_splits(root)  # as when the lists that made the folders are left there
        if beside_folders and not ((root / "images").is_dir() and entries(root / "images")):
            return None
        listed = self._usual_in([root, root / "split", splits, *(subfolders(splits) if splits.is_dir() else [])])
        return None if listed and beside_folders and not listed[0].is_image else listed

    def given(self) -> list[Entry]:
        """data.lists is a folder of lists, one of three lists, a file with all splits, or a table of labels."""
        path = Path(self.settings.lists or "")
        if not path.is_dir():
            triples = (
                places.document_triples(folder, LIST_SUFFIXES).values()
                for folder in path.parents[: 1 + (path.parent.name.lower() in places.SPLIT_OF)]
            )
            own = next((triple for each in triples for triple in each if path in triple.values()), None)
            return self._read(own) if own else read_entries(path, None, self.settings.label_column)
        if listed := self._usual_in([path]) or self.split_in([path]) or self.split_in(subfolders(path)):
            return listed
        places.find_triple(path, "{}.json")
        for file in (file for file in places.documents(path, LIST_SUFFIXES) if "split" in file.name.lower()):
            return read_entries(file, None, self.settings.label_column)
        raise MetasplitError(
            f"data.lists={path} has no train, val and test lists (.txt, .csv or .json), and no file with all three "
            "splits. Check the path."
        )

    def split_in(self, folders: Sequence[Path]) -> list[Entry] | None:
        """The one split of this data among lists of any name."""
        readable = [listed for listed in listings(folders, self.settings.label_column) if listed[0].split]
        found = [listed for listed in readable if splits_classes(listed)]
        if len(found) > 1 or not self.settings.lists:
            found = [listed for listed in found if self.locator.locate(listed) or self._table_for(listed)]
        if found:
            return _only(found, "hold a split")
        # Three files of the plainest names are a split even if they cannot be followed, and the reason is then told.
        of_images = {listed[0].source for listed in readable if not splits_classes(listed)}
        for triple in (each for folder in folders for each in places.document_triples(folder, LIST_SUFFIXES).values()):
            if self.settings.lists or (
                len(triple["train"].stem) <= len("training") and triple["train"] not in of_images
            ):
                return self._read(triple)
        return None

    def label_table(self) -> list[Entry] | None:
        found = [listed for listed in self.label_tables if self.locator.locate(listed)]
        return _only(found, "give the images their classes") if found else None

    def source(self, listed: list[Entry]) -> Source:
        files = files_of(listed)
        if listed[0].is_image and len(files) == 1 and not splits_classes(listed):
            rows, _ = image_rows([entry._replace(split=None) for entry in listed], self.locator, self.settings)
            return Source("images with a table of labels", f"the classes of {files[0]}", lambda: rows, files)
        where = places.name_files(files_of(with_three_splits(listed)))
        if odd := next((entry for entry in listed if entry.is_image != listed[0].is_image), None):
            raise MetasplitError(f"One of {odd.source} and {files[0].name} lists images, and one classes. Correct it.")
        if listed[0].is_image:
            rows, form = image_rows(listed, self.locator, self.settings)
        elif not self.locator.locate(listed) and (table := self._table_for(listed)):
            rows, form = (
                split_by_lists(self.source(table).rows(), listed),
                "images with a table of labels and class lists",
            )
            files.append(table[0].source)
        else:
            kind = "Omniglot" if (self.root / "images_background").is_dir() else "class folders"
            rows, form = class_rows(listed, self.locator, self.settings), f"{kind} with class lists"
        return Source(form, where, lambda: rows, files)

    @functools.cached_property
    def locator(self) -> Locator:
        return Locator(self.root)

    @functools.cached_property
    def label_tables(self) -> list[list[Entry]]:
        """Single files that give images their classes, and split no classes."""
        found = listings(places.list_folders(self.root), self.settings.label_column)
        return [
            each
            for each in found
            if each[0].is_image and each[0].label and not (files_of(each)[1:] or splits_classes(each))
        ]

    def _table_for(self, listed: Sequence[Entry]) -> list[Entry] | None:
        """For class lists where the classes are not folders, but labels in a table."""
        names = set() if listed[0].is_image else {entry.class_name for entry in listed}
        return (
            self.label_table() if names and any(e.label in names for each in self.label_tables for e in each) else None
        )

    def _usual_in(self, folders: Sequence[Path]) -> list[Entry] | None:
        def find(pattern: str) -> list[Entry] | None:
            found = [self._read(triple) for folder in folders if (triple := places.find_triple(folder, pattern))]
            return _only(found, "hold split lists") if found else None

        tables = find("{}.csv")
        return tables if tables and tables[0].is_image else find("{}.txt") or tables

    def _read(self, triple: Triple) -> list[Entry]:
        return _read_triple(triple, self.settings.label_column)


def listings(folders: Iterable[Path], label_column: str | None, skip: Collection[Path] = ()) -> list[list[Entry]]:
    """What each triple of lists says, and each other file that can be taken for a list. Most files are none."""
    found, folders = [], list(folders)
    triples = [triple for folder in folders for triple in places.document_triples(folder, LIST_SUFFIXES).values()]
    files = [file for folder in folders for file in places.documents(folder, LIST_SUFFIXES)]
    singles = [{None: file} for file in files if not any(file in triple.values() for triple in triples)]
    for each in list[Mapping[Any, Path]]([*triples, *singles]):
        with contextlib.suppress(MetasplitError, OSError):
            if all(file not in skip and file.stat().st_size < LARGEST for file in each.values()):
                found.append(_read_triple(each, label_column))
    return found


def splits_classes(listed: Sequence[Entry]) -> bool:
    """Otherwise it has no splits, or they divide each class's images, as those of ordinary classification do."""
    classes = defaultdict(set)
    for entry in listed:
        classes[entry.split].add(entry.class_name)
    names = set().union(*classes.values())
    may_restart = len(files_of(listed)) > 1 and (
        all(map(str.isdigit, names)) or len(set(map(len, classes.values()))) > 1
    )
    divides_images = listed[0].is_image and "" not in names and names == classes.get("train") and not may_restart
    return len(classes) > 1 and not divides_images


def with_three_splits(listed: list[Entry]) -> list[Entry]:
    if lacking := next((entry for entry in listed if entry.split is None), None):
        raise MetasplitError(
            f"{lacking.where} is in no split. Give train, val and test as keys, in a `split` column, or as three files."
        )
    if missing := [split for split in SPLITS if all(entry.split != split for entry in listed)]:
        raise MetasplitError(f"{listed[0].source} has no {' and no '.join(missing)} classes. Give all three splits.")
    return listed


def files_of(listed: Sequence[Entry]) -> list[Path]:
    return list({id(entry.source): entry.source for entry in listed}.values())


def _read_triple(files: Mapping[Any, Path], label_column: str | None) -> list[Entry]:
    return [entry for split, file in files.items() for entry in read_entries(file, split, label_column)]


def _only(found: Sequence[list[Entry]], what: str) -> list[Entry]:
    if len(found) > 1:
        raise MetasplitError(f"Both {found[0][0].source} and {found[1][0].source} {what}. Choose one with data.lists.")
    return found[0]

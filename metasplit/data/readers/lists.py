"""Data whose split is given by lists: three files, or one that holds all three splits."""

import contextlib
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from metasplit.data.filesystem import ClassFiles, entries, subfolders
from metasplit.data.readers.base import Found, Request, from_files, name_files
from metasplit.data.readers.json_lists import read_json
from metasplit.data.readers.listing import Entry
from metasplit.data.readers.locating import Locator
from metasplit.data.readers.matching import match_lists, report_unlisted_images, without_rotation
from metasplit.data.readers.places import (
    LIST_SUFFIXES,
    document_triples,
    documents,
    holds_few_shot_splits,
    list_folders,
    usual_list_folders,
)
from metasplit.data.readers.tables import read_table
from metasplit.data.readers.triples import Triple, find_splits
from metasplit.data.store import SPLITS
from metasplit.errors import MetasplitError

LARGEST_GUESS = 1 << 27  # bytes of a file that is read only to see what it is


def read_usual_lists(request: Request) -> Found | None:
    """{train,val,test}.csv or .txt in the root, in split/ or in splits/."""
    root = request.root
    beside_folders = holds_few_shot_splits(root)  # as when the lists that made the folders are left beside them
    if beside_folders and not ((root / "images").is_dir() and entries(root / "images")):
        return None
    lists = _usual_triple(usual_list_folders(root))
    if lists is None or (beside_folders and not read_list(lists["train"])[0].is_image):
        return None
    return _from_triple(lists, request)


def read_other_lists(request: Request) -> Found | None:
    """Lists of any other name or kind, anywhere beside the images."""
    return _from_folders(list_folders(request.root), request)


def read_given_lists(request: Request) -> Found | None:
    """data.lists is a folder of lists, one of three lists, or a file with all splits. None for a table of labels."""
    given = Path(request.settings.lists or "")
    if not given.is_dir():
        triples = [triple for triple in _list_triples(given.parent) if given in triple.values()]
        if triples:
            return _from_triple(triples[0], request)
        listed = read_list(given, all_splits=True)
        return None if labels_images(listed) else _from_one_file(listed, request)
    if lists := _usual_triple([given]):
        return _from_triple(lists, request)
    if found := _from_folders([given], request) or _from_folders(subfolders(given), request):
        return found
    find_splits(given, "{}.json")
    for file in documents(given):
        if "split" in file.name.lower() and file.suffix.lower() in LIST_SUFFIXES:
            return _from_one_file(read_list(file, all_splits=True), request)
    raise MetasplitError(
        f"data.lists={given} has no train, val and test lists (.txt, .csv or .json), and no file with all three "
        "splits. Check the path."
    )


def read_list(path: Path, all_splits: bool = False) -> list[Entry]:
    return (read_json if path.suffix.lower() in (".json", ".jsonl") else read_table)(path, all_splits)


def readable_lists(folders: Iterable[Path]) -> dict[Path, list[Entry]]:
    return read_if_lists(file for folder in folders for file in documents(folder))


def read_if_lists(files: Iterable[Path]) -> dict[Path, list[Entry]]:
    """What each file says, if it can be taken for a list. Most files beside a data set are none."""
    found = {}
    for file in files:
        with contextlib.suppress(MetasplitError, OSError):
            if file.suffix.lower() in LIST_SUFFIXES and file.stat().st_size < LARGEST_GUESS:
                found[file] = read_list(file, all_splits=True)
    return found


def classes_by_split(listed: Sequence[Entry]) -> dict[str | None, set[str]]:
    classes: dict[str | None, set[str]] = defaultdict(set)
    for entry in listed:
        classes[entry.split].add(without_rotation(entry).class_name)
    return dict(classes)


def labels_images(listed: Sequence[Entry]) -> bool:
    """Whether it gives images their classes but splits no classes: if it has splits, they divide each class."""
    if not all(entry.is_image and entry.class_name for entry in listed):
        return False
    classes = classes_by_split(listed)
    return set(classes) == {None} or all(names <= classes.get("train", set()) for names in classes.values())


def labelled_images(request: Request, folders: Sequence[Path]) -> tuple[Path, ClassFiles] | None:
    """The one table of images and labels, if there is one."""
    given = request.settings.lists and Path(request.settings.lists)
    if given and not given.is_dir() and labels_images(listed := read_list(given, all_splits=True)):
        tables = {given: listed}
    else:
        tables = {file: listed for file, listed in readable_lists(folders).items() if labels_images(listed)}
        locator = Locator(request.root)
        tables = {file: listed for file, listed in tables.items() if listed[0].label and locator.method_for(listed)}
    if len(tables) > 1:
        raise _choose(*tables, what="give the images their classes")
    for file, listed in tables.items():
        return file, match_lists({"all": listed}, request).splits["all"]
    return None


def _usual_triple(folders: Sequence[Path]) -> Triple | None:
    def find(pattern: str) -> Triple | None:
        found = [lists for folder in folders if (lists := find_splits(folder, pattern))]
        if len(found) > 1:
            raise _choose(*(lists["train"].parent for lists in found), what="hold split lists")
        return found[0] if found else None

    tables = find("{}.csv")
    if tables and read_list(tables["train"])[0].is_image:
        return tables
    return find("{}.txt") or tables


def _from_folders(folders: Sequence[Path], request: Request) -> Found | None:
    locator = Locator(request.root)

    def names_the_data(listed: Sequence[Entry]) -> bool:
        listed = locator.respelt([without_rotation(entry) for entry in listed])
        return bool(locator.method_for(listed)) or bool(not listed[0].is_image and _labels_for(listed, request))

    triples = [triple for folder in folders for triple in _list_triples(folder)]
    lists = readable_lists(folders)
    lists |= readable_lists({file.parent for triple in triples for file in triple.values()} - set(folders))
    in_triples = {file for triple in triples for file in triple.values()}
    if not request.settings.lists:
        triples = [triple for triple in triples if not _divides_images([lists.get(file) for file in triple.values()])]
    usable = [t for t in triples if any(file in lists and names_the_data(lists[file]) for file in t.values())]
    single = [
        file
        for file, listed in lists.items()
        if file not in in_triples and _splits_classes(listed) and names_the_data(listed)
    ]
    candidates = [*(triple["train"] for triple in usable), *single]
    if len(candidates) > 1:
        raise _choose(*candidates, what="hold a split")
    if single:
        return _from_one_file(lists[single[0]], request)
    # Three files of the plainest names are a split even if they cannot be followed, and the reason is then told.
    plain = [t for t in triples if request.settings.lists or len(t["train"].stem) <= len("training")]
    return _from_triple((usable or plain)[0], request) if usable or plain else None


def _list_triples(folder: Path) -> list[Triple]:
    return list(document_triples(folder, LIST_SUFFIXES).values())


def _divides_images(parts: Sequence[Sequence[Entry] | None]) -> bool:
    """Each list has images of the same classes, as the lists of an ordinary classification set do."""
    classes = [{entry.class_name for entry in listed or ()} for listed in parts]
    is_of_images = all(listed and labels_images(listed) for listed in parts)
    return is_of_images and all(names == classes[0] for names in classes) and not all(map(str.isdigit, classes[0]))


def _splits_classes(listed: Sequence[Entry]) -> bool:
    return len({entry.split for entry in listed}) > 1 and not labels_images(listed)


def _from_triple(lists: Triple, request: Request) -> Found:
    return _found({split: read_list(path) for split, path in lists.items()}, list(lists.values()), request)


def _from_one_file(listed: Sequence[Entry], request: Request) -> Found:
    source = listed[0].source
    if lacking := next((entry for entry in listed if entry.split is None), None):
        raise MetasplitError(
            f"{lacking.where} is in no split. Give train, val and test as keys, in a `split` column, or as three files."
        )
    by_split = {split: [entry for entry in listed if entry.split == split] for split in SPLITS}
    if missing := [split for split in SPLITS if not by_split[split]]:
        raise MetasplitError(f"{source} has no {' and no '.join(missing)} classes. Give all three splits.")
    return _found(by_split, [source], request)


def _found(listed: Mapping[str, Sequence[Entry]], files: list[Path], request: Request) -> Found:
    locator = Locator(request.root)
    listed = {split: locator.respelt(entries) for split, entries in listed.items()}
    every = [without_rotation(entry) for entries in listed.values() for entry in entries]
    in_folders = every[0].is_image or locator.method_for(every)
    table = None if in_folders else _labels_for(every, request)
    form, splits = match_lists(listed, request, table[1] if table else None)
    if every[0].is_image or table:
        report_unlisted_images(splits.values(), request)
    return from_files(form, name_files(files), splits, request, [*files, table[0]] if table else files)


def _labels_for(listed: Sequence[Entry], request: Request) -> tuple[Path, ClassFiles] | None:
    """For class lists where the classes are not folders, but labels in a table."""
    names = {entry.class_name for entry in listed}
    folders = list_folders(request.root)
    tables = [each for each in readable_lists(folders).values() if labels_images(each)]
    if not any(entry.label in names for table in tables for entry in table):
        return None
    return labelled_images(request, folders)


def _choose(first: Path, second: Path, *others: Path, what: str) -> MetasplitError:
    return MetasplitError(f"Both {first} and {second} {what}. Choose one with data.lists.")

"""Recognises a data set by what is in its folder. A split that the data brings always comes before a random one."""

from dataclasses import replace
from pathlib import Path

from metasplit.data.filesystem import entries, is_folder, subfolders
from metasplit.data.readers import arrays, features, folders, places, prepared
from metasplit.data.readers.listed_rows import split_by_lists
from metasplit.data.readers.listing import read_entries
from metasplit.data.readers.lists import Lists, files_of, with_three_splits
from metasplit.data.remarks import remark
from metasplit.data.rows import Source
from metasplit.data.settings import DataSettings
from metasplit.errors import MetasplitError

SUPPORTED = """\
  images/ or class folders, with split lists (.csv, .txt or .json) beside them or at data.lists
  train/, val/ and test/, each with a folder for each class
  a pickle, npz or npy file of images and labels for each of train, val and test
  Omniglot's two folders, or with data=omniglot their alphabets merged
  with data=folder and no split: one folder of classes, or images with a table of labels
  with data=arrays: an npz file or a table of features and labels, or one for each of train, val and test
Archives must be unpacked. metasplit.prepare takes any other data, such as HDF5, parquet or .pt files."""


def recognise(root: Path, settings: DataSettings) -> Source:
    if (root / prepared.INDEX).is_file():
        return _with_given_split(prepared.read_prepared(root, settings), settings)
    if source := (_arrays if settings.name == "arrays" else _pictures)(root, settings):
        return source
    names = [entry.name + "/" * is_folder(entry) for entry in entries(root)] if root.is_dir() else [root.name]
    listed = ", ".join(names[:8]) + f" and {len(names) - 8} more" * (len(names) > 8) or "nothing"
    raise MetasplitError(
        f"data.root={root} holds {listed}, which is not a known layout of data={settings.name}. Supported:\n{SUPPORTED}"
    )


def _with_given_split(source: Source, settings: DataSettings) -> Source:
    """For a packed source that has all the classes together, whose split may be at data.lists."""
    if not settings.lists:
        return source
    listed = with_three_splits(Lists(source.files[0].parent, replace(settings, label_column=None)).given())
    files = files_of(listed)
    where, read = places.name_files(files), [*source.files, *files]
    return replace(source, where=where, files=read, rows=lambda: split_by_lists(source.rows(), listed))


def _pictures(root: Path, settings: DataSettings) -> Source | None:
    levels = places.levels(root)
    holders = [Lists(level, settings) for level in levels if level == levels[-1] or not _only_wraps(level)]
    for lists in holders:
        if source := arrays.read_published_arrays(lists.root, settings):
            return source
        if not settings.lists and (listed := lists.usual()):
            return lists.source(listed)
        if not settings.lists and (source := folders.read_split_folders(lists.root, settings)):
            return source
    if settings.lists:
        return holders[0].source(holders[0].given())
    lists = Lists(root, settings)
    if listed := lists.split_in(places.list_folders(root)):
        return lists.source(listed)
    if source := arrays.read_other_arrays(root, settings) or folders.read_omniglot(root):
        return source
    if settings.name == "folder" and not folders.parent_of_classes(root) and (listed := lists.label_table()):
        return lists.source(listed)
    if source := folders.read_class_folders(root, settings):
        classes = {row.label for row in source.rows()}
        for table in (table for table in lists.label_tables if classes.isdisjoint(entry.label for entry in table)):
            remark("The folders are the classes. To take them from %s, give it as data.lists.", table[0].source)
        return source
    for file in places.documents(root, (".csv",)) if settings.name == "folder" else ():
        if file.stem.lower() in ("labels", "metadata"):  # reading it tells what is wrong with it
            return lists.source(read_entries(file, None, settings.label_column))
    return None


def _arrays(root: Path, settings: DataSettings) -> Source | None:
    file = root
    if root.is_dir():
        if source := arrays.read_other_arrays(root, settings):
            return source
        files = places.documents(root, (".npz", ".csv", ".tsv"))
        if len(files) == 3 and (triple := next(iter(places.triples_among(files).values()), None)):
            return features.table_source(triple, settings)
        for pattern in ("{}.npz", "{}.csv", "{}.tsv") if len(files) > 1 else ():
            if (triple := places.find_triple(root, pattern)) and not any(f.suffix == ".npz" for f in files):
                return features.table_source(triple, settings)
        if len(files) > 1:
            raise MetasplitError(f"Both {files[0]} and {files[1].name} could be the data. Give one as data.root.")
        file = files[0] if files else root
    elif settings.look_beside and not settings.lists:
        words, name = places.SPLIT_OF, root.name.lower()
        siblings = {name.replace(own, other) for own in words for other in words if words[own] != words[other]} - {name}
        if any(entry.name.lower() in siblings for entry in entries(root.parent)):
            raise MetasplitError(
                f"{root} is one of several splits. Give their folder as data.root, or set data.look_beside=false to "
                "split its own classes at random."
            )
    if file.is_file() and file.suffix.lower() in features.SUFFIXES:
        return _with_given_split(features.table_source({None: file}, settings), settings)
    if file.is_file() and file.suffix.lower() in places.ARRAY_SUFFIXES:
        return _with_given_split(arrays.array_source("features and labels", {None: file}, None, settings), settings)
    return None


def _only_wraps(level: Path) -> bool:
    inner, layouts = subfolders(level), ("images", "data", *places.OMNIGLOT_FOLDERS, "ILSVRC")
    has_data = places.documents(level, (".csv", ".pkl", ".pickle", ".npz"))
    return len(inner) == 1 and not has_data and inner[0].name not in layouts and bool(subfolders(inner[0]))

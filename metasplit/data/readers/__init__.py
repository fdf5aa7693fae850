"""Recognises a data set by what is in its folder. A split that the data brings always comes before a dealt one."""

from dataclasses import replace
from pathlib import Path

from metasplit.data.filesystem import entries, holds_images, is_folder
from metasplit.data.readers.arrays import read_other_arrays, read_published_arrays
from metasplit.data.readers.base import Found, Request
from metasplit.data.readers.dealing import read_unsplit
from metasplit.data.readers.folders import read_split_folders
from metasplit.data.readers.lists import read_given_lists, read_list, read_other_lists, read_usual_lists
from metasplit.data.readers.places import documents, levels, list_folders, only_wraps
from metasplit.data.readers.unused import refuse_unread_splits, report_contrary_lists
from metasplit.errors import MetasplitError

SUPPORTED = """\
  images/ or class folders, with split lists (.csv, .txt or .json) beside them or at data.lists
  train/, val/ and test/, each with a folder for each class
  a pickle, npz or npy file of images and labels for each of train, val and test
  Omniglot's two folders, or with data=omniglot their alphabets merged
  with data=folder and no split: one folder of classes, or images with a table of labels
Archives must be unpacked. Only pictures are read: no embeddings, text or tables of features."""


def recognise(request: Request) -> Found:
    found = _read(request)
    if found is None:
        raise _unknown_layout(request)
    if given := request.settings.lists:
        folders = [Path(given) if Path(given).is_dir() else Path(given).parent]
    else:
        folders = list_folders(request.root)
        report_contrary_lists(found, folders)
    return replace(found, consulted=[*folders, *(file for folder in folders for file in documents(folder))])


def _read(request: Request) -> Found | None:
    inner = levels(request.root)
    holders = [replace(request, root=level) for level in inner if level == inner[-1] or not only_wraps(level)]
    for holder in holders:
        found = read_published_arrays(holder)
        if not found and not request.settings.lists:
            found = read_usual_lists(holder) or read_split_folders(holder)
        if found:
            return found
    if request.settings.lists:
        return read_given_lists(holders[0]) or read_unsplit(request)
    return read_other_lists(request) or read_other_arrays(request) or read_unsplit(request)


def _unknown_layout(request: Request) -> MetasplitError:
    if request.settings.lists:
        return MetasplitError(
            f"data.lists={request.settings.lists} gives no split of the classes, and only data=folder deals one. "
            "Give the three split lists."
        )
    for file in documents(request.root):
        if file.name.lower() in ("labels.csv", "metadata.csv"):
            listed = read_list(file, all_splits=True)
            if request.settings.name == "folder":
                return MetasplitError(
                    f"{file} names no image under {request.root} with its class: it starts with {listed[0].name!r:.80}"
                    ". Give it the header `filename,label`, and put the images in images/."
                )
    for file in (file for folder in list_folders(request.root) for file in documents(folder)):
        if file.suffix.lower() in (".h5", ".hdf5", ".parquet"):
            raise MetasplitError(
                f"{file} is HDF5 or parquet, which is not read. Unpack the archive that it was made from, or save the "
                "images in class folders."
            )
    if holds_images(request.root):  # else train.pt and its like are the data, and no split of it
        refuse_unread_splits(request, ())
    names = [entry.name + "/" * is_folder(entry) for entry in entries(request.root)]
    listed_names = ", ".join(names[:8]) + f" and {len(names) - 8} more" * (len(names) > 8) or "nothing"
    return MetasplitError(
        f"data.root={request.root} holds {listed_names}, which is not a known layout of data={request.settings.name}. "
        f"Supported:\n{SUPPORTED}"
    )

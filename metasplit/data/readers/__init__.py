"""Recognises a data set by what is in its folder. A new form is one reader in `READERS`."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from metasplit.data.readers.arrays import read_cache_pickles, read_category_pickles, read_tiered
from metasplit.data.readers.base import Found, Request, entries, subfolders
from metasplit.data.readers.folders import read_class_lists, read_one_folder, read_split_folders
from metasplit.data.readers.image_lists import read_image_lists
from metasplit.data.readers.omniglot import read_omniglot
from metasplit.errors import MetasplitError

READERS = (
    read_cache_pickles,
    read_category_pickles,
    read_tiered,
    read_omniglot,
    read_image_lists,
    read_class_lists,
    read_split_folders,
    read_one_folder,
)
PARTS_OF_A_LAYOUT = ("images", "data", "images_background", "images_evaluation", "ILSVRC")
SUPPORTED = """\
  images/ with train.csv, val.csv and test.csv
  train/, val/ and test/, each with a folder for each class
  class folders or an unpacked ILSVRC-2012, with split lists beside them or at data.lists
  mini-imagenet-cache-*.pkl, miniImageNet_category_split_*.pickle or CIFAR_FS_*.pickle
  *_images_png.pkl or *_images.npz, with *_labels.pkl
  images_background/ and images_evaluation/
  one folder of classes (data=folder only)
Archives must be unpacked."""


def recognise(request: Request) -> Found:
    for root in _candidates(request.root):
        for reader in READERS:
            if found := reader(replace(request, root=root)):
                return found
    names = [entry.name + "/" * entry.is_dir() for entry in entries(request.root)]
    listed = ", ".join(names[:8]) + f" and {len(names) - 8} more" * (len(names) > 8) or "nothing"
    raise MetasplitError(
        f"data.root={request.root} holds {listed}, which is not a known layout. Supported:\n{SUPPORTED}"
    )


def _candidates(root: Path, depth: int = 3) -> Iterator[Path]:
    """An unpacked archive adds a folder round its contents, and learn2learn and Liu's tools write to "processed"."""
    inner = subfolders(root)
    wrapped = inner if len(inner) == 1 else [path for path in inner if path.name in ("processed", "processed_images")]
    has_data = any(entry.name.lower().endswith((".csv", ".pkl", ".pickle", ".npz")) for entry in entries(root))
    if len(inner) != 1 or has_data or inner[0].name in PARTS_OF_A_LAYOUT or not subfolders(inner[0]):
        yield root
    if depth and wrapped:
        yield from _candidates(wrapped[0], depth - 1)

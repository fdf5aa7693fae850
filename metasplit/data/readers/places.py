"""Where under a root the data and its lists may lie."""

import os
from collections.abc import Iterator
from pathlib import Path

from metasplit.data.filesystem import entries, holds_images, is_folder, subfolders
from metasplit.data.images import is_image
from metasplit.data.readers.triples import SPELLINGS, SPLIT_OF, Triple, triples_across, triples_among

FEWEST_CLASSES = 6  # two for each split
OMNIGLOT_FOLDERS = ("images_background", "images_evaluation")
PARTS_OF_A_LAYOUT = ("images", "data", *OMNIGLOT_FOLDERS, "ILSVRC")
LIST_SUFFIXES = (".csv", ".txt", ".json", ".tsv", ".lst", ".list", ".jsonl")
ARRAY_SUFFIXES = (".pkl", ".pickle", ".npz", ".npy")
CODE_SUFFIXES = (".py", ".m", ".lua")
UNREAD_TEXT_SUFFIXES = (".yaml", ".yml", ".toml", ".ini", ".cfg", ".xml", ".dat", "", *CODE_SUFFIXES)
UNREAD_BINARY_SUFFIXES = (".mat", ".xlsx", ".xls", ".ods", ".pt", ".pth", ".parquet", ".h5", ".hdf5", ".plk")
DOCUMENT_SUFFIXES = (*LIST_SUFFIXES, *ARRAY_SUFFIXES, *UNREAD_TEXT_SUFFIXES, *UNREAD_BINARY_SUFFIXES)
DEEPEST_LISTS = 5
MANY_DOCUMENTS = 100  # more in one folder are annotations, one for each image


def levels(root: Path, depth: int = 5) -> list[Path]:
    """The root, then each folder further in that holds the data by itself, as one that an archive adds does."""
    inner = subfolders(root)
    if len(inner) > 1:
        pictured = [path for path in inner if holds_images(path)]
        named = [path for path in pictured if path.name.lower() in ("images", "data")]
        inner = [path for path in inner if path.name in ("processed", "processed_images")] or [
            path
            for path in (pictured if len(pictured) == 1 else named if len(pictured) < FEWEST_CLASSES else [])
            if subfolders(path)
        ]
    return [root, *levels(inner[0], depth - 1)] if depth and inner and os.access(inner[0], os.R_OK) else [root]


def only_wraps(level: Path) -> bool:
    inner = subfolders(level)
    has_data = any(entry.name.lower().endswith((".csv", ".pkl", ".pickle", ".npz")) for entry in entries(level))
    return len(inner) == 1 and not has_data and inner[0].name not in PARTS_OF_A_LAYOUT and bool(subfolders(inner[0]))


def usual_list_folders(root: Path) -> list[Path]:
    splits = root / "splits"
    return [root, root / "split", splits, *(subfolders(splits) if splits.is_dir() else [])]


def list_folders(root: Path) -> list[Path]:
    """Every level, and beside each the folders that hold no images, and those in them."""
    found = []
    for level in levels(root):
        found.append(level)
        for path in _readable_subfolders(level):
            if path.name.lower() in ("split", "splits") or not holds_images(path):
                found += _with_inner_folders(path)
    return list(dict.fromkeys(found))


def _with_inner_folders(folder: Path) -> list[Path]:
    """Nearest first, and no more than a tree of lists would have."""
    found = [folder]
    for path in found:
        if len(path.parts) - len(folder.parts) < DEEPEST_LISTS and (path == folder or not path.is_symlink()):
            found += _readable_subfolders(path)[: MANY_DOCUMENTS + 1 - len(found)]
    return found


def documents(folder: Path) -> list[Path]:
    """The files that could hold a split or labels."""
    found = entries(folder, lambda entry: not is_image(entry.name) and not is_folder(entry))
    files = [Path(entry.path) for entry in found if os.path.splitext(entry.name)[1].lower() in DOCUMENT_SUFFIXES]
    files = [file for file in files if os.path.isfile(file) or not os.path.exists(file)]  # never a pipe
    if len(files) > MANY_DOCUMENTS:
        return [file for file in files if any(word in file.name.lower() for word in (*SPLIT_OF, "split", "label"))]
    return files


def document_triples(folder: Path, suffixes: tuple[str, ...]) -> dict[str, Triple]:
    """The split is named by each file, or else by its folder."""

    def files_in(path: Path) -> list[Path]:
        return [file for file in documents(path) if file.suffix.lower() in suffixes]

    return triples_among(files_in(folder)) or triples_across(folder, files_in)


def holds_few_shot_splits(root: Path) -> bool:
    """ILSVRC-2012 has train/ and val/ too, but with the same classes in both, or with none in val/."""
    train, val = (set(_class_names(root, split)) for split in ("train", "val"))
    return bool(train and val) and not train & val


def _class_names(root: Path, split: str) -> Iterator[str]:
    for folder in (root / name for name in SPELLINGS[split] if (root / name).is_dir()):
        yield from (path.name for path in subfolders(folder) if path.name != "images")


def _readable_subfolders(folder: Path) -> list[Path]:
    return [path for path in subfolders(folder) if os.access(path, os.R_OK | os.X_OK)]

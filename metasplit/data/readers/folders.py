"""Folders of classes: one for each split, or one for all."""

import numpy as np

from metasplit.data.readers.base import (
    SPELLINGS,
    ClassFiles,
    Found,
    Request,
    class_folders,
    find_splits,
    from_files,
    images_under,
    normalised,
    subfolders,
)
from metasplit.data.readers.image_lists import holds_few_shot_splits, ilsvrc_folder
from metasplit.data.readers.tables import find_class_lists, read_class_names
from metasplit.errors import MetasplitError


def read_split_folders(request: Request) -> Found | None:
    """{train,val,test}/<class>/<image>."""
    # A class may itself be called "train" or "test"; a split's folder holds further folders.
    spellings = {spelling for known in SPELLINGS.values() for spelling in known}
    if not any(path.name.lower() in spellings and subfolders(path) for path in subfolders(request.root)):
        return None
    folders = find_splits(request.root, "{}")
    if folders is None:
        return None
    return from_files("class folders", {split: class_folders(path) for split, path in folders.items()}, request)


def read_class_lists(request: Request) -> Found | None:
    """One folder of classes, and three lists that name the classes of each split in their first column."""
    root, lists = request.root, find_class_lists(request)
    if lists is None or (holds_few_shot_splits(root) and not request.settings.lists):
        return None
    parent = ilsvrc_folder(root) or next((root / name for name in ("data", "images") if (root / name).is_dir()), root)
    present = {normalised(path.name): path for path in subfolders(parent)}
    splits: dict[str, ClassFiles] = {split: {} for split in lists}
    for split, path in lists.items():
        for line, name in read_class_names(path):
            splits[split][name] = images_under(present[name]) if name in present else []
            if not splits[split][name]:
                raise MetasplitError(
                    f"{path}, line {line}, lists {name!r}, but {parent / name} has no images. "
                    "Add them or delete the row."
                )
    return from_files("class folders with class lists", splits, request, lists)


def read_one_folder(request: Request) -> Found | None:
    """<class>/<image>, dealt into splits by `data.seed`. A benchmark has a published split, so only own images are."""
    folders = subfolders(request.root)
    if request.settings.name != "folder" or len(folders) < 2 or not any(map(images_under, folders)):
        return None
    classes = class_folders(request.root)
    held_out = max(min(5, len(classes) // 3), round(request.settings.holdout * len(classes)))
    if held_out < 2 or len(classes) - 2 * held_out < 2:
        raise MetasplitError(
            f"{request.root} has {len(classes)} class folders, too few for three splits of two or more. "
            "Add classes, lower data.holdout, or train on other data and give these to `predict`."
        )
    names = list(classes)
    dealt = [names[index] for index in np.random.default_rng(request.settings.seed).permutation(len(names))]
    parts = {"test": dealt[:held_out], "val": dealt[held_out : 2 * held_out], "train": dealt[2 * held_out :]}
    splits = {split: {name: classes[name] for name in part} for split, part in parts.items()}
    return from_files("one folder of classes", splits, request)

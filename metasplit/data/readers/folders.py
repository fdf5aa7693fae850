"""Class folders: what is a class in them, and train/, val/ and test/ that hold them."""

import os
import re
from pathlib import Path

from metasplit.data.filesystem import (
    ClassFiles,
    class_folders,
    entries,
    holds_images,
    images_under,
    is_folder,
    named_subfolders,
    subfolders,
)
from metasplit.data.images import is_image
from metasplit.data.readers.base import Found, Request, from_files, name_files
from metasplit.data.readers.triples import SPELLINGS, find_splits, triples_among
from metasplit.data.remarks import remark
from metasplit.errors import MetasplitError

NUMBERED_CLASS = re.compile(r"(char(acter)?|class|letter|symbol)[ _-]?\d+", re.IGNORECASE)


def read_split_folders(request: Request) -> Found | None:
    """{train,val,test}/<class>/<image>."""
    # A class may itself be called "train" or "test"; a split's folder holds further folders.
    holders = [path for path in subfolders(request.root) if _names_a_split(path) and _holds_classes(path)]
    spellings = {spelling for known in SPELLINGS.values() for spelling in known}
    if any(path.name.lower() in spellings for path in holders):
        folders = find_splits(request.root, "{}")
    else:
        others = list(triples_among(holders).values())
        folders = others[0] if len(others) == 1 and len(holders) == 3 else None
    if folders is None:
        return None
    if bare := [path for path in folders.values() if subfolders(path) and not _holds_classes(path)]:
        raise MetasplitError(
            f"{bare[0]} has no class folders, so this is no few-shot split. To deal the classes of "
            f"{folders['train']}, give that as data.root, with data=folder or with data.lists."
        )
    splits = {split: classes_in(path, request) for split, path in folders.items()}
    return from_files("class folders", f"the folders {name_files(folders.values())}", splits, request)


def classes_in(folder: Path, request: Request) -> ClassFiles:
    """A benchmark's classes are known to be the innermost folders. Of a user's own, that cannot be known."""
    outer = named_subfolders(folder)
    if not outer and (by_wnid := _named_by_wnid(folder)):
        return by_wnid
    nested = {name: inner for name, path in outer.items() if len(inner := _only_subfolders(path)) > 1}
    if request.settings.name == "omniglot":
        return {name: files for group, path in outer.items() for name, files in characters(group, path).items()}
    if not nested:
        return class_folders(folder)
    inner_names = [path.name for inner in nested.values() for path in inner]
    distinct = len(set(inner_names)) == len(inner_names)
    first = next(iter(nested.values()))
    if 2 * len(nested) > len(outer) and (distinct or all(map(NUMBERED_CLASS.fullmatch, inner_names))):
        if request.settings.name != "folder" and distinct:
            remark("Took the nested folders in %s for the classes, such as %s.", folder, first[0])
            return {name: files for path in outer.values() for name, files in class_folders(path).items()}
        raise MetasplitError(
            f"The folders in {folder} hold nested folders that could be the classes, such as {first[0]}. For "
            "<alphabet>/<character>/ set data=omniglot. Otherwise name the classes, as `outer` or as `outer/inner`, "
            "in train.txt, val.txt and test.txt at data.lists."
        )
    remark(
        "%s holds only nested folders, such as %s and %s, which count as one class. If they are classes themselves, "
        "name them as `outer/inner` in lists at data.lists.",
        *(first[0].parent, first[0].name, first[1].name),
    )
    return class_folders(folder)


def characters(name: str, folder: Path) -> ClassFiles:
    """The characters of an alphabet, or the folder itself if it is one."""
    if (folder / "rot000").is_dir():  # the others are turned copies, which data.rotations makes by itself
        return {name: images_under(folder / "rot000")}
    inner = [path for path in subfolders(folder) if path.name != "images"]
    if not inner:
        return {name: images_under(folder)}
    classes = class_folders(folder)
    for character, path in named_subfolders(folder).items():
        if (path / "rot000").is_dir():
            classes[character] = images_under(path / "rot000")
    return {f"{name}/{character}": files for character, files in classes.items()}


def _only_subfolders(folder: Path) -> list[Path]:
    """Those with images, if the folder has no images of its own."""
    found = entries(folder)
    if any(is_image(entry.name) and not is_folder(entry) for entry in found):
        return []
    return [Path(entry.path) for entry in found if is_folder(entry) and holds_images(entry.path)]


def _names_a_split(folder: Path) -> bool:
    return re.search("train|val|test|base|novel|dev", folder.name.lower()) is not None


def _holds_classes(folder: Path) -> bool:
    return any(path.name != "images" for path in subfolders(folder)) or bool(_named_by_wnid(folder))


def _named_by_wnid(folder: Path) -> ClassFiles:
    """ImageNet's file names start with their class, so they need no folders."""
    classes: ClassFiles = {}
    for file in [] if subfolders(folder) else images_under(folder):
        if not (match := re.match(r"(n\d{8})[_\d]", os.path.basename(file))):
            return {}
        classes.setdefault(match[1], []).append(file)
    return classes if len(classes) > 1 else {}  # one class may itself be called train

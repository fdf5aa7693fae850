"""Pictures in class folders, with or without train/, val/ and test/ above them."""

import os
import re
from pathlib import Path

from metasplit.data.filesystem import (
    ClassFiles,
    class_folders,
    entries,
    holds_images,
    images_under,
    named_subfolders,
    refuse_broken_links,
    subfolders,
)
from metasplit.data.images import is_image
from metasplit.data.readers import places
from metasplit.data.remarks import remark
from metasplit.data.rows import Source, file_rows
from metasplit.data.settings import DataSettings
from metasplit.errors import MetasplitError

NUMBERED_CLASS = re.compile(r"(char(acter)?|class|letter|symbol)[ _-]?\d+", re.IGNORECASE)


def read_split_folders(root: Path, settings: DataSettings) -> Source | None:
    # A class may itself be called "train" or "test"; a split's folder holds further folders.
    named = [path for path in subfolders(root) if re.search("train|val|test|base|novel|dev", path.name.lower())]
    holders = list(filter(_holds_classes, named))
    if any(path.name.lower() in places.USUAL_NAMES for path in holders):
        folders = places.find_triple(root, "{}")
    else:
        folders = next(iter(places.triples_among(holders).values()), None) if len(holders) == 3 else None
    if folders is None:
        return None
    if bare := [path for path in folders.values() if subfolders(path) and not _holds_classes(path)]:
        raise MetasplitError(
            f"{bare[0]} has no class folders, so this is no few-shot split. To split the classes of "
            f"{folders['train']}, give that as data.root, with data=folder or with data.lists."
        )
    rows = [row for split, path in folders.items() for row in file_rows(_classes_in(path, settings), split)]
    return Source("class folders", f"the folders {places.name_files(folders.values())}", lambda: rows)


def read_omniglot(root: Path) -> Source | None:
    """Its two folders, of which the second is the test split."""
    names = places.OMNIGLOT_FOLDERS
    level = next((level for level in places.levels(root) if any((level / name).is_dir() for name in names)), None)
    if level is None:
        return None
    if missing := [name for name in names if not (level / name).is_dir()]:
        refuse_broken_links(level)
        raise MetasplitError(f"{level} has only one of Omniglot's two folders. Unpack {missing[0]}.zip there too.")
    # Windows unzips each into a folder of its own name.
    background, evaluation = (level / name / name if (level / name / name).is_dir() else level / name for name in names)
    rows = file_rows(_alphabets(background)) + file_rows(_alphabets(evaluation), "test")
    where = f"the alphabets of {background}, beside those of {names[1]} for test"
    return Source("Omniglot by alphabets", where, lambda: rows, by_alphabet=True)


def parent_of_classes(root: Path) -> Path | None:
    """The outermost level that has enough folders of pictures for three splits."""
    enough = (path for path in places.levels(root) if sum(map(holds_images, subfolders(path))) >= places.FEWEST_CLASSES)
    return next(enough, None)


def read_class_folders(root: Path, settings: DataSettings) -> Source | None:
    levels = places.levels(root)
    parent = parent_of_classes(root) or levels[-1]
    for level in (above := levels[: levels.index(parent)]):
        refuse_broken_links(level)
    if len(named_subfolders(parent)) < 2 or not any(map(holds_images, subfolders(parent))):
        return None
    beside = [path for level in above for path in subfolders(level) if path not in levels and holds_images(path)]
    if holder := next(filter(places.holds_few_shot_splits, beside), None):
        raise MetasplitError(
            f"{holder} holds split folders, and splitting the classes at random would ignore them. Give it as "
            f"data.root, or give {parent} to split them at random."
        )
    if beside:
        remark("Took the classes from %s, and passed over the images in %s.", parent, beside[0])
    rows = file_rows(_classes_in(parent, settings))
    if settings.name == "omniglot":
        return Source("merged Omniglot by alphabets", f"the alphabets of {parent}", lambda: rows, by_alphabet=True)
    return Source("one folder of classes", f"the classes of {parent}", lambda: rows)


def characters(name: str, folder: Path) -> ClassFiles:
    """The characters of an alphabet, or the folder itself if it is one."""

    def upright(path: Path) -> list[str]:  # the others are turned copies, which data.rotations makes by itself
        return images_under(path / "rot000") if (path / "rot000").is_dir() else []

    if upright(folder) or all(path.name == "images" for path in subfolders(folder)):
        return {name: upright(folder) or images_under(folder)}
    paths = named_subfolders(folder)
    return {f"{name}/{inner}": upright(paths[inner]) or files for inner, files in class_folders(folder).items()}


def _alphabets(folder: Path) -> ClassFiles:
    return {name: files for item in named_subfolders(folder).items() for name, files in characters(*item).items()}


def _classes_in(folder: Path, settings: DataSettings) -> ClassFiles:
    outer, depth = named_subfolders(folder), settings.class_depth
    if not outer and (by_wnid := _named_by_wnid(folder)):
        return by_wnid
    if settings.name == "omniglot":
        return _alphabets(folder)
    bare = [path for path in outer.values() if not entries(path, lambda entry: is_image(entry.name))]
    groups = [inner for path in bare if len(inner := list(filter(holds_images, subfolders(path)))) > 1]
    names = [path.name for inner in groups for path in inner]
    are_distinct = len(set(names)) == len(names)
    is_benchmark = settings.name != "folder" and are_distinct  # whose classes are known to be the innermost folders
    if depth is None and groups and is_benchmark and len(bare) == len(outer):
        remark("Took the nested folders in %s for the classes, such as %s.", folder, groups[0][0])
        depth = 2
    if depth == 2:
        found = {(group, name): files for group in outer for name, files in class_folders(outer[group]).items()}
        is_bare = is_benchmark and len({name for _, name in found}) == len(found)
        return {key[1] if is_bare else "/".join(key): files for key, files in found.items()}
    if depth is None and groups:
        # Names that every class has, such as day1 and day2, are no classes.
        if (len(groups) > 1 or len(outer) == 1) and (are_distinct or all(map(NUMBERED_CLASS.fullmatch, names))):
            raise MetasplitError(
                f"The folders in {folder} hold nested folders that could be the classes, such as {groups[0][0]}. Set "
                "data.class_depth=2 if they are, data.class_depth=1 if they are not, or data=omniglot for "
                "<alphabet>/<character>/."
            )
        remark(
            "%s holds only nested folders, such as %s and %s, which count as one class. If they are classes, set "
            "data.class_depth=2.",
            *(groups[0][0].parent, *names[:2]),
        )
    return class_folders(folder)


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

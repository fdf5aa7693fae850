"""Omniglot in its original two folders: <alphabet>/<character>/<drawing>."""

import re
from pathlib import Path

import numpy as np

from metasplit.data.readers.base import ClassFiles, Found, Request, class_folders, from_files, subfolders
from metasplit.data.readers.tables import find_class_lists, read_class_names
from metasplit.errors import MetasplitError

FOLDERS = ("images_background", "images_evaluation")


def read_omniglot(request: Request) -> Found | None:
    missing = [name for name in FOLDERS if not (request.root / name).is_dir()]
    if len(missing) == len(FOLDERS):
        return None
    if missing:
        raise MetasplitError(
            f"{request.root} has only one of Omniglot's two folders. Unpack {missing[0]}.zip there too."
        )
    background, evaluation = (_alphabets(request.root / name) for name in FOLDERS)
    if lists := find_class_lists(request):
        characters = _characters([*background, *evaluation])
        splits = {split: _listed(path, characters) for split, path in lists.items()}
        return from_files("Omniglot with class lists", splits, request, lists)
    dealt = [background[index] for index in np.random.default_rng(request.settings.seed).permutation(len(background))]
    held_out = max(1, len(background) // 6)
    parts = {"train": dealt[held_out:], "val": dealt[:held_out], "test": evaluation}
    return from_files("Omniglot by alphabets", {split: _characters(part) for split, part in parts.items()}, request)


def _alphabets(folder: Path) -> list[Path]:
    return subfolders(
        folder / folder.name if (folder / folder.name).is_dir() else folder
    )  # Windows unzips it twice over


def _characters(alphabets: list[Path]) -> ClassFiles:
    return {
        f"{alphabet.name}/{name}": files for alphabet in alphabets for name, files in class_folders(alphabet).items()
    }


def _listed(path: Path, characters: ClassFiles) -> ClassFiles:
    listed = {}
    for line, entry in read_class_names(path):
        name = re.sub(r"/rot\d+$", "", entry)  # Snell et al. list each character once for each rotation
        if name not in characters:
            raise MetasplitError(
                f"{path}, line {line}, lists {entry!r}, which is not an alphabet/character here. "
                "Add it or delete the line."
            )
        listed[name] = characters[name]
    return listed

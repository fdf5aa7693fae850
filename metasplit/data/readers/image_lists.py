"""Three CSV files that name each image and its class, beside `images/` or an unpacked ILSVRC-2012."""

import functools
import os
import re
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

from metasplit.data.images import is_image
from metasplit.data.readers.base import (
    SPELLINGS,
    ClassFiles,
    Found,
    Request,
    from_files,
    images_under,
    normalised,
    subfolders,
)
from metasplit.data.readers.tables import Row, find_lists, read_rows
from metasplit.errors import MetasplitError

FILE_COLUMNS = {"filename", "file", "image", "imagename", "path"}
LABEL_COLUMNS = {"label", "class", "classname"}
WNID = re.compile(r"n\d{8}")
RAVI_NAME = re.compile(r"(n\d{8})(\d{8})\.jpg")


def read_image_lists(request: Request) -> Found | None:
    root, lists = request.root, request.settings.lists
    tables = find_lists(request, "{}.csv")
    if tables is None:
        return None
    rows = {split: read_rows(path) for split, path in tables.items()}
    if not any(is_image(cell) for row in rows["train"][:20] for cell in row.cells) and not _find_header(rows["train"]):
        return None  # these name classes, as tieredImageNet's do
    if holds_few_shot_splits(root) and not lists and not any((root / "images").glob("[!.]*")):
        return None  # class folders, with the lists that made them left beside
    if (root / "images").is_dir():
        form, locate = "images with CSV lists", _in_folder(root / "images")
    elif ilsvrc := ilsvrc_folder(root):
        form, locate = "ILSVRC-2012 with image lists", _in_ilsvrc(ilsvrc)
    else:
        raise MetasplitError(
            f"{tables['train']} lists images, but there is no folder {root / 'images'}. Put them there."
        )
    listed: dict[str, tuple[Path, int]] = {}
    splits = {split: _classes(tables[split], rows[split], locate, listed) for split in tables}
    return from_files(form, splits, request, tables)


def ilsvrc_folder(root: Path) -> Path | None:
    """The folder of <wnid>/<wnid>_<n>.JPEG, if `root` is or holds one."""
    for folder in (root, root / "train", root / "ILSVRC2012_img_train", root / "ILSVRC/Data/CLS-LOC/train"):
        if next(folder.glob("n[0-9]*/n*_*.JPEG"), None):
            return folder
    return None


def holds_few_shot_splits(root: Path) -> bool:
    """ILSVRC-2012 has train/ and val/ too, but with the same classes in both, or with none in val/."""
    train, val = (
        {path.name for name in SPELLINGS[split] if (root / name).is_dir() for path in subfolders(root / name)}
        for split in ("train", "val")
    )
    return bool(train and val) and not train & val


def _classes(
    path: Path, rows: list[Row], locate: Callable[[str, str], str], listed: dict[str, tuple[Path, int]]
) -> ClassFiles:
    if not (positions := _find_header(rows)):
        raise MetasplitError(
            f"{path} starts with {rows[0].cells[:4]}, not with the header `filename,label`. Add that line."
        )
    header, file_column, label_column = positions
    named = defaultdict(list)
    for line, cells in rows[header + 1 :]:
        if len(cells) <= max(file_column, label_column) or not cells[file_column] or not cells[label_column]:
            raise MetasplitError(f"{path}, line {line}, lacks a file name or a label. Complete or delete the row.")
        if any(cells[len(rows[header].cells) :]):
            raise MetasplitError(
                f"{path}, line {line}, has more cells than the header. Quote names that hold the separator."
            )
        name, label = cells[file_column].replace("\\", "/"), cells[label_column]
        try:
            file = locate(name, label)
        except LookupError as error:
            raise MetasplitError(
                f"{path}, line {line}, lists {name}, but {error.args[0]}. Add it or delete the row."
            ) from None
        if file in listed:
            earlier = listed[file]
            raise MetasplitError(
                f"{path}, line {line}, lists {name}, as {earlier[0].name}, line {earlier[1]}, does. Keep one."
            )
        listed[file] = path, line
        named[label].append((name, file))
    return {label: [file for _, file in sorted(files)] for label, files in named.items()}


def _find_header(rows: list[Row]) -> tuple[int, int, int] | None:
    """The header's position, which a title may push down, and those of its two columns."""
    for position, row in enumerate(rows[:10]):
        names = [re.sub(r"[\s_-]", "", cell.lower()) for cell in row.cells]
        files, labels = (
            [i for i, name in enumerate(names) if name in known] for known in (FILE_COLUMNS, LABEL_COLUMNS)
        )
        if len(files) == len(labels) == 1:
            return position, files[0], labels[0]
    return None


def _in_folder(folder: Path) -> Callable[[str, str], str]:
    prefix = len(str(folder)) + 1
    present = {normalised(file[prefix:].replace(os.sep, "/")): file for file in images_under(folder)}

    def locate(name: str, label: str) -> str:
        file = (
            present.get(name)
            or present.get(name.removeprefix("./").removeprefix("images/"))
            or present.get(f"{label}/{name}")
        )
        if file is None:
            raise LookupError(f"{folder} has no such image")
        return file

    return locate


def _in_ilsvrc(folder: Path) -> Callable[[str, str], str]:
    @functools.cache
    def by_number(wnid: str) -> dict[str, str]:
        files = images_under(folder / wnid) if WNID.fullmatch(wnid) and (folder / wnid).is_dir() else []
        numbered = [(int(match[1]), file) for file in files if (match := re.search(r"_(\d+)\.\w+$", file))]
        return {Path(file).stem: file for _, file in sorted(numbered)}

    @functools.cache
    def in_order(wnid: str) -> list[str]:
        return list(by_number(wnid).values())

    def locate(name: str, label: str) -> str:
        # The digits of one of Ravi's names are a position in the class, counted from 1, and not the file's own number.
        if (match := RAVI_NAME.fullmatch(name)) and 1 <= int(match[2]) <= len(in_order(label)):
            return in_order(label)[int(match[2]) - 1]
        if Path(name).stem in by_number(label):
            return by_number(label)[Path(name).stem]
        raise LookupError(f"it is not among the {len(in_order(label))} images of {folder / label}")

    return locate

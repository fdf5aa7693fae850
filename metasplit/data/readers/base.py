"""What every reader shares. A reader is a function from a `Request` to a `Found`, or to None if the form is not its."""

import logging
import os
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from metasplit.data.images import ImageShape, decode, in_parallel, is_hidden, is_image
from metasplit.data.settings import DataSettings
from metasplit.data.store import SPLITS, SplitImages, refuse_shared_classes
from metasplit.errors import MetasplitError

SPELLINGS = {
    "train": ("train", "meta-train", "meta_train", "training"),
    "val": ("val", "validation", "meta-val", "meta_val", "valid"),
    "test": ("test", "meta-test", "meta_test", "testing"),
}
ClassFiles = dict[str, list[str]]

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Request:
    root: Path
    settings: DataSettings

    @property
    def shape(self) -> ImageShape:
        return ImageShape(self.settings.size, self.settings.channels)


@dataclass(frozen=True)
class Found:
    form: str
    files: Sequence[str | Path]
    """The store is made again when one of these changes, or when `layout` does."""
    splits: Callable[[], Iterable[SplitImages]]
    layout: object = None


def entries(folder: str | Path) -> list[os.DirEntry[str]]:
    """What is in a folder, hidden names aside, sorted by name."""
    try:
        with os.scandir(folder) as found:
            return sorted((entry for entry in found if not is_hidden(entry.name)), key=lambda e: normalised(e.name))
    except OSError as error:
        raise MetasplitError(f"Cannot list {folder}: {error.strerror}. Check the path and its permissions.") from error


def normalised(name: str) -> str:
    """macOS stores an accented letter as two code points, and others as one."""
    return name if name.isascii() else unicodedata.normalize("NFC", name)


def subfolders(folder: str | Path) -> list[Path]:
    return [Path(entry.path) for entry in entries(folder) if entry.is_dir()]


def images_under(folder: str | Path, skipped: list[str] | None = None) -> list[str]:
    """The images in a folder and below it. Other files are added to `skipped`."""
    found = []
    for entry in entries(folder):
        if entry.is_dir():
            found += images_under(entry.path, skipped)
        elif is_image(entry.name):
            found.append(entry.path)
        elif skipped is not None:
            skipped.append(entry.path)
    return found


def report_skipped(files: Sequence[str]) -> None:
    if files := [file for file in files if os.path.basename(file).lower() not in ("thumbs.db", "desktop.ini")]:
        suffixes = ", ".join(sorted({Path(file).suffix.lower() or "no suffix" for file in files}))
        logger.warning("Passed over %d files (%s), such as %s.", len(files), suffixes, files[0])


def class_folders(folder: Path) -> ClassFiles:
    skipped = [entry.path for entry in entries(folder) if is_image(entry.name) and not entry.is_dir()]  # of no class
    classes = {normalised(path.name): images_under(path, skipped) for path in subfolders(folder)}
    report_skipped(skipped)
    for name, files in classes.items():
        if not files:
            raise MetasplitError(
                f"The class folder {folder / name} holds no JPEG, PNG or other known images. Fill or remove it."
            )
    return classes


def find_splits(folder: Path, *patterns: str) -> dict[str, Path] | None:
    """The three paths that match a pattern such as "{}.csv", in any letter case. Only some of them is an error."""
    present = {entry.name.lower(): Path(entry.path) for entry in entries(folder)} if folder.is_dir() else {}
    found = {}
    for split in SPLITS:
        names = [pattern.format(spelling).lower() for pattern in patterns for spelling in SPELLINGS[split]]
        matches = [present[name] for name in names if name in present]
        if len({match.resolve() for match in matches}) > 1:
            raise MetasplitError(f"Both {matches[0]} and {matches[1].name} could be the {split} split. Keep one.")
        if matches:
            found[split] = matches[0]
    if found and len(found) < len(SPLITS):
        missing = " and ".join(patterns[0].format(split) for split in SPLITS if split not in found)
        raise MetasplitError(
            f"{folder} has {next(iter(found.values())).name} but not {missing}. "
            "Give all three splits, or rename it if it is none."
        )
    return found or None


def from_files(
    form: str, splits: Mapping[str, ClassFiles], request: Request, lists: Mapping[str, Path] | None = None
) -> Found:
    """For any form that comes down to image files, each class's in the order given."""
    where = f"the lists in {lists['train'].parent}" if lists else request.root
    refuse_shared_classes(splits, where)
    for split, classes in splits.items():
        if not classes:
            raise MetasplitError(
                f"The {split} split of {where} has no classes. Add some or, for ILSVRC-2012, set data.lists."
            )
    ordered = {split: dict(sorted(splits[split].items())) for split in SPLITS}
    files = {split: [file for members in ordered[split].values() for file in members] for split in SPLITS}
    sizes = {split: {name: len(members) for name, members in ordered[split].items()} for split in SPLITS}

    def read() -> Iterator[SplitImages]:
        for split in SPLITS:
            pixels = in_parallel(lambda file: decode(file, request.shape), files[split])
            yield SplitImages(split, sizes[split], zip(files[split], pixels, strict=True))

    return Found(form, [*(file for split in SPLITS for file in files[split]), *(lists or {}).values()], read, sizes)

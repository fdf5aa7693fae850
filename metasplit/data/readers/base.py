"""What every reader shares. A reader is a function from a `Request` to a `Found`, or to None if the form is not its."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from metasplit.data.filesystem import ClassFiles, class_folders, images_under, report_skipped
from metasplit.data.images import ImageShape
from metasplit.data.rows import Row, file_row
from metasplit.data.settings import DataSettings
from metasplit.data.store import SPLITS, refuse_shared_classes
from metasplit.errors import MetasplitError

__all__ = ["ClassFiles", "Found", "Request", "class_folders", "from_files", "images_under", "report_skipped"]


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
    split_from: str
    """Completes "split: ..." for the user."""
    files: Sequence[str | Path]
    """The store is made again when one of these changes, or when `layout` does."""
    rows: Callable[[ExitStack], list[Row]]
    layout: object = None
    consulted: Sequence[Path] = ()
    """A change to one of these could change how the data is read, so it is then recognised again."""
    is_dealt: bool = False
    """Whether the split was drawn here, for want of one."""


def from_files(
    form: str, split_from: str, splits: Mapping[str, ClassFiles], request: Request, lists: Sequence[Path] = ()
) -> Found:
    """For any form that comes down to image files, each class's in the order given."""
    where = split_from if lists else request.root
    refuse_shared_classes(splits, where)
    for split, classes in splits.items():
        if not classes:
            raise MetasplitError(
                f"The {split} split of {where} has no classes. Add some or, for ILSVRC-2012, set data.lists."
            )
        if empty := [name for name, files in classes.items() if not files]:
            raise MetasplitError(f"The folder of the class {empty[0]!r} of {where} holds no images. Fill or remove it.")
    _refuse_doubled_files(splits)
    ordered = {split: dict(sorted(splits[split].items())) for split in SPLITS}
    files = {split: [file for members in ordered[split].values() for file in members] for split in SPLITS}
    sizes = {split: {name: len(members) for name, members in ordered[split].items()} for split in SPLITS}

    def read(_: ExitStack) -> list[Row]:
        return [file_row(file, name, s) for s in SPLITS for name, members in ordered[s].items() for file in members]

    return Found(form, split_from, [*(file for split in SPLITS for file in files[split]), *lists], read, sizes)


def name_files(files: Iterable[Path]) -> str:
    """Files that lie near one another, in a phrase."""
    first, *others = dict.fromkeys(files)
    return ", ".join([str(first), *(file.name if file.parent == first.parent else str(file) for file in others)])


def _refuse_doubled_files(splits: Mapping[str, ClassFiles]) -> None:
    """A link to a class folder, or one class folder inside another, would make two classes of one."""
    real: dict[str, dict[str, str]] = {}
    owners_by_folder: dict[str, dict[str, str]] = {}
    for label, files in (item for classes in splits.values() for item in classes.items()):
        for file in files:
            folder, _, name = file.rpartition(os.sep)
            if folder not in owners_by_folder:
                owners_by_folder[folder] = real.setdefault(os.path.realpath(folder), {})
            if (owner := owners_by_folder[folder].setdefault(name, label)) != label:
                raise MetasplitError(
                    f"The classes {owner!r} and {label!r} both hold {os.path.realpath(file)}, "
                    "through a link or a folder that they share. Keep one of them."
                )

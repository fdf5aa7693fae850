"""Looks at users' folders: the same names in the same order under any locale, and no link that hides or repeats."""

import os
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from metasplit.data.images import is_hidden, is_image
from metasplit.data.remarks import remark
from metasplit.errors import MetasplitError
from metasplit.paths import describe_broken_link

ClassFiles = dict[str, list[str]]
ANNOTATIONS = (".txt", ".md", ".csv", ".tsv", ".json", ".jsonl", ".xml", ".yaml", ".yml", ".xlsx", ".xls", ".ods")
NEVER_FOLDERS = (
    *(".txt", ".md", ".csv", ".tsv", ".json", ".xml", ".pdf", ".zip", ".tar", ".gz", ".tgz", ".log", ".yaml", ".yml"),
    *(".npy", ".npz", ".pkl", ".pickle", ".pt", ".pth", ".ckpt", ".mat", ".h5", ".py", ".sh", ".ipynb"),
)


def normalised(text: str) -> str:
    """macOS stores an accented letter as two code points, and others as one."""
    return text if text.isascii() else unicodedata.normalize("NFC", text)


def name_of(path: Path | os.DirEntry[str]) -> str:
    """As a list would spell it: read as UTF-8, whatever the locale made of its bytes."""
    name = path.name
    return name if name.isascii() else normalised(os.fsencode(name).decode("utf-8", "surrogateescape"))


def entries(folder: str | Path, wanted: Callable[[os.DirEntry[str]], bool] = bool) -> list[os.DirEntry[str]]:
    """What is in a folder, hidden names aside, sorted by name."""
    try:
        with os.scandir(folder) as found:
            visible = [entry for entry in found if wanted(entry) and not is_hidden(entry.name)]
    except OSError as error:
        if os.path.islink(folder) and not os.path.exists(folder):
            raise MetasplitError(describe_broken_link(folder)) from error
        raise MetasplitError(f"Cannot list {folder}: {error.strerror}. Check the path and its permissions.") from error
    return sorted(visible, key=lambda entry: (name_of(entry), entry.name))


def is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # a loop of links
        return False


def subfolders(folder: str | Path) -> list[Path]:
    return [Path(entry.path) for entry in entries(folder, is_folder)]


def named_subfolders(folder: Path) -> dict[str, Path]:
    """For where each folder counts, so that none may go missing."""
    refuse_broken_links(folder)
    named: dict[str, Path] = {}
    for path in subfolders(folder):
        if (first := named.setdefault(name_of(path), path)) != path:
            raise same_name_twice(first, path)
    return named


def same_name_twice(first: Path, second: Path) -> MetasplitError:
    spelt = " and ".join(ascii(os.fsencode(path.name).decode("utf-8", "replace")) for path in (first, second))
    return MetasplitError(
        f"{first.parent} holds {name_of(first)} twice, under names that differ only in Unicode form: {spelt}. "
        "Merge them, or rename one."
    )


def refuse_broken_links(folder: Path) -> None:
    for entry in entries(folder, os.DirEntry.is_symlink):
        _refuse_if_broken(entry)


def images_under(
    folder: str | Path, skipped: list[str] | None = None, above: tuple[str, ...] = (), broken: list[str] | None = None
) -> list[str]:
    """The images in a folder and below it. Other files are added to `skipped`.

    A link to an image that is gone is refused, unless there is a list `broken` to add it to.
    """
    found, above = [], (*above, os.path.realpath(folder))
    for entry in entries(folder):
        if is_folder(entry):
            if _leads_back(entry, above):
                raise MetasplitError(f"{entry.path} is a loop of links: it leads to a folder that holds it. Remove it.")
            found += images_under(entry.path, skipped, above, broken)
            continue
        if broken is not None and is_image(entry.name) and not os.path.exists(entry.path):
            broken.append(entry.path)
            continue
        _refuse_if_broken(entry)
        if is_image(entry.name) and entry.is_file():  # opening a pipe would wait for ever
            found.append(entry.path)
        elif skipped is not None:
            skipped.append(entry.path)
    return found


def walk(folder: str | Path, above: tuple[str, ...] = ()) -> Iterator[os.DirEntry[str]]:
    """For searching: all that can be reached below a folder, lazily and in no order."""
    inner, above = [], (*above, os.path.realpath(folder))
    try:
        with os.scandir(folder) as found:
            for entry in found:
                if not is_hidden(entry.name):
                    yield entry
                    if is_folder(entry) and not _leads_back(entry, above):
                        inner.append(entry.path)
    except OSError:
        return
    for path in inner:
        yield from walk(path, above)


def holds_images(folder: str | Path) -> bool:
    return any(is_image(entry.name) for entry in walk(folder))


def class_folders(folder: Path) -> ClassFiles:
    """Each subfolder is a class, with all the images below it."""
    skipped = [entry.path for entry in entries(folder) if is_image(entry.name) and not is_folder(entry)]  # of no class
    classes = {}
    for name, path in named_subfolders(folder).items():
        others: list[str] = []
        if files := images_under(path, others):
            classes[name] = files
            skipped += others
        elif name.lower() in ("split", "splits"):
            continue
        elif (others := _of_the_user(others)) and all(file.lower().endswith(ANNOTATIONS) for file in others):
            remark("%s holds only tables or text, such as %s, so it is no class.", path, os.path.basename(others[0]))
        else:
            raise MetasplitError(f"The class folder {path} {without_images(others)}")
    report_skipped(skipped)
    return classes


def without_images(files: Sequence[str]) -> str:
    """Completes "The folder ...", given the other files that it holds."""
    if not (files := _of_the_user(files)):
        return "holds no images. Fill or remove it."
    return (
        f"holds only files of a kind that is not read ({_suffixes(files)}). Convert them to JPEG or PNG or, if it is "
        "no class, start its name with a dot."
    )


def report_skipped(files: Sequence[str]) -> None:
    if files := _of_the_user(files):
        remark("Passed over %d files (%s), such as %s.", len(files), _suffixes(files), files[0])


def refuse_failed_download(path: Path) -> None:
    try:
        with path.open("rb") as file:
            start = file.read(256).lstrip(b"\xef\xbb\xbf \t\r\n")
    except OSError as error:
        is_broken = path.is_symlink() and not os.path.exists(path)
        cause = describe_broken_link(path) if is_broken else f"Cannot read {path}: {error.strerror}. Check the path."
        raise MetasplitError(cause) from error
    if not start:
        raise MetasplitError(f"{path} is empty. Get it again.")
    if start.lower().startswith((b"<!doctype", b"<html", b"<?xml", b"<head")):
        raise MetasplitError(f"{path} is a web page, not data: its download failed. Download the raw file again.")
    if start.startswith(b"version https://git-lfs"):
        raise MetasplitError(f"{path} is a Git LFS pointer, not data. Run `git lfs pull`.")


def _of_the_user(files: Sequence[str]) -> list[str]:
    return [file for file in files if os.path.basename(file).lower() not in ("thumbs.db", "desktop.ini")]


def _suffixes(files: Sequence[str]) -> str:
    return ", ".join(sorted({Path(file).suffix.lower() or "no suffix" for file in files}))


def _refuse_if_broken(entry: os.DirEntry[str]) -> None:
    if entry.is_symlink() and not os.path.exists(entry.path) and not entry.name.lower().endswith(NEVER_FOLDERS):
        raise MetasplitError(describe_broken_link(entry.path))


def _leads_back(entry: os.DirEntry[str], above: tuple[str, ...]) -> bool:
    return entry.is_symlink() and any(Path(path).is_relative_to(os.path.realpath(entry.path)) for path in above)

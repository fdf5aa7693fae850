"""Matches the entries of lists with the image files that they stand for."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from metasplit.data.filesystem import (
    ClassFiles,
    holds_images,
    images_under,
    name_of,
    report_skipped,
    subfolders,
    walk,
    without_images,
)
from metasplit.data.images import is_image
from metasplit.data.readers.base import Request
from metasplit.data.readers.folders import characters
from metasplit.data.readers.label_names import with_label_names
from metasplit.data.readers.listing import Entry, short
from metasplit.data.readers.locating import WNID, Locator, in_imagenet_order
from metasplit.data.readers.triples import split_named
from metasplit.data.remarks import remark
from metasplit.errors import MetasplitError

RAVI_NAME = re.compile(r"(n\d{8})(\d{8})\.jpg")
ROTATION = re.compile(r"/rot(\d+)$")  # Snell et al. list each character once for each quarter turn
NO_VALUE = re.compile(r"(?i:nan|-?inf|#?n/a)|<NA>|NA|NULL|#[A-Z/0]+[!?]")  # as pandas, R and spreadsheets write it


class Matched(NamedTuple):
    form: str
    splits: dict[str, ClassFiles]


def match_lists(listed: Mapping[str, Sequence[Entry]], request: Request, labelled: ClassFiles | None = None) -> Matched:
    """`labelled` has the classes of images that lie in no class folders."""
    every = [entry._replace(split=split) for split, entries in listed.items() for entry in entries]
    every = with_label_names(every, request.settings)
    if odd := next((entry for entry in every if entry.is_image != every[0].is_image or not entry.parts), None):
        kind = "an image" if every[0].is_image else "a class"
        raise MetasplitError(f"{odd.where} lists {short(odd.name)} where {kind} belongs. Correct or delete it.")
    locator = Locator(request.root)
    splits: dict[str, ClassFiles] = {split: {} for split in listed}
    if every[0].is_image:
        return Matched(_match_images(every, locator, splits, request.settings.legacy), splits)
    if labelled is not None:
        for entry in every:
            if entry.class_name not in labelled and not entry.may_be_header:
                raise _missing(entry, "no image has that label")
            splits[entry.split or ""].update({name: labelled[name] for name in {entry.class_name} & labelled.keys()})
        return Matched("images with a table of labels and class lists", splits)
    _match_classes(every, locator, splits, request)
    omniglot = (request.root / "images_background").is_dir()
    return Matched("Omniglot with class lists" if omniglot else "class folders with class lists", splits)


def report_unlisted_images(splits: Iterable[ClassFiles], request: Request) -> None:
    """A benchmark's lists leave images out by design. One's own may have been cut short."""
    listed = {file for classes in splits for files in classes.values() for file in files}
    if request.settings.name != "folder" or not all(file.startswith(f"{request.root}{os.sep}") for file in listed):
        return
    holder = os.path.commonpath([os.path.dirname(file) for file in listed] or [str(request.root)])
    if rest := [entry.path for entry in walk(holder) if is_image(entry.name) and entry.path not in listed]:
        remark("No list names %d of the images, such as %s, so they are left out.", len(rest), min(rest))


def without_rotation(entry: Entry) -> Entry:
    return entry if entry.is_image else entry._replace(name=ROTATION.sub("", entry.name.rstrip("/")))


def _match_classes(every: list[Entry], locator: Locator, splits: dict[str, ClassFiles], request: Request) -> None:
    every = [without_rotation(entry) for entry in every]
    locate = locator.method_for([entry for entry in every if entry.parts]) or (lambda entry: [])
    seen: dict[tuple[str | None, str], list[str]] = {}
    skipped: list[str] = []
    for entry in every:
        folders = locate(entry) if entry.parts else []
        if not folders and entry.may_be_header:
            continue
        if not folders and not holds_images(request.root):
            raise MetasplitError(
                f"{entry.where} lists {short(entry.name)}, but {request.root} holds no pictures, and a table of "
                "features or text is not read. Give the folder of the pictures as data.root, and lists as data.lists."
            )
        if not folders:
            raise _missing(entry, f"{locator.home(entry)} has no such class folder")
        name, before = entry.label or _matching_end(entry.parts, folders[0]), len(skipped)
        if seen.setdefault((entry.split, name), folders) != folders:
            raise MetasplitError(f"{entry.where} gives the name {short(name)} to a second folder. Rename one class.")
        if request.settings.name == "omniglot" and len(folders) == 1:  # a list may name whole alphabets
            classes = characters(name, Path(folders[0]))
        else:
            classes = {name: [file for folder in folders for file in images_under(folder, skipped)]}
        if not all(classes.values()):
            if others := skipped[before:]:
                raise MetasplitError(
                    f"{entry.where} lists {short(entry.name)}, but {folders[0]} {without_images(others)}"
                )
            raise _missing(entry, f"{folders[0]} has no images")
        splits[entry.split or ""].update(classes)
    report_skipped(list(dict.fromkeys(skipped)))
    _report_unlisted([folder for folders in seen.values() for folder in folders], request)


def _matching_end(parts: list[str], folder: str) -> str:
    """Of a path from another machine, what names the class here."""
    here = [name_of(Path(part)) for part in Path(folder).parts]
    start = next(cut for cut in range(len(parts) + 1) if here[len(here) - len(parts) + cut :] == parts[cut:])
    homes = [at + 1 for at, part in enumerate(parts[:-1]) if part in ("images", "data", "images_background")]
    return "/".join(parts[max([start, *homes]) :] or parts[-1:])


def _report_unlisted(listed: list[str], request: Request) -> None:
    parents = {os.path.dirname(folder) for folder in listed}
    unlisted = sorted({str(path) for parent in parents for path in subfolders(parent)} - set(listed))
    unlisted = [path for path in unlisted if os.path.basename(path) not in ("split", "splits")]
    if request.settings.name != "folder":  # a benchmark leaves out most of ImageNet by design
        unlisted = [path for path in unlisted if not WNID.fullmatch(os.path.basename(path)) and holds_images(path)]
    if unlisted:
        remark("No list names %d of the folders, such as %s, so they are left out.", len(unlisted), unlisted[0])


def _match_images(every: list[Entry], locator: Locator, splits: dict[str, ClassFiles], legacy: bool) -> str:
    every = [entry for entry in every if not _is_turned_copy(entry)]
    locate = locator.method_for(every)
    if locate is None and all(RAVI_NAME.fullmatch(entry.parts[-1]) for entry in every):
        pairs, form = _by_position(every, locator)
    else:
        pairs = [(entry, file) for entry in every for file in (locate and locate(entry)) or [_no_image(entry, locator)]]
        in_ilsvrc = locator.ilsvrc and not (locator.root / "images").is_dir()
        kind = "JSON" if every[0].source.suffix.lower() == ".json" else "CSV"
        form = "ILSVRC-2012 with image lists" if in_ilsvrc else f"images with {kind} lists"
    first: dict[str, Entry] = {}
    for entry, file in pairs:
        if NO_VALUE.fullmatch(entry.label or "") and entry.label not in Path(file).parts:
            raise MetasplitError(f"{entry.where} has {short(entry.label)} for a label. Complete or delete the entry.")
        if (earlier := first.setdefault(file, entry)) is not entry:
            raise MetasplitError(
                f"{entry.where} lists {short(entry.name)}, as {earlier.source.name}, {earlier.place}, does. Keep one."
            )
    _refuse_lookalikes(every)
    _report_other_spellings(pairs)
    pairs = _with_guesses_checked(pairs, locator, legacy)
    named: dict[tuple[str, str], list[tuple[str, str]]] = defaultdict(list)
    for (entry, file), label in zip(pairs, _labels(pairs, locator), strict=True):
        named[entry.split or "", label].append((entry.name, file))
    for (split, label), files in named.items():
        splits[split][label] = [file for _, file in sorted(files)]
    return form


def _with_guesses_checked(pairs: list[tuple[Entry, str]], locator: Locator, legacy: bool) -> list[tuple[Entry, str]]:
    """What stands beside a file need not be its class. Where the files lie in class folders, that shows."""
    placed = {(entry.split, entry.label, os.path.dirname(file)) for entry, file in pairs}
    labels, folders = {(split, label) for split, label, _ in placed}, {(split, folder) for split, _, folder in placed}
    in_classes = len(folders) > len({split for split, _ in folders})
    if not all(entry.guessed and entry.label for entry, _ in pairs) or not in_classes:
        return pairs
    if len(folders) < len(labels) == len(pairs) and not {folder for _, folder in folders} & {*locator.image_homes}:
        return [(entry._replace(label=None), file) for entry, file in pairs]  # it only numbers or names the images
    if not len(placed) == len(labels) == len(folders) and not legacy:
        raise MetasplitError(
            f"{pairs[0][0].source} does not say which column is the class. The one with {short(pairs[0][0].label)} "
            f"gives {len(labels)} classes, which do not agree with the {len(folders)} folders. Name the right one "
            "`label` in a header, or list the paths alone."
        )
    return pairs


def _refuse_lookalikes(every: list[Entry]) -> None:
    """Labels that a spreadsheet or a paste has made two of."""
    first: dict[str, Entry] = {}
    for label, entry in {entry.label: entry for entry in reversed(every) if entry.label}.items():
        key = " ".join(re.sub("[\u200b\ufeff]", "", label).split())
        if number := re.fullmatch(r"(\d+)(\.0+)?", key):
            key = unicodedata.normalize("NFKC", number[1])
        if (other := first.setdefault(key, entry)) is not entry:
            raise MetasplitError(
                f"{entry.where} has the label {short(label)}, and {other.source.name}, {other.place}, has "
                f"{short(other.label)}. Spell them alike if they are one class, and clearly apart if not."
            )


def _report_other_spellings(pairs: list[tuple[Entry, str]]) -> None:
    """Only a warning, since `A` and `a` are two classes of letters."""
    first: dict[tuple[str, str], Entry] = {}
    for (label, folder), entry in {(entry.label, os.path.dirname(file)): entry for entry, file in pairs}.items():
        key = unicodedata.normalize("NFKC", label or "").casefold().rstrip(".")
        if (other := first.setdefault((key, folder), entry)).label != label:
            remark(
                "%s has the label %s, which counts as another class than %s. If they are one, spell them alike.",
                *(entry.where, short(label), short(other.label)),
            )
            return


def _is_turned_copy(entry: Entry) -> bool:
    return (turn := ROTATION.search(entry.label or "")) is not None and turn[1].strip("0") != ""


def _labels(pairs: list[tuple[Entry, str]], locator: Locator) -> list[str]:
    """The folder names the class where the list does not, or where its numbers start again in each split."""
    listed = [ROTATION.sub("", entry.label or "") for entry, _ in pairs]
    numbered = {(entry.split, label) for (entry, _), label in zip(pairs, listed, strict=True)}
    restarts = all(label.isdigit() for _, label in numbered) and len(set(listed)) < len(numbered)
    if all(listed) and not restarts:
        return listed
    folders = [os.path.dirname(file) for _, file in pairs]
    if restarts:
        combined = {(entry.split, entry.label, folder) for (entry, _), folder in zip(pairs, folders, strict=True)}
        if not len(combined) == len(numbered) == len(set(folders)):
            return listed
    for (entry, _), folder in zip(pairs, folders, strict=True):
        if folder in locator.image_homes or (entry.label is None) != (pairs[0][0].label is None):
            raise MetasplitError(f"{entry.where} gives {short(entry.name)} no class. Add a label, in every row.")
    names = _shortest_names(set(folders))
    return [names[folder] for folder in folders]


def _shortest_names(folders: set[str]) -> dict[str, str]:
    """A folder's own name, with its parent's where names repeat, as Omniglot's do. A split's name never counts."""
    parts = {
        folder: [name_of(Path(part)) for part in Path(folder.removesuffix(os.sep + "images")).parts]
        for folder in folders
    }
    repeats = len({each[-1] for each in parts.values()}) < len(folders)
    nested = repeats and not any(split_named(part) for each in parts.values() for part in each[-2:-1])
    return {folder: "/".join(each[-2 if nested else -1 :]) for folder, each in parts.items()}


def _by_position(every: list[Entry], locator: Locator) -> tuple[list[tuple[Entry, str]], str]:
    """The digits of one of Ravi's names are a position in the class, counted from 1, and not the file's own number."""
    rows: dict[str, list[Entry]] = defaultdict(list)
    for entry in every:
        rows[entry.parts[-1][:9]].append(entry)
    folders = [group[0]._replace(name=wnid, label=None, is_image=False) for wnid, group in rows.items()]
    locate = locator.method_for(folders)
    files = {folder.name: in_imagenet_order(locate(folder) if locate else []) for folder in folders}
    for wnid, group in rows.items():
        if not files[wnid]:
            _no_image(group[0], locator)
    past_the_end = [wnid for wnid, group in rows.items() if max(map(_position, group)) > len(files[wnid])]
    if 2 * len(past_the_end) > len(rows):  # the folders hold only the chosen images
        pairs = []
        for wnid, group in rows.items():
            if other := next((e for e in group if (e.split, e.label) != (group[0].split, group[0].label)), None):
                raise MetasplitError(f"{other.where} puts {wnid} in a second class or split. Keep it in one.")
            if len(files[wnid]) != len(group):
                remark("%s has %d images, and its list %d. All count.", wnid, len(files[wnid]), len(group))
            pairs += [(group[0]._replace(name=f"{at:09}"), file) for at, file in enumerate(files[wnid])]
        return pairs, "chosen ImageNet images in class folders, all of which count"
    for wnid, group in rows.items():
        for entry in group:
            if not 1 <= _position(entry) <= len(files[wnid]):
                raise _missing(entry, f"it is not among the {len(files[wnid])} images of {Path(files[wnid][0]).parent}")
    pairs = [(entry, files[wnid][_position(entry) - 1]) for wnid, group in rows.items() for entry in group]
    return pairs, "ILSVRC-2012 with image lists"


def _position(entry: Entry) -> int:
    return int(entry.parts[-1][9:17])


def _no_image(entry: Entry, locator: Locator) -> str:
    home = locator.home(entry)
    in_class = home == str(locator.ilsvrc) and WNID.fullmatch(entry.label or "")
    if entry.label and not in_class and len(entry.parts) == 1:
        raise _missing(entry, f"{home} has no such image, nor has a folder {short(entry.label)} in it")
    raise _missing(entry, f"{os.path.join(home, entry.label or '') if in_class else home} has no such image")


def _missing(entry: Entry, cause: str) -> MetasplitError:
    return MetasplitError(f"{entry.where} lists {short(entry.name)}, but {cause}. Add it, or delete the entry.")

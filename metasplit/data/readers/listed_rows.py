"""Makes rows of the entries of lists, which name either classes or images."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from metasplit.data.filesystem import (
    holds_images,
    images_under,
    name_of,
    report_skipped,
    subfolders,
    walk,
    without_images,
)
from metasplit.data.images import is_image
from metasplit.data.readers.folders import characters
from metasplit.data.readers.labels import Counted, label_names
from metasplit.data.readers.listing import NO_VALUE, ROTATION, Entry, refuse_lookalikes
from metasplit.data.readers.locating import WNID, Locator, shared_ending
from metasplit.data.readers.places import split_named
from metasplit.data.readers.tables import short
from metasplit.data.remarks import remark
from metasplit.data.rows import Row, file_rows
from metasplit.data.settings import DataSettings
from metasplit.errors import MetasplitError

RAVI_NAME = re.compile(r"(n\d{8})(\d{8})\.jpg")
Pairs = list[tuple[Entry, str]]


def split_by_lists(rows: Sequence[Row], listed: Sequence[Entry]) -> list[Row]:
    """For rows that have their classes already. Those of a class that no list names are left out."""
    by_label, splits = defaultdict(list), dict[tuple[str, str | None], None]()
    for row in rows:
        by_label[row.label].append(row)
    for entry in listed:
        if entry.class_name in by_label:
            splits[entry.class_name, entry.split] = None
        elif not entry.may_be_header:
            raise entry.missing("no example has that label")
    if rest := by_label.keys() - {label for label, _ in splits}:
        remark("No list names %d of the classes, such as %s, so they are left out.", len(rest), short(min(rest)))
    return [row._replace(split=split) for label, split in splits for row in by_label[label]]


def class_rows(listed: Sequence[Entry], locator: Locator, settings: DataSettings) -> list[Row]:
    seen: dict[tuple[str | None, str], list[str]] = {}
    found: dict[str | None, dict[str, list[str]]] = defaultdict(dict)
    skipped: list[str] = []
    for entry, folders in locator.locate(listed) or [(entry, []) for entry in listed]:
        if not folders and entry.may_be_header:
            continue
        if not folders and not holds_images(locator.root):
            raise MetasplitError(
                f"{entry.where} lists {short(entry.name)}, but {locator.root} holds no pictures. Give their folder as "
                "data.root and the lists as data.lists or, for a table of features, set data=arrays."
            )
        if not folders:
            raise entry.missing(f"{locator.class_homes[0]} has no such class folder")
        # Of a path from another machine, the part that names the class here.
        homes = [at + 1 for at, part in enumerate(entry.parts[:-1]) if part in ("images", "data", "images_background")]
        start = max([len(entry.parts) - max(1, shared_ending(entry.parts, folders[0])), *homes])
        name, before = entry.label or "/".join(entry.parts[start:]), len(skipped)
        if seen.setdefault((entry.split, name), folders) != folders:
            raise MetasplitError(f"{entry.where} gives the name {short(name)} to a second folder. Rename one class.")
        if settings.name == "omniglot" and len(folders) == 1:  # a list may name whole alphabets
            classes = characters(name, Path(folders[0]))
        else:
            classes = {name: [file for folder in folders for file in images_under(folder, skipped)]}
        if not all(classes.values()):
            cause = without_images(skipped[before:])
            raise MetasplitError(f"{entry.where} lists {short(entry.name)}, but {folders[0]} {cause}")
        found[entry.split] |= classes
    report_skipped(list(dict.fromkeys(skipped)))
    used = {folder for folders in seen.values() for folder in folders}
    others = {
        path for parent in set(map(os.path.dirname, used)) for path in subfolders(parent) if str(path) not in used
    }
    # A benchmark leaves out most of ImageNet by design.
    if rest := [p for p in others if (settings.name == "folder" or not WNID.fullmatch(p.name)) and holds_images(p)]:
        remark("No list names %d of the folders, such as %s, so they are left out.", len(rest), min(rest))
    return [row for split, classes in found.items() for row in file_rows(classes, split)]


def image_rows(listed: Sequence[Entry], locator: Locator, settings: DataSettings) -> tuple[list[Row], str]:
    """With the name of the layout."""
    listed = _with_label_names(listed, settings)
    listed = [entry for entry in listed if not (turn := ROTATION.search(entry.label or "")) or not turn[1].strip("0")]
    located = locator.locate(listed)
    if located is None and all(entry.parts and RAVI_NAME.fullmatch(entry.parts[-1]) for entry in listed):
        pairs, form = _by_position(listed, locator, settings.whole_classes)
    else:
        for entry in (entry for entry, files in located or [(listed[0], [])] if not files):
            raise entry.missing(f"{locator.image_homes[0]} has no such image")
        pairs = [(entry, files[0]) for entry, files in located or ()]
        kind = "JSON" if listed[0].source.suffix.lower() == ".json" else "CSV"
        in_ilsvrc = locator.ilsvrc and not (locator.root / "images").is_dir()
        form = "ILSVRC-2012 with image lists" if in_ilsvrc else f"images with {kind} lists"
    _check_labels(pairs)
    named: dict[tuple[str | None, str], list[tuple[str, str]]] = defaultdict(list)
    for (entry, file), label in zip(pairs, _labels(pairs, locator, settings.legacy), strict=True):
        named[entry.split, label].append((entry.name, file))
    files = {file for _, file in pairs}
    # A benchmark's lists leave images out by design. One's own may have been cut short.
    if settings.name == "folder" and files and all(file.startswith(f"{locator.root}{os.sep}") for file in files):
        holder = os.path.commonpath(list(set(map(os.path.dirname, files))))
        if rest := [entry.path for entry in walk(holder) if is_image(entry.name) and entry.path not in files]:
            remark("No list names %d of the images, such as %s, so they are left out.", len(rest), min(rest))
    rows = (file_rows({label: [file for _, file in sorted(own)]}, split) for (split, label), own in named.items())
    return [row for own in rows for row in own], form


def _with_label_names(listed: Sequence[Entry], settings: DataSettings) -> list[Entry]:
    groups: dict[int, list[Entry]] = defaultdict(list)  # by the list of names, which one file's or key's entries share
    for entry in (entry for entry in listed if entry.names):
        groups[id(entry.names)].append(entry)
    counted = {key: Counted(own[0].source, {e.number for e in own}, own[0].names) for key, own in groups.items()}
    names = {}
    for key, own in groups.items():
        pairs = {(entry.number, "".join(entry.parts[-2:-1])) for entry in own}
        folders = {folder for _, folder in pairs}
        # Where each label's images lie in one folder that has a name of the list, there is nothing to count.
        is_shown = (
            len(dict(pairs)) == len(pairs) == len(folders) and folders <= set(own[0].names) and not settings.legacy
        )
        names[key] = dict(pairs) if is_shown else label_names(counted[key], list(counted.values()), settings)
    return [e._replace(label=names[id(e.names)].get(e.number, str(e.number))) if e.names else e for e in listed]


def _check_labels(pairs: Pairs) -> None:
    first: dict[str, Entry] = {}
    for entry, file in pairs:
        if NO_VALUE.fullmatch(entry.label or "") and entry.label not in Path(file).parts:
            raise MetasplitError(f"{entry.where} has {short(entry.label)} for a label. Complete or delete the entry.")
        if (earlier := first.setdefault(file, entry)) is not entry:
            raise MetasplitError(
                f"{entry.where} lists {short(entry.name)}, as {earlier.source.name}, {earlier.place}, does. Keep one."
            )
    refuse_lookalikes((entry.label, entry.where) for entry, _ in pairs if entry.label)
    spellings: dict[tuple[str, str], str] = {}
    for (label, folder), entry in {(e.label or "", os.path.dirname(file)): e for e, file in pairs}.items():
        key = unicodedata.normalize("NFKC", label).casefold().rstrip("."), folder
        if spellings.setdefault(key, label) != label:  # only a warning, since `A` and `a` are two classes of letters
            warning = "%s has the label %s, which counts as another class than %s. If they are one, spell them alike."
            return remark(warning, entry.where, short(label), short(spellings[key]))


def _labels(pairs: Pairs, locator: Locator, legacy: bool) -> list[str]:
    """The folder names the class where the list does not, only numbers the images, or counts anew in each split."""
    labels, folders = (
        [ROTATION.sub("", entry.label or "") for entry, _ in pairs],
        [os.path.dirname(f) for _, f in pairs],
    )
    placed = set(zip((entry.split for entry, _ in pairs), labels, folders, strict=True))
    by_label, by_folder = {each[:2] for each in placed}, {each[::2] for each in placed}
    agree, at_home = len(placed) == len(by_label) == len(by_folder), {*folders} & {*locator.image_homes}
    if all(e.is_unheaded and e.label for e, _ in pairs) and len(by_folder) > len({split for split, _ in by_folder}):
        if len(by_folder) < len(by_label) == len(pairs) and not at_home:
            labels = []
        elif not agree and not legacy:
            raise MetasplitError(
                f"{pairs[0][0].source} does not say which column is the class. The one with {short(labels[0])} gives "
                f"{len(by_label)} classes, which do not agree with the {len(by_folder)} folders. Name the right one "
                "`label` in a header, or list the paths alone."
            )
    restarts = all(map(str.isdigit, labels)) and len(set(labels)) < len(by_label) == len(set(folders)) and agree
    if labels and all(labels) and not restarts:
        return labels
    for entry in (entry for entry, file in pairs if os.path.dirname(file) in at_home):
        raise MetasplitError(f"{entry.where} gives {short(entry.name)} no class. Add a label, in every row.")
    # A folder goes by its own name, with its parent's where names repeat, as Omniglot's do. A split's never counts.
    parts = {f: [name_of(Path(part)) for part in Path(f.removesuffix(os.sep + "images")).parts] for f in set(folders)}
    repeats = len({each[-1] for each in parts.values()}) < len(parts)
    is_nested = repeats and not any(split_named(part) for each in parts.values() for part in each[-2:-1])
    return ["/".join(parts[folder][-2 if is_nested else -1 :]) for folder in folders]


def _by_position(listed: Sequence[Entry], locator: Locator, whole_classes: bool) -> tuple[Pairs, str]:
    """The digits of one of Ravi's names are a position in the class, counted from 1, and not the file's own number."""
    groups: dict[str, list[Entry]] = defaultdict(list)
    for entry in listed:
        groups[entry.parts[-1][:9]].append(entry)
    classes = [own[0]._replace(name=wnid, label=None, is_image=False) for wnid, own in groups.items()]
    files = {}
    for entry, folders in locator.locate(classes) or [(classes[0], [])]:
        found = (re.fullmatch(r"(?s).*_(\d+)\.\w+", file) for folder in folders for file in images_under(folder))
        files[entry.name] = [file for _, file in sorted((int(match[1]), match[0]) for match in found if match)]
        if not files[entry.name]:
            raise groups[entry.name][0].missing(f"{locator.image_homes[0]} has no such image")
    positions = [(entry, files[wnid], int(entry.parts[-1][9:17])) for wnid, own in groups.items() for entry in own]
    beyond = next(((entry, own) for entry, own, position in positions if not 1 <= position <= len(own)), None)
    if not (beyond or whole_classes):
        return [(entry, own[position - 1]) for entry, own, position in positions], "ILSVRC-2012 with image lists"
    if beyond and not whole_classes and any(len(files[wnid]) != len(own) for wnid, own in groups.items()):
        raise MetasplitError(
            f"{beyond[0].where} lists {short(beyond[0].name)}, but it is not among the {len(beyond[1])} images of "
            f"{Path(beyond[1][0]).parent}. Restore that folder or, if the folders hold only the chosen images, set "
            "data.whole_classes=true to take all of them."
        )
    pairs = []
    for wnid, own in groups.items():
        if other := next((entry for entry in own if (entry.split, entry.label) != (own[0].split, own[0].label)), None):
            raise MetasplitError(f"{other.where} puts {wnid} in a second class or split. Keep it in one.")
        pairs += [(own[0]._replace(name=f"{at:09}"), file) for at, file in enumerate(files[wnid])]
    return pairs, "chosen ImageNet images in class folders, all of which count"

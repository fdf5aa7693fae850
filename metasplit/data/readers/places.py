"""Where under a root the data and its lists may lie, and how their names tell the three splits."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from metasplit.data.filesystem import entries, holds_images, is_folder, subfolders
from metasplit.data.images import is_image
from metasplit.data.store import SPLITS
from metasplit.errors import MetasplitError

Triple = dict[str, Path]
"""A file or a folder for each split."""

SPELLINGS = {
    "train": ("train", "meta-train", "meta_train", "training"),
    "val": ("val", "validation", "meta-val", "meta_val", "valid"),
    "test": ("test", "meta-test", "meta_test", "testing"),
}
# These are ordinary words too, so one of them alone is no sign of a split.
RARER_SPELLINGS = {
    "train": ("base", "train_phase_train", "trn"),
    "val": ("dev", "eval", "novel_val", "meta-validation", "meta_validation", "vld"),
    "test": ("novel", "novel_test", "tst"),
}
USUAL_NAMES = {word for words in SPELLINGS.values() for word in words}
SPLIT_OF = {word: split for known in (SPELLINGS, RARER_SPELLINGS) for split in SPLITS for word in known[split]}
_BESIDE = "class(es|_?names)?|categories|labels|set|split|wnids|synsets|folders|dirs|names"
AROUND_A_SPLIT = re.compile(rf"^(meta(?=[a-z])|({_BESIDE})[\s_-]?)|[\s_-]?({_BESIDE})$")
FEWEST_CLASSES = 6  # two for each split
OMNIGLOT_FOLDERS = ("images_background", "images_evaluation")
LIST_SUFFIXES = (".csv", ".txt", ".json", ".tsv", ".lst", ".list", ".jsonl")
ARRAY_SUFFIXES = (".pkl", ".pickle", ".npz", ".npy")
DEEPEST = 5
MANY = 100  # more files in one folder are annotations, one for each image


def split_named(text: str) -> str | None:
    """The split that a key or a cell such as "Novel", "metaTrain" or "val_classes" stands for."""
    return SPLIT_OF.get(AROUND_A_SPLIT.sub("", text.strip().lower()).replace(" ", "_"))


def levels(root: Path, depth: int = DEEPEST) -> list[Path]:
    """The root, then each folder further in that holds the data by itself, as one that an archive adds does."""
    inner = subfolders(root)
    if len(inner) > 1:
        pictured = [path for path in inner if holds_images(path)]
        named = [path for path in pictured if path.name.lower() in ("images", "data")]
        holders = pictured if len(pictured) == 1 else named if len(pictured) < FEWEST_CLASSES else []
        processed = [path for path in inner if path.name in ("processed", "processed_images")]
        inner = processed or list(filter(subfolders, holders))
    return [root, *levels(inner[0], depth - 1)] if depth and inner and os.access(inner[0], os.R_OK) else [root]


def list_folders(root: Path) -> list[Path]:
    """Every level, and beside each the folders that hold no images, and those in them."""
    found = []
    for level in levels(root):
        found.append(level)
        for top in _readable(level):
            tree = [top] * (top.name.lower() in ("split", "splits") or not holds_images(top))
            for path in tree:  # nearest first, and no more than a tree of lists would have
                if len(path.parts) - len(top.parts) < DEEPEST and (path == top or not path.is_symlink()):
                    tree += _readable(path)[: MANY + 1 - len(tree)]
            found += tree
    return list(dict.fromkeys(found))


def documents(folder: Path, suffixes: tuple[str, ...]) -> list[Path]:
    """The files of these kinds that could hold a split or labels."""
    found = entries(folder, lambda entry: not is_image(entry.name) and not is_folder(entry))
    files = [Path(entry.path) for entry in found if os.path.splitext(entry.name)[1].lower() in suffixes]
    files = [file for file in files if os.path.isfile(file) or not os.path.exists(file)]  # never a pipe
    if len(files) > MANY:
        return [file for file in files if any(word in file.name.lower() for word in (*SPLIT_OF, "split", "label"))]
    return files


def find_triple(folder: Path, *patterns: str) -> Triple | None:
    """The three paths that match a pattern such as "{}.csv", in any letter case. Only some of them is an error."""
    present = {entry.name.lower(): Path(entry.path) for entry in entries(folder)} if folder.is_dir() else {}

    def matches(spellings: Iterable[str]) -> list[Path]:
        names = [pattern.format(spelling).lower() for pattern in patterns for spelling in spellings]
        return [present[name] for name in names if name in present]

    if not matches(USUAL_NAMES):
        return None
    found = {
        split: paths for split in SPLITS if (paths := matches(SPELLINGS[split]) or matches(RARER_SPELLINGS[split]))
    }
    for split, paths in found.items():
        if len(set(map(os.path.realpath, paths))) > 1:
            raise MetasplitError(f"Both {paths[0]} and {paths[1].name} could be the {split} split. Keep one.")
    if missing := [patterns[0].format(split) for split in SPLITS if split not in found]:
        raise MetasplitError(
            f"{folder} has {next(iter(found.values()))[0].name} but not {' and '.join(missing)}. "
            "Give all three splits, or rename it if it is none."
        )
    return {split: paths[0] for split, paths in found.items()}


def triples_among(paths: Iterable[Path]) -> dict[str, Triple]:
    """Every whole triple in one folder's paths, by its pattern in lower case: "mini_{}.csv"."""
    by_pattern: dict[str, Triple] = defaultdict(dict)
    for path in paths:
        name = path.name.lower()
        for word, split in SPLIT_OF.items():
            for match in re.finditer(word, name) if word in name else ():
                by_pattern[name[: match.start()] + "{}" + name[match.end() :]].setdefault(split, path)
    triples: dict[str, Triple] = {}
    for pattern, found in sorted(by_pattern.items(), key=lambda item: (len(item[0]), item[0])):
        # Gidaris's train_phase_val and train_phase_test hold more images of the training classes.
        if len(set(found.values())) == len(SPLITS) and "train_phase_" not in pattern and found not in triples.values():
            triples[pattern] = {split: found[split] for split in SPLITS}
    return triples


def document_triples(folder: Path, suffixes: tuple[str, ...]) -> dict[str, Triple]:
    """The split is named by each file, or else by its folder, as in "{}/classes.txt"."""
    found = triples_among(documents(folder, suffixes))
    holders = [] if found else [path for path in _readable(folder) if path.name.lower() in SPLIT_OF]
    for triple in triples_among(holders).values():
        names = set.intersection(*({file.name for file in documents(path, suffixes)} for path in triple.values()))
        found |= {"{}/" + name.lower(): {split: triple[split] / name for split in SPLITS} for name in sorted(names)}
    return found


def holds_few_shot_splits(root: Path) -> bool:
    """ILSVRC-2012 has train/ and val/ too, but with the same classes in both, or with none in val/."""
    train, val = (
        {path.name for name in SPELLINGS[split] if (root / name).is_dir() for path in subfolders(root / name)}
        - {"images"}
        for split in ("train", "val")
    )
    return bool(train and val) and not train & val


def name_files(files: Iterable[Path]) -> str:
    """Files that lie near one another, in a phrase."""
    first, *others = dict.fromkeys(files)
    return ", ".join([str(first), *(file.name if file.parent == first.parent else str(file) for file in others)])


def _readable(folder: Path) -> list[Path]:
    return [path for path in subfolders(folder) if os.access(path, os.R_OK | os.X_OK)]

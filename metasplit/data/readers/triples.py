"""Finds three files or folders whose names differ only in the split that they name."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path

from metasplit.data.filesystem import entries, is_folder
from metasplit.data.store import SPLITS
from metasplit.errors import MetasplitError

Triple = dict[str, Path]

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
SPLIT_OF = {word: split for known in (SPELLINGS, RARER_SPELLINGS) for split in SPLITS for word in known[split]}
BESIDE_A_SPLIT = "class(es|_?names)?|categories|labels|set|split|wnids|synsets|folders|dirs|names"


def split_named(text: str) -> str | None:
    """The split that a key or a cell such as "Novel", "metaTrain" or "val_classes" stands for."""
    word = re.sub(rf"^(meta(?=[a-z])|({BESIDE_A_SPLIT})[\s_-]?)|[\s_-]?({BESIDE_A_SPLIT})$", "", text.strip().lower())
    return SPLIT_OF.get(word.replace(" ", "_"))


def find_splits(folder: Path, *patterns: str) -> Triple | None:
    """The three paths that match a pattern such as "{}.csv", in any letter case. Only some of them is an error."""
    present = {entry.name.lower(): Path(entry.path) for entry in entries(folder)} if folder.is_dir() else {}

    def matches(spellings: Iterable[str]) -> list[Path]:
        names = [pattern.format(spelling).lower() for pattern in patterns for spelling in spellings]
        return [present[name] for name in names if name in present]

    if not any(matches(SPELLINGS[split]) for split in SPLITS):
        return None
    candidates = {split: matches(SPELLINGS[split]) or matches(RARER_SPELLINGS[split]) for split in SPLITS}
    found = {split: _only(split, paths) for split, paths in candidates.items() if paths}
    if len(found) < len(SPLITS):
        missing = " and ".join(patterns[0].format(split) for split in SPLITS if split not in found)
        raise MetasplitError(
            f"{folder} has {next(iter(found.values())).name} but not {missing}. "
            "Give all three splits, or rename it if it is none."
        )
    return found


def triples_among(paths: Iterable[Path]) -> dict[str, Triple]:
    """Every whole triple in one folder's paths, by its pattern in lower case: "mini_{}.csv"."""
    by_pattern: dict[str, dict[str, Path]] = defaultdict(dict)
    for path in paths:
        name = path.name.lower()
        for word, split in SPLIT_OF.items():
            for match in re.finditer(word, name) if word in name else ():
                by_pattern[name[: match.start()] + "{}" + name[match.end() :]].setdefault(split, path)
    triples: dict[str, Triple] = {}
    for pattern in sorted(by_pattern, key=lambda pattern: (len(pattern), pattern)):
        found = by_pattern[pattern]
        # Gidaris's train_phase_val and train_phase_test hold more images of the training classes.
        if len(set(found.values())) == len(SPLITS) and "train_phase_" not in pattern and found not in triples.values():
            triples[pattern] = {split: found[split] for split in SPLITS}
    return triples


def triples_across(folder: Path, files_in: Callable[[Path], Iterable[Path]]) -> dict[str, Triple]:
    """Files of one name in three folders that name the splits, by their pattern: "{}/classes.txt"."""
    holders = [Path(entry.path) for entry in entries(folder, is_folder) if entry.name.lower() in SPLIT_OF]
    holders = [path for path in holders if os.access(path, os.R_OK | os.X_OK)]
    found = {}
    for triple in triples_among(holders).values():
        for name in sorted(set.intersection(*({file.name for file in files_in(path)} for path in triple.values()))):
            found["{}/" + name.lower()] = {split: path / name for split, path in triple.items()}
    return found


def _only(split: str, paths: list[Path]) -> Path:
    if len({path.resolve() if path.exists() else path for path in paths}) > 1:
        raise MetasplitError(f"Both {paths[0]} and {paths[1].name} could be the {split} split. Keep one.")
    return paths[0]

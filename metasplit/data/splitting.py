"""Checks the split of the classes that a reader found, or draws one at random. Every store's rows pass through here."""

import hashlib
import os
from collections.abc import Sequence

import numpy as np

from metasplit.data.rows import Row, Source, class_sizes
from metasplit.data.settings import DataSettings
from metasplit.data.store import SPLITS, refuse_shared_classes
from metasplit.errors import MetasplitError


def split_rows(source: Source, settings: DataSettings) -> tuple[list[Row], bool]:
    """The rows in the order of a store, each with its split, and whether any of that split was drawn at random."""
    rows = source.rows()
    if is_random := any(row.split is None for row in rows):
        drawn = _drawn(rows, source, settings)
        rows = [row._replace(split=row.split or drawn[row.label]) for row in rows]
    refuse_shared_classes(classes := class_sizes(rows), source.where)
    if empty := [split for split in SPLITS if not classes[split]]:
        raise MetasplitError(
            f"The {empty[0]} split of {source.where} has no classes. Add some or, for ILSVRC-2012, set data.lists."
        )
    if not source.is_packed:
        _refuse_doubled_files(rows)
    return sorted(rows, key=lambda row: (SPLITS.index(row.split), row.label)), is_random


def random_order(names: Sequence[str], seed: int) -> list[str]:
    """No name affects the order of the others, so with val and test at the two ends a new class moves one at most."""
    return sorted(names, key=lambda name: hashlib.sha256(ascii((seed, name)).encode()).digest())


def _drawn(rows: Sequence[Row], source: Source, settings: DataSettings) -> dict[str, str]:
    """The split of each class that has none. Where the data has test classes, only val is drawn."""
    if not settings.may_split_at_random:
        raise MetasplitError(f"data={settings.name} has a published split. Give it as data.lists, or set data=folder.")
    groups = {row.label: row.label.split("/")[0] if source.by_alphabet else row.label for row in rows if not row.split}
    names, has_test = sorted(set(groups.values())), any(row.split for row in rows)
    share = round(settings.holdout * len(names))
    if source.by_alphabet:
        held_out, fewest = max(1, len(names) // 6 if has_test else share), 1
    else:
        held_out, fewest = max(min(5, len(names) // 3), share), 2
    tested = 0 if has_test else held_out
    if min(held_out, len(names) - held_out - tested) < fewest:
        raise MetasplitError(
            f"There are {len(names)} of {source.where}, too few for three splits of two classes or more. If the "
            "classes lie further in, give that folder as data.root. Otherwise add classes, lower data.holdout, or "
            "train on other data and give these to `predict`."
        )
    if settings.legacy or (source.by_alphabet and has_test):  # Omniglot's own folders never gain an alphabet
        order = [names[index] for index in np.random.default_rng(settings.seed).permutation(len(names))]
        val = order[tested : tested + held_out]
    else:
        order = random_order(names, settings.seed)
        val = order[-held_out:]
    splits = dict.fromkeys(order[:tested], "test") | dict.fromkeys(val, "val")
    return {label: splits.get(group, "train") for label, group in groups.items()}


def _refuse_doubled_files(rows: Sequence[Row]) -> None:
    """A link to a class folder, or one class folder inside another, would make two classes of one."""
    paths = [row.origin.rpartition(os.sep) for row in rows]
    real = {folder: os.path.realpath(folder) for folder in {folder for folder, _, _ in paths}}
    owners: dict[tuple[str, str], str] = {}
    for row, (folder, _, name) in zip(rows, paths, strict=True):
        if (owner := owners.setdefault((real[folder], name), row.label)) != row.label:
            raise MetasplitError(
                f"The classes {owner!r} and {row.label!r} both hold {os.path.realpath(row.origin)}, "
                "through a link or a folder that they share. Keep one of them."
            )

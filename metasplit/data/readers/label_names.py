"""Gives labels the names of a list that they count into, which may be from 0 or from 1."""

from collections.abc import Callable, Iterable, Sequence, Set
from typing import Any, NamedTuple

from metasplit.data.readers.listing import Entry
from metasplit.data.settings import DataSettings
from metasplit.errors import MetasplitError


class Counted(NamedTuple):
    source: object
    labels: Set[Any]
    names: Sequence[Any]

    def fits(self, first: int) -> bool:
        return self.labels <= set(range(first, first + len(self.names)))

    @property
    def firsts(self) -> list[int]:
        """Where the count could start."""
        return [first for first in (0, 1) if self.fits(first)]


class LabelNames:
    """For the files of one data set, which all count from the same number. One split alone may not show which."""

    def __init__(self, settings: DataSettings, of_all_splits: Callable[[], Iterable[Counted]]) -> None:
        self._of_all_splits, self.legacy = of_all_splits, settings.legacy
        self._first: int | None = settings.first_label

    def __call__(self, counted: Counted) -> dict[Any, Any]:
        source, labels, names = counted
        if self.legacy:
            return dict(enumerate(names)) if counted.fits(0) else {}
        low = min(labels)
        if not counted.firsts and low > 1 and len(labels) == len(names) and counted.fits(int(low)):
            return dict(enumerate(names, int(low)))  # it names its own classes, whose numbers go on from another split
        if counted.firsts and self._first is None:
            shown = (each.firsts for each in ([counted] if len(counted.firsts) == 1 else self._of_all_splits()))
            self._first = next((firsts[0] for firsts in shown if len(firsts) == 1), None)
        described = f"{source} has {len(labels)} labels from {low} to {max(labels)}, and {len(names)} class names"
        if counted.firsts and self._first is None:
            raise MetasplitError(
                f"{described}. Nothing shows whether the first name belongs to label 0 or to label 1. "
                "Set data.first_label=0 or data.first_label=1."
            )
        if self._first is None or not counted.fits(self._first):
            count = "" if self._first is None else f" when the first name belongs to label {self._first}"
            raise MetasplitError(f"{described}, which do not match{count}. Save each image's class name as its label.")
        return dict(enumerate(names, self._first))


def with_label_names(listed: list[Entry], settings: DataSettings) -> list[Entry]:
    """The entries of all splits, where those whose labels count into a list have their names from it."""
    groups: dict[int, list[Entry]] = {}  # by the list, which the entries of one file or key share
    for entry in listed:
        if entry.names:
            groups.setdefault(id(entry.names), []).append(entry)
    if not groups or settings.legacy:
        return listed
    counted = {
        key: Counted(group[0].source, {entry.number for entry in group}, group[0].names)
        for key, group in groups.items()
    }
    label_names = LabelNames(settings, counted.values)
    names = {key: _shown_by_folders(group) or label_names(counted[key]) for key, group in groups.items()}
    return [entry._replace(label=names[id(entry.names)][entry.number]) if entry.names else entry for entry in listed]


def _shown_by_folders(group: Sequence[Entry]) -> dict[int, str]:
    """Where each label's images lie in one folder that has a name of the list, there is nothing to count."""
    pairs = {(entry.number, "".join(entry.parts[-2:-1])) for entry in group}
    folders = {folder for _, folder in pairs}
    return dict(pairs) if len(dict(pairs)) == len(pairs) == len(folders) and folders <= set(group[0].names) else {}

"""Gives labels the names of a list that they count into, which may be from 0 or from 1."""

from collections.abc import Sequence, Set
from typing import Any, NamedTuple

from metasplit.data.settings import DataSettings
from metasplit.errors import MetasplitError


class Counted(NamedTuple):
    source: object
    labels: Set[Any]
    names: Sequence[Any]

    def fits(self, first: int) -> bool:
        return self.labels <= set(range(first, first + len(self.names)))


def label_names(own: Counted, of_all_splits: Sequence[Counted], settings: DataSettings) -> dict[Any, Any]:
    """The files of one data set all count from the same number, which one split alone may not show."""
    source, labels, names = own
    if settings.legacy:
        return dict(enumerate(names)) if own.fits(0) else {}
    if (low := min(labels)) > 1 and len(labels) == len(names) and own.fits(int(low)):
        return dict(enumerate(names, int(low)))  # it names its own classes, whose numbers go on from another split
    shown = (int(each.fits(1)) for each in of_all_splits if each.fits(0) != each.fits(1))
    first = next(shown, None) if settings.first_label is None else settings.first_label
    described = f"{source} has {len(labels)} labels from {low} to {max(labels)}, and {len(names)} class names"
    if first is None and own.fits(0):
        raise MetasplitError(
            f"{described}. Nothing shows whether the first name belongs to label 0 or to label 1. "
            "Set data.first_label=0 or data.first_label=1."
        )
    if first is None or not own.fits(first):
        count = "" if first is None else f" when the first name belongs to label {first}"
        raise MetasplitError(f"{described}, which do not match{count}. Save each example's class name as its label.")
    return dict(enumerate(names, first))

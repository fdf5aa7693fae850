"""Which examples each loop sees.

A task's examples come in rounds of one from each class, so any run of consecutive examples is as balanced as
its length allows.
"""

import math
from typing import NamedTuple

from metasplit.errors import MetasplitError
from metasplit.meta.settings import FoldSettings, SplitKind


class Window(NamedTuple):
    """Consecutive examples, wrapping round at the end of the task."""

    start: int
    size: int


class Split(NamedTuple):
    inner: Window
    outer: Window


class SplitRequest(NamedTuple):
    """The shape of a training task, and the split that the settings ask for."""

    classes: int
    per_class: int
    kind: SplitKind
    ratio: float
    cv: FoldSettings

    def standard(self) -> list[Split]:
        if self.kind == "holdout":
            return holdout(self.classes, self.per_class, self.ratio)
        if self.kind == "folds":
            return folds(self.classes, self.per_class, self.cv.folds, self.cv.train_on == "fold")
        return whole(self.classes, self.per_class)


def whole(classes: int, per_class: int) -> list[Split]:
    everything = Window(0, classes * per_class)
    return [Split(everything, everything)]


def holdout(classes: int, per_class: int, ratio: float) -> list[Split]:
    """The first `ratio` of each class, rounded half up, for the inner loop. Without classes, that may be nothing."""
    inner = math.floor(round(ratio * per_class, 9) + 0.5)
    possible = range(0 if classes == 1 else 1, per_class)
    if inner not in possible:
        digits = max(2, len(str(per_class)))
        options = [f"{k / per_class:.{digits}f} ({k * classes}/{(per_class - k) * classes})" for k in possible]
        listed = ", ".join(options if len(options) <= 16 else [*options[:2], "…", options[-1]])
        raise MetasplitError(f"split_ratio={ratio:g} leaves one side of the split empty. These work: {listed}.")
    return [Split(Window(0, inner * classes), Window(inner * classes, (per_class - inner) * classes))]


def folds(classes: int, per_class: int, count: int | None, train_on_fold: bool) -> list[Split]:
    """Each fold against the rest. Without a `count`, a fold is one example of each class."""
    count = count or per_class
    if per_class % count or count < 2:
        options = ", ".join(str(k) for k in range(2, per_class + 1) if per_class % k == 0) or "none, so raise data.n"
        what = "examples of a task" if classes == 1 else "images of a class (train_shot + train_queries)"
        raise MetasplitError(f"cv.folds={count} does not split the {per_class} {what} evenly. These work: {options}.")
    total = classes * per_class
    size = total // count
    pairs = [(Window(start, size), Window((start + size) % total, total - size)) for start in range(0, total, size)]
    return [Split(fold, rest) if train_on_fold else Split(rest, fold) for fold, rest in pairs]

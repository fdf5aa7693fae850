"""What a classifier says of a user's pictures."""

from typing import NamedTuple, Self

from metasplit.errors import MetasplitError


class _Labelled(NamedTuple):
    path: str
    label: str
    confidence: float
    """The probability that `label` is right, calibrated on the examples unless each class has only one."""


class Prediction(_Labelled):
    """It unpacks as `path, label, confidence`."""

    familiar: bool | None = None
    """False if the picture is like none of the examples. None with one example a class."""

    def __new__(cls, path: str, label: str, confidence: float, familiar: bool | None = None) -> Self:
        prediction = super().__new__(cls, path, label, confidence)
        prediction.familiar = familiar
        return prediction

    def __repr__(self) -> str:
        return f"{super().__repr__()[:-1]}, familiar={self.familiar})"


class UnreadQueries(MetasplitError):
    """Some queries gave no picture. `unread` says why for each, and `predictions` has the labels of all the others."""

    def __init__(self, predictions: list[Prediction], unread: dict[str, str], queries: int) -> None:
        super().__init__(predictions, unread, queries)
        self.predictions, self.unread, self._queries = predictions, unread, queries

    def __str__(self) -> str:
        causes = "".join(f"\n  {cause}" for cause in self.unread.values())
        return f"{len(self.unread)} of {self._queries} queries have no label:{causes}"

"""Warnings that a run's weights may have seen the test classes. They hold for whatever is made of those weights."""

from collections.abc import Mapping
from typing import Any

from metasplit.models.pretrained import SEEN_IMAGENET
from metasplit.runs.folder import RunFolder

OTHER_DATA = "init_from was trained on other data or other splits, which may hold these test classes."
# Every release has put these words in its warnings.
REASONS = {
    SEEN_IMAGENET: "weights pretrained on ImageNet",
    "trained on other data or other splits": "weights trained on classes that were not recorded",
}


def possible_leaks(record: Mapping[str, Any]) -> list[str]:
    """Why the weights may have seen the scored classes, where that cannot be checked. Each reason is a noun phrase.

    `record` is the content of a `results.json`, of a card or of an evaluation, from any release.
    """
    return [reason for words, reason in REASONS.items() if any(words in one for one in record.get("warnings", []))]


def inherited_warnings(run: RunFolder) -> list[str]:
    return [one for one in run.record().get("warnings", []) if one == OTHER_DATA or SEEN_IMAGENET in one]

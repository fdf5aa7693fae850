"""Warnings that a run's weights may have seen the test classes. They hold for whatever is made of those weights."""

from metasplit.models.pretrained import SEEN_IMAGENET
from metasplit.runs.folder import RunFolder

OTHER_DATA = "init_from was trained on other data or other splits, which may hold these test classes."


def inherited_warnings(run: RunFolder) -> list[str]:
    return [one for one in run.record().get("warnings", []) if one == OTHER_DATA or SEEN_IMAGENET in one]

"""Keeps the classes that weights have seen out of their validation and their test."""

from collections.abc import Iterable, Mapping

from metasplit.config.settings import Settings
from metasplit.data.episodes import ALL, EpisodeSource
from metasplit.errors import MetasplitError
from metasplit.runs.lineage import place_of
from metasplit.runs.seen_classes import Seen, among

LeftOut = dict[str, list[str]]
"""The names of the classes, for each split that loses any."""

NAMED = 5  # in a message


def classes_to_leave_out(seen: Seen, settings: Settings, episodes: EpisodeSource, splits: Iterable[str]) -> LeftOut:
    left_out = {}
    for split in splits:
        classes = episodes.classes(split)
        if split == ALL and not classes and settings.data.is_given:
            raise MetasplitError("split=all needs the classes of a data set, and `episodes` do not list them. Drop it.")
        known = seen.trained + (() if split == "val" else seen.validated)
        if classes and (names := among(known, classes, place_of(settings.data))):
            left_out[split] = names
    return left_out


def without(left_out: LeftOut, settings: Settings, episodes: EpisodeSource) -> EpisodeSource:
    """Stops if too few classes remain for an episode."""
    fewer = episodes.without([name for names in left_out.values() for name in names]) if left_out else episodes
    for split, names in left_out.items():
        way, remaining = settings.support_shape(split)[0], fewer.capacity(split)[0].way
        if remaining < way:
            lower = f"set {'eval.val_way' if split == 'val' else 'way'}={remaining}, or " * (remaining > 1)
            raise MetasplitError(
                f"These weights have seen {_listed(split, names)}. That leaves {remaining}, and an episode needs "
                f"{way}. So {lower}add classes that are new to them."
            )
    return fewer


def left_out_warnings(left_out: Mapping[str, list[str]]) -> list[str]:
    return [
        f"These weights have seen {_listed(split, names)}. Those are left out." for split, names in left_out.items()
    ]


def _listed(split: str, names: list[str]) -> str:
    more = f" and {len(names) - NAMED} more" * (len(names) > NAMED)
    whose = "data set" if split == ALL else f"{split} split"
    return f"{len(names)} of the {whose}'s classes: {', '.join(names[:NAMED])}{more}"

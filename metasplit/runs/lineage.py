"""What a run's weights have seen."""

import contextlib
import os
from dataclasses import replace
from pathlib import Path

from metasplit.config.settings import Settings
from metasplit.data.episodes import ALL, EpisodeSource
from metasplit.data.preparation import find_root
from metasplit.data.settings import DataSettings
from metasplit.data.store import MANIFEST, Store, read_manifest
from metasplit.data.store_episodes import StoreEpisodes
from metasplit.errors import MetasplitError
from metasplit.models.base import Model
from metasplit.runs.checkpoint import Checkpoint
from metasplit.runs.folder import RunFolder
from metasplit.runs.leaks import Leak, weights_from_outside
from metasplit.runs.seen_classes import Seen, recorded, share_a_name

CUT_FROM_IMAGENET = {"mini-imagenet", "tiered-imagenet"}


def seen_in_training(settings: Settings, model: Model, episodes: EpisodeSource, pretrains: bool) -> Seen:
    """What this run adds to the record of the weights that it starts from."""
    seen = Seen(outside=weights_from_outside(settings.model) or ("code",) * model.brings_weights)
    if settings.data.has_classes and (settings.steps or pretrains or settings.model.has("prior_images")):
        seen |= _classes_of(episodes, place_of(settings.data), validates=settings.steps > 0)
    return seen


def seen_by(checkpoint: Checkpoint, folder: RunFolder, cache: str) -> Seen:
    """Its record or, if it has none, as much as its run and the caches tell.

    Call it before the data is opened, which replaces the store of files that have changed.
    """
    if checkpoint.seen is not None:
        return checkpoint.seen
    settings, record = checkpoint.settings, folder.record()
    reasons, has_learned = record["possible_leaks"], settings.steps or settings.pretrain.epochs
    seen = Seen(outside=weights_from_outside(settings.model) + ("imagenet",) * (Leak.IMAGENET in reasons))
    if Leak.OTHER_DATA in reasons:
        seen |= Seen(unrecorded=("that of its init_from",))
    if settings.data.has_classes and (has_learned or settings.model.has("prior_images") or settings.init_from):
        seen |= _from_the_caches(checkpoint, cache) or Seen(unrecorded=(checkpoint.data_fingerprint,))
    return seen


def beside(seen: Seen, episodes: EpisodeSource, data: DataSettings, trained_on: str) -> Seen:
    """The record, for comparing with this data. It may be the very data whose classes were not recorded."""
    if not episodes.classes("train"):  # nothing tells whether Tasksets hold a recorded class
        return seen | Seen(unrecorded=("that which has names",) * bool(seen.trained))
    is_sibling = seen.trained and {data.name, trained_on} == CUT_FROM_IMAGENET
    if is_sibling and not share_a_name(seen.trained, episodes.classes(ALL), place_of(data)):
        return seen | Seen(unrecorded=(trained_on,))  # the two do share classes, so these copies name them otherwise
    if episodes.fingerprint not in seen.unrecorded:
        return seen
    others = tuple(one for one in seen.unrecorded if one != episodes.fingerprint)
    return replace(seen, unrecorded=others) | _classes_of(episodes, place_of(data), validates=True)


def place_of(data: DataSettings) -> str:
    """Within one place, a class's number stays its name when pictures or classes are added."""
    if data.is_generated or data.is_given:
        return f"{data.name} {data.seed}"
    return str(find_root(data))


def _classes_of(episodes: EpisodeSource, place: str, validates: bool) -> Seen:
    if not (trained := episodes.classes("train")):
        return Seen(unrecorded=(episodes.fingerprint,))
    return Seen(recorded(trained, place), recorded(episodes.classes("val") if validates else [], place))


def _from_the_caches(checkpoint: Checkpoint, cache: str) -> Seen | None:
    """What a store has told is kept in the cache, since the store itself may be about to go."""
    data, fingerprint = checkpoint.settings.data, checkpoint.data_fingerprint
    caches = list(dict.fromkeys(Path(os.path.expanduser(one)) for one in (cache, data.cache)))
    kept = [folder / "seen" / f"{fingerprint}.json" for folder in caches]
    for path in kept:
        with contextlib.suppress(MetasplitError):
            return Seen.read(path)
    stores = [manifest.parent for folder in caches for manifest in sorted(folder.glob(f"*/{MANIFEST}"))]
    for folder in [*stores, Path(data.root)] if data.root else stores:
        with contextlib.suppress(MetasplitError):
            if read_manifest(folder).fingerprint == fingerprint:
                place = data.root or f"{data.name} {data.seed}"
                seen = _classes_of(StoreEpisodes(Store(folder), data), place, validates=True)
                with contextlib.suppress(MetasplitError):  # the cache may be read-only
                    if folder in stores:
                        seen.write(folder.parent / "seen" / f"{fingerprint}.json")
                return seen
    return None

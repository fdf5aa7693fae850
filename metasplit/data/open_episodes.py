"""From data settings to their episodes."""

import contextlib
import logging
import shutil
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from metasplit.data.encoding import Encoder
from metasplit.data.episodes import EpisodeSource
from metasplit.data.linear_episodes import LinearEpisodes
from metasplit.data.preparation import cache_folder, given_root, open_store
from metasplit.data.sampled_episodes import SampledEpisodes
from metasplit.data.settings import DataSettings
from metasplit.data.sine import sine_waves
from metasplit.data.store_episodes import StoreEpisodes
from metasplit.errors import MetasplitError

logger = logging.getLogger(__name__)


def open_episodes(settings: DataSettings, encoder: Encoder | None = None) -> EpisodeSource:
    if encoder and not settings.has_store:
        raise MetasplitError(f"data={settings.name} has no pictures for an encoder. Set encoder=none.")
    if settings.name == "linear":
        return LinearEpisodes(settings.dim, settings.noise, settings.seed)
    if settings.name == "sine":
        return SampledEpisodes(sine_waves, is_built_in=True)
    if settings.is_given:
        raise MetasplitError("This run's tasks came from a program. Use it from Python, with the same `episodes`.")
    store = open_store(settings, encoder=encoder)
    logger.info("Split: %s", store.split_source)
    return StoreEpisodes(store, settings)


@contextlib.contextmanager
def removed_if_refused(
    settings: DataSettings, given: EpisodeSource | None = None, encoder: Encoder | None = None
) -> Iterator[EpisodeSource]:
    """The `given` episodes, or those of the settings. If they are refused, a store made for them is removed."""
    if given is not None or not settings.has_store:
        yield given or open_episodes(settings, encoder)
        return
    store = cache_folder(settings, encoder)
    made = [path for path in (store, store.with_suffix(".lock"), *store.parents) if not path.exists()]
    try:
        yield open_episodes(settings, encoder)
    except MetasplitError:
        if store in made:
            shutil.rmtree(store, ignore_errors=True)
            for path in made[1:]:
                with contextlib.suppress(OSError):  # a folder that another job has filled meanwhile stays
                    path.rmdir() if path.is_dir() else path.unlink()
        raise


def with_absolute_paths(settings: DataSettings) -> DataSettings:
    """So that `evaluate` finds the data from any folder."""
    root = None if settings.is_generated or settings.is_given else str(given_root(settings))
    lists = settings.lists and str(Path(settings.lists).expanduser().resolve())
    return replace(settings, root=root, lists=lists, cache=str(Path(settings.cache).expanduser().resolve()))

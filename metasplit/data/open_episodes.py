"""From data settings to their episodes."""

from metasplit.data.episodes import EpisodeSource
from metasplit.data.image_episodes import ImageEpisodes
from metasplit.data.linear_episodes import LinearEpisodes
from metasplit.data.preparation import open_store
from metasplit.data.settings import DataSettings


def open_episodes(settings: DataSettings) -> EpisodeSource:
    if not settings.has_classes:
        return LinearEpisodes(settings.dim, settings.noise, settings.seed)
    return ImageEpisodes(open_store(settings), settings)

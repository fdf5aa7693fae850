"""Measures `model.prior_images`' statistics once, at the weights that the episodes start from."""

import logging

from metasplit.config.setup import Setup
from metasplit.data.episodes import EpisodeSource
from metasplit.errors import MetasplitError
from metasplit.models.base import Weights

BATCHES, BATCH = 16, 32

logger = logging.getLogger(__name__)


def check_prior(setup: Setup, episodes: EpisodeSource) -> None:
    settings, model = setup.settings, setup.settings.model
    if ignored := [key for key in ("feature_blur", "prior_images") if getattr(model, key) and not model.uses(key)]:
        logger.warning("model=%s ignores model.%s, which only Conv-4 has.", model.name, " and model.".join(ignored))
    if model.has("prior_images"):
        try:
            episodes.training_images()
        except MetasplitError:
            raise MetasplitError(
                "model.prior_images needs classes of images, and this data has only tasks. Set it to 0."
            ) from None
        if not (settings.pretrain.epochs or settings.init_from or settings.extend):
            logger.warning("model.prior_images will keep the statistics of untrained weights. Add pretrain.epochs.")


def measure_prior(setup: Setup, episodes: EpisodeSource, weights: Weights) -> None:
    """A checkpoint may have brought one already."""
    if setup.settings.model.has("prior_images") and setup.model.prior is None:
        draws = (episodes.draw_examples(setup.settings.seed, [index], BATCH, None) for index in range(BATCHES))
        setup.model.measure_prior(weights, (batch.inputs for batch in draws))

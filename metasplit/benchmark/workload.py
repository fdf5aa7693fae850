"""A run's meta-step and test episodes, without its folder: what the benchmark times, and the tests check."""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from pathlib import Path

import numpy as np

from metasplit.config.components import Components
from metasplit.config.settings import Settings
from metasplit.data.checksums import DIGEST_BYTES
from metasplit.data.episodes import EpisodeSource
from metasplit.data.store import SPLITS, Item, Store, write_store
from metasplit.data.store_episodes import StoreEpisodes
from metasplit.runtime.executor import Executor
from metasplit.scoring.evaluation import Scorer
from metasplit.training.pretraining import PretrainingStep
from metasplit.training.step import MetaStep


class Workload:
    def __init__(self, components: Components, episodes: EpisodeSource) -> None:
        self.components, self.episodes, self.executor = components, episodes, components.executor()
        self.settings, self.hardware = components.settings, components.hardware
        settings, shape = self.settings, self.settings.support_shape("test")
        meta_model = components.meta_model(settings.train_shape[0])
        self.step = MetaStep(meta_model, episodes, self.executor, settings.sampling, settings.outer, settings.steps)
        both = settings.eval.batch_norm == "inductive"
        self.test = Scorer(components.meta_model(shape[0]), episodes, self.executor, "test", shape, settings.eval, both)

    def pretraining_step(self, executor: Executor | None = None) -> PretrainingStep:
        model, settings = self.components.model, self.settings
        return PretrainingStep(
            model, self.hardware, self.episodes, executor or self.executor, settings.pretrain, settings.seed
        )

    def running(self) -> AbstractContextManager[None]:
        return self.components.running(self.episodes, self.executor)


def noise(settings: Settings, folder: Path) -> StoreEpisodes:
    """A store of noise: the time does not depend on what the pictures show."""
    rng, shape = np.random.default_rng(0), (settings.data.size, settings.data.size, 3)
    classes = {
        str(index): settings.shot + max(4, settings.eval.test_queries) for index in range(2 * settings.train_shape[0])
    }

    def images() -> Iterator[Item]:
        for _ in range(len(SPLITS) * sum(classes.values())):
            yield Item("noise", rng.integers(0, 256, shape, np.uint8), rng.bytes(DIGEST_BYTES))

    write_store(folder, dict.fromkeys(SPLITS, classes), images(), {"form": "noise"})
    return StoreEpisodes(Store(folder), settings.data)

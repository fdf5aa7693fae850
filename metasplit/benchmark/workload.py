"""A run's meta-step and test episodes, without its folder: what the benchmark times, and the tests check."""

from contextlib import AbstractContextManager

from metasplit.config.setup import Setup
from metasplit.data.episodes import EpisodeSource
from metasplit.scoring.evaluation import Scorer
from metasplit.training.step import MetaStep


class Workload:
    def __init__(self, setup: Setup, episodes: EpisodeSource) -> None:
        self.setup, self.episodes, self.executor = setup, episodes, setup.executor()
        self.settings, self.hardware = setup.settings, setup.hardware
        self.step = MetaStep(setup, episodes, self.executor)
        self.test = Scorer(setup, episodes, self.executor, "test")

    def running(self) -> AbstractContextManager[None]:
        return self.setup.running(self.episodes, self.executor)

"""A run's meta-step and test episodes, without its folder: what the benchmark times, and the tests check."""

from contextlib import AbstractContextManager

from metasplit.config.components import Components
from metasplit.data.episodes import EpisodeSource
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
        meta_model.note_start(self.step.initial_state().w0)
        both = settings.eval.batch_norm == "inductive"
        self.test = Scorer(components.meta_model(shape[0]), episodes, self.executor, "test", shape, settings.eval, both)

    def pretraining_step(self, executor: Executor | None = None) -> PretrainingStep:
        model, settings = self.components.model, self.settings
        return PretrainingStep(
            model, self.hardware, self.episodes, executor or self.executor, settings.pretrain, settings.seed
        )

    def running(self) -> AbstractContextManager[None]:
        return self.components.running(self.episodes, self.executor)

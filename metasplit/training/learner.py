"""A model and a method, as the two functions of tensors that training and evaluation call."""

import torch
from torch import Tensor

from metasplit.config.settings import Settings
from metasplit.data.episodes import Batch
from metasplit.meta import Task, adapt
from metasplit.meta.diagnostics import diagnose_inner_loop
from metasplit.meta.settings import InnerSettings
from metasplit.models.base import Model, Weights
from metasplit.models.layout import Layout, resize_head
from metasplit.runtime.hardware import Hardware
from metasplit.training.method import Method
from metasplit.training.objective import ModelObjective


class Learner:
    """For tasks of `way` classes. Neither function reads a value back to the host."""

    def __init__(self, model: Model, method: Method, settings: Settings, hardware: Hardware, way: int) -> None:
        self._model, self._method, self._settings, self._hardware, self._way = model, method, settings, hardware, way
        template = model.initial_weights(way, settings.seed)
        self.layout = Layout(template)
        adapted = model.head if settings.method.adapt == "head" else set(template) - set(model.shared)
        # Labels are dealt afresh in every task, so at a zero head the head's expected gradient is zero: only noise.
        learned = set(template) - set(() if settings.outer.learn_head else model.head)
        self._adapted, self._learned = (
            None if mask is None else mask.to(hardware.device, hardware.weight_dtype)
            for mask in (self.layout.mask(adapted), self.layout.mask(learned))
        )

    def vector(self, weights: Weights) -> Tensor:
        """Named weights, with a head of any size, as this learner's w0."""
        placed = {name: value.to(self._hardware.device, self._hardware.weight_dtype) for name, value in weights.items()}
        return self.layout.flatten(resize_head(placed, self._model.head, self._way))

    def objective(self, batch: Batch, importance: Tensor | None = None) -> ModelObjective:
        return ModelObjective(self._model, self.layout, batch, self._hardware.precision == "bfloat16", importance)

    def meta_gradient(self, w0: Tensor, inputs: Tensor, targets: Tensor, diagnose: bool = False) -> dict[str, Tensor]:
        """The outer gradient and, with `diagnose`, the logged figures: each summed over the tasks."""
        examples, w0 = self.objective(Batch(inputs, targets)), w0.expand(len(inputs), -1)
        totals: dict[str, Tensor] = {}
        for split in self._method.splits:
            inner, outer = examples.window(*split.inner), examples.window(*split.outer)
            task = self._task(inner, outer, self._method.loop)
            outcome = self._method.rule.function(task, w0)
            figures = {"gradient": outcome.gradient if self._learned is None else outcome.gradient * self._learned}
            if diagnose:
                figures |= outer.score(outcome.weights) | diagnose_inner_loop(task, w0, outcome) | outcome.metrics
            for name, value in figures.items():
                totals[name] = totals.get(name, 0) + value.detach().sum(0) / len(self._method.splits)
        return totals

    def adapt_for_test(self, w0: Tensor, support: ModelObjective, tasks: int) -> Tensor:
        return adapt(self._task(support, support, self._method.test_loop), w0.expand(tasks, -1))[0]

    def score(self, w0: Tensor, inputs: Tensor, targets: Tensor) -> dict[str, Tensor]:
        """Each task's loss and accuracy: it adapts on its first examples and predicts the rest, a batch at a time."""
        way, shot = self._way, self._settings.support_shape("test")[1]
        examples, queries = self.objective(Batch(inputs, targets)), way * self._settings.eval.queries
        support = examples.window(0, way * shot)
        weights = self.adapt_for_test(w0, support, len(inputs))
        if self._settings.eval.batch_norm == "inductive":
            return examples.window(support.size, examples.size - support.size).score(weights, support)
        scores = [
            examples.window(start, queries).score(weights) for start in range(support.size, examples.size, queries)
        ]
        return {name: torch.stack([score[name] for score in scores]).mean(0) for name in scores[0]}

    def _task(self, inner: ModelObjective, outer: ModelObjective, loop: InnerSettings) -> Task:
        settings = self._settings
        head_only = settings.method.adapt == "head"
        return Task(inner, outer, settings.lam, loop, settings.cg, self._adapted, self._learned, head_only)

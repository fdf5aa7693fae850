"""One meta-step: draw tasks, ask the method for each one's gradient, average, and update."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from metasplit.config.setup import Setup
from metasplit.data.episodes import Batch, EpisodeSource, Shape
from metasplit.meta.diagnostics import diagnose_inner_loop
from metasplit.models.problem import Learned, Problem
from metasplit.runtime.executor import Executor
from metasplit.runtime.processes import Processes
from metasplit.training.optimizer import OuterState, outer_rate, outer_update

Figures = dict[str, Tensor]


def summed_gradients(
    problem: Problem, parameters: Tensor, inputs: Tensor, targets: Tensor, diagnose: bool = False
) -> Figures:
    """The outer "gradient" and, with `diagnose`, the logged figures: each summed over the tasks.

    This is what a GPU replays as a graph, so it reads no value back.
    """
    method, splits = problem.plan.method, problem.plan.splits
    examples = problem.objective(inputs, targets)
    totals: Figures = {}
    for split in splits:
        inner, outer = examples.window(*split.inner), examples.window(*split.outer)
        task, w0 = problem.task(parameters, inner, outer)
        outcome = method.gradient(task, w0)
        figures = {"gradient": problem.gradient_of(outcome)}
        if diagnose:
            figures |= outer.score(outcome.weights)
            figures |= diagnose_inner_loop(task, w0, outcome) if method.uses_inner_loop else {}
            figures |= outcome.metrics
        for name, value in figures.items():
            totals[name] = totals.get(name, 0) + value.detach().sum(0) / len(splits)
    return totals


class MetaStep:
    """Step number k, counted from 0, always sees the same tasks. The processes and their cores share them out."""

    def __init__(self, setup: Setup, episodes: EpisodeSource, executor: Executor) -> None:
        self._settings, self._model, self._episodes, self._executor = setup.settings, setup.model, episodes, executor
        self._processes = Processes(setup.hardware.device)
        self._shape = Shape(*setup.settings.train_shape)
        self._problem = setup.problem(self._shape.way)
        # Made once, since the executor keeps a graph for each function.
        self._functions = {
            diagnose: functools.partial(summed_gradients, self._problem, diagnose=diagnose)
            for diagnose in (False, True)
        }

    def __call__(self, state: OuterState, step: int, diagnose: bool = False) -> tuple[OuterState, Figures]:
        gradient, figures = self.gradient(state.w0, step, diagnose)
        outer = self._settings.outer
        state, norm = outer_update(state, gradient, outer_rate(outer, step, self._settings.steps), outer)
        return state, figures | {"gradient_norm": norm}

    def gradient(self, parameters: Tensor, step: int, diagnose: bool = False) -> tuple[Tensor, Figures]:
        """The mean gradient of a step's tasks and, with `diagnose`, the means of their figures."""
        count = self._settings.meta_batch
        indices = self._processes.share(range(step * count, (step + 1) * count))
        totals = {"gradient": torch.zeros_like(parameters)}
        for outputs in self._executor.map(self._functions[diagnose], parameters, self.tasks, indices):
            totals |= {name: totals.get(name, 0) + value for name, value in outputs.items()}
        gradient = self._processes.sum(totals.pop("gradient")) / count
        if diagnose and self._processes.count > 1:
            parts = self._processes.gather({name: value.cpu() for name, value in totals.items()})
            totals = {name: torch.stack([part[name] for part in parts if part]).sum() for name in parts[-1]}
        return gradient, {name: value / count for name, value in totals.items()}

    def tasks(self, indices: Sequence[int]) -> Batch:
        pool = self._settings.train_tasks
        indices = [index % pool for index in indices] if pool else indices
        return self._episodes.draw("train", self._settings.seed, indices, self._shape)

    def initial_state(self, learned: Learned | None = None) -> OuterState:
        """Before the first step: from the model's initial weights, or from what was `learned` elsewhere."""
        seed = self._settings.seed
        return OuterState.start(self.pack(learned or Learned(self._model.initial_weights(self._shape.way, seed), {})))

    def pack(self, learned: Learned) -> Tensor:
        return self._problem.pack(learned, self._settings.seed)

    def unpack(self, parameters: Tensor) -> Learned:
        return self._problem.unpack(parameters)

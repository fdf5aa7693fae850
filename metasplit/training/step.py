"""One meta-step: draw tasks, ask the method for each one's gradient, average, and update."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from metasplit.config.settings import OuterSettings
from metasplit.data.episodes import Batch, EpisodeSource, Sampling
from metasplit.meta.diagnostics import diagnose_features, diagnose_inner_loop, diagnose_movement
from metasplit.models.meta_model import Learned, MetaModel
from metasplit.runtime.executor import Executor
from metasplit.runtime.processes import Processes
from metasplit.training.loop import Figures
from metasplit.training.optimizer import OuterOptimizer, OuterState, muon, outer_rate


def summed_gradients(
    meta_model: MetaModel,
    parameters: Tensor,
    inputs: Tensor,
    targets: Tensor,
    diagnose: bool = False,
    zero_head: bool = False,
) -> Figures:
    """The outer "gradient", what Adam "carried", and with `diagnose` the logged figures: each summed over the tasks.

    This is what a GPU replays as a graph, so it reads no value back.
    """
    fused = meta_model.fused_gradient(parameters, inputs, targets) if zero_head else None
    if fused is not None and not diagnose:
        return {"gradient": fused}
    method, splits = meta_model.algorithm.method, meta_model.algorithm.splits
    examples = meta_model.objective(inputs, targets)
    totals: Figures = {}
    for split in splits:
        inner, outer = examples.window(*split.inner), examples.window(*split.outer)
        task, w0 = meta_model.task(parameters, inner, outer)
        task = dataclasses.replace(task, is_logged=diagnose, zero_headed=w0 if zero_head else None)
        outcome = method.gradient(task, w0)
        figures = {"gradient": meta_model.gradient_of(outcome)}
        if task.carried:
            figures["carried"] = meta_model.carried_on(task.carried)
        if diagnose:
            figures |= outer.as_queries_of(inner).score(outcome.weights)
            figures |= diagnose_inner_loop(task, w0, outcome) if method.uses_inner_loop else {}
            if "inner" not in method.unused_settings and meta_model.head_mask is not None:
                figures |= diagnose_movement(outcome.weights - w0, meta_model.head_mask)
            figures |= outcome.metrics
        for name, value in figures.items():
            totals[name] = totals.get(name, 0) + value.detach().sum(0) / len(splits)
    return totals if fused is None else totals | {"gradient": fused}  # so that logging changes no rounding


def summed_feature_figures(meta_model: MetaModel, parameters: Tensor, inputs: Tensor, targets: Tensor) -> Figures:
    """At w0 and on the whole task as one batch, so that they mean the same for every method and split."""
    examples = meta_model.objective(inputs, targets)
    _, w0 = meta_model.task(parameters, examples, examples)
    with torch.no_grad():
        return {name: value.sum(0) for name, value in diagnose_features(examples.features(w0)).items()}


class MetaStep:
    """Step number k, counted from 0, always sees the same tasks. The processes and their cores share them out."""

    def __init__(
        self,
        meta_model: MetaModel,
        episodes: EpisodeSource,
        executor: Executor,
        sampling: Sampling,
        outer: OuterSettings,
        steps: int,
    ) -> None:
        self._meta_model, self._episodes, self._executor = meta_model, episodes, executor
        self._sampling, self._outer, self.steps = sampling, outer, steps
        self._model, self._processes = meta_model.model, Processes(meta_model.device)
        decay = outer.weight_decay * self._meta_model.learned_weights() if outer.weight_decay else None
        precondition = muon(executor, meta_model.layout, self._model.head) if outer.optimizer == "muon" else None
        self._optimizer = OuterOptimizer(executor, outer, decay, precondition)
        # Made once, since the executor keeps a graph for each function.
        self._functions = {
            (diagnose, zero): functools.partial(summed_gradients, self._meta_model, diagnose=diagnose, zero_head=zero)
            for diagnose, zero in itertools.product((False, True), repeat=2)
        }
        self._zero_headed: list[Tensor] = []  # the start, and what the last step made of it
        self._feature_figures = functools.partial(summed_feature_figures, self._meta_model)

    def note_start(self, parameters: Tensor) -> None:
        """Steps from this very tensor, and from its successors, may use that its head is zero. No step could ask."""
        self._zero_headed = [parameters] if self._meta_model.keeps_zero_head(parameters) else []

    def __call__(self, state: OuterState, step: int, diagnose: bool = False) -> tuple[OuterState, Figures]:
        gradient, carried, figures = self._means_of_step(state.w0, step, diagnose)
        count = self._sampling.meta_batch
        figures |= self.feature_figures(state.w0, range(step * count, (step + 1) * count)) if diagnose else {}
        following, norm = self._optimizer(state, gradient, self.rate(step), carried)
        if self._has_zero_head(state.w0):
            self._zero_headed[1:] = [following.w0]
        return following, figures | {"gradient_norm": norm}

    def rate(self, step: int) -> float:
        return outer_rate(self._outer, step, self.steps)

    def gradient(self, parameters: Tensor, step: int, diagnose: bool = False) -> tuple[Tensor, Figures]:
        """The mean gradient of a step's tasks and, with `diagnose`, the means of their figures."""
        gradient, _, figures = self._means_of_step(parameters, step, diagnose)
        return gradient, figures

    def feature_figures(self, parameters: Tensor, indices: range) -> Figures:
        """The features' mean rank and length over these training tasks, where the model has features."""
        if not self._model.has_features:
            return {}
        return self._means(self._own_totals(self._feature_figures, parameters, indices), len(indices))

    def tasks(self, indices: Sequence[int]) -> Batch:
        pool = self._sampling.pool
        indices = [index % pool for index in indices] if pool else indices
        return self._episodes.draw("train", self._sampling.seed, indices, self._sampling.shape)

    def initial_state(self, learned: Learned | None = None) -> OuterState:
        """Before the first step: from the model's initial weights, or from what was `learned` elsewhere."""
        seed = self._sampling.seed
        return OuterState.start(
            self.pack(learned or Learned(self._model.initial_weights(self._meta_model.way, seed), {}))
        )

    def pack(self, learned: Learned) -> Tensor:
        return self._meta_model.pack(learned, self._sampling.seed)

    def unpack(self, parameters: Tensor) -> Learned:
        return self._meta_model.unpack(parameters)

    def _has_zero_head(self, parameters: Tensor) -> bool:
        return any(parameters is known for known in self._zero_headed)

    def _means_of_step(self, parameters: Tensor, step: int, diagnose: bool) -> tuple[Tensor, Tensor | None, Figures]:
        count, carried_size = self._sampling.meta_batch, self._meta_model.carried_size
        function = self._functions[diagnose, self._has_zero_head(parameters)]
        totals = self._own_totals(function, parameters, range(step * count, (step + 1) * count))

        def mean(name: str, size: int) -> Tensor:
            return self._processes.sum(totals.pop(name) if name in totals else parameters.new_zeros(size)) / count

        gradient, carried = mean("gradient", len(parameters) - carried_size), None
        if carried_size:
            gradient, carried = F.pad(gradient, (0, carried_size)), mean("carried", carried_size)
        return gradient, carried, self._means(totals, count) if diagnose else {}

    def _own_totals(self, function: Callable[..., Figures], parameters: Tensor, indices: range) -> Figures:
        """Over this process's share of the tasks, which may be none."""
        totals: Figures = {}
        for outputs in self._executor.map(function, parameters, self.tasks, self._processes.share(indices)):
            totals |= {name: totals.get(name, 0) + value for name, value in outputs.items()}
        return totals

    def _means(self, totals: Figures, count: int) -> Figures:
        if self._processes.count > 1:
            parts = self._processes.gather({name: value.cpu() for name, value in totals.items()})
            totals = {name: torch.stack([part[name] for part in parts if part]).sum() for name in parts[-1]}
        return {name: value / count for name, value in totals.items()}

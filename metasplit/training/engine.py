"""Everything that computes: one meta-step, and the scores of a block of episodes."""

import contextlib
import functools
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from metasplit.config.settings import Settings
from metasplit.data.episodes import Batch, EpisodeSource, Shape
from metasplit.errors import MetasplitError
from metasplit.models.base import Model
from metasplit.models.conv4 import Conv4
from metasplit.models.custom import CustomModel
from metasplit.models.kernels.native import NativeKernels
from metasplit.models.linear import Linear
from metasplit.models.plain_conv4 import BLOCKS
from metasplit.runtime.executor import Executor
from metasplit.runtime.hardware import Hardware, numerics
from metasplit.runtime.processes import Processes
from metasplit.training.learner import Learner
from metasplit.training.method import resolve_method
from metasplit.training.optimizer import OuterState, outer_rate, outer_update


class Engine:
    def __init__(self, settings: Settings, episodes: EpisodeSource, hardware: Hardware) -> None:
        self.settings, self.episodes, self.hardware = settings, episodes, hardware
        self.method, self.model = resolve_method(settings), build_model(settings, hardware)
        self.processes = Processes(hardware.device)
        self.executor = Executor(settings, hardware.device)
        self.trainee = Learner(self.model, self.method, settings, hardware, settings.train_shape[0])
        self.examinees = {
            split: Learner(self.model, self.method, settings, hardware, settings.support_shape(split)[0])
            for split in ("val", "test")
        }
        self._diagnosed_gradient = functools.partial(self.trainee.meta_gradient, diagnose=True)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        with (
            numerics(self.settings.compute, self.hardware.device),
            torch.enable_grad(),
            contextlib.closing(self.executor),
        ):
            self.episodes.move_to(self.hardware.device)
            yield

    def initial_state(self) -> OuterState:
        return OuterState.start(
            self.trainee.vector(self.model.initial_weights(self.settings.train_shape[0], self.settings.seed))
        )

    def training_episodes(self, indices: Sequence[int]) -> Batch:
        pool = self.settings.train_tasks
        indices = [index % pool for index in indices] if pool else indices
        return self.episodes.draw("train", self.settings.seed, indices, Shape(*self.settings.train_shape))

    def meta_gradient(self, w0: Tensor, step: int, diagnose: bool = False) -> tuple[Tensor, dict[str, Tensor]]:
        """The mean gradient of a step's tasks and, with `diagnose`, the means of their figures."""
        count = self.settings.meta_batch
        indices = self.processes.share(range(step * count, (step + 1) * count))
        function = self._diagnosed_gradient if diagnose else self.trainee.meta_gradient
        totals = {"gradient": torch.zeros_like(w0)}
        for outputs in self.executor.map(function, w0, self.training_episodes, indices):
            totals |= {name: totals.get(name, 0) + value for name, value in outputs.items()}
        gradient = self.processes.sum(totals.pop("gradient")) / count
        if diagnose and self.processes.count > 1:
            parts = self.processes.gather({name: value.cpu() for name, value in totals.items()})
            totals = {name: torch.stack([part[name] for part in parts if part]).sum() for name in parts[-1]}
        return gradient, {name: value / count for name, value in totals.items()}

    def step(self, state: OuterState, step: int, diagnose: bool = False) -> tuple[OuterState, dict[str, Tensor]]:
        """Meta-step number `step`, counted from 0."""
        gradient, figures = self.meta_gradient(state.w0, step, diagnose)
        outer = self.settings.outer
        state, norm = outer_update(state, gradient, outer_rate(outer, step, self.settings.steps), outer)
        return state, figures | {"gradient_norm": norm}

    def evaluation_shape(self, split: str) -> Shape:
        """Adapting costs far more than predicting, so a validation task predicts several batches where it can."""
        (way, shot), evaluation = self.settings.support_shape(split), self.settings.eval
        room = (self.episodes.capacity(split)[0].per_class - shot) // evaluation.queries
        batches = max(1, min(evaluation.val_batches, room)) if split == "val" else 1
        return Shape(way, shot + batches * evaluation.queries)

    def score(self, w0: Tensor, split: str, indices: Sequence[int]) -> dict[str, list[float]]:
        """Each episode's loss and accuracy, from a w0 of the split's examinee."""
        draw = functools.partial(self.episodes.draw, split, self.settings.eval.seed, shape=self.evaluation_shape(split))
        chunks = list(self.executor.map(self.examinees[split].score, w0, draw, self.processes.share(indices)))
        own = [{name: value.tolist() for name, value in chunk.items()} for chunk in chunks]
        parts = [part for parts in self.processes.gather(own) for part in parts]
        return {name: [value for part in parts for value in part[name]] for name in parts[0]}


def build_model(settings: Settings, hardware: Hardware) -> Model:
    model, data = settings.model, settings.data
    if model._target_ is not None:
        return CustomModel(model, data.channels, data.size, settings.seed, hardware.weight_dtype, hardware.device)
    if model.name == "linear":
        return Linear(data.dim, hardware.weight_dtype)
    if model.name != "conv4":
        raise MetasplitError(
            f"model={model.name} needs model._target_, the dotted path of a class or function that gives an nn.Module."
        )
    if model != type(model)(filters=model.filters):
        raise MetasplitError("model=conv4 takes model.filters only. The other model keys need model._target_.")
    if data.size < 2**BLOCKS:
        raise MetasplitError(
            f"data.size={data.size} is too small for Conv-4, which halves it four times. Use {2**BLOCKS} or more."
        )
    kernels = (
        NativeKernels(model.filters, data.channels, hardware.weight_dtype) if hardware.kernels == "native" else None
    )
    return Conv4(model.filters, data.channels, data.size, hardware.activation_dtype, kernels)

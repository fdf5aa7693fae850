"""One step of ordinary classification over all the training classes."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from metasplit.config.settings import OuterSettings, PretrainSettings
from metasplit.config.setup import Setup
from metasplit.data.episodes import Batch, EpisodeSource
from metasplit.models.base import Weights
from metasplit.models.layout import Layout
from metasplit.models.objective import ModelObjective
from metasplit.runtime.executor import Executor
from metasplit.runtime.processes import Processes
from metasplit.training.optimizer import OuterOptimizer, OuterState, muon
from metasplit.training.step import Figures

WARM_UP = 0.03  # of the steps
ADAM = OuterSettings(optimizer="adam", clip=None)


def pretraining_steps(settings: PretrainSettings, images: int) -> int:
    """For a training split of this many images."""
    steps = math.ceil(settings.epochs * images / settings.batch)
    return steps if settings.most_images is None else min(steps, max(1, settings.most_images // settings.batch))


def group_size(settings: PretrainSettings) -> int:
    """The divisor of the batch that is nearest to `pretrain.group`."""
    divisors = [size for size in range(2, settings.batch + 1) if settings.batch % size == 0]
    return min(divisors, key=lambda size: abs(math.log(size / settings.group)))


class PretrainingStep:
    """A batch is cut into groups, each with its own batch statistics. The cores and processes share them like tasks."""

    def __init__(self, setup: Setup, episodes: EpisodeSource, executor: Executor) -> None:
        self._settings, self._seed, self._model = setup.settings.pretrain, setup.settings.seed, setup.model
        self._episodes, self._executor, self._hardware = episodes, executor, setup.hardware
        self._processes, self._group = Processes(setup.hardware.device), group_size(self._settings)
        self.steps = pretraining_steps(self._settings, episodes.training_images())
        self._template = self._model.initial_weights(episodes.capacity("train")[0].way, self._seed)
        self.layout = Layout(self._template)
        matrices = [name for name, value in self._template.items() if value.ndim > 1]
        decay = self._settings.weight_decay * self._vector(
            {name: torch.full(shape, float(name in matrices)) for name, shape in self.layout.shapes.items()}
        )
        precondition = muon(self.layout, self._model.head) if self._settings.optimizer == "muon" else None
        self._optimizer = OuterOptimizer(executor, ADAM, decay, precondition)

    def __call__(self, state: OuterState, step: int) -> tuple[OuterState, Figures]:
        gradient, figures = self.gradient(state.w0, step)
        state, norm = self._optimizer(state, gradient, self.rate(step))
        return state, figures | {"gradient_norm": norm}

    def gradient(self, weights: Tensor, step: int) -> tuple[Tensor, Figures]:
        count = self._settings.batch // self._group
        own = self._processes.share(range(step * count, (step + 1) * count))
        totals = weights.new_zeros(len(weights) + 2)
        for outputs in self._executor.map(self._summed_gradients, weights, self.groups, own):
            totals += torch.cat([outputs["gradient"], outputs["loss"][None], outputs["accuracy"][None]])
        means = self._processes.sum(totals) / count
        return means[:-2], {"loss": means[-2], "accuracy": means[-1]}

    def groups(self, indices: Sequence[int]) -> Batch:
        return self._episodes.draw_examples(self._seed, indices, self._group, self._settings.augment)

    def rate(self, step: int) -> float:
        rising = min(1, (step + 1) / (WARM_UP * self.steps))
        return self._settings.lr * rising * (1 + math.cos(math.pi * step / self.steps)) / 2

    def initial_state(self, backbone: Weights | None = None) -> OuterState:
        """The head is random, since a cosine has no gradient at zero."""
        name, generator = self._model.head[0], torch.Generator().manual_seed(self._seed)
        head = torch.randn(self._template[name].shape, generator=generator) / self._template[name].shape[1] ** 0.5
        given = {key: value for key, value in (backbone or {}).items() if key not in self._model.head}
        return OuterState.start(self._vector(self._template | given | {name: head}))

    def _vector(self, weights: Weights) -> Tensor:
        dtype = self._model.weight_dtype(self._hardware.activation_dtype)
        return self.layout.flatten({name: value.to(self._hardware.device, dtype) for name, value in weights.items()})

    def _summed_gradients(self, weights: Tensor, inputs: Tensor, targets: Tensor) -> Figures:
        reduced = self._hardware.activation_dtype == torch.bfloat16
        examples = ModelObjective(self._model, self.layout, inputs, targets, reduced)
        with torch.enable_grad():
            weights = weights.detach().requires_grad_()
            logits = self._logits(examples, weights.expand(len(inputs), -1))
            loss = examples.loss_of(logits).sum()
            (gradient,) = torch.autograd.grad(loss, weights)
        accuracy = (logits.argmax(-1) == targets).to(loss.dtype).mean(1).sum()
        return {"gradient": gradient, "loss": loss.detach(), "accuracy": accuracy}

    def _logits(self, examples: ModelObjective, weights: Tensor) -> Tensor:
        if self._settings.cosine_scale is None:
            return examples.of_head(weights).outputs(weights)
        features, (matrix, _) = examples.features(weights), examples.head(weights[:1])
        directions = F.normalize(features - features.mean(1, keepdim=True), dim=-1)
        return self._settings.cosine_scale * directions @ F.normalize(matrix[0], dim=-1).T

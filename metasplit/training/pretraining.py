"""Pre-training: ordinary classification over all the training classes, in a folder of its own.

Runs that differ only in what comes after it share that folder.
"""

import contextlib
import logging
import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from metasplit.config.components import Components
from metasplit.config.identity import before_the_episodes, short_hash
from metasplit.config.settings import OuterSettings, PretrainSettings
from metasplit.data.episodes import Batch, EpisodeSource
from metasplit.errors import MetasplitError
from metasplit.models.base import Model, Weights
from metasplit.models.layout import Layout
from metasplit.models.meta_model import Learned
from metasplit.models.objective import ModelObjective, Network
from metasplit.runs.board import Board
from metasplit.runs.checkpoint import Checkpoint, Resumable
from metasplit.runs.folder import RunFolder
from metasplit.runs.progress import Progress
from metasplit.runtime.allocator import all_memory_kept
from metasplit.runtime.executor import Executor
from metasplit.runtime.hardware import Hardware
from metasplit.runtime.processes import Processes
from metasplit.training.forecast import announce_pretraining
from metasplit.training.loop import Cadence, Figures, Loop
from metasplit.training.optimizer import OuterOptimizer, OuterState, muon
from metasplit.training.provenance import Provenance

WARM_UP = 0.03  # of the steps
ADAM = OuterSettings(optimizer="adam", clip=None)
CADENCE = Cadence(log_every=50, seconds_between_saves=30)

logger = logging.getLogger(__name__)


class Pretrained(NamedTuple):
    weights: Weights
    """With the model's own initial head, since the classes of a task are others."""
    seconds: float


def pretrained_images(settings: PretrainSettings, model: Model, episodes: EpisodeSource) -> int:
    """How many images pre-training goes through. A frozen backbone has nothing to learn from any."""
    if not settings.epochs or model.is_frozen:
        return 0
    if not model.head:
        raise MetasplitError("pretrain.epochs needs a model with a head for classes. Set pretrain.epochs=0.")
    if not episodes.training_images():
        raise MetasplitError(
            "Pre-training needs classes of images, and this data has only tasks. Set pretrain.epochs=0."
        )
    return settings.batch * pretraining_steps(settings, episodes.training_images())


def pretrain(components: Components, episodes: EpisodeSource, provenance: Provenance) -> Pretrained:
    """Starts, resumes or finds the pre-training of this run."""
    settings, model, processes = components.settings, components.model, Processes(components.hardware.device)
    images = pretrained_images(settings.pretrain, model, episodes)
    entries = before_the_episodes(provenance.identity.entries)
    entries |= {"precision": components.hardware.precision, "images": images}
    name = f"{settings.data.name}_{settings.model.name}_images{images}_seed{settings.seed}_"
    folder = RunFolder(Path(settings.out, "pretraining", re.sub(r"[^\w.-]", "-", name) + short_hash(entries)))
    with folder.claimed() if processes.is_rank_zero else contextlib.nullcontext():
        stored = processes.is_rank_zero and folder.has_weights
        start = processes.from_rank_zero(Resumable.load(folder.last) if stored else None) or provenance.start
        if processes.is_rank_zero and not stored:
            probes = {part: one for part, one in provenance.probes.items() if part == "model"}
            described = {"identity": entries, "probes": probes, "steps": images // settings.pretrain.batch}
            folder.write(folder.path / "pretraining.json", described)
        weights, seconds = _run(components, episodes, folder, start)
    initial = model.initial_weights(settings.train_shape[0], settings.seed)
    return Pretrained(weights | {name: initial[name] for name in model.head}, seconds)


def _run(components: Components, episodes: EpisodeSource, folder: RunFolder, start: Checkpoint | None) -> Pretrained:
    settings, model, hardware, executor = (
        components.settings,
        components.model,
        components.hardware,
        components.executor(),
    )
    if start:
        model.load_fixed_state(start.fixed)
    step = PretrainingStep(model, hardware, episodes, executor, settings.pretrain, settings.seed)
    if not isinstance(start, Resumable):
        state = step.initial_state(start.learned.weights if start else None)
        described = settings, hardware.precision, episodes.fingerprint, 0, step.unpack(state.w0), model.fixed_state()
        start = Resumable(*described, state._asdict(), Progress())
    processes = Processes(hardware.device)
    loop, batch = Loop(step, folder, start, processes), settings.pretrain.batch

    def log(figures: dict[str, float], speed: float) -> None:
        done = loop.progress.step
        if loop.skipped_steps:
            raise MetasplitError(f"Pre-training diverged: by step {done} a gradient was not finite. Lower pretrain.lr.")
        board.pretraining(figures | {"rate": step.rate(done - 1), "images_per_second": speed * batch}, done)

    if start.step == step.steps:
        logger.info("Taking the pre-trained weights of %s.", folder.path)
    else:
        logger.info("Pre-training for %d steps of %d images, in %s", step.steps, batch, folder.path)
        board = Board(folder.path if processes.is_rank_zero else None, start.step)
        kept = all_memory_kept(hardware.device)
        with components.running(episodes, executor), kept, contextlib.closing(board), loop.signals:
            announce_pretraining(step, loop.state, start.step)
            loop.run("pretrain", CADENCE, log)
    return Pretrained(step.unpack(loop.state.w0).weights, loop.progress.seconds)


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

    def __init__(
        self,
        model: Model,
        hardware: Hardware,
        episodes: EpisodeSource,
        executor: Executor,
        settings: PretrainSettings,
        seed: int,
    ) -> None:
        self._settings, self._seed, self._model = settings, seed, model
        self._episodes, self._executor, self._hardware = episodes, executor, hardware
        self._processes, self._group = Processes(hardware.device), group_size(settings)
        self.steps = pretraining_steps(self._settings, episodes.training_images())
        self._template = self._model.initial_weights(episodes.capacity("train")[0].way, self._seed)
        self.layout = Layout(self._template)
        matrices = [name for name, value in self._template.items() if value.ndim > 1]
        decay = self._settings.weight_decay * self._vector(
            {name: torch.full(shape, float(name in matrices)) for name, shape in self.layout.shapes.items()}
        )
        # In float32, Muon's iteration costs ResNet-12 more than a batch's convolutions do under autocast.
        is_muon = settings.optimizer == "muon"
        precondition = muon(executor, self.layout, model.head, model.autocasts) if is_muon else None
        self._optimizer = OuterOptimizer(executor, ADAM, decay, precondition)

    def __call__(self, state: OuterState, step: int, diagnose: bool = False) -> tuple[OuterState, Figures]:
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

    def unpack(self, parameters: Tensor) -> Learned:
        return Learned(self.layout.unflatten(parameters), {})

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
        examples = ModelObjective(Network(self._model, self.layout), inputs, targets, reduced)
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

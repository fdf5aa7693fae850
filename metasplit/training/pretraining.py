"""Pre-training, in a folder of its own. Runs that differ only in what comes after it share that folder."""

import contextlib
import logging
import re
import time
from pathlib import Path
from typing import Any, NamedTuple

from metasplit.config.identity import before_the_episodes, short_hash
from metasplit.config.setup import Setup
from metasplit.data.episodes import EpisodeSource
from metasplit.errors import MetasplitError
from metasplit.models.base import Weights
from metasplit.models.problem import Learned
from metasplit.progress_bars import progress_bar
from metasplit.runs.board import Board
from metasplit.runs.checkpoint import Checkpoint, Resumable
from metasplit.runs.folder import RunFolder
from metasplit.runs.progress import Progress
from metasplit.runtime.processes import Processes
from metasplit.runtime.signals import DeferredSignals
from metasplit.training.optimizer import OuterState
from metasplit.training.origin import Origin
from metasplit.training.pretraining_step import PretrainingStep, pretraining_steps
from metasplit.training.step import Figures

LOG_EVERY, SECONDS_BETWEEN_CHECKPOINTS = 50, 30

logger = logging.getLogger(__name__)


class Pretrained(NamedTuple):
    weights: Weights
    """With the model's own initial head, since the classes of a task are others."""
    seconds: float


def pretrained_images(setup: Setup, episodes: EpisodeSource) -> int:
    """How many images pre-training goes through. A frozen backbone has nothing to learn from any."""
    settings = setup.settings.pretrain
    if not settings.epochs or setup.model.is_frozen:
        return 0
    if not setup.model.head:
        raise MetasplitError("pretrain.epochs needs a model with a head for classes. Set pretrain.epochs=0.")
    return settings.batch * pretraining_steps(settings, episodes.training_images())


def pretrain(setup: Setup, episodes: EpisodeSource, origin: Origin) -> Pretrained:
    """Starts, resumes or finds the pre-training of this run."""
    settings, processes = setup.settings, Processes(setup.hardware.device)
    images = pretrained_images(setup, episodes)
    entries = before_the_episodes(origin.identity.entries) | {"precision": setup.hardware.precision, "images": images}
    name = f"{settings.data.name}_{settings.model.name}_images{images}_seed{settings.seed}_"
    folder = RunFolder(Path(settings.out, "pretraining", re.sub(r"[^\w.-]", "-", name) + short_hash(entries)))
    with folder.claimed() if processes.is_rank_zero else contextlib.nullcontext():
        stored = processes.is_rank_zero and folder.has_weights
        start = processes.from_rank_zero(Resumable.load(folder.last) if stored else None)
        described = {
            "identity": entries,
            "probes": {part: one for part, one in origin.probes.items() if part == "model"},
        }
        weights, seconds = Pretrainer(setup, episodes, folder, described, start or origin.start).run()
    initial = setup.model.initial_weights(settings.train_shape[0], settings.seed)
    return Pretrained(weights | {name: initial[name] for name in setup.model.head}, seconds)


class Pretrainer:
    def __init__(
        self,
        setup: Setup,
        episodes: EpisodeSource,
        folder: RunFolder,
        described: dict[str, Any],
        start: Checkpoint | None,
    ) -> None:
        self._setup, self._episodes, self._folder, self._described = setup, episodes, folder, described
        self._executor, self._processes = setup.executor(), Processes(setup.hardware.device)
        self._signals = DeferredSignals()
        if start:
            setup.model.load_fixed_state(start.fixed)
        self._step = PretrainingStep(setup, episodes, self._executor)
        if isinstance(start, Resumable):
            self._state = OuterState(**{key: value.to(setup.hardware.device) for key, value in start.optimizer.items()})
            self._progress = start.progress
        else:
            self._state = self._step.initial_state(start.learned.weights if start else None)
            self._progress = Progress()

    def run(self) -> tuple[Weights, float]:
        if self._progress.step == self._step.steps:
            logger.info("Taking the pre-trained weights of %s.", self._folder.path)
        else:
            board = Board(self._folder.path if self._processes.is_rank_zero else None, self._progress.step)
            running = self._setup.running(self._episodes, self._executor)
            with running, contextlib.closing(board) as self._board, self._signals:
                self._train()
        return self._step.layout.unflatten(self._state.w0), self._progress.seconds

    def _train(self) -> None:
        progress, steps, batch = self._progress, self._step.steps, self._setup.settings.pretrain.batch
        logger.info("Pre-training for %d steps of %d images, in %s", steps, batch, self._folder.path)
        if self._processes.is_rank_zero:
            self._folder.write(self._folder.path / "pretraining.json", self._described | {"steps": steps})
        self._started, self._saved = time.monotonic() - progress.seconds, time.monotonic()
        self._last_log, quiet = (progress.step, time.monotonic()), not self._processes.is_rank_zero
        with progress_bar(desc="pretrain", total=steps, initial=progress.step, unit="step", quiet=quiet) as bar:
            while progress.step < steps:
                self._stop_if_asked()
                self._state, figures = self._step(self._state, progress.step)
                progress.step += 1
                if progress.step % LOG_EVERY == 0 or progress.step in (1, steps):
                    bar.set_postfix(loss=self._log(figures)["loss"], refresh=False)
                bar.update()
                if progress.step == steps or time.monotonic() - self._saved > SECONDS_BETWEEN_CHECKPOINTS:
                    self._save()

    def _log(self, tensors: Figures) -> dict[str, float]:
        step, (last_step, last_time) = self._progress.step, self._last_log
        figures = {name: float(value) for name, value in tensors.items()}
        self._refuse_divergence()
        speed = (step - last_step) * self._setup.settings.pretrain.batch / (time.monotonic() - last_time)
        self._board.pretraining(figures | {"rate": self._step.rate(step - 1), "images_per_second": speed}, step)
        self._last_log = step, time.monotonic()
        return figures

    def _refuse_divergence(self) -> None:
        if int(self._state.updates) < self._progress.step:
            raise MetasplitError(
                f"Pre-training diverged: by step {self._progress.step} a gradient was not finite. Lower pretrain.lr."
            )

    def _stop_if_asked(self) -> None:
        if self._processes.any(bool(self._signals.pending)):
            self._save()
            self._processes.wait_for_all()
            logger.info("Saved step %d of pre-training. The same command continues from there.", self._progress.step)
            self._signals.deliver()

    def _save(self) -> None:
        if not self._processes.is_rank_zero:
            return
        setup, progress = self._setup, self._progress
        self._board.flush()
        progress.seconds, self._saved = time.monotonic() - self._started, time.monotonic()
        learned = Learned(self._step.layout.unflatten(self._state.w0), {})
        described = setup.settings, setup.hardware.precision, self._episodes.fingerprint, progress.step
        Resumable(*described, learned, setup.model.fixed_state(), self._state._asdict(), progress).save(
            self._folder.last
        )

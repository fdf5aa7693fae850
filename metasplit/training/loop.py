"""The one training loop, of pre-training and of episodes alike. It resumes, logs, saves, and stops on signals.

Under `torchrun` every process runs it in step, and rank 0 writes.
"""

import contextlib
import logging
import math
import time
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple, Protocol

from torch import Tensor

from metasplit.models.meta_model import Learned
from metasplit.progress_bars import progress_bar
from metasplit.runs.checkpoint import FIXED, Checkpoint, Resumable
from metasplit.runs.folder import RunFolder
from metasplit.runtime.processes import Processes
from metasplit.runtime.signals import DeferredSignals
from metasplit.training.optimizer import OuterState

Figures = dict[str, Tensor]
Log = Callable[[dict[str, float], float], None]
"""Takes a step's figures, and the steps a second since the last."""

logger = logging.getLogger(__name__)


class Step(Protocol):
    steps: int

    def __call__(self, state: OuterState, step: int, diagnose: bool) -> tuple[OuterState, Figures]:
        """Step number `step`, counted from 0. With `diagnose`, its figures have at least the "loss"."""

    def unpack(self, parameters: Tensor) -> Learned: ...


class Cadence(NamedTuple):
    log_every: int
    steps_between_saves: int | None = None
    seconds_between_saves: float = math.inf


class Loop:
    def __init__(self, step: Step, folder: RunFolder, start: Resumable, processes: Processes) -> None:
        """Every checkpoint is `start` at a later step."""
        self._step, self._folder, self._start, self._processes = step, folder, start, processes
        self.state = OuterState(**{key: value.to(processes.device) for key, value in start.optimizer.items()})
        self.progress, self.signals = start.progress, DeferredSignals()
        self._began, self._saved = time.monotonic() - self.progress.seconds, time.monotonic()
        self._fixed_apart: str | None = None
        self._is_over = False

    @property
    def skipped_steps(self) -> int:
        """Those whose gradient was not finite."""
        return self.progress.step - int(self.state.updates)

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._began

    def run(self, name: str, cadence: Cadence, log: Log, validate: Callable[[], bool] = lambda: False) -> None:
        """`validate` is called before the first step and after each, and returns whether it has saved."""
        progress, steps = self.progress, self._step.steps
        quiet = not (self._processes.is_rank_zero and progress.step < steps)
        with progress_bar(desc=name, total=steps, initial=progress.step, unit="step", quiet=quiet) as bar:
            validate()
            logged_step, seconds = progress.step, 0.0
            while progress.step < steps:
                self.stop_if_asked()
                began, number = time.monotonic(), progress.step + 1
                is_logged = number % cadence.log_every == 0 or number in (1, steps)
                self.state, tensors = self._step(self.state, progress.step, is_logged)
                progress.step = number
                # The only place, validation and checkpoints aside, where training waits for the device.
                figures = {key: float(value) for key, value in tensors.items()} if is_logged else {}
                seconds += time.monotonic() - began
                if is_logged:
                    log(figures, (number - logged_step) / seconds)
                    bar.set_postfix(loss=figures["loss"], refresh=False)
                    logged_step, seconds = number, 0.0
                bar.update()
                if not validate() and self._is_save_due(cadence):
                    self.save()
        self._is_over = True
        self.save(best=True)

    def stop_if_asked(self) -> None:
        if self._processes.any(bool(self.signals.pending)):
            if not self._is_over:
                self.save()
            self._processes.wait_for_all()  # no process leaves before the checkpoint is whole
            logger.info(
                "Saved step %d in %s. The same command continues from there.", self.progress.step, self._folder.path
            )
            self.signals.deliver()

    def save(self, best: bool = False) -> None:
        """`last.pt`, and before it `best.pt` if that is due. Until the end, large frozen weights are written once."""
        if not self._processes.is_rank_zero:
            return
        progress, start, folder = self.progress, self._start, self._folder
        if self._is_over:
            self._fixed_apart = None
        elif not self._fixed_apart and sum(map(Tensor.numel, start.fixed.values())) > len(self.state.w0):
            self._fixed_apart = start.save_fixed(folder.path)
        if best and progress.best:
            Checkpoint.of(start, progress.best.step, progress.best.learned).save(folder.best, self._fixed_apart)
        progress.seconds, self._saved = self.seconds, time.monotonic()
        learned, optimizer = self._step.unpack(self.state.w0), self.state._asdict()
        replace(start, step=progress.step, learned=learned, optimizer=optimizer).save(folder.last, self._fixed_apart)
        if self._is_over:
            with contextlib.suppress(OSError):
                (folder.path / FIXED).unlink()

    def _is_save_due(self, cadence: Cadence) -> bool:
        every, step = cadence.steps_between_saves, self.progress.step
        is_due = (every and step % every == 0) or time.monotonic() - self._saved > cadence.seconds_between_saves
        return bool(is_due)

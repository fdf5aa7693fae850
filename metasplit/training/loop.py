"""The training loop: steps, validation, checkpoints, and the one test at the end."""

import collections
import logging
import statistics
import time
from dataclasses import asdict
from typing import Any

from torch import Tensor
from tqdm import tqdm

from metasplit.errors import MetasplitError
from metasplit.models.base import Weights
from metasplit.runs.board import Board
from metasplit.runs.folder import RunFolder
from metasplit.runs.progress import Progress, rising_warning
from metasplit.runtime.signals import DeferredSignals
from metasplit.scoring.evaluation import Scores, evaluate_split, format_score
from metasplit.training.engine import Engine
from metasplit.training.optimizer import OuterState, outer_rate

logger = logging.getLogger(__name__)


class Loop:
    """Under `torchrun` every process runs it in step, and only the one with a `board` writes."""

    def __init__(
        self, engine: Engine, folder: RunFolder, board: Board | None, state: OuterState, progress: Progress
    ) -> None:
        self.state, self.progress = state, progress
        self._engine, self._settings, self._folder, self._board = engine, engine.settings, folder, board
        self._signals = DeferredSignals()
        self._started = time.monotonic() - progress.seconds
        self._rate_mark = progress.step, time.monotonic()
        self._skipped_at_last_log = self.skipped_steps
        self._rose: collections.deque[float] = collections.deque(maxlen=8)
        self._warned = False

    @property
    def skipped_steps(self) -> int:
        return self.progress.step - int(self.state.updates)

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._started

    def run(self) -> Scores | None:
        """Trains to the last step, and returns the test scores of the best checkpoint."""
        with self._signals:
            self._train()
            if not self._settings.eval.test:
                return None
            return evaluate_split(self._engine, self.progress.best_weights, "test", self._stop_if_asked)

    def _train(self) -> None:
        steps, progress = self._settings.steps, self.progress
        with tqdm(
            desc="train", total=steps, initial=progress.step, unit="step", disable=not (self._board and steps)
        ) as bar:
            self._validate_if_due()
            while progress.step < steps:
                self._stop_if_asked()
                logged = (progress.step + 1) % self._settings.log_every == 0 or progress.step + 1 in (1, steps)
                self.state, figures = self._engine.step(self.state, progress.step, logged)
                progress.step += 1
                if logged:
                    bar.set_postfix(loss=self._log(figures)["loss"], refresh=False)
                bar.update()
                if not self._validate_if_due() and progress.step % self._settings.checkpoint_every == 0:
                    self._save()
        if self._board:
            best = {"step": progress.best["step"], "weights": progress.best_weights}
            self._folder.save(self._folder.best, self._checkpoint(best))

    def _log(self, tensors: dict[str, Tensor]) -> dict[str, float]:
        """The only place, validation and checkpoints aside, where training waits for the device."""
        settings, step = self._settings, self.progress.step
        figures = {name: float(value) for name, value in tensors.items()}
        self._check_health(figures, step - self._rate_mark[0])
        if 4 * step > 3 * settings.steps:
            self.progress.add_figures(figures)
        if self._board:
            speed = (step - self._rate_mark[0]) * settings.meta_batch / (time.monotonic() - self._rate_mark[1])
            rate = outer_rate(settings.outer, step - 1, settings.steps)
            self._board.training(figures | {"outer_rate": rate, "tasks_per_second": speed}, step)
        self._rate_mark = step, time.monotonic()
        return figures

    def _check_health(self, figures: dict[str, float], steps: int) -> None:
        skipped = self.skipped_steps - self._skipped_at_last_log
        self._skipped_at_last_log += skipped
        if skipped == steps and (steps > 1 or self.skipped_steps >= min(5, self.progress.step)):
            raise MetasplitError(
                f"Training diverged: by step {self.progress.step} no gradient was finite any more. None of those "
                "reached the weights. Lower inner.lr, or else outer.lr."
            )
        if figures["gradient_norm"] == 0 and self.progress.step == 1 and not self._settings.outer.learn_head:
            raise MetasplitError(
                "Nothing would be learned: the head stays at zero, and no other weight gets a gradient. "
                "Set outer.learn_head=true, raise inner.steps, or let more of the model adapt."
            )
        if skipped:
            logger.warning(
                "Skipped %d of the last %d steps, whose gradient was not finite. Lower inner.lr.", skipped, steps
            )
        self._rose.append(figures["inner_rose"])
        if (
            len(self._rose) == self._rose.maxlen
            and not self._warned
            and (warning := rising_warning(statistics.fmean(self._rose)))
        ):
            logger.warning(warning)
            self._warned = True

    def _validate_if_due(self) -> bool:
        progress, step = self.progress, self.progress.step
        due = step == self._settings.steps or (step > 0 and step % self._settings.eval.every == 0)
        if not due or (progress.history and progress.history[-1]["step"] == step):
            return False
        began = time.monotonic()
        weights = self._weights()
        scores = evaluate_split(self._engine, weights, "val", self._stop_if_asked)
        logger.info("step %d: val %s", step, format_score(scores.summary))
        summary = scores.summary | {"step": step}
        progress.history.append(summary)
        if progress.is_best(summary):
            progress.best, progress.best_weights, progress.best_episodes = summary, weights, scores.episodes
            if self._board:
                self._folder.save(self._folder.best, self._checkpoint({"step": step, "weights": weights}))
        if self._board:
            self._board.scores("val", summary, step)
        self._save()
        self._rate_mark = self._rate_mark[0], self._rate_mark[1] + time.monotonic() - began
        return True

    def _stop_if_asked(self) -> None:
        if self._engine.processes.any(bool(self._signals.pending)):
            self._save()
            self._engine.processes.gather(None)  # no process leaves before the checkpoint is whole
            logger.info(
                "Saved step %d in %s. The same command continues from there.", self.progress.step, self._folder.path
            )
            self._signals.deliver()

    def _save(self) -> None:
        if self._board:
            self._board.flush()
            self.progress.seconds = self.seconds
            content = {"weights": self._weights(), "optimizer": self.state._asdict(), "progress": vars(self.progress)}
            self._folder.save(self._folder.last, self._checkpoint({"step": self.progress.step, **content}))

    def _weights(self) -> Weights:
        return self._engine.trainee.layout.unflatten(self.state.w0)

    def _checkpoint(self, content: dict[str, Any]) -> dict[str, Any]:
        return {
            "settings": asdict(self._settings),
            "precision": self._engine.hardware.precision,
            "data_fingerprint": self._engine.episodes.fingerprint,
            "fixed": self._engine.model.fixed_state(),
            **content,
        }

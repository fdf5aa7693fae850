"""One run, from settings to `results.json`. Under `torchrun` every process runs this in step, and rank 0 writes."""

import contextlib
import logging
import math
import statistics
import time
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from metasplit.config.automatic import within_most_epochs
from metasplit.config.limits import check_memory
from metasplit.config.settings import Settings
from metasplit.config.setup import Setup, hardware_of, set_up, without_unused_steps
from metasplit.data.episodes import EpisodeSource
from metasplit.data.open_episodes import open_episodes, with_absolute_paths
from metasplit.data.store import SPLITS
from metasplit.files import refuse_inside
from metasplit.models.problem import Learned
from metasplit.paths import user_path
from metasplit.progress_bars import progress_bar
from metasplit.runs.board import Board
from metasplit.runs.checkpoint import Checkpoint, Resumable
from metasplit.runs.folder import RunFolder
from metasplit.runs.progress import Progress, Validation
from metasplit.runs.results import describe_scoring, describe_training
from metasplit.runtime.processes import Processes
from metasplit.runtime.signals import DeferredSignals
from metasplit.scoring.checks import check_splits
from metasplit.scoring.evaluation import TRANSDUCTIVE, Scorer, Scores, format_score
from metasplit.scoring.new_classes import without
from metasplit.training.forecast import announce_duration
from metasplit.training.health import Monitor, closing_warnings
from metasplit.training.optimizer import OuterState, outer_rate
from metasplit.training.origin import Origin, find_twin, origin_of, starting_checkpoint
from metasplit.training.passes import backward_passes
from metasplit.training.pretraining import Pretrained, pretrain, pretrained_images
from metasplit.training.prior import check_prior, measure_prior
from metasplit.training.step import Figures, MetaStep

DIAGNOSED_TASKS = 40

logger = logging.getLogger(__name__)


def run_training(settings: Settings, episodes: EpisodeSource | None = None) -> Path:
    """Checks everything, finds the run's folder, and starts, resumes or skips it. Returns the folder."""
    for key, path in (("out", settings.out), ("init_from", settings.init_from)):
        user_path(key, path or ".")
    setup = set_up(settings := without_unused_steps(settings))
    check_memory(settings, setup.hardware.device, training=True)
    setup.problem(settings.train_shape[0])  # refuses a method that does not suit the model, before the data is read
    start = starting_checkpoint(setup)
    if episodes is None:
        settings = replace(settings, data=with_absolute_paths(settings.data))
        refuse_inside("out", settings.out, settings.data.root)
        setup, episodes = replace(setup, settings=settings), open_episodes(settings.data)
    check_splits(settings, episodes, SPLITS)
    if settings.most_epochs:
        setup = replace(setup, settings=(settings := within_most_epochs(settings, episodes)))
    pretrains, processes = pretrained_images(setup, episodes) > 0, Processes(setup.hardware.device)
    check_prior(setup, episodes)
    origin = origin_of(setup, episodes, start, pretrains)
    episodes = without(origin.left_out, settings, episodes)
    folder = RunFolder(Path(settings.out, origin.identity.folder_name()))

    with folder.claimed() if processes.is_rank_zero else contextlib.nullcontext():
        if processes.from_rank_zero(folder.is_finished):
            logger.info("This run is already done.")
            if (precision := folder.record()["precision"]) != setup.hardware.precision:
                logger.warning("It ran in %s, which the first release could choose for precision=auto.", precision)
            return folder.path
        start = processes.from_rank_zero(_furthest_start(setup, origin, folder) if processes.is_rank_zero else None)
        if isinstance(start, Resumable) and start.precision != setup.hardware.precision:
            setup = set_up(settings, hardware_of(settings, start.precision))
        try:
            pretrained = pretrain(setup, episodes, origin) if pretrains and not isinstance(start, Resumable) else None
            Trainer(setup, episodes, folder, replace(origin, start=start), pretrained).run()
        except Exception as error:
            with contextlib.suppress(OSError):
                folder.error.write_text(f"{type(error).__name__}: {error}\n", encoding="utf-8")
            raise
    return folder.path


def _furthest_start(setup: Setup, origin: Origin, folder: RunFolder) -> Checkpoint | None:
    if folder.last.is_file():
        return Resumable.load(folder.last)
    if twin := find_twin(origin.identity, folder, setup.hardware.precision):
        logger.info("Taking the weights of %s, which differs only in its test.", twin[0].path)
        return twin[1]
    return origin.start


class Trainer:
    def __init__(
        self, setup: Setup, episodes: EpisodeSource, folder: RunFolder, origin: Origin, pretrained: Pretrained | None
    ) -> None:
        self._setup, self._settings, self._episodes, self._folder = setup, setup.settings, episodes, folder
        self._origin, start = origin, origin.start
        warnings = episodes.leaks() + setup.plan.warnings() + origin.warnings
        self._warnings = list(dict.fromkeys(warnings))
        self._executor, self._processes = setup.executor(), Processes(setup.hardware.device)
        self._signals = DeferredSignals()
        if start:
            setup.model.load_fixed_state(start.fixed)
        self._step = MetaStep(setup, episodes, self._executor)
        self._score = {
            split: Scorer(setup, episodes, self._executor, split, also_transductive=split == "test")
            for split in ("val", "test")
        }
        if isinstance(start, Resumable):
            self._state = OuterState(**{key: value.to(setup.hardware.device) for key, value in start.optimizer.items()})
            self._progress = start.progress
        elif pretrained:
            self._state = self._step.initial_state(Learned(pretrained.weights, {}))
            self._progress = Progress(seconds=pretrained.seconds)
        else:
            self._state, self._progress = self._step.initial_state(start.learned if start else None), Progress()
        self._resumed_from = self._progress.step
        self._monitor = Monitor(self._progress.step, self._skipped_steps(), self._settings.outer.learn_head)
        self._started = time.monotonic() - self._progress.seconds
        self._last_log = self._progress.step, time.monotonic()

    def run(self) -> None:
        with self._setup.running(self._episodes, self._executor), contextlib.closing(self._begin()) as self._board:
            with self._signals:
                measure_prior(self._setup, self._episodes, self._step.unpack(self._state.w0).weights)
                announce_duration(self._setup, self._step, self._score, self._state.w0, self._progress.step)
                best = self._train()
                diagnostics = self._diagnose(best)
                test = self._score["test"](best.learned, self._stop_if_asked) if self._settings.eval.test else None
                images = self._images_seen()
            if self._processes.is_rank_zero:
                self._write_results(best, test, diagnostics, images)
        self._processes.wait_for_all()  # the others may now read the results

    def _begin(self) -> Board:
        settings, plan, hardware, folder = self._settings, self._setup.plan, self._setup.hardware, self._folder
        seen = f"all {plan.n1} examples" if plan.split == "whole" else f"a {plan.n1}/{plan.n2} split"
        logger.info(
            f"{plan.name} on {settings.data.name} with {seen}, {settings.steps} steps of {settings.meta_batch} tasks "
            f"({hardware.device}, {hardware.precision})"
        )
        if self._resumed_from:
            logger.info("Continuing from step %d.", self._resumed_from)
        for warning in self._warnings:
            logger.warning(warning)
        if not self._processes.is_rank_zero:
            return Board(None)
        folder.error.unlink(missing_ok=True)
        folder.describe(settings, self._origin.described() | {"warnings": self._warnings})
        if folder.last.is_file():
            return Board(folder.path, self._resumed_from)
        board = Board(folder.path)
        board.describe(self._origin.identity.entries, self._step.tasks([0]), settings.train_shape[0])
        for summary in self._progress.history:  # of the run that this one goes on from
            board.scores("val", summary, summary["step"])
        return board

    def _train(self) -> Validation:
        """Returns the best validation."""
        settings, progress = self._settings, self._progress
        if progress.history and not self._folder.last.is_file():
            self._save(best=True)  # what it inherits
        quiet = not (self._processes.is_rank_zero and progress.step < settings.steps)
        with progress_bar(desc="train", total=settings.steps, initial=progress.step, unit="step", quiet=quiet) as bar:
            self._validate_if_due()
            while progress.step < settings.steps:
                self._stop_if_asked()
                logged = (progress.step + 1) % settings.log_every == 0 or progress.step + 1 in (1, settings.steps)
                self._state, figures = self._step(self._state, progress.step, logged)
                progress.step += 1
                if logged:
                    bar.set_postfix(loss=self._log(figures)["loss"], refresh=False)
                bar.update()
                if not self._validate_if_due() and progress.step % settings.checkpoint_every == 0:
                    self._save()
        self._save(best=True)
        assert progress.best, "the last step is always validated"
        return progress.best

    def _log(self, tensors: Figures) -> dict[str, float]:
        """The only place, validation and checkpoints aside, where training waits for the device."""
        settings, step, (last_step, last_time) = self._settings, self._progress.step, self._last_log
        figures = {name: float(value) for name, value in tensors.items()}
        self._monitor.check(figures, step, self._skipped_steps())
        speed = (step - last_step) * settings.meta_batch / (time.monotonic() - last_time)
        rate = outer_rate(settings.outer, step - 1, settings.steps)
        self._board.training(figures | {"outer_rate": rate, "tasks_per_second": speed}, step)
        self._last_log = step, time.monotonic()
        return figures

    def _validate_if_due(self) -> bool:
        progress, step = self._progress, self._progress.step
        scheduled = step % self._settings.eval.every == 0  # at step 0 too, since episodes can make weights worse
        if progress.is_validated or not (scheduled or step == self._settings.steps):
            return False
        began, learned = time.monotonic(), self._step.unpack(self._state.w0)
        summary, episodes, _ = self._score["val"](learned, self._stop_if_asked)
        logger.info("step %d: val %s", step, format_score(summary))
        self._board.scores("val", summary, step)
        self._save(best=progress.record(Validation(summary | {"step": step}, episodes, learned), scheduled))
        self._last_log = self._last_log[0], self._last_log[1] + time.monotonic() - began
        return True

    def _diagnose(self, best: Validation) -> dict[str, float]:
        """The training figures of the weights that are scored, on the tasks that followed them."""
        steps = min(math.ceil(self._settings.steps / 4), math.ceil(DIAGNOSED_TASKS / self._settings.meta_batch))
        parameters, values = self._step.pack(best.learned), defaultdict(list)
        for step in range(best.step, best.step + steps):
            self._stop_if_asked()
            gradient, figures = self._step.gradient(parameters, step, diagnose=True)
            for name, value in (figures | {"gradient_norm": gradient.norm()}).items():
                if value.isfinite():
                    values[name].append(float(value))
        first, count = best.step * self._settings.meta_batch, min(DIAGNOSED_TASKS, self._settings.eval.val_episodes)
        features = self._step.feature_figures(parameters, range(first, first + count))
        values |= {name: [float(value)] for name, value in features.items() if value.isfinite()}
        return {name: statistics.fmean(finite) for name, finite in values.items()}

    def _images_seen(self) -> int:
        tasks = self._settings.steps * self._settings.meta_batch
        each = backward_passes(self._setup, self._state.w0, self._step.tasks([0])) if tasks else 0
        return pretrained_images(self._setup, self._episodes) + tasks * each

    def _write_results(self, best: Validation, test: Scores | None, diagnostics: dict[str, float], images: int) -> None:
        folder, setup, skipped = self._folder, self._setup, self._skipped_steps()
        self._progress.seconds = time.monotonic() - self._started
        warnings = self._warnings + closing_warnings(diagnostics, setup.plan.method.assumes_minimum, skipped)
        results = describe_scoring(setup, self._episodes, self._executor, "test")
        tests = {"test": test, "test" + TRANSDUCTIVE: test and test.transductive}
        results |= {"val": best.summary} | {name: one and one.summary for name, one in tests.items()}
        results |= {"warnings": warnings}
        results |= describe_training(setup, self._progress, best.step, self._resumed_from, skipped, diagnostics)
        folder.write(
            folder.episodes, {"val": best.episodes} | {name: one and one.episodes for name, one in tests.items()}
        )
        folder.write(folder.results, results | {"images_seen": images} | self._origin.described())
        for name, scores in tests.items():  # only now, or a run killed just before would log them twice
            if scores:
                self._board.scores(name, scores.summary, self._settings.steps)

    def _stop_if_asked(self) -> None:
        if self._processes.any(bool(self._signals.pending)):
            self._save()
            self._processes.wait_for_all()  # no process leaves before the checkpoint is whole
            logger.info(
                "Saved step %d in %s. The same command continues from there.", self._progress.step, self._folder.path
            )
            self._signals.deliver()

    def _save(self, best: bool = False) -> None:
        """`last.pt`, and before it `best.pt` if that is due."""
        if not self._processes.is_rank_zero:
            return
        progress = self._progress
        if best and progress.best:
            self._checkpoint(progress.best.step, progress.best.learned).save(self._folder.best)
        self._board.flush()
        progress.seconds = time.monotonic() - self._started
        latest = self._checkpoint(progress.step, self._step.unpack(self._state.w0))
        Resumable(**vars(latest), optimizer=self._state._asdict(), progress=progress).save(self._folder.last)

    def _checkpoint(self, step: int, learned: Learned) -> Checkpoint:
        precision, fixed = self._setup.hardware.precision, self._setup.model.fixed_state()
        return Checkpoint(
            self._settings, precision, self._episodes.fingerprint, step, learned, fixed, seen=self._origin.seen
        )

    def _skipped_steps(self) -> int:
        return self._progress.step - int(self._state.updates)

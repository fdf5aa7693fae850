"""One run, from settings to `results.json`."""

import contextlib
import logging
import math
import statistics
import time
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from metasplit.config.automatic import within_most_epochs
from metasplit.config.checks import check_memory, check_model_keys, check_splits, inner_rate_warnings
from metasplit.config.components import Components, algorithm_of, build_components, encoder_of, hardware_of
from metasplit.config.probe import unread_settings
from metasplit.config.settings import Settings
from metasplit.data.episodes import EpisodeSource
from metasplit.data.open_episodes import open_episodes, with_absolute_paths
from metasplit.data.store import SPLITS
from metasplit.errors import MetasplitError
from metasplit.files import refuse_inside
from metasplit.models.encoders import TimmEncoder
from metasplit.models.meta_model import Learned
from metasplit.paths import user_path
from metasplit.runs.board import Board
from metasplit.runs.checkpoint import Checkpoint, Resumable
from metasplit.runs.folder import RunFolder
from metasplit.runs.progress import Progress, Validation
from metasplit.runs.results import describe_scoring, describe_training
from metasplit.runtime.processes import Processes
from metasplit.scoring.evaluation import TRANSDUCTIVE, Scorer, Scores, format_score
from metasplit.scoring.frozen_features import FrozenFeatures
from metasplit.scoring.new_classes import without
from metasplit.training.forecast import announce_duration
from metasplit.training.health import Monitor, closing_warnings
from metasplit.training.init_from import require_same_encoder
from metasplit.training.loop import Cadence, Loop
from metasplit.training.passes import backward_passes
from metasplit.training.pretraining import Pretrained, pretrain, pretrained_images
from metasplit.training.provenance import Provenance, folder_of, furthest_start, provenance_of, starting_checkpoint
from metasplit.training.step import MetaStep

DIAGNOSED_TASKS = 40

logger = logging.getLogger(__name__)


def run_training(settings: Settings, episodes: EpisodeSource | None = None) -> Path:
    """Checks everything, finds the run's folder, and starts, resumes or skips it. Returns the folder."""
    components, episodes, start = _checked(settings, episodes)
    settings, hardware, processes = components.settings, components.hardware, Processes(components.hardware.device)
    pretrains = pretrained_images(settings.pretrain, components.model, episodes) > 0
    provenance = provenance_of(components, episodes, start, pretrains)
    episodes = without(provenance.left_out, settings, episodes)
    folder = folder_of(provenance.identity, settings.out)
    with folder.claimed() if processes.is_rank_zero else contextlib.nullcontext():
        if processes.from_rank_zero(folder.is_finished):
            logger.info("This run is already done.")
            for warning in folder.record()["warnings"]:
                logger.warning(warning)
            return folder.path
        start = furthest_start(provenance, folder, hardware.precision) if processes.is_rank_zero else None
        start = processes.from_rank_zero(start)
        if isinstance(start, Resumable) and start.precision != hardware.precision:
            rebuilt = build_components(settings, hardware_of(settings, start.precision))
            components = replace(rebuilt, algorithm=components.algorithm)
        try:
            is_due = pretrains and not isinstance(start, Resumable)
            pretrained = pretrain(components, episodes, provenance) if is_due else None
            if start:
                components.model.load_fixed_state(start.fixed)
            Trainer(components, episodes, folder, provenance).run(start, pretrained)
        except Exception as error:
            with contextlib.suppress(OSError):
                folder.error.write_text(f"{type(error).__name__}: {error}\n", encoding="utf-8")
            raise
    return folder.path


def _checked(settings: Settings, episodes: EpisodeSource | None) -> tuple[Components, EpisodeSource, Checkpoint | None]:
    """Completes the settings from the method and the data. After this they neither change nor are checked again."""
    for key, path in (("out", settings.out), ("init_from", settings.init_from)):
        user_path(key, path or ".")
    if "steps" in algorithm_of(settings).unused:  # so that one sweep can hold methods with episodes and without
        if settings.extend is not None:
            raise MetasplitError(
                f"method={settings.method.name} has no episodes to extend. Raise pretrain.epochs instead."
            )
        settings = replace(settings, steps=0)
    hardware = hardware_of(settings)
    check_memory(settings, hardware.device, training=True)
    start = starting_checkpoint(settings)
    if episodes is None:
        settings = replace(settings, data=with_absolute_paths(settings.data))
        refuse_inside("out", settings.out, settings.data.root)
    if encoder := encoder_of(settings, hardware.device):
        settings = _with_encoder(settings, encoder)
    if start:
        require_same_encoder(start, settings)
    episodes = episodes or open_episodes(settings.data, encoder)
    settings = replace(settings, data=replace(settings.data, shape=episodes.array_shape))
    check_splits(settings, episodes, SPLITS)
    check_model_keys(settings, episodes)
    if settings.most_epochs:
        settings = within_most_epochs(settings, episodes)
    components = build_components(settings, hardware)
    meta_model = components.meta_model(settings.train_shape[0])  # refuses a method that does not suit the model
    if meta_model.learns_nothing and settings.steps and settings.extend is None:
        logger.info("The backbone is frozen and the head is not learned, so the run only scores the model as it is.")
        components = replace(components, settings=replace(settings, steps=0))
    algorithm = replace(components.algorithm, unused=components.algorithm.unused | unread_settings(components))
    return replace(components, algorithm=algorithm), episodes, start


def _with_encoder(settings: Settings, encoder: TimmEncoder) -> Settings:
    """Each picture has one vector, so it is neither augmented nor rotated."""
    if settings.data.augment:
        logger.warning("An encoder sees each picture once, as it is, so data.augment is ignored.")
    return replace(settings, encoder=encoder.settings, data=replace(settings.data, augment=False, rotations=False))


class Trainer:
    """Gives the loop its meta-steps and validations, and then tests the best weights."""

    def __init__(
        self, components: Components, episodes: EpisodeSource, folder: RunFolder, provenance: Provenance
    ) -> None:
        self._components, self._episodes, self._folder, self._provenance = components, episodes, folder, provenance
        self._settings = settings = components.settings
        self._executor, self._processes = components.executor(), Processes(components.hardware.device)
        self._frozen = FrozenFeatures(components, episodes)
        meta_model = components.meta_model(settings.train_shape[0])
        self._meta_model, tasks = self._frozen.serve(meta_model, "train", in_advance=settings.steps > 0)
        self._step = MetaStep(
            self._meta_model, tasks, self._executor, settings.sampling, settings.outer, settings.steps
        )
        self._score = {split: self._scorer(split) for split in ("val", "test")}
        self._seconds = dict.fromkeys(self._score, 0.0)  # of this attempt
        algorithm, ways = components.algorithm, [settings.support_shape(split)[0] for split in self._score]
        of_loop = algorithm.warnings() + inner_rate_warnings(settings, algorithm, *ways)
        self._warnings = list(dict.fromkeys(episodes.leaks() + of_loop + provenance.warnings()))

    def run(self, start: Checkpoint | None, pretrained: Pretrained | None) -> None:
        settings = self._settings
        with self._components.running(self._episodes, self._executor):
            self._loop = loop = Loop(self._step, self._folder, self._resumable(start, pretrained), self._processes)
            self._step.note_start(loop.state.w0)
            self._resumed_from = loop.progress.step
            self._monitor = Monitor(loop.progress.step, loop.skipped_steps, settings.outer.learn_head)
            with contextlib.closing(self._begin()) as self._board:
                with loop.signals:
                    best = self._train()
                    diagnostics = self._diagnose(best)
                    test = self._scores("test", best.learned) if settings.eval.test else None
                    images = self._images_seen()
                if self._processes.is_rank_zero:
                    self._write_results(best, test, diagnostics, images)
        self._processes.wait_for_all()  # the others may now read the results

    def _scorer(self, split: str) -> Scorer:
        shape = self._settings.support_shape(split)
        meta_model, settings = self._components.meta_model(shape[0]), self._settings.eval
        served = self._frozen.serve(meta_model, split, in_advance=split == "val" or settings.test)
        return Scorer(*served, self._executor, split, shape, settings, split == "test")

    def _resumable(self, start: Checkpoint | None, pretrained: Pretrained | None) -> Resumable:
        """Where the loop begins, as a checkpoint of this run."""
        settings, model, episodes = self._settings, self._components.model, self._episodes
        if isinstance(start, Resumable):
            optimizer, progress, learned = start.optimizer, start.progress, start.learned
        else:
            inherited = start.learned if start else None
            state = self._step.initial_state(Learned(pretrained.weights, {}) if pretrained else inherited)
            optimizer, learned = state._asdict(), self._step.unpack(state.w0)
            progress = Progress(seconds=pretrained.seconds if pretrained else 0.0)
        model.complete_fixed_state(
            self._step.unpack(optimizer["w0"].to(self._processes.device)).weights,
            lambda index, count: episodes.draw_examples(settings.seed, [index], count, None).inputs,
        )
        described = settings, self._components.hardware.precision, episodes.fingerprint, progress.step, learned
        return Resumable(*described, model.fixed_state(), optimizer, progress, seen=self._provenance.seen)

    def _begin(self) -> Board:
        settings, algorithm, hardware = self._settings, self._components.algorithm, self._components.hardware
        n1, n2, folder = algorithm.n1, algorithm.n2, self._folder
        seen = f"all {n1} examples" if algorithm.split == "whole" else f"a {n1}/{n2} split"
        logger.info(
            f"{algorithm.name} on {settings.data.name} with {seen}, {settings.steps} steps of {settings.meta_batch} "
            f"tasks ({hardware.device}, {hardware.precision})"
        )
        if self._resumed_from:
            logger.info("Continuing from step %d.", self._resumed_from)
        for warning in self._warnings:
            logger.warning(warning)
        if not self._processes.is_rank_zero:
            return Board(None)
        folder.error.unlink(missing_ok=True)
        folder.describe(settings, self._provenance.described() | {"warnings": self._warnings})
        if folder.last.is_file():
            return Board(folder.path, self._resumed_from)
        board = Board(folder.path)
        first = self._episodes.draw("train", settings.seed, [0], settings.sampling.shape)
        pictures = None if settings.data.array_shape else first.inputs[0]
        board.describe(self._provenance.identity.entries, pictures, settings.train_shape[0])
        for summary in self._loop.progress.history:  # of the run that this one goes on from
            board.scores("val", summary, summary["step"])
        return board

    def _train(self) -> Validation:
        """Returns the best validation."""
        settings, loop = self._settings, self._loop
        announce_duration(self._step, self._score, loop.state, loop.progress.step, settings.eval, settings.meta_batch)
        if loop.progress.history and not self._folder.last.is_file():
            loop.save(best=True)  # what it inherits
        loop.run("train", Cadence(settings.log_every, settings.checkpoint_every), self._log, self._validate_if_due)
        assert loop.progress.best, "the last step is always validated"
        return loop.progress.best

    def _log(self, figures: dict[str, float], speed: float) -> None:
        step = self._loop.progress.step
        self._monitor.check(figures, step, self._loop.skipped_steps)
        rates = {"outer_rate": self._step.rate(step - 1), "tasks_per_second": speed * self._settings.meta_batch}
        self._board.training(figures | rates, step)

    def _validate_if_due(self) -> bool:
        loop, progress, step = self._loop, self._loop.progress, self._loop.progress.step
        scheduled = step % self._settings.eval.every == 0  # at step 0 too, since episodes can make weights worse
        if progress.is_validated or not (scheduled or step == self._step.steps):
            return False
        learned = self._step.unpack(loop.state.w0)
        summary, episodes, _ = self._scores("val", learned)
        logger.info("step %d: val %s", step, format_score(summary))
        self._board.scores("val", summary, step)
        loop.save(best=progress.record(Validation(summary | {"step": step}, episodes, learned), scheduled))
        return True

    def _scores(self, split: str, learned: Learned) -> Scores:
        began = time.monotonic()
        scores = self._score[split](learned, self._loop.stop_if_asked)
        self._seconds[split] += time.monotonic() - began
        return scores

    def _diagnose(self, best: Validation) -> dict[str, float]:
        """The training figures of the weights that are scored, on the tasks that followed them."""
        steps = min(math.ceil(self._settings.steps / 4), math.ceil(DIAGNOSED_TASKS / self._settings.meta_batch))
        parameters, values = self._step.pack(best.learned), defaultdict(list)
        for step in range(best.step, best.step + steps):
            self._loop.stop_if_asked()
            gradient, figures = self._step.gradient(parameters, step, diagnose=True)
            for name, value in (figures | {"gradient_norm": gradient.norm()}).items():
                if value.isfinite():
                    values[name].append(float(value))
        first, count = best.step * self._settings.meta_batch, min(DIAGNOSED_TASKS, self._settings.eval.val_episodes)
        features = self._step.feature_figures(parameters, range(first, first + count))
        values |= {name: [float(value)] for name, value in features.items() if value.isfinite()}
        return {name: statistics.fmean(finite) for name, finite in values.items()}

    def _images_seen(self) -> int:
        settings, tasks = self._settings, self._settings.steps * self._settings.meta_batch
        each = backward_passes(self._meta_model, self._loop.state.w0, self._step.tasks([0])) if tasks else 0
        return pretrained_images(settings.pretrain, self._components.model, self._episodes) + tasks * each

    def _write_results(self, best: Validation, test: Scores | None, diagnostics: dict[str, float], images: int) -> None:
        folder, components, progress, skipped = (
            self._folder,
            self._components,
            self._loop.progress,
            self._loop.skipped_steps,
        )
        progress.seconds = self._loop.seconds
        closing = closing_warnings(diagnostics, components.algorithm.assumes_minimum, skipped)
        for warning in closing:
            logger.warning(warning)
        results = describe_scoring(components, self._episodes, self._executor, "test")
        tests = {"test": test, "test" + TRANSDUCTIVE: test and test.transductive}
        results |= {"val": best.summary} | {name: one and one.summary for name, one in tests.items()}
        results |= {f"{split}_seconds": round(seconds, 1) for split, seconds in self._seconds.items()}
        results |= {"warnings": self._warnings + closing}
        results |= describe_training(components, progress, best.step, self._resumed_from, skipped, diagnostics)
        folder.write(
            folder.episodes, {"val": best.episodes} | {name: one and one.episodes for name, one in tests.items()}
        )
        folder.write(folder.results, results | {"images_seen": images} | self._provenance.described())
        for name, scores in tests.items():  # only now, or a run killed just before would log them twice
            if scores:
                self._board.scores(name, scores.summary, self._settings.steps)

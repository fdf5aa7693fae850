"""One run from settings to `results.json`: checks everything, finds its folder, and starts, resumes or skips it."""

import contextlib
import logging
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from metasplit.config.identity import folder_name, identity
from metasplit.config.settings import Settings
from metasplit.data.episodes import EpisodeSource
from metasplit.data.open_episodes import open_episodes
from metasplit.data.preparation import find_root
from metasplit.data.store import SPLITS
from metasplit.files import locked, refuse_inside
from metasplit.models.base import Model
from metasplit.runs.board import Board
from metasplit.runs.folder import RunFolder
from metasplit.runs.progress import Progress
from metasplit.runs.results import describe_scoring, describe_training
from metasplit.runtime.hardware import resolve_hardware
from metasplit.runtime.processes import Processes
from metasplit.scoring.checks import check_splits, check_weights_fit
from metasplit.training.engine import Engine, build_model
from metasplit.training.loop import Loop
from metasplit.training.method import resolve_method
from metasplit.training.optimizer import OuterState

logger = logging.getLogger(__name__)


def run_training(settings: Settings, episodes: EpisodeSource | None = None) -> Path:
    """Returns the folder of the finished run."""
    method, hardware = resolve_method(settings), resolve_hardware(settings)
    model = build_model(settings, hardware)
    start = _starting_checkpoint(settings, model)
    if episodes is None:
        settings = _with_absolute_paths(settings)
        refuse_inside("out", settings.out, settings.data.root)
        episodes = open_episodes(settings.data)
    check_splits(settings, episodes, SPLITS)
    described = identity(settings, method, episodes.fingerprint, start and start["weights"] | start["fixed"])
    folder = RunFolder(Path(settings.out, folder_name(described)))
    processes = Processes(hardware.device)

    with locked(folder.lock) if processes.writes else contextlib.nullcontext():
        if processes.any(processes.writes and folder.results.is_file()):
            logger.info("This run is already done.")
            return folder.path
        earlier = processes.gather(folder.load(folder.last) if processes.writes and folder.last.is_file() else None)[0]
        engine = Engine(settings, episodes, resolve_hardware(settings, earlier) if earlier else hardware)
        try:
            with engine.running():
                _train(engine, folder, described, earlier, start)
        except Exception as error:
            with contextlib.suppress(OSError):
                folder.error.write_text(f"{type(error).__name__}: {error}\n", encoding="utf-8")
            raise
    return folder.path


def _train(
    engine: Engine,
    folder: RunFolder,
    described: dict[str, Any],
    earlier: dict[str, Any] | None,
    start: dict[str, Any] | None,
) -> None:
    settings, writes = engine.settings, engine.processes.writes
    state, progress = _restore(engine, earlier, start)
    resumed_from = progress.step
    _announce(engine, resumed_from)
    board, warnings = None, _early_warnings(engine, start)
    for warning in warnings:
        logger.warning(warning)
    with contextlib.ExitStack() as stack:
        if writes:
            folder.error.unlink(missing_ok=True)
            folder.write_config(settings)
            folder.write(folder.description, {"identity": described, "settings": asdict(settings)})
            board = stack.enter_context(contextlib.closing(Board(folder.path, resumed_from if earlier else None)))
            if not earlier:
                board.describe(described, engine.training_episodes([0]), settings.train_shape[0])
        loop = Loop(engine, folder, board, state, progress)
        test = loop.run()
        if board:
            folder.write(folder.episodes, {"val": progress.best_episodes, "test": test and test.episodes})
            scores = {"val": progress.best, "test": test and test.summary}
            training = describe_training(engine, loop, resumed_from, warnings)
            folder.write(folder.results, describe_scoring(engine) | scores | training | {"identity": described})
            if test:  # only now, or a run killed just before would log it twice
                board.scores("test", test.summary, settings.steps)
    engine.processes.gather(None)  # the others may now read the results


def _restore(
    engine: Engine, earlier: dict[str, Any] | None, start: dict[str, Any] | None
) -> tuple[OuterState, Progress]:
    if checkpoint := earlier or start:
        engine.model.load_fixed_state(checkpoint["fixed"])
    if earlier:
        tensors = {name: value.to(engine.hardware.device) for name, value in earlier["optimizer"].items()}
        return OuterState(**tensors), Progress(**earlier["progress"])
    return OuterState.start(engine.trainee.vector(start["weights"])) if start else engine.initial_state(), Progress()


def _starting_checkpoint(settings: Settings, model: Model) -> dict[str, Any] | None:
    if settings.init_from is None:
        return None
    _, checkpoint = RunFolder(settings.init_from).load_best("init_from")
    check_weights_fit(model, checkpoint["weights"], f"init_from={settings.init_from}")
    return checkpoint


def _early_warnings(engine: Engine, start: dict[str, Any] | None) -> list[str]:
    warnings = engine.episodes.leaks() + engine.method.warnings()
    if start and start["data_fingerprint"] != engine.episodes.fingerprint:
        warnings.append("init_from was trained on other data or other splits, which may hold these test classes.")
    return warnings


def _with_absolute_paths(settings: Settings) -> Settings:
    """So that `evaluate` finds the data from any folder."""
    data = settings.data
    root = data.root if data.name in ("glyphs", "linear") else str(find_root(data))
    lists = data.lists and str(Path(data.lists).expanduser().resolve())
    return replace(
        settings, data=replace(data, root=root, lists=lists, cache=str(Path(data.cache).expanduser().resolve()))
    )


def _announce(engine: Engine, resumed_from: int) -> None:
    settings, method, hardware = engine.settings, engine.method, engine.hardware
    seen = f"all {method.n1} examples" if settings.method.split == "whole" else f"a {method.n1}/{method.n2} split"
    logger.info(
        "%s on %s with %s, %d steps of %d tasks (%s, %s)",
        *(settings.method.name, settings.data.name, seen, settings.steps, settings.meta_batch),
        *(hardware.device, hardware.precision),
    )
    if resumed_from:
        logger.info("Continuing from step %d.", resumed_from)

"""The content of `results.json`: the scores, and what makes them traceable."""

import functools
import importlib.metadata
import platform
from typing import Any

from metasplit.config.components import Components
from metasplit.config.identity import is_ignored
from metasplit.data.episodes import EpisodeSource
from metasplit.runs.progress import Progress
from metasplit.runtime.executor import Executor
from metasplit.runtime.processes import Processes

DIAGNOSTICS = (
    *("stationarity", "inner_rose", "solver_residual", "solver_fallback", "distance_from_first_order"),
    *("backbone_moved", "head_moved", "effective_rank", "feature_norm"),
)
KEPT_THE_START = "Validation kept the weights from before the first task, so meta-training adds nothing to the scores."


def describe_scoring(components: Components, episodes: EpisodeSource, executor: Executor, split: str) -> dict[str, Any]:
    """What `train` and `evaluate` both record."""
    settings, compute = components.settings, components.settings.compute
    way, shot = settings.support_shape(split)
    return {
        "method": settings.method.name,
        "data": settings.data.name,
        "way": way if settings.data.has_classes else None,
        "shot": None if settings.data.task_size else shot,
        "lam": None if is_ignored("lam", settings, components.algorithm) else settings.lam,
        "seed": settings.seed,
        "steps": settings.steps,
        "batch_norm": settings.eval.batch_norm if components.model.uses_batch_statistics else "inductive",
        "data_fingerprint": episodes.fingerprint,
        "data_details": episodes.describe(),
        **components.hardware.describe(),
        "tf32": compute.tf32,
        "deterministic": compute.deterministic or components.hardware.device.type == "cpu",
        "cuda_graphs": executor.graph_states(),
        "processes": Processes(components.hardware.device).count,
        "versions": versions(),
    }


def describe_training(
    components: Components,
    progress: Progress,
    best_step: int,
    resumed_from: int,
    skipped: int,
    diagnostics: dict[str, float],
) -> dict[str, Any]:
    return {
        "n1": components.algorithm.n1,
        "n2": components.algorithm.n2,
        "tasks": components.settings.steps * components.settings.meta_batch,
        "best_step": best_step,
        "resumed_from_step": resumed_from,
        "skipped_steps": skipped,
        "diagnostics": dict.fromkeys(DIAGNOSTICS) | diagnostics,
        "diagnostics_step": best_step,
        "seconds": round(progress.seconds, 1),
        "val_history": [
            {key: entry[key] for key in ("step", "accuracy", "ci95", "loss", "loss_ci95")} for entry in progress.history
        ],
    }


def kept_the_start(results: dict[str, Any]) -> bool:
    return results["steps"] > 0 and results["best_step"] == 0


@functools.cache
def versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for package in ("metasplit", "torch", "numpy", "pillow"):
        try:
            found[package] = importlib.metadata.version(package)
        except importlib.metadata.PackageNotFoundError:
            found[package] = "not installed"
    return found

"""The content of `results.json`: the scores, and what makes them traceable."""

import functools
import importlib.metadata
import platform
from typing import Any

from metasplit.runs.progress import rising_warning, stationarity_warning
from metasplit.training.engine import Engine
from metasplit.training.loop import Loop

DIAGNOSTICS = ("stationarity", "inner_rose", "solver_residual", "solver_fallback", "distance_from_first_order")


def describe_scoring(engine: Engine) -> dict[str, Any]:
    """What `train` and `evaluate` both record."""
    settings, compute = engine.settings, engine.settings.compute
    has_classes = settings.data.name != "linear"
    return {
        "method": settings.method.name,
        "data": settings.data.name,
        "way": settings.way if has_classes else None,
        "shot": settings.shot if has_classes else None,
        "lam": settings.lam,
        "seed": settings.seed,
        "steps": settings.steps,
        "batch_norm": settings.eval.batch_norm,
        "data_fingerprint": engine.episodes.fingerprint,
        "data_details": engine.episodes.describe(),
        **engine.hardware.describe(),
        "tf32": compute.tf32,
        "deterministic": compute.deterministic or engine.hardware.device.type == "cpu",
        "cuda_graphs": engine.executor.graph_states(),
        "processes": engine.processes.count,
        "versions": versions(),
    }


def describe_training(engine: Engine, loop: Loop, resumed_from: int, early_warnings: list[str]) -> dict[str, Any]:
    progress = loop.progress
    figures = progress.mean_figures()
    warnings = list(early_warnings)
    if rising := rising_warning(figures.get("inner_rose", 0)):
        warnings.append(rising)
    if engine.method.rule.assumes_minimum and (far := stationarity_warning(figures.get("stationarity", 0))):
        warnings.append(far)
    if loop.skipped_steps:
        warnings.append(
            f"{loop.skipped_steps} steps were skipped because their gradient was not finite. Lower inner.lr."
        )
    return {
        "n1": engine.method.n1,
        "n2": engine.method.n2,
        "tasks": engine.settings.steps * engine.settings.meta_batch,
        "best_step": progress.best["step"],
        "resumed_from_step": resumed_from,
        "skipped_steps": loop.skipped_steps,
        "diagnostics": dict.fromkeys(DIAGNOSTICS) | figures,
        "warnings": warnings,
        "seconds": round(loop.seconds, 1),
        "val_history": [
            {key: entry[key] for key in ("step", "accuracy", "ci95", "loss")} for entry in progress.history
        ],
    }


@functools.cache
def versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for package in ("metasplit", "torch", "numpy", "pillow"):
        try:
            found[package] = importlib.metadata.version(package)
        except importlib.metadata.PackageNotFoundError:
            found[package] = "not installed"
    return found

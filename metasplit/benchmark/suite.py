"""The benchmark: first that the contenders agree, then how fast each is, interleaved in one process."""

import logging
import re
import statistics
import tempfile
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from metasplit.benchmark import contenders
from metasplit.benchmark.contenders import OURS, Contender
from metasplit.benchmark.measuring import peak_mib, seconds
from metasplit.benchmark.workload import Workload
from metasplit.config.settings import Settings
from metasplit.config.setup import set_up
from metasplit.data.image_episodes import ImageEpisodes
from metasplit.data.store import SPLITS, SplitImages, Store, write_store
from metasplit.errors import MetasplitError
from metasplit.runs.results import versions
from metasplit.runtime.hardware import resolve_device
from metasplit.runtime.settings import ComputeSettings, Precision
from metasplit.schema import PositiveCount, Section, build

FORMAT_VERSION = 1
METHODS = {"train-train": {"split": "whole", "rule": "envelope"}, "train-val": {"split": "holdout", "rule": "implicit"}}
# Rounding flips some ReLUs and pooling windows, and each inner step enlarges the effect. So the whole algorithm is
# checked in float64 on small images, and the timed precision and size over two inner steps.
TOLERANCE = {"float64": 1e-8, "float32": 0.1, "bfloat16": 0.5}

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class BenchmarkSettings(Section):
    shapes: tuple[str, ...] = ("5w5s", "20w1s")
    size: PositiveCount = 84
    inner_steps: PositiveCount = 8
    cg_steps: PositiveCount = 3
    meta_batch: PositiveCount | None = None  # 4 on a CPU and 16 on a GPU
    repeats: PositiveCount = 5
    device: str = "auto"
    precision: Precision = "auto"
    compute: ComputeSettings = field(default_factory=ComputeSettings)
    output: str = "runs/benchmark.json"


def run_benchmark(options: BenchmarkSettings) -> dict[str, Any]:
    threads, rows = torch.get_num_threads(), []
    cases = {(shape, method): _settings(options, shape, method) for shape in options.shapes for method in METHODS}
    with tempfile.TemporaryDirectory() as folder:
        for (shape, method), settings in cases.items():
            small = replace(settings.data, size=min(options.size, 32))
            agreement = {
                "float64": _check(
                    replace(settings, precision="float64", meta_batch=2, data=small), Path(folder), threads
                ),
                "timed": _check(
                    replace(settings, meta_batch=1, inner=replace(settings.inner, steps=2)), Path(folder), threads
                ),
            }
            workload = _workload(settings, Path(folder))
            with workload.running():
                timed = {method: contenders.training_contenders(workload, threads)}
                if method == "train-train":  # every method's test episodes are the same work
                    timed["test episodes"] = contenders.test_contenders(workload, threads)
                for name, ways in timed.items():
                    logger.info("Timing %s at %s", name, shape)
                    rows += [
                        {"shape": shape, "workload": name, **row} for row in _race(ways, workload, options.repeats)
                    ]
                    rows[-len(ways)] |= {"cuda_graphs": workload.executor.graph_states()}
                    rows[-len(ways)] |= {"disagreement": agreement} if name == method else {}
    return {
        "format_version": FORMAT_VERSION,
        **workload.hardware.describe(),
        "threads": threads,
        "versions": versions(),
        "settings": asdict(replace(options, meta_batch=settings.meta_batch)),
        "rows": rows,
    }


def _settings(options: BenchmarkSettings, shape: str, method: str) -> Settings:
    match = re.fullmatch(r"(\d+)w(\d+)s", shape)
    if not match:
        raise MetasplitError(f"shapes has {shape!r}. Write a shape as 5w5s, for 5-way 5-shot.")
    values = {
        "method": {"name": method, **METHODS[method]},
        "data": {"name": "folder", "size": options.size, "channels": 3},
        "way": int(match[1]),
        "shot": int(match[2]),
        "meta_batch": options.meta_batch or (16 if resolve_device(options.device).type == "cuda" else 4),
        "inner": {"steps": options.inner_steps, "lr": 0.01},
        "cg": {"steps": options.cg_steps, "damping": 100},  # positive definite, since torchopt has no fallback
        "eval": {"inner_steps": options.inner_steps},
    }
    return build(Settings, values | {key: getattr(options, key) for key in ("device", "precision", "compute")})


def _workload(settings: Settings, folder: Path) -> Workload:
    """On a store of noise: the time does not depend on what the pictures show."""
    rng, shape = np.random.default_rng(0), (settings.data.size, settings.data.size, 3)
    classes = {str(index): settings.shot + 4 for index in range(2 * settings.way)}

    def images() -> Iterator[tuple[str, np.ndarray]]:
        return (("noise", rng.integers(0, 256, shape, np.uint8)) for _ in range(sum(classes.values())))

    write_store(folder / "store", (SplitImages(split, classes, images()) for split in SPLITS), shape, {"form": "noise"})
    return Workload(set_up(settings), ImageEpisodes(Store(folder / "store"), settings.data))


def _check(settings: Settings, folder: Path, threads: int) -> dict[str, float]:
    workload = _workload(settings, folder)
    with workload.running():
        torch.set_num_threads(threads)
        distances = contenders.disagreement(workload)
    for name, distance in distances.items():
        if not distance <= TOLERANCE[workload.hardware.precision]:
            raise MetasplitError(
                f"The {settings.method.name} meta-gradient of {name} is {distance:.2g} from ours in "
                f"{workload.hardware.precision}, so timing them would mean nothing. Please report this."
            )
    return distances


def _race(ways: dict[str, Contender], workload: Workload, repeats: int) -> Iterator[dict[str, Any]]:
    device, memory = workload.hardware.device, {}
    times: dict[str, list[float]] = {name: [] for name in ways}
    for name, way in ways.items():
        torch.set_num_threads(way.threads)
        memory[name] = peak_mib(way.run, device)
        for _ in range(3 if device.type == "cuda" else 0):  # cuDNN's search, and the check of the graph
            way.run()
    for _ in range(repeats):
        for name, way in ways.items():
            torch.set_num_threads(way.threads)
            times[name].append(seconds(way.run, device))
    for name in ways:
        ratios = [theirs / ours for theirs, ours in zip(times[name], times[OURS], strict=True)]
        yield {
            "contender": name,
            "tasks_per_second": workload.settings.meta_batch / statistics.median(times[name]),
            "time_ratio": {"median": statistics.median(ratios), "min": min(ratios), "max": max(ratios)},
            "peak_mib": memory[name],
            "seconds": times[name],
        }

"""The benchmark: first that the contenders agree, then how fast each is, interleaved in one process."""

import contextlib
import itertools
import logging
import re
import tempfile
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

import torch

from metasplit.benchmark import contenders, vectors
from metasplit.benchmark.contenders import OURS
from metasplit.benchmark.floor import peak_multiply_adds
from metasplit.benchmark.pretraining import pretraining_contenders, pretraining_passes
from metasplit.benchmark.race import race
from metasplit.benchmark.workload import Workload, noise
from metasplit.config.checks import check_memory
from metasplit.config.components import build_components, hardware_of
from metasplit.config.composition import compose
from metasplit.config.settings import Settings
from metasplit.errors import MetasplitError
from metasplit.runs.results import versions
from metasplit.runtime.hardware import resolve_device
from metasplit.runtime.settings import ComputeSettings, Precision
from metasplit.schema import Listed, PositiveCount, Section, build, merge

FORMAT_VERSION = 1
TRAIN_VAL = {"method": {"name": "train-val", "split": "holdout", "rule": "implicit"}}
METHODS: dict[str, dict[str, Any]] = {
    "train-train": {"method": {"name": "train-train", "split": "whole", "rule": "envelope"}},
    "train-val": TRAIN_VAL,
    "ridge": TRAIN_VAL | {"inner.optimizer": "ridge", "model.feature_length": 1, "lam": 0.03},
}
TIMED = {
    "default test episodes": (contenders.test_contenders, contenders.test_passes),
    "test episodes": (contenders.test_contenders, contenders.test_passes),
    "pre-training": (pretraining_contenders, pretraining_passes),
}
"""The workloads that are no meta-steps."""
GROUP = 32
# Rounding flips some ReLUs and pooling windows, and each inner step enlarges the effect. So the whole algorithm is
# checked in float64 on small images, and the timed precision and size over two inner steps.
TOLERANCE = {"float64": 1e-8, "float32": 0.1, "bfloat16": 0.5}

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class BenchmarkSettings(Section):
    parts: Listed[Literal["default", "plain-head", "vectors"]] = ("default", "plain-head", "vectors")
    shapes: Listed[str] = ("5w5s", "20w1s")
    size: PositiveCount = 84
    inner_steps: PositiveCount = 8
    cg_steps: PositiveCount = 3
    meta_batch: PositiveCount | None = None  # the default's own, and for the plain head 4 on a CPU and 16 on a GPU
    repeats: PositiveCount = 5
    device: str = "auto"
    precision: Precision = "auto"
    compute: ComputeSettings = field(default_factory=ComputeSettings)
    output: str = "runs/benchmark.json"


def run_benchmark(options: BenchmarkSettings) -> dict[str, Any]:
    if not options.parts or ("plain-head" in options.parts and not options.shapes):
        raise MetasplitError("There is nothing to time. Give at least one of parts, and of shapes.")
    described: dict[str, str] = {}
    threads, rows, peak = torch.get_num_threads(), [], 0.0
    for name, settings in list(_cases(options)):
        with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as running:
            ways, work = TIMED.get(name, (contenders.training_contenders, contenders.training_passes))
            agreement = {} if name in TIMED else {"disagreement": _agreement(settings, Path(folder), threads)}
            workloads = _workloads(settings, Path(folder, "timed"))
            workload, shape = workloads[OURS], f"{settings.train_shape[0]}w{settings.shot}s"
            for each in workloads.values():
                running.enter_context(each.running())
            described = described or workload.hardware.describe()
            peak = peak or peak_multiply_adds(workload, threads)
            logger.info("Timing %s at %s", name, shape)
            first, *others = race(ways(workloads, threads), workload, work(workload), peak, options.repeats)
            rows += [
                {"shape": shape, "workload": name, "meta_batch": settings.meta_batch, **row}
                for row in (first | agreement, *others)
            ]
    if "vectors" in options.parts:
        with tempfile.TemporaryDirectory() as folder:
            workload = vectors.workload_in(Path(folder), _given(options) | {"precision": "auto"})
            described = described or workload.hardware.describe()
            logger.info("Timing a projection of vectors")
            rows += vectors.race(workload, threads, options.repeats)
    return {
        "format_version": FORMAT_VERSION,
        **described,
        "threads": threads,
        "peak_multiply_adds_per_second": peak,
        "versions": versions(),
        "settings": asdict(options),
        "rows": rows,
    }


def _given(options: BenchmarkSettings) -> dict[str, Any]:
    given = {key: asdict(options)[key] for key in ("device", "precision", "compute", "meta_batch")}
    return {key: value for key, value in given.items() if value}


def _cases(options: BenchmarkSettings) -> Iterator[tuple[str, Settings]]:
    """First what users run, and then the kernels under a plain head and many inner steps."""
    if "default" in options.parts:
        given = _given(options) | {"data": "mini-imagenet", "data.size": options.size}
        for method in ("train-train", "train-val"):
            yield f"default {method}", _checked(compose(given | {"method": method}), options)
        yield "default test episodes", compose(given | {"train_way": 5})
    for shape in options.shapes * ("plain-head" in options.parts):
        for method in METHODS:
            yield method, _settings(options, shape, method)
            if method == "train-train":  # every method's test episodes are the same work
                yield "test episodes", _settings(options, shape, method)
            if method == "ridge" and shape == options.shapes[0]:  # it has no shape of its own
                yield "pre-training", _settings(options, shape, method)


def _settings(options: BenchmarkSettings, shape: str, method: str) -> Settings:
    match = re.fullmatch(r"(\d+)w(\d+)s", shape)
    if not match:
        raise MetasplitError(f"shapes has {shape!r}. Write a shape as 5w5s, for 5-way 5-shot.")
    tasks = options.meta_batch or (16 if resolve_device(options.device).type == "cuda" else 4)
    values = {
        "data": {"name": "folder", "size": options.size, "channels": 3},
        "way": int(match[1]),
        "shot": int(match[2]),
        "meta_batch": tasks,
        "pretrain": {"epochs": 1, "batch": min(tasks * GROUP, 2**16), "group": GROUP},
        "inner": {"steps": options.inner_steps, "lr": 0.01},
        "cg": {"steps": options.cg_steps, "damping": 100},  # positive definite, since torchopt has no fallback
        "eval": {"inner_steps": options.inner_steps, "batch_norm": "transductive"},
    }
    values |= {key: getattr(options, key) for key in ("device", "precision", "compute")}
    return _checked(build(Settings, merge(values, METHODS[method])), options)


def _checked(settings: Settings, options: BenchmarkSettings) -> Settings:
    check_memory(settings, resolve_device(options.device), training=True)
    return settings


def _workloads(settings: Settings, folder: Path) -> dict[str, Workload]:
    """The settings as they are and, on a GPU, each other choice of kernels and graphs."""
    episodes = noise(settings, folder)
    components = build_components(settings)
    workloads, used = {OURS: Workload(components, episodes)}, components.hardware.kernels
    if components.hardware.device.type == "cuda":
        for kernels, graphs in itertools.product(_gpu_kernels(settings), (True, False)):
            if (kernels, graphs) != (used, settings.compute.cuda_graph):
                compute = build(ComputeSettings, asdict(settings.compute) | {"kernels": kernels, "cuda_graph": graphs})
                other = build_components(
                    replace(settings, compute=compute), replace(components.hardware, kernels=kernels)
                )
                workloads[f"{kernels}, {'graphs' if graphs else 'no graphs'}"] = Workload(other, episodes)
    return workloads


def _gpu_kernels(settings: Settings) -> list[str]:
    """Triton's too wherever they are right: if `auto` found them slower, their profile shows why."""
    try:
        hardware_of(replace(settings, compute=replace(settings.compute, kernels="triton")))
    except MetasplitError:
        return ["portable"]
    return ["triton", "portable"]


def _agreement(settings: Settings, folder: Path, threads: int) -> dict[str, dict[str, float]]:
    small = replace(settings.data, size=min(settings.data.size, 32))
    compute = replace(settings.compute, kernels="portable") if _needs_portable(settings) else settings.compute
    exact = replace(settings, precision="float64", meta_batch=2, data=small, compute=compute)
    short = replace(settings, meta_batch=1, inner=replace(settings.inner, steps=2))
    return {"float64": _check(exact, folder / "exact", threads), "timed": _check(short, folder / "short", threads)}


def _needs_portable(settings: Settings) -> bool:
    """Triton's kernels have no float64."""
    return settings.compute.kernels == "triton" or resolve_device(settings.device).type == "cuda"


def _check(settings: Settings, folder: Path, threads: int) -> dict[str, float]:
    workload = Workload(build_components(settings), noise(settings, folder))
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

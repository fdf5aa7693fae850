"""Times the ways of doing one workload in turn, so that a busy moment of the machine slows them all."""

import functools
import statistics
from collections.abc import Iterator
from typing import Any

import torch

from metasplit.benchmark.contenders import OURS, Contender
from metasplit.benchmark.floor import Passes, multiply_adds
from metasplit.benchmark.measuring import peak_mib, profiled
from metasplit.benchmark.workload import Workload
from metasplit.runtime.graphs import COMPARISONS
from metasplit.runtime.trial import seconds

GPU_STEPS = 5  # of ours in one timing: the host draws a step's tasks while the GPU works on the last


def race(
    ways: dict[str, Contender], workload: Workload, work: list[Passes], peak: float, repeats: int
) -> Iterator[dict[str, Any]]:
    device = workload.hardware.device
    # Ours go last, so that cuDNN's search for algorithms is over before their graphs take memory.
    memory = {name: _warm_up(ways[name], device) for name in reversed(ways)}
    times: dict[str, list[float]] = {name: [] for name in ways}
    for _ in range(repeats):
        for name, way in ways.items():
            steps = GPU_STEPS if device.type == "cuda" and way.workload else 1
            times[name].append(seconds(functools.partial(_run, way, steps), device) / steps)
    for name, way in ways.items():
        row: dict[str, Any] = {"contender": name}
        row |= comparison(times[name], times[OURS], workload.settings.meta_batch)
        rate = row["tasks_per_second"]
        row |= {"share_of_peak": rate * multiply_adds(workload, work) / peak, "peak_mib": memory[name]}
        if way.workload:
            row["cuda_graphs"] = way.workload.executor.graph_states()
            is_counted = workload.settings.outer.learn_head  # behind a zero head, the C kernels skip some passes
            if way.workload.hardware.kernels == "native" and workload.hardware.precision != "bfloat16" and is_counted:
                row["executed_share_of_peak"] = rate * multiply_adds(workload, work, as_the_c_kernels=True) / peak
        if device.type == "cuda":
            kernels = profiled(way.run, device)
            row |= {"launches": sum(kernel.launches for kernel in kernels), "profile": [k._asdict() for k in kernels]}
        yield row


def comparison(own: list[float], ours: list[float], tasks: int) -> dict[str, Any]:
    """From the seconds of each round."""
    ratios = [one / other for one, other in zip(own, ours, strict=True)]
    return {
        "tasks_per_second": tasks / statistics.median(own),
        "time_ratio": {"median": statistics.median(ratios), "min": min(ratios), "max": max(ratios)},
        "seconds": own,
    }


def _warm_up(way: Contender, device: torch.device) -> float | None:
    """Returns the peak memory. A graph takes all of its memory in the first call, and an eager call each time."""
    graphed = way.workload and way.workload.settings.compute.cuda_graph
    if device.type == "cuda" and not graphed:
        _run(way, 1)
    memory = peak_mib(functools.partial(_run, way, 1), device)
    _run(way, COMPARISONS if device.type == "cuda" and graphed else 0)
    return memory


def _run(way: Contender, steps: int) -> None:
    torch.set_num_threads(way.threads)
    for _ in range(steps):
        way.run()

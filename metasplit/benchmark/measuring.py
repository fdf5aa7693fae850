"""Peak memory and GPU kernels of one call."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch

from metasplit.runtime.allocator import give_back_freed_memory


class GpuKernel(NamedTuple):
    name: str
    launches: int
    microseconds: float


def profiled(function: Callable[[], object], device: torch.device) -> list[GpuKernel]:
    """What the call ran on a GPU, copies included, with the slowest first. A graph counts as the kernels in it."""
    torch.cuda.synchronize(device)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA], acc_events=True) as profile:
        function()
        torch.cuda.synchronize(device)
    events = [event for event in profile.key_averages() if event.device_type == torch.autograd.DeviceType.CUDA]
    kernels = [GpuKernel(event.key, event.count, event.device_time_total) for event in events]
    return sorted(kernels, key=lambda kernel: -kernel.microseconds)


def peak_mib(function: Callable[[], object], device: torch.device) -> float | None:
    """What the call needs beyond what was in use before it. On the CPU, only Linux tells."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        function()
        return (torch.cuda.max_memory_allocated(device) - before) / 2**20
    try:
        give_back_freed_memory()
        Path("/proc/self/clear_refs").write_text("5")  # restarts the high-water mark
    except OSError:
        function()
        return None
    before = _high_water_kib()
    function()
    return (_high_water_kib() - before) / 1024


def _high_water_kib() -> int:
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])

"""What `device`, `precision` and `compute.kernels` resolve to on this machine."""

import contextlib
import ctypes
import logging
import os
import platform
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from metasplit.errors import MetasplitError
from metasplit.models.kernels.native import NativeKernels, native_supports
from metasplit.runtime.settings import ComputeSettings

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    precision: str
    kernels: str

    @property
    def activation_dtype(self) -> torch.dtype:
        return getattr(torch, self.precision)

    @property
    def weight_dtype(self) -> torch.dtype:
        return torch.promote_types(self.activation_dtype, torch.float32)

    def describe(self) -> dict[str, str]:
        name = torch.cuda.get_device_name(self.device) if self.device.type == "cuda" else cpu_name()
        return {"device": str(self.device), "hardware": name, "precision": self.precision, "kernels": self.kernels}


class Conv4Shape(NamedTuple):
    filters: int
    channels: int
    size: int


def resolve_hardware(device_name: str, precision: str, compute: ComputeSettings, conv4: Conv4Shape | None) -> Hardware:
    """`conv4` is None for any other model, which has neither our kernels nor bfloat16."""
    device = resolve_device(device_name)
    # A run's hash holds "auto" itself, so its meaning must not depend on the machine or on compute.*.
    precision = "float32" if precision == "auto" else precision
    if precision == "bfloat16" and conv4 is None:
        raise MetasplitError("precision=bfloat16 is for model=conv4 only. Set precision=float32.")
    native = _native_works(compute, conv4 if device.type == "cpu" else None, getattr(torch, precision))
    return Hardware(device, precision, "native" if native else "portable")


def resolve_device(name: str) -> torch.device:
    count = torch.cuda.device_count() if name != "cpu" and torch.cuda.is_available() else 0
    if name == "cpu" or (name == "auto" and not count):
        return torch.device("cpu")
    index = int(name.partition(":")[2] or os.environ.get("LOCAL_RANK", "0"))
    if index >= count:
        raise MetasplitError(
            f"device={name} needs GPU {index}, but PyTorch sees {count} GPUs. Set device=cpu, or ask for fewer."
        )
    return torch.device("cuda", index)


def _native_works(compute: ComputeSettings, conv4: Conv4Shape | None, dtype: torch.dtype) -> bool:
    wanted = compute.kernels
    supported = conv4 and native_supports(conv4.filters, conv4.size, dtype) and compute.chunk in (None, 1)
    if wanted == "native" and not supported:
        raise MetasplitError(
            "compute.kernels=native needs Conv-4 on the CPU in float32 or float64, compute.chunk=1, images of at most "
            "256 pixels a side, and 16, 32, … 128 filters. Set compute.kernels=auto."
        )
    if wanted == "portable" or not (conv4 and supported):
        return False
    try:
        NativeKernels(conv4.filters, conv4.channels, dtype)
    except MetasplitError as error:
        if wanted == "native":
            raise
        logger.warning("%s Going on with PyTorch's slower kernels.", error)
        return False
    return True


def cpu_name() -> str:
    match = re.search(r"model name\s*: (.*)", _cpu_info())
    return match[1] if match else platform.machine()


def _cpu_info() -> str:
    return Path("/proc/cpuinfo").read_text() if platform.system() == "Linux" else ""


@contextlib.contextmanager
def numerics(compute: ComputeSettings, device: torch.device) -> Iterator[None]:
    """Sets PyTorch's global switches for a run, and puts them back afterwards."""
    threads, matmul = torch.get_num_threads(), torch.get_float32_matmul_precision()
    deterministic = torch.are_deterministic_algorithms_enabled()
    # One thread a task is fastest, and makes every sum independent of the number of cores.
    torch.set_num_threads(1)
    torch.set_float32_matmul_precision("highest")  # the first block's statistics are matrix products
    try:
        if device.type == "cuda":
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            torch.use_deterministic_algorithms(compute.deterministic)
            flags = {
                "benchmark": not compute.deterministic,
                "deterministic": compute.deterministic,
                "allow_tf32": compute.tf32,
            }
            with torch.cuda.device(device), torch.backends.cudnn.flags(enabled=True, **flags), plain_attention():
                yield
        else:
            _keep_freed_memory()
            with plain_attention():
                yield
    finally:
        torch.set_num_threads(threads)
        torch.set_float32_matmul_precision(matmul)
        if device.type == "cuda":
            torch.use_deterministic_algorithms(deterministic)


@contextlib.contextmanager
def plain_attention() -> Iterator[None]:
    """The fused attention kernels have no second derivative and no rule for `vmap`."""
    fused = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with sdpa_kernel(SDPBackend.MATH):
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(fused)


def _keep_freed_memory() -> None:
    """glibc otherwise hands each feature map back to the system, and the next one pays a fault for every page."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, top_pad, mmap_threshold = -1, -2, -3
        for option, value in ((trim_threshold, 1 << 30), (top_pad, 64 << 20), (mmap_threshold, 32 << 20)):
            ctypes.CDLL(None).mallopt(option, value)

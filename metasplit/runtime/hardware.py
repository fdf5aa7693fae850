"""What `device`, `precision` and `compute.kernels` resolve to on this machine."""

import contextlib
import ctypes
import logging
import os
import platform
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from metasplit.config.settings import Settings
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


def resolve_hardware(settings: Settings, earlier: Mapping[str, str] | None = None) -> Hardware:
    """`earlier` is what the run resolved to when it began; its precision stays."""
    device = resolve_device(settings.device)
    is_conv4 = settings.model.name == "conv4"
    precision: str = earlier["precision"] if earlier and settings.precision == "auto" else settings.precision
    if precision == "bfloat16" and not is_conv4:
        raise MetasplitError("precision=bfloat16 is for model=conv4 only. Set precision=float32.")
    dtype = getattr(torch, "float32" if precision == "auto" else precision)
    native = _native_works(settings, is_conv4 and device.type == "cpu", dtype)
    if precision == "auto":
        precision = (
            "bfloat16" if is_conv4 and device.type == "cpu" and not native and _bfloat16_pays(settings) else "float32"
        )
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


def _native_works(settings: Settings, applies: bool, dtype: torch.dtype) -> bool:
    wanted, filters = settings.compute.kernels, settings.model.filters
    supported = applies and native_supports(filters, settings.data.size, dtype) and settings.compute.chunk in (None, 1)
    if wanted == "native" and not supported:
        raise MetasplitError(
            "compute.kernels=native needs Conv-4 on the CPU in float32 or float64, compute.chunk=1, images of at most "
            "256 pixels a side, and 16, 32, … 128 filters. Set compute.kernels=auto."
        )
    if wanted == "portable" or not supported:
        return False
    try:
        NativeKernels(filters, settings.data.channels, dtype)
    except MetasplitError as error:
        if wanted == "native":
            raise
        logger.warning("%s Going on with PyTorch's slower kernels.", error)
        return False
    return True


def _bfloat16_pays(settings: Settings) -> bool:
    """Without these instructions bfloat16 is emulated, and several times slower. Small images gain nothing."""
    return settings.data.size >= 64 and bool(re.search(r"\b(avx512_bf16|amx_bf16)\b", _cpu_info()))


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
            with torch.cuda.device(device), torch.backends.cudnn.flags(enabled=True, **flags), _plain_attention():
                yield
        else:
            _keep_freed_memory()
            with _plain_attention():
                yield
    finally:
        torch.set_num_threads(threads)
        torch.set_float32_matmul_precision(matmul)
        if device.type == "cuda":
            torch.use_deterministic_algorithms(deterministic)


@contextlib.contextmanager
def _plain_attention() -> Iterator[None]:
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

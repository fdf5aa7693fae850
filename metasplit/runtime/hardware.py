"""What `device`, `precision` and `compute.kernels` resolve to on this machine."""

import os
import platform
import re
from dataclasses import dataclass
from pathlib import Path

import torch

from metasplit.errors import MetasplitError
from metasplit.models.conv4 import Conv4Shape
from metasplit.runtime.kernel_choice import choose_kernels
from metasplit.runtime.numerics import allow_deterministic_cublas
from metasplit.runtime.settings import ComputeSettings


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    precision: str
    kernels: str
    kernels_reason: str = ""

    @property
    def activation_dtype(self) -> torch.dtype:
        return getattr(torch, self.precision)

    @property
    def weight_dtype(self) -> torch.dtype:
        return torch.promote_types(self.activation_dtype, torch.float32)

    def describe(self) -> dict[str, str]:
        name = torch.cuda.get_device_name(self.device) if self.device.type == "cuda" else cpu_name()
        kernels = {"kernels": self.kernels, "kernels_reason": self.kernels_reason}
        return {"device": str(self.device), "hardware": name, "precision": self.precision} | kernels


def resolve_hardware(device_name: str, precision: str, compute: ComputeSettings, conv4: Conv4Shape | None) -> Hardware:
    """`conv4` is None for any other model, which does not use our kernels."""
    device = resolve_device(device_name)
    # A run's hash holds "auto" itself, so its meaning must not depend on the machine or on compute.*.
    precision = "float32" if precision == "auto" else precision
    if device.type == "cuda":
        allow_deterministic_cublas()
    return Hardware(device, precision, *choose_kernels(compute, conv4, device, getattr(torch, precision)))


def usable_gpus() -> int:
    """`device_count` alone asks the driver's manager, which also counts GPUs that this torch cannot use."""
    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def resolve_device(name: str) -> torch.device:
    count = 0 if name == "cpu" else usable_gpus()
    if name == "cpu" or (name == "auto" and not count):
        return torch.device("cpu")
    index = int(name.partition(":")[2] or os.environ.get("LOCAL_RANK", "0"))
    if index >= count:
        raise MetasplitError(
            f"device={name} needs GPU {index}, but PyTorch sees {count} GPUs. Set device=cpu, or ask for fewer."
        )
    _require_code_for(index)
    return torch.device("cuda", index)


def _require_code_for(index: int) -> None:
    """A binary serves the later cards of its major version, and PTX serves all later ones."""
    built = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    if not built:  # as with ROCm
        return
    card = torch.cuda.get_device_capability(index)
    if not any(
        (int(major), int(minor)) <= card and (kind == "compute" or int(major) == card[0])
        for kind, major, minor in built
    ):
        known = ", ".join(dict.fromkeys(f"{major}.{minor}" for _, major, minor in built))
        raise MetasplitError(
            f"GPU {index} ({torch.cuda.get_device_name(index)}) has compute capability {card[0]}.{card[1]}, and torch "
            f"{torch.__version__} has code only for {known}. Install a build of PyTorch for this card (for an older "
            "one, that with an older CUDA), or set device=cpu."
        )


def cpu_name() -> str:
    match = re.search(r"model name\s*: (.*)", _cpu_info())
    return match[1] if match else platform.machine()


def _cpu_info() -> str:
    return Path("/proc/cpuinfo").read_text() if platform.system() == "Linux" else ""

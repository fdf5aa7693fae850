"""What can be known of the kernels without a GPU: their launches, the bytes that they move, and their registers."""

import re
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import triton
from torch import Tensor
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature

from metasplit.models.kernels.triton.launch import launcher


class Launch(NamedTuple):
    kernel: Any
    grid: tuple[int, ...]
    arguments: tuple[Any, ...]
    options: dict[str, Any]

    @property
    def bytes(self) -> int:
        """Each tensor argument counts once and whole. What a kernel reads again comes from the cache."""
        return sum(argument.nbytes for argument in self.arguments if isinstance(argument, Tensor))


class Resources(NamedTuple):
    registers: int
    shared_bytes: int
    spilled_bytes: int


def launches_of(work: Callable[[], object]) -> list[Launch]:
    """Calls `work` and runs none of its kernels, so its results are whatever the memory held."""
    launches: list[Launch] = []
    token = launcher.set(lambda *launch: launches.append(Launch(*launch)))
    try:
        work()
    finally:
        launcher.reset(token)
    return launches


def compile_for(launch: Launch, capability: int) -> Any:
    """Specialised on the arguments' types and alignment, as a real launch is."""
    kernel, target = launch.kernel, GPUTarget("cuda", capability, 32)
    backend = make_backend(target)
    bound = create_function_from_signature(kernel.signature, kernel.params, backend)(
        *launch.arguments, **launch.options
    )
    options, *source = kernel._pack_args(backend, launch.options, *bound)
    return triton.compile(ASTSource(kernel, *source), target=target, options=vars(options))


def resources(compiled: Any) -> Resources:
    with tempfile.TemporaryDirectory() as folder:
        binary = Path(folder, "kernel.cubin")
        binary.write_bytes(compiled.asm["cubin"])
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", binary], text=True)
    used = {name: int(value) for name, value in re.findall(r"(\w+):(\d+)", usage)}
    return Resources(used["REG"], compiled.metadata.shared, used["STACK"] + used["LOCAL"])

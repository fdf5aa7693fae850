"""PyTorch's global switches, set for a run and put back afterwards."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.backends import cuda, cudnn, mkldnn

from metasplit.errors import MetasplitError
from metasplit.models.bridge.switches import PLAIN_ATTENTION
from metasplit.runtime.allocator import keep_freed_memory
from metasplit.runtime.settings import ComputeSettings

CUBLAS_KEY, CUBLAS_VALUE = "CUBLAS_WORKSPACE_CONFIG", ":4096:8"


@contextlib.contextmanager
def numerics(compute: ComputeSettings, device: torch.device) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(1)  # one thread a task is fastest, and makes every sum independent of the number of cores
        stack.enter_context(float32_products(compute.tf32))
        stack.enter_context(PLAIN_ATTENTION)
        if device.type == "cuda":
            stack.enter_context(torch.cuda.device(device))
            stack.enter_context(gpu_algorithms(compute.deterministic, device))
        else:
            keep_freed_memory()
        yield


@contextlib.contextmanager
def float32_products(tf32_convolutions: bool) -> Iterator[None]:
    """Matrix products keep every bit, since the first block's statistics are among them."""
    with contextlib.ExitStack() as stack:
        if hasattr(cudnn, "conv"):
            # From torch 2.9. Once a program has used these settings, even reading the older ones raises.
            backends: tuple[Any, ...] = cudnn, cuda, mkldnn
            exact = backends[1].matmul, backends[2].matmul, backends[2].conv
            stack.enter_context(_cudnn_tf32(tf32_convolutions))
            for operation in exact:
                if operation.fp32_precision != "none":
                    stack.enter_context(_set(operation, "fp32_precision", "ieee"))
        else:
            stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            torch.set_float32_matmul_precision("highest")
            stack.enter_context(_set(cudnn, "allow_tf32", tf32_convolutions))
        yield


@contextlib.contextmanager
def _cudnn_tf32(allowed: bool) -> Iterator[None]:
    """In the older setting and in both newer ones. `cudnn.flags`, which a module may call, raises if they disagree."""
    backend: Any = cudnn
    operations = backend.conv, backend.rnn
    before = [operation.fp32_precision for operation in operations]
    try:
        older = backend.allow_tf32
    except RuntimeError:  # they disagree already, so the program uses the newer ones
        older = True

    def put(flag: bool, precisions: Sequence[str]) -> None:
        backend.allow_tf32 = flag  # which also sets the other two
        for operation, precision in zip(operations, precisions, strict=True):
            operation.fp32_precision = precision

    put(allowed, ["tf32" if allowed else "ieee"] * 2)
    try:
        yield
    finally:
        put(older, before)


def allow_deterministic_cublas() -> None:
    """Older torch reads this once, at the process's first product on a GPU. So call it before any."""
    os.environ.setdefault(CUBLAS_KEY, CUBLAS_VALUE)


@contextlib.contextmanager
def gpu_algorithms(deterministic: bool, device: torch.device) -> Iterator[None]:
    before, warned = torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()
    torch.use_deterministic_algorithms(deterministic)
    try:
        if deterministic:
            _check_cublas(device)
        with (
            _set(cudnn, "enabled", True),
            _set(cudnn, "benchmark", not deterministic),
            _set(cudnn, "deterministic", deterministic),
            # Filling each new tensor with NaN would double the memory traffic, and no kernel here reads one unwritten.
            _set(torch.utils.deterministic, "fill_uninitialized_memory", False),
        ):
            yield
    finally:
        torch.use_deterministic_algorithms(before, warn_only=warned)


def _check_cublas(device: torch.device) -> None:
    try:
        torch.ones(2, 2, device=device).mm(torch.ones(2, 2, device=device))
    except RuntimeError as error:
        if CUBLAS_KEY not in str(error):
            raise
        raise MetasplitError(
            f"compute.deterministic needs {CUBLAS_KEY}={CUBLAS_VALUE} from before this process first used the GPU. "
            "Set it in the environment, and start Python again."
        ) from error


@contextlib.contextmanager
def _set(owner: Any, name: str, value: Any) -> Iterator[None]:
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)

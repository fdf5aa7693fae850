"""What `compute.kernels` resolves to. `auto` takes a fast set only where it works, and otherwise says why not."""

import functools
import importlib.util
import logging
import math
from dataclasses import replace
from typing import NamedTuple

import torch

from metasplit.device_errors import is_out_of_memory
from metasplit.errors import MetasplitError
from metasplit.models.conv4 import Conv4Shape, conv4_kernels
from metasplit.models.kernels.compiler import tiled_library
from metasplit.models.kernels.native import native_supports
from metasplit.models.kernels.portable import PortableKernels
from metasplit.models.kernels.protocol import Kernels
from metasplit.runtime.numerics import numerics
from metasplit.runtime.settings import ComputeSettings
from metasplit.runtime.trial import Trial

CHECKED, TIMED = (6, 3), (4, 15)  # tasks and images
MOST_TIMINGS = 5
# Triton compiles other programs for each size of head, and for images that are not bytes, as `adapt` gives them.
OTHER_FORMS = ((32, False), (64, False), (128, True))  # the way, and whether the pixels are floats

logger = logging.getLogger(__name__)


class Choice(NamedTuple):
    kernels: str
    reason: str


class Unsuited(Exception):
    """The kernels are not made for this run."""


class Failed(Exception):
    """They are made for it, but do not work here."""


def choose_kernels(
    compute: ComputeSettings, conv4: Conv4Shape | None, device: torch.device, dtype: torch.dtype
) -> Choice:
    wanted = compute.kernels
    if wanted == "portable":
        return Choice(wanted, "compute.kernels asks for them.")
    name = wanted if wanted != "auto" else "triton" if device.type == "cuda" else "native"
    try:
        return Choice(name, (_try_triton if name == "triton" else _try_native)(compute, conv4, device, dtype))
    except (Unsuited, Failed) as error:
        reason = f"The {name} kernels {error}."
        if wanted != "auto":
            raise MetasplitError(f"{reason} Set compute.kernels=auto.") from error
        if isinstance(error, Failed):
            logger.warning("%s Going on with the portable ones.", reason)
        elif conv4 and name == "triton":
            logger.info("%s Going on with the portable ones.", reason)
        return Choice("portable", reason)


def _try_native(compute: ComputeSettings, conv4: Conv4Shape | None, device: torch.device, dtype: torch.dtype) -> str:
    if not (conv4 and device.type == "cpu" and native_supports(conv4.filters, conv4.size, dtype)):
        raise Unsuited("need Conv-4 on the CPU, images of at most 256 pixels a side, and 16, 32, … 128 filters")
    try:
        conv4_kernels("native", conv4.filters, conv4.channels, dtype)
    except MetasplitError as error:
        raise Failed(f"are missing. {str(error).removesuffix('.')}") from error
    if dtype != torch.bfloat16:
        return "They suit this run, and compiled."
    if tiled_library(conv4.filters, conv4.channels):
        return "They suit this run, and multiply in bfloat16 with AMX."
    return "They suit this run, but multiply in float32: bfloat16 needs AMX and a multiple of 32 filters."


def _try_triton(compute: ComputeSettings, conv4: Conv4Shape | None, device: torch.device, dtype: torch.dtype) -> str:
    if not conv4 or conv4.filters not in (32, 64) or dtype != torch.float32 or conv4.size < 16:
        raise Unsuited("need Conv-4 with 32 or 64 filters, in float32, on images of 16 pixels a side or more")
    if not importlib.util.find_spec("triton"):
        raise Unsuited("need the package triton, which comes with PyTorch's CUDA build for Linux")
    if device.type == "cuda" and (torch.version.hip or torch.cuda.get_device_capability(device) < (8, 0)):
        raise Unsuited("need an NVIDIA GPU of compute capability 8.0 or more")
    interpreted = _is_interpreted()
    if device.type == "cpu":
        if not interpreted:
            raise Unsuited("need a GPU or, on the CPU, TRITON_INTERPRET=1 in the environment")
        return "compute.kernels asks for them, in Triton's interpreter."
    if interpreted:
        raise Unsuited("would run on the CPU, since TRITON_INTERPRET is set")
    return _verdict_once(replace(compute, chunk=None, workers=None), conv4, device)


def _is_interpreted() -> bool:
    try:
        from metasplit.models.kernels.triton.tiles import INTERPRETED
    except (ImportError, AttributeError) as error:
        raise Failed(f"need Triton 3.6 or later, and do not import with this one ({error})") from error
    return bool(INTERPRETED)


def verdict(compute: ComputeSettings, conv4: Conv4Shape, device: torch.device) -> str:
    """Why the Triton kernels may be used. They must agree and, unless they were asked for by name, be faster."""
    logger.info("Checking the Triton kernels. The first time at an image size, they take some seconds to compile.")
    try:
        kernels = conv4_kernels("triton", conv4.filters, conv4.channels, torch.float32)
        with numerics(replace(compute, tf32=False), device):
            difference = Trial(conv4, device, *CHECKED).disagreement(kernels)
            for form in OTHER_FORMS:
                trial = Trial(conv4, device, *CHECKED, *form)
                difference = difference or trial.disagreement(kernels, gradient_only=True)
        if not difference and compute.kernels == "auto":
            with numerics(compute, device):
                speed = _speed(Trial(conv4, device, *TIMED), kernels, compute.cuda_graph and device.type == "cuda")
    except MetasplitError:
        raise
    except Exception as error:  # Triton's compiler, its launcher and the driver each have errors of their own
        cause = (str(error).strip().splitlines() or [""])[-1]
        raise Failed(f"failed their check ({type(error).__name__}: {cause})") from error
    if difference:
        raise Failed(f"are wrong on this device: {difference}. Please report this")
    if compute.kernels != "auto":
        return "compute.kernels asks for them, and they agree with the portable kernels."
    if speed <= 1:
        raise Failed(f"have only {speed:.2f} of the portable kernels' speed on this device")
    return f"They agree with the portable kernels, and a gradient was {speed:.1f} times as fast."


def _speed(trial: Trial, kernels: Kernels, graphed: bool) -> float:
    """Other jobs on the card can only slow a timing. So a loss is timed again, and each side's best time counts."""
    own = portable = math.inf
    for _ in range(MOST_TIMINGS):
        portable = min(portable, trial.seconds(PortableKernels(), graphed))
        if (own := min(own, trial.seconds(kernels, graphed))) < portable:
            break
    return portable / own


def _verdict_once(compute: ComputeSettings, conv4: Conv4Shape, device: torch.device) -> str:
    if isinstance(outcome := _outcome(compute, conv4, device), Failed):
        raise outcome
    return outcome


@functools.cache
def _outcome(compute: ComputeSettings, conv4: Conv4Shape, device: torch.device) -> str | Failed:
    """A failure is remembered too, or every run of a sweep would repeat the check."""
    try:
        return verdict(compute, conv4, device)
    except Failed as error:
        if error.__cause__ and is_out_of_memory(error.__cause__):  # a busy card may have room for the next run
            raise
        return Failed(*error.args)  # without the traceback, which holds the trial's tensors

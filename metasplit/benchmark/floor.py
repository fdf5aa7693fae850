"""Two floors under a task's time: our own convolutions without the rest, and the machine's multiply-add peak."""

from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from metasplit.benchmark.workload import Workload
from metasplit.models.kernels.native import NativeKernels
from metasplit.models.kernels.portable import PortableKernels
from metasplit.models.plain_conv4 import BLOCKS
from metasplit.runtime.trial import seconds


class Passes(NamedTuple):
    """How often one task's algorithm goes through the first block, and through the other three."""

    images: int
    first: int
    later: int
    backward: bool = True


def multiply_adds(workload: Workload, work: list[Passes], as_the_c_kernels: bool = False) -> int:
    """Of a task's convolutions: as direct sums, or as the C kernels do them, the Winograd transforms left out."""
    data, filters, total = workload.settings.data, workload.settings.model.filters, 0
    sides = [data.size >> block for block in range(1, BLOCKS)]
    first = data.size**2 * 9 * data.channels * filters
    later = sum((-(-side // 4)) ** 2 * 36 if as_the_c_kernels else side**2 * 9 for side in sides) * filters**2
    first_backward = first // 4 if as_the_c_kernels else first  # only each window's winner has a gradient
    for images, first_passes, later_passes, backward in work:
        total += images * first_passes * (first + backward * first_backward)
        total += images * later_passes * later * (3 if backward else 1)
    return total


def peak_multiply_adds(workload: Workload, threads: int) -> float:
    """In a second: the best of a large matrix product and, with a C compiler, of a loop that stays in registers.

    It is the float32 units' peak. AMX and the tensor cores, which the Triton kernels use, have a higher one.
    """
    device, dtype = workload.hardware.device, workload.hardware.weight_dtype
    side = 8192 if device.type == "cuda" else 1024
    matrix = torch.randn(side, side, device=device, dtype=dtype)
    torch.set_num_threads(threads)
    rates = [side**3 / seconds(lambda: matrix @ matrix, device) for _ in range(4)]
    if workload.hardware.kernels == "native":
        kernels = NativeKernels(workload.settings.model.filters, workload.settings.data.channels, dtype)
        rounds = [5_000_000] * threads
        each = kernels.multiply_adds(rounds[0])
        with ThreadPoolExecutor(threads) as pool:
            times = [seconds(lambda: list(pool.map(kernels.multiply_adds, rounds)), device) for _ in range(4)]
        rates.append(threads * each / min(times))
    return max(rates)


class Convolutions:
    """The convolutions of one chunk of tasks, on the CPU's kernels."""

    def __init__(self, workload: Workload, passes: Passes) -> None:
        hardware, data, filters = workload.hardware, workload.settings.data, workload.settings.model.filters
        native, precision = hardware.kernels == "native", hardware.activation_dtype
        self._kernels = NativeKernels(filters, data.channels, precision) if native else PortableKernels()
        dtype = hardware.weight_dtype if native else precision  # the C kernels' maps are never bfloat16
        self._tasks = min(workload.executor.chunk, workload.settings.meta_batch)
        self._turns, tasks = (self._tasks, 1) if native else (1, self._tasks)
        self._passes, images = passes, passes.images

        def random(*shape: int) -> Tensor:
            return torch.randn(shape, dtype=dtype).contiguous(memory_format=torch.channels_last)

        self._images = random(images, tasks * data.channels, data.size, data.size)
        self._maps = [random(images, tasks * filters, data.size >> b, data.size >> b) for b in range(1, BLOCKS)]
        self._first, self._later = random(tasks * filters, data.channels, 3, 3), random(tasks * filters, filters, 3, 3)

    def run(self) -> None:
        kernels, backward = self._kernels, self._passes.backward
        for _ in range(self._passes.first * self._turns):
            if isinstance(kernels, NativeKernels):
                y, choice = kernels.fused_stem(self._images, F.pad(self._first.flatten(1), (0, 1)), None)
                if backward:
                    kernels.fused_stem_weight_grad(self._images, y, choice)
            else:
                y = kernels.conv(self._images, self._first)
                if backward:
                    kernels.conv_weight_grad(self._images, y, self._tasks)
        for x in self._maps * self._passes.later * self._turns:
            y = kernels.conv(x, self._later)
            if backward and isinstance(kernels, NativeKernels):
                kernels.conv_backward(x, self._later, y)
            elif backward:
                kernels.conv_input_grad(y, self._later)
                kernels.conv_weight_grad(x, y, self._tasks)

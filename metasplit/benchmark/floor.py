"""The convolutions of a task and nothing else: what no rearrangement of the rest can beat."""

import torch
from torch import Tensor

from metasplit.benchmark.workload import Workload
from metasplit.models.kernels.native import NativeKernels
from metasplit.models.kernels.portable import PortableKernels
from metasplit.models.plain_conv4 import BLOCKS


class Convolutions:
    """Operands for one chunk of tasks with `images` images each."""

    def __init__(self, workload: Workload, images: int) -> None:
        hardware, data, filters = workload.hardware, workload.settings.data, workload.settings.model.filters
        native = hardware.kernels == "native"
        self._kernels = NativeKernels(filters, data.channels, hardware.weight_dtype) if native else PortableKernels()
        self._tasks = tasks = min(workload.executor.chunk, workload.settings.meta_batch)

        def random(*shape: int) -> Tensor:
            values = torch.randn(shape, dtype=hardware.activation_dtype, device=hardware.device)
            return values.contiguous(memory_format=torch.channels_last)

        self._images = random(images, tasks * data.channels, data.size, data.size)
        self._maps = [random(images, tasks * filters, data.size >> b, data.size >> b) for b in range(1, BLOCKS)]
        self._first, self._later = random(tasks * filters, data.channels, 3, 3), random(tasks * filters, filters, 3, 3)

    def run(self, first_block: int, later_blocks: int, backward: bool = True) -> None:
        """That many passes through the first block, and through the other three."""
        kernels = self._kernels
        for _ in range(first_block):
            if isinstance(kernels, NativeKernels):
                y, choice = kernels.fused_stem(
                    self._images, torch.nn.functional.pad(self._first.flatten(1), (0, 1)), None
                )
                if backward:
                    kernels.fused_stem_weight_grad(self._images, y, choice)
            else:
                y = kernels.conv(self._images, self._first)
                if backward:
                    kernels.conv_weight_grad(self._images, y, self._tasks)
        for x in self._maps * later_blocks:
            y = kernels.conv(x, self._later)
            if backward:
                kernels.conv_input_grad(y, self._later)
                kernels.conv_weight_grad(x, y, self._tasks)

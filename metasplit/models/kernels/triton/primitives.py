"""The kernels' protocol, in Triton."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from metasplit.models.kernels.autograd import Stem
from metasplit.models.kernels.protocol import Kernels
from metasplit.models.kernels.triton import conv, pool, stem
from metasplit.models.kernels.triton.launch import divide, launch, tiles
from metasplit.models.kernels.triton.tiles import INTERPRETED

# A float32 product is three narrow ones. Forward, rounding decides ReLUs and pooling windows, so it keeps 22 bits of
# each factor. Backward it decides nothing, so 16 do, at twice the rate.
# Float16 has both the bits and the rate, but only the range for maps that batch norm has scaled.
FORWARD, NORMALISED, BACKWARD = "tf32", "fp16", "bf16"
PIECE_TYPES = {"tf32": torch.float32, "fp16": torch.float16, "bf16": torch.float32 if INTERPRETED else torch.bfloat16}
FILTER_PARTS, STEM_PARTS, MOMENT_PARTS = 64, 256, 128


class TritonPrimitives(Kernels):
    """The same operations as `PortableKernels`, in float32."""

    def __init__(self, filters: int, channels: int) -> None:
        self.filters, self.channels = filters, channels
        self.patch = {"CHANNELS": channels, "PATCH": 32 if channels > 1 else 16}

    def conv(self, x: Tensor, weight: Tensor) -> Tensor:
        filters, _ = self.pack(weight.reshape(-1, 9 * self.filters**2).contiguous(), 1, 0, FORWARD, None)
        return self.convolve(dense(x), filters, FORWARD)

    def conv_input_grad(self, grad: Tensor, weight: Tensor) -> Tensor:
        _, filters = self.pack(weight.reshape(-1, 9 * self.filters**2).contiguous(), 1, 0, None, BACKWARD)
        return self.convolve(dense(grad), filters, BACKWARD)

    def conv_weight_grad(self, x: Tensor, grad: Tensor, tasks: int) -> Tensor:
        result = x.new_empty(tasks * self.filters, self.filters, 3, 3)
        self.filter_gradient(dense(x), dense(grad), result.view(tasks, -1))
        return result

    def pool(self, z: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        pooled, choice = self.halved(z), self.halved(z, torch.int8)
        mean, variance = self.totals(self.pool_into(pooled, choice, z, None), z.numel() // z.shape[1])
        return pooled, choice, mean, variance

    def unpool(self, pooled: Tensor, choice: Tensor, shift: Tensor, scale: Tensor, z: Tensor) -> Tensor:
        z = dense(z)
        return self.unpool_into(torch.empty_like(z), dense(pooled), choice, shift.contiguous(), scale.contiguous(), z)

    def unpool_adjoint(self, grad: Tensor, choice: Tensor, z: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        picked = self.halved(z)
        return picked, *self.totals(self.pool_into(picked, choice, grad, dense(z)), None)

    def prepare(self, inputs: Tensor, dtype: torch.dtype = torch.float32) -> tuple[Tensor, Tensor, Tensor]:
        tasks, images, side, _, channels = inputs.shape
        x = bordered(inputs)
        count, steps = divide(stem.moment_parts, self.filters, images * side**2, MOMENT_PARTS)
        parts = x.new_empty(tasks, count, self.patch["PATCH"] ** 2, dtype=torch.float64)
        self.launch(stem.moment_parts, (tasks * count,), x, parts, images, tasks, steps, SIDE=side, **self.patch)
        mean = x.new_empty(tasks, 9 * channels, dtype=torch.float32)
        covariance = mean.new_empty(tasks, 9 * channels, 9 * channels)
        self.launch(stem.moments, tuple(mean.shape), parts, mean, covariance, count, images * side**2, **self.patch)
        return x, mean, covariance

    def stem(self, x: Tensor, taps: Tensor, bias: Tensor) -> Tensor:
        return Stem.apply(self, x, torch.cat([taps, bias[:, None]], dim=1), None)

    def fused_stem(self, x: Tensor, weight: Tensor, choice: Tensor | None) -> tuple[Tensor, Tensor]:
        tasks, images, side = len(x), x.shape[1], x.shape[2] - 2
        shape = images, tasks * self.filters, side // 2, side // 2
        y = torch.empty(shape, dtype=torch.float32, device=x.device, memory_format=torch.channels_last)
        winners = torch.empty_like(y, dtype=torch.int8) if choice is None else choice
        grid = (tasks * tiles(stem.stem, self.filters, images * (side // 2) ** 2),)
        constants = {"SIDE": side, "CHOOSE": choice is None, **self.patch}
        self.launch(stem.stem, grid, x, weight.contiguous(), y, winners, images, tasks, **constants)
        return y, winners

    def fused_stem_weight_grad(self, x: Tensor, grad: Tensor, choice: Tensor) -> Tensor:
        return self.stem_gradient_parts(x, dense(grad), choice)[..., : 9 * self.channels + 1].sum(1).flatten(0, 1)

    def pack(
        self, weights: Tensor, layers: int, layer_stride: int, forward: str | None, backward: str | None
    ) -> tuple[Any, Any]:
        """Each task's row of `weights` begins with the first layer's filters. Gives (layers, tasks, ...) tensors."""
        shape = layers, len(weights), 18 * self.filters**2
        packed = [piece and weights.new_empty(shape, dtype=PIECE_TYPES[piece]) for piece in (forward, backward)]
        arguments = weights, *packed, weights.stride(0), layer_stride
        self.launch(conv.pack_filters, (len(weights), layers, 9), *arguments, FORWARD=forward, BACKWARD=backward)
        return packed[0], packed[1]

    def convolve(self, x: Tensor, filters: Tensor, piece: str, onto: Tensor | None = None) -> Tensor:
        """Adds to `onto` in place, if that is given."""
        (images, tasks, side), z = self.shape(x), torch.empty_like(x) if onto is None else onto
        grid = (tasks * tiles(conv.convolve, self.filters, images * side**2),)
        self.launch(conv.convolve, grid, x, filters, z, images, tasks, SIDE=side, PIECE=piece, ADDS=onto is not None)
        return z

    def filter_gradient(self, x: Tensor, grad: Tensor, result: Tensor, adds: bool = False) -> None:
        """Writes or `adds` to the start of each task's row of `result`."""
        (images, tasks, side), size = self.shape(x), 9 * self.filters**2
        count, steps = divide(conv.filter_gradient_parts, self.filters, images * side**2, FILTER_PARTS)
        parts, grid = x.new_empty(tasks, count, size), (tasks * count, self.filters // 32, self.filters // 32)
        self.launch(conv.filter_gradient_parts, grid, x, grad, parts, images, tasks, steps, SIDE=side)
        self.launch(
            conv.filter_gradient,
            (tasks, size // 128),
            parts,
            result,
            result.stride(0),
            count,
            PARTS=FILTER_PARTS,
            ADDS=adds,
        )

    def stem_gradient_parts(self, x: Tensor, grad: Tensor, choice: Tensor) -> Tensor:
        images, tasks, half = self.shape(grad)
        count, steps = divide(stem.stem_gradient_parts, self.filters, images * half**2, STEM_PARTS)
        parts = grad.new_empty(tasks, count, self.filters, self.patch["PATCH"])
        arguments = x, grad, choice, parts, images, tasks, steps
        self.launch(stem.stem_gradient_parts, (tasks * count,), *arguments, SIDE=x.shape[2] - 2, **self.patch)
        return parts

    def pool_into(self, pooled: Tensor, choice: Tensor, u: Tensor, z: Tensor | None) -> Tensor:
        """Gives the partial sums."""
        (images, tasks, side), sums = self.shape(u), self.window_sums(pool.pool, u)
        self.launch(pool.pool, (tasks * sums.shape[1],), dense(u), z, pooled, choice, sums, images, tasks, SIDE=side)
        return sums

    def unpool_into(
        self, u: Tensor, pooled: Tensor, choice: Tensor, shift: Tensor, scale: Tensor, z: Tensor, *more: Tensor
    ) -> Tensor:
        """`more` is a second scale and map."""
        images, tasks, side = self.shape(z)
        grid = (tasks * self.window_tiles(pool.unpool, z),)
        self.launch(
            pool.unpool, grid, pooled, choice, shift, scale, z, *(more or (None, None)), u, images, tasks, SIDE=side
        )
        return u

    def totals(self, sums: Tensor, pixels: int | None) -> tuple[Tensor, Tensor]:
        first, second = (sums.new_empty(len(sums) * self.filters) for _ in range(2))
        self.launch(pool.add_sums, (len(sums),), sums, first, second, sums.shape[1], pixels)
        return first, second

    def window_sums(self, kernel: Any, z: Tensor) -> Tensor:
        return z.new_empty(self.shape(z)[1], self.window_tiles(kernel, z), 2, self.filters)

    def window_tiles(self, kernel: Any, z: Tensor) -> int:
        images, _, side = self.shape(z)
        return tiles(kernel, self.filters, images * (side + side % 2) ** 2)

    def halved(self, z: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
        shape = *z.shape[:2], z.shape[2] // 2, z.shape[3] // 2
        return torch.empty(shape, dtype=dtype, device=z.device, memory_format=torch.channels_last)

    def shape(self, feature_map: Tensor) -> tuple[int, int, int]:
        """Images, tasks and the side."""
        return feature_map.shape[0], feature_map.shape[1] // self.filters, feature_map.shape[2]

    def launch(self, kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
        launch(kernel, self.filters, grid, *arguments, **constants)


def bordered(inputs: Tensor) -> Tensor:
    """Bytes stay bytes, and get a border of zeros."""
    return F.pad(inputs if inputs.dtype == torch.uint8 else inputs.float(), (0, 0, 1, 1, 1, 1)).contiguous()


def dense(feature_map: Tensor) -> Tensor:
    return feature_map.contiguous(memory_format=torch.channels_last)

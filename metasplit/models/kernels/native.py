"""Conv-4's primitives in C, for one task on one CPU core."""

import ctypes
import threading

import torch
from torch import Tensor

from metasplit.models.kernels.autograd import Stem
from metasplit.models.kernels.compiler import build, tiled_library
from metasplit.models.kernels.memory import Spares, allocate, dense
from metasplit.models.kernels.native_pass import NativePass
from metasplit.models.kernels.portable import PortableKernels
from metasplit.models.kernels.protocol import Body

C_TYPES = {torch.bfloat16: "float", torch.float32: "float", torch.float64: "double"}


def native_supports(filters: int, size: int, dtype: torch.dtype) -> bool:
    """Filters must fill whole vectors, and the buffers that depend on the shape live on a thread's stack."""
    return filters % 16 == 0 and filters <= 128 and size <= 256 and dtype in C_TYPES


class NativeKernels(PortableKernels):
    """The same operations as `PortableKernels`, for a single task.

    In bfloat16 the maps stay in float32. Only the convolutions' factors are narrowed, and only on a CPU with AMX.
    """

    def __init__(self, filters: int, channels: int, dtype: torch.dtype) -> None:
        tiled = tiled_library(filters, channels) if dtype == torch.bfloat16 else None
        self.library = tiled or build(filters, channels, C_TYPES[dtype])
        self._filters, self._taps, self._dtype = filters, 9 * channels + 1, torch.promote_types(dtype, torch.float32)
        self._patch = -(-self._taps // 16) * 16
        self._thread = threading.local()
        self.body_size = filters * (9 * (channels + 3 * filters) + 8)
        for name in ("network_bytes", "curvature_bytes", "inductive_bytes"):
            getattr(self.library, name).restype = ctypes.c_size_t

    def prepare(self, inputs: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
        if len(inputs) != 1:
            raise ValueError("these kernels take one task; NativeChunks takes several")
        return super().prepare(inputs, torch.promote_types(dtype, torch.float32))

    def conv(self, x: Tensor, weight: Tensor, transposed: bool = False) -> Tensor:
        y = self.empty(*_size(x))
        self.call("conv", dense(x), weight.contiguous(), y, self.scratch(), *_size(x), transposed)
        return y

    def conv_input_grad(self, grad: Tensor, weight: Tensor) -> Tensor:
        return self.conv(grad, weight, transposed=True)

    def conv_weight_grad(self, x: Tensor, grad: Tensor, tasks: int) -> Tensor:
        result = x.new_empty(self._filters, self._filters, 3, 3)
        self.call("conv_weight_grad", dense(x), dense(grad), result, self.scratch(), *_size(x))
        return result

    def conv_backward(self, x: Tensor, weight: Tensor, grad: Tensor) -> tuple[Tensor, Tensor]:
        """Both gradients from one transform of `grad`, as `loss_and_gradient` finds them."""
        results = self.empty(*_size(x)), weight.new_empty(weight.shape)
        self.call("conv_backward", dense(x), weight.contiguous(), dense(grad), *results, self.scratch(), *_size(x))
        return results

    def pool(self, z: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        pooled, choice, sums = self._pool(z, z, None)
        mean, square = sums / (z.numel() // self._filters)
        return pooled, choice, mean.to(z.dtype), (square - mean * mean).clamp_min_(0).to(z.dtype)

    def unpool(self, pooled: Tensor, choice: Tensor, shift: Tensor, scale: Tensor, z: Tensor) -> Tensor:
        result = self.empty(*_size(z))
        inputs = dense(pooled), dense(choice), shift.contiguous(), scale.contiguous(), dense(z)
        self.call("unpool", *inputs, result, *_size(z))
        return result

    def unpool_adjoint(self, grad: Tensor, choice: Tensor, z: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        picked, _, sums = self._pool(grad, z, dense(choice))
        shift_grad, scale_grad = sums.to(z.dtype)
        return picked, shift_grad, scale_grad

    def patch_moments(self, images: Tensor) -> tuple[Tensor, Tensor]:
        if images.dtype != self._dtype or not images.is_cpu:
            raise ValueError(f"these kernels take {self._dtype} on the CPU")
        sums, run = torch.zeros(len(images), 3, self._patch, self._patch, dtype=torch.float64), (self._taps - 1) // 3
        for task, own in zip(images.contiguous(), sums, strict=True):
            self.call("patch_moments", task, own, *images.shape[1:4])
        inner, first, last = (sums[..., :run, : self._taps] / images.shape[1:4].numel()).unbind(1)
        # The top row of a patch is never the image's last, and the bottom row never its first.
        top, middle, bottom = inner + first, inner + first + last, inner + last
        next_row, but_one = top[..., run : 2 * run], top[..., 2 * run : -1]
        blocks = (
            (top[..., :run], next_row, but_one),
            (next_row.mT, middle[..., :run], next_row),
            (but_one.mT, next_row.mT, bottom[..., :run]),
        )
        mean = torch.cat([top[..., -1], middle[..., -1], bottom[..., -1]], dim=1)
        covariance = torch.cat([torch.cat(row, dim=2) for row in blocks], dim=1) - mean[:, :, None] * mean[:, None]
        return mean.to(self._dtype), covariance.to(self._dtype)

    def stem(self, x: Tensor, taps: Tensor, bias: Tensor) -> Tensor:
        return Stem.apply(self, x, torch.cat([taps, bias[:, None]], dim=1), None)

    def fused_stem(self, x: Tensor, weight: Tensor, choice: Tensor | None) -> tuple[Tensor, Tensor]:
        features, winners = self._pooled_pair(x, choice)
        self.call("stem", dense(x), weight.T.contiguous(), features, winners, *_size(x), choice is None)
        return features, winners

    def fused_stem_weight_grad(self, x: Tensor, grad: Tensor, choice: Tensor) -> Tensor:
        result = x.new_zeros(self._filters, self._patch)
        self.call("stem_weight_grad", dense(x), dense(grad), choice, result, *_size(x))
        return result[:, : self._taps].contiguous()

    def loss_and_gradient(
        self, weights: Tensor, x: Tensor, patch_mean: Tensor, patch_covariance: Tensor, labels: Tensor, way: int
    ) -> tuple[Tensor, Tensor]:
        images, side, _ = _size(x)
        loss, gradient = weights.new_empty(1), weights.new_empty(weights.shape)
        memory = self.spares().take(self.library.network_bytes(images, side))
        inputs = weights.contiguous(), dense(x), patch_mean, patch_covariance, labels.contiguous()
        self.call("loss_and_gradient", *inputs, loss, gradient, memory, self.scratch(), images, side, way)
        self.spares().give_back(memory)
        return loss, gradient

    def body(self, weights: Tensor, x: Tensor, patch_mean: Tensor, patch_covariance: Tensor) -> Body:
        return NativePass(self, weights, x, (patch_mean, patch_covariance))

    def multiply_adds(self, rounds: int) -> int:
        """Keeps this core's multiply-add units full for a while, and returns how many they did."""
        self.library.multiply_adds.restype = ctypes.c_int64
        sink = torch.full((32,), 0.5, dtype=self._dtype)
        return self.library.multiply_adds(ctypes.c_void_p(sink.data_ptr()), rounds)

    def _pool(self, values: Tensor, z: Tensor, choice: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        pooled, winners = self._pooled_pair(z, choice)
        sums = torch.zeros(2, self._filters, dtype=torch.float64)
        self.call("pool", dense(values), dense(z), pooled, winners, sums, *_size(z), choice is None)
        return pooled, winners, sums

    def _pooled_pair(self, x: Tensor, choice: Tensor | None) -> tuple[Tensor, Tensor]:
        images, height, width = _size(x)
        pooled = self.empty(images, height // 2, width // 2)
        return pooled, torch.empty_like(pooled, dtype=torch.int8) if choice is None else choice

    def empty(self, images: int, height: int, width: int) -> Tensor:
        return torch.empty(images, self._filters, height, width, dtype=self._dtype, memory_format=torch.channels_last)

    def scratch(self) -> Tensor:
        if not hasattr(self._thread, "scratch"):
            self._thread.scratch = allocate(ctypes.c_size_t.in_dll(self.library, "scratch_bytes").value)
        return self._thread.scratch

    def spares(self) -> Spares:
        return vars(self._thread).setdefault("spares", Spares())

    def call(self, name: str, *arguments: Tensor | int) -> None:
        getattr(self.library, name)(*(ctypes.c_void_p(a.data_ptr()) if isinstance(a, Tensor) else a for a in arguments))


def _size(feature_map: Tensor) -> tuple[int, int, int]:
    return feature_map.shape[0], feature_map.shape[2], feature_map.shape[3]

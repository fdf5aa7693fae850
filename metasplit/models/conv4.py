"""The same function as `plain_conv4`, arranged so that no full-size feature map is ever normalised."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from metasplit.meta.update import Update, update
from metasplit.models.base import Model, Weights
from metasplit.models.batch_norm import use_batch_statistics, with_statistics_of
from metasplit.models.fused_body import FusedBody
from metasplit.models.kernels.autograd import Conv, PoolWithMoments
from metasplit.models.kernels.native import NativeKernels
from metasplit.models.kernels.native_chunks import NativeChunks
from metasplit.models.kernels.portable import PortableKernels
from metasplit.models.kernels.protocol import Kernels
from metasplit.models.plain_conv4 import BLOCKS, EPSILON, last_side, plain_conv4

Statistics = list[tuple[Tensor, Tensor]]


class Conv4Shape(NamedTuple):
    filters: int
    channels: int
    size: int


@dataclass(frozen=True)
class PreparedImages:
    pixels: Tensor  # in the form that the kernels take
    patch_mean: Tensor
    patch_covariance: Tensor


def conv4_kernels(name: str, filters: int, channels: int, dtype: torch.dtype, chunk: int | None = None) -> Kernels:
    """The set of kernels that `compute.kernels` has resolved to."""
    if name == "triton":
        from metasplit.models.kernels.triton.network import TritonKernels  # Triton is not always installed

        return TritonKernels(filters, channels)
    if name == "native":
        return (NativeKernels if chunk in (None, 1) else NativeChunks)(filters, channels, dtype)
    return PortableKernels()


class Conv4(Model):
    head = ("head.weight", "head.bias")

    def __init__(
        self, filters: int, channels: int, size: int, dtype: torch.dtype, kernels: Kernels | None = None
    ) -> None:
        """`dtype` is that of the activations; weights and statistics are never narrower than float32."""
        self._shape = filters, channels, size
        self._dtype = dtype
        self._kernels = kernels or PortableKernels()

    def initial_weights(self, way: int, seed: int) -> Weights:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            weights = plain_conv4(way, *self._shape).state_dict()
        return {name: torch.zeros_like(value) if name in self.head else value for name, value in weights.items()}

    def prepare(self, inputs: Tensor, precise: bool = False) -> PreparedImages:
        """`inputs` runs from 0 to 255, as (tasks, images, rows, columns, channels)."""
        return PreparedImages(
            *self._kernels.prepare(inputs, self.weight_dtype(self._dtype) if precise else self._dtype)
        )

    def features(
        self, weights: Weights, batch: PreparedImages, statistics_from: PreparedImages | None = None
    ) -> Tensor:
        if statistics_from is None:
            maps, _ = self._blocks(weights, batch, batch, None)
        else:
            _, statistics = self._blocks(weights, statistics_from, statistics_from, None)
            maps, _ = self._blocks(weights, batch, statistics_from, statistics)
        return _as_features(maps, weights["head.weight"])

    def fused_features(
        self, vector: Tensor, batch: PreparedImages, unflatten: Callable[[Tensor], Weights]
    ) -> Tensor | None:
        body = self._kernels.body(vector.detach(), batch.pixels, batch.patch_mean, batch.patch_covariance)
        if body is None:
            return None
        maps = FusedBody.apply(vector, body, lambda again: self._blocks(unflatten(again), batch, batch, None)[0])
        return _as_features(maps, vector)

    def fused_gradient(self, vector: Tensor, batch: PreparedImages, targets: Tensor) -> tuple[Tensor, Tensor] | None:
        filters, channels, size = self._shape
        body = filters * (9 * (channels + (BLOCKS - 1) * filters) + 2 * BLOCKS)
        way = (vector.shape[1] - body) // (filters * last_side(size) ** 2 + 1)
        moments = batch.patch_mean, batch.patch_covariance
        return self._kernels.loss_and_gradient(vector, batch.pixels, *moments, targets, way)

    def inner_update(self) -> Update:
        return self._kernels.update or update

    def as_module(self, weights: Weights, support: Tensor) -> nn.Module:
        with torch.device("meta"):
            module = plain_conv4(len(weights["head.bias"]), *self._shape)
        module.load_state_dict({name: value.clone() for name, value in weights.items()}, assign=True)
        use_batch_statistics(module)
        return with_statistics_of(module, support)

    def _blocks(
        self, weights: Weights, batch: PreparedImages, moments: PreparedImages, given: Statistics | None
    ) -> tuple[Tensor, Statistics]:
        x = self._kernels.stem(batch.pixels, *_fold_first_block(weights, moments))
        used: Statistics = []
        for index, block in enumerate(range(2, BLOCKS + 1)):
            gamma, beta = weights[f"norm{block}.weight"].flatten(), weights[f"norm{block}.bias"].flatten()
            # Pooling commutes with a positive scale, so the sign of γ moves into the filter.
            sign = torch.ones_like(gamma).copysign_(gamma.detach())
            weight = weights[f"conv{block}.weight"].flatten(0, 1) * sign[:, None, None, None]
            z = Conv.apply(self._kernels, x, weight.to(x.dtype))
            pooled, mean, variance = PoolWithMoments.apply(self._kernels, z)
            if given is not None:
                mean, variance = given[index]
            used.append((mean, variance))
            scale = gamma * sign * (variance + EPSILON).rsqrt()
            shift = beta - mean * scale
            x = torch.addcmul(shift.to(x.dtype).view(-1, 1, 1), pooled, scale.to(x.dtype).view(-1, 1, 1)).relu_()
        return x, used


def _as_features(maps: Tensor, weights: Tensor) -> Tensor:
    return maps.reshape(len(maps), len(weights), -1).transpose(0, 1).to(weights.dtype)


def _fold_first_block(weights: Weights, moments: PreparedImages) -> tuple[Tensor, Tensor]:
    """Taps and bias that include the first batch norm, whose statistics are W·m and diag(W·C·Wᵀ)."""
    taps = weights["conv1.weight"].permute(0, 1, 3, 4, 2).flatten(2)
    variance = (taps.bmm(moments.patch_covariance) * taps).sum(-1).clamp_min(0)
    taps = taps * (weights["norm1.weight"] * (variance + EPSILON).rsqrt())[..., None]
    bias = weights["norm1.bias"] - (taps * moments.patch_mean[:, None]).sum(-1)
    return taps.flatten(0, 1), bias.flatten()

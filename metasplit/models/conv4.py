"""The same function as `plain_conv4`, arranged so that no full-size feature map is ever normalised."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from metasplit.meta.task import Curvature
from metasplit.meta.update import Update, update
from metasplit.models.base import Expansion, Weights
from metasplit.models.fused_body import FusedBody, as_features, hessian
from metasplit.models.kernels.autograd import Conv, PoolWithMoments
from metasplit.models.kernels.native import NativeKernels
from metasplit.models.kernels.native_chunks import NativeChunks
from metasplit.models.kernels.portable import PortableKernels
from metasplit.models.kernels.protocol import Body, Kernels
from metasplit.models.own_module.batch_norm import use_batch_statistics, with_statistics_of
from metasplit.models.plain_conv4 import BLOCKS, EPSILON, last_side, plain_conv4
from metasplit.models.prior import BatchStatistics, WithPrior

Statistics = list[tuple[Tensor, Tensor]]
"""The mean and variance at each batch norm, as (tasks, filters)."""


class Conv4Shape(NamedTuple):
    filters: int
    channels: int
    size: int


@dataclass
class PreparedImages:
    pixels: Tensor  # in the form that the kernels take
    patch_mean: Tensor
    patch_covariance: Tensor
    count: int
    latest: Body | None = None


def conv4_kernels(name: str, filters: int, channels: int, dtype: torch.dtype, chunk: int | None = None) -> Kernels:
    """The set of kernels that `compute.kernels` has resolved to."""
    if name == "triton":
        from metasplit.models.kernels.triton.network import TritonKernels  # Triton is not always installed

        return TritonKernels(filters, channels)
    if name == "native":
        return (NativeKernels if chunk in (None, 1) else NativeChunks)(filters, channels, dtype)
    return PortableKernels()


class Conv4(WithPrior):
    head = ("head.weight", "head.bias")

    def __init__(
        self,
        filters: int,
        channels: int,
        size: int,
        dtype: torch.dtype,
        kernels: Kernels | None = None,
        prior_images: int = 0,
        device: torch.device | None = None,
    ) -> None:
        """`dtype` is that of the activations; weights and statistics are never narrower than float32."""
        self._shape = filters, channels, size
        self._dtype = dtype
        self._kernels = kernels or PortableKernels()
        self._prior_images, self._device = prior_images, device

    def initial_weights(self, way: int, seed: int) -> Weights:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            weights = plain_conv4(way, *self._shape).state_dict()
        return {name: torch.zeros_like(value) if name in self.head else value for name, value in weights.items()}

    def prepare(self, inputs: Tensor, precise: bool = False) -> PreparedImages:
        """`inputs` runs from 0 to 255, as (tasks, images, rows, columns, channels)."""
        dtype = self.weight_dtype(self._dtype) if precise else self._dtype
        return PreparedImages(*self._kernels.prepare(inputs, dtype), inputs.shape[1])

    def features(
        self, weights: Weights, batch: PreparedImages, statistics_from: PreparedImages | None = None
    ) -> Tensor:
        if statistics_from is None:
            maps, _ = self._blocks(weights, batch)
        else:
            maps, _ = self._blocks(weights, batch, self._blocks(weights, statistics_from)[1])
        return _as_features(maps, weights["head.weight"])

    @property
    def is_plain_classifier(self) -> bool:
        return not self.prior

    def fused_features(
        self, vector: Tensor, batch: PreparedImages, unflatten: Callable[[Tensor], Weights]
    ) -> Tensor | None:
        if (body := self._body(vector, batch)) is None:
            return None
        return FusedBody.apply(vector, body, lambda again: self.features(unflatten(again), batch))

    def fused_inductive_features(self, vector: Tensor, inputs: Tensor, support: PreparedImages) -> Tensor | None:
        body = self._body(vector, support)
        return _as_features(body.inductive(inputs), vector) if body else None

    def fused_hessian(
        self, vector: Tensor, batch: PreparedImages, expand: Callable[[Tensor], Expansion]
    ) -> Curvature | None:
        body = self._body(vector, batch)
        return hessian(body, len(vector), expand) if body else None

    def fused_gradient(self, vector: Tensor, batch: PreparedImages, targets: Tensor) -> tuple[Tensor, Tensor] | None:
        if self.prior:
            return None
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
        if self.prior:
            return self.prior.fix_statistics(module, support)
        use_batch_statistics(module)
        return with_statistics_of(module, support)

    def load_fixed_state(self, state: Weights) -> None:
        self._load_prior(state, self._device)

    def _measure(self, weights: Weights, batches: Iterable[Tensor]) -> Iterator[BatchStatistics]:
        one_task = {name: value[None] for name, value in weights.items()}
        for inputs in batches:
            maps, used = self._blocks(one_task, self.prepare(inputs, precise=True))
            norms = {f"norm{block}": (mean[0], variance[0]) for block, (mean, variance) in enumerate(used, start=1)}
            yield BatchStatistics(maps.mean(0).flatten(), norms)

    def _body(self, vector: Tensor, batch: PreparedImages) -> Body | None:
        """One pass at the adapted weights serves the features' centre, the inductive statistics and the curvature."""
        if self.prior:  # the fused kernels know only a batch's own statistics
            return None
        if batch.latest and batch.latest.is_at(vector):
            return batch.latest
        batch.latest = None  # so that its memory serves the next
        batch.latest = self._kernels.body(vector.detach(), batch.pixels, batch.patch_mean, batch.patch_covariance)
        return batch.latest

    def _blocks(
        self, weights: Weights, batch: PreparedImages, given: Statistics | None = None
    ) -> tuple[Tensor, Statistics]:
        used: Statistics = []

        def scale_and_shift(block: int, mean: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
            if given is not None:
                mean, variance = given[block - 1]
            elif self.prior:
                mean, variance = self.prior.pooled(f"norm{block}", mean, variance, batch.count)
            used.append((mean, variance))
            scale = weights[f"norm{block}.weight"] * (variance + EPSILON).rsqrt()
            return scale, weights[f"norm{block}.bias"] - mean * scale

        # The first batch norm goes into the taps: its statistics are W·m and diag(W·C·Wᵀ).
        taps = weights["conv1.weight"].permute(0, 1, 3, 4, 2).flatten(2)
        variance = (taps.bmm(batch.patch_covariance) * taps).sum(-1).clamp_min(0)
        scale, shift = scale_and_shift(1, (taps * batch.patch_mean[:, None]).sum(-1), variance)
        x = self._kernels.stem(batch.pixels, (taps * scale[..., None]).flatten(0, 1), shift.flatten())
        for block in range(2, BLOCKS + 1):
            gamma = weights[f"norm{block}.weight"]
            # Pooling commutes with a positive scale, so the sign of γ moves into the filter.
            sign = torch.ones_like(gamma).copysign_(gamma.detach())
            weight = (weights[f"conv{block}.weight"] * sign[..., None, None, None]).flatten(0, 1)
            z = Conv.apply(self._kernels, x, weight.to(x.dtype))
            pooled, mean, variance = PoolWithMoments.apply(self._kernels, z)
            scale, shift = scale_and_shift(block, mean.view_as(sign) * sign, variance.view_as(sign))
            scale, shift = (value.to(x.dtype).reshape(-1, 1, 1) for value in (scale * sign, shift))
            x = torch.addcmul(shift, pooled, scale).relu_()
        return x, used


def _as_features(maps: Tensor, weights: Tensor) -> Tensor:
    return as_features(maps, len(weights)).to(weights.dtype)

"""`model.prior_images`: the statistics of the training images, which steady those of a small batch."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from metasplit.models.base import Model, Weights

FEATURE_MEAN = "feature_mean"
BATCHES, BATCH = 16, 32  # that it is measured on


@dataclass(frozen=True)
class Prior:
    images: int
    """How many images of a batch it counts as."""
    state: dict[str, Tensor]
    """The mean feature, and each batch norm's statistics under PyTorch's names."""

    def share(self, count: int) -> float:
        """Its weight beside a batch of `count` images."""
        return self.images / (self.images + count)

    def pooled(self, layer: str, mean: Tensor, variance: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """The statistics of a batch and the prior together. The last axis is the channels."""
        own_mean, own_variance = (self.state[f"{layer}.running_{name}"].to(mean.dtype) for name in ("mean", "var"))
        share = self.share(count)
        between = share * (1 - share) * (mean - own_mean).square()
        return mean.lerp(own_mean, share), variance.lerp(own_variance, share) + between

    def pooled_features(self, mean: Tensor, count: int) -> Tensor:
        return mean.lerp(self.state[FEATURE_MEAN].to(mean.dtype), self.share(count))

    def fix_statistics(self, network: nn.Module, support: Tensor) -> nn.Module:
        """Changes a sequence of layers so that its batch norms always use the statistics of `support` and the prior."""
        x = support
        with torch.no_grad():
            for name, layer in network.eval().named_children():
                if isinstance(layer, nn.BatchNorm2d):
                    variance, mean = torch.var_mean(x, (0, 2, 3), correction=0)
                    layer.running_mean, layer.running_var = self.pooled(name, mean, variance, len(x))
                    layer.track_running_stats, layer.num_batches_tracked = True, x.new_zeros((), dtype=torch.int64)
                x = layer(x)
        return network


def statistics_over(layer: str, means: Tensor, variances: Tensor) -> dict[str, Tensor]:
    """Of equally large batches together, from a row for each."""
    between, mean = torch.var_mean(means, 0, correction=0)
    return {f"{layer}.running_mean": mean, f"{layer}.running_var": variances.mean(0) + between}


class BatchStatistics(NamedTuple):
    feature_mean: Tensor
    norms: dict[str, tuple[Tensor, Tensor]]
    """The mean and the variance at each batch norm, by its name."""


class WithPrior(Model):
    """A model that can have a prior, which it keeps in its fixed state."""

    prior: Prior | None = None
    _prior_images: int
    _prefix = ""
    """What tells the prior's entries from the rest of the fixed state."""

    def feature_mean(self, features: Tensor) -> Tensor:
        mean = super().feature_mean(features)
        return self.prior.pooled_features(mean, features.shape[1]) if self.prior else mean

    @torch.no_grad()
    def complete_fixed_state(self, weights: Weights, draw: Callable[[int, int], Tensor]) -> None:
        """Measures the prior, unless a checkpoint has brought one."""
        if self.prior or not self._prior_images:
            return
        batches = list(self._measure(weights, (draw(index, BATCH) for index in range(BATCHES))))
        state = {FEATURE_MEAN: torch.stack([batch.feature_mean for batch in batches]).mean(0)}
        for layer in batches[0].norms:
            means, variances = map(torch.stack, zip(*(batch.norms[layer] for batch in batches), strict=True))
            state |= statistics_over(layer, means, variances)
        self.load_fixed_state(self._as_stored(state))

    def fixed_state(self) -> Weights:
        return super().fixed_state() | self._as_stored(self.prior.state if self.prior else {})

    def _as_stored(self, state: Weights) -> Weights:
        return {self._prefix + name: value for name, value in state.items()}

    def _load_prior(self, fixed: Weights, device: torch.device | None) -> None:
        prefix = self._prefix
        own = {name.removeprefix(prefix): value.to(device) for name, value in fixed.items() if name.startswith(prefix)}
        self.prior = Prior(self._prior_images, own) if own and self._prior_images else None

    @abstractmethod
    def _measure(self, weights: Weights, batches: Iterable[Tensor]) -> Iterator[BatchStatistics]:
        """Each batch is one task's inputs, and is normalised with its own statistics."""

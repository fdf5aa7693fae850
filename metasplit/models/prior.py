"""`model.prior_images`: the statistics of the training images, which steady those of a small batch."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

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

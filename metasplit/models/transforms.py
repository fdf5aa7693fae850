"""What happens to features between the backbone and the head: centring, a blur, and a fixed length."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

EPSILON = 1e-12  # under the root, so that a feature equal to the mean has a gradient


class Transforms(NamedTuple):
    length: float | None = None
    """`model.feature_length`: features less the support's mean are each scaled to it."""
    blurred_side: int | None = None
    """`model.feature_blur`: the side of Conv-4's last maps, which pass a 3×3 binomial filter."""

    @property
    def centres(self) -> bool:
        return self.length is not None

    def apply(self, features: Tensor, centre: Tensor | None) -> Tensor:
        """`centre` is the mean of the support's features, where they are centred."""
        if centre is not None:
            features = features - centre
        if self.blurred_side is not None:
            features = _blurred(features, self.blurred_side)
        if self.length is not None:
            features = features * (self.length * (features.square().sum(-1, keepdim=True) + EPSILON).rsqrt())
        return features

    def layers(self, centre: Tensor) -> list[nn.Module]:
        """The same for one task, in PyTorch's own layers, so that a saved classifier loads without metasplit."""
        size, layers = len(centre), list[nn.Module]()
        if self.blurred_side is not None:
            layers = [_blur_layers(size // self.blurred_side**2, self.blurred_side).to(centre)]
        if self.length is not None:
            shift, scale = nn.BatchNorm1d(size, affine=False).to(centre), nn.RMSNorm(size, EPSILON / size).to(centre)
            shift.running_mean, shift.running_var = centre.clone(), torch.full_like(centre, 1 - shift.eps)
            nn.init.constant_(scale.weight, self.length / size**0.5)
            layers = [shift, *layers, scale]
        return layers


def insert_before(head: str, module: nn.Module, layers: list[nn.Module]) -> None:
    # Whatever wraps the model puts the same prefix on every name.
    path = min(
        (name for name, _ in module.named_modules(remove_duplicate=False) if f".{name}".endswith(f".{head}")), key=len
    )
    layer = module.get_submodule(path)
    for name in [name for name, other in module.named_modules(remove_duplicate=False) if other is layer]:
        if module.get_submodule(name) is layer:  # two names may lead through one container
            module.set_submodule(name, nn.Sequential(*layers, layer))


def _blurred(features: Tensor, side: int) -> Tensor:
    """The last axis holds maps of side × side. Their edges repeat outwards."""
    maps = features.unflatten(-1, (-1, side, side))
    for axis in (-1, -2):
        padded = torch.cat([maps.narrow(axis, 0, 1), maps, maps.narrow(axis, side - 1, 1)], axis)
        maps = (padded.narrow(axis, 0, side) + 2 * maps + padded.narrow(axis, 2, side)) / 4
    return maps.flatten(-3)


def _blur_layers(filters: int, side: int) -> nn.Module:
    blur = nn.utils.skip_init(
        nn.Conv2d, filters, filters, 3, 1, 1, groups=filters, bias=False, padding_mode="replicate"
    )
    taps = torch.tensor([0.25, 0.5, 0.25])
    blur.weight = nn.Parameter(taps.outer(taps).repeat(filters, 1, 1, 1), requires_grad=False)
    return nn.Sequential(nn.Unflatten(1, (filters, side, side)), blur, nn.Flatten())

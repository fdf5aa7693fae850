"""`model.feature_blur`: Conv-4's last maps under a 3×3 binomial filter, so that a small shift changes less."""

import torch
from torch import Tensor, nn


def blurred(features: Tensor, side: int) -> Tensor:
    """The last axis holds maps of side × side. Their edges repeat outwards."""
    maps = features.unflatten(-1, (-1, side, side))
    for axis in (-1, -2):
        padded = torch.cat([maps.narrow(axis, 0, 1), maps, maps.narrow(axis, side - 1, 1)], axis)
        maps = (padded.narrow(axis, 0, side) + 2 * maps + padded.narrow(axis, 2, side)) / 4
    return maps.flatten(-3)


def blur_layers(filters: int, side: int) -> nn.Module:
    """The same function in PyTorch's own layers, so that a saved classifier loads without metasplit."""
    blur = nn.utils.skip_init(
        nn.Conv2d, filters, filters, 3, 1, 1, groups=filters, bias=False, padding_mode="replicate"
    )
    taps = torch.tensor([0.25, 0.5, 0.25])
    blur.weight = nn.Parameter(taps.outer(taps).repeat(filters, 1, 1, 1), requires_grad=False)
    return nn.Sequential(nn.Unflatten(1, (filters, side, side)), blur, nn.Flatten())

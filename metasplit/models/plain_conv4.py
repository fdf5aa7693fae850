"""Conv-4 as it is usually written: the definition that the fast one is tested against."""

from collections import OrderedDict

from torch import nn

BLOCKS = 4
EPSILON = 1e-5


def last_side(size: int) -> int:
    """Of the maps that the head reads."""
    return size >> BLOCKS


def plain_conv4(way: int = 5, filters: int = 32, channels: int = 3, size: int = 84) -> nn.Module:
    """Four blocks and a linear head. A convolution has no bias, since batch norm would cancel it."""
    layers: OrderedDict[str, nn.Module] = OrderedDict()
    for block in range(1, BLOCKS + 1):
        layers[f"conv{block}"] = nn.Conv2d(channels if block == 1 else filters, filters, 3, padding=1, bias=False)
        layers[f"norm{block}"] = nn.BatchNorm2d(filters, eps=EPSILON, track_running_stats=False)
        layers[f"relu{block}"] = nn.ReLU()
        layers[f"pool{block}"] = nn.MaxPool2d(2)
    layers["flatten"] = nn.Flatten()
    layers["head"] = nn.Linear(filters * last_side(size) ** 2, way)
    return nn.Sequential(layers)

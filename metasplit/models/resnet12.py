"""ResNet-12 as Lee et al. (2019) widened it, without DropBlock: 12,424,320 weights before the head."""

from collections import OrderedDict
from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor, nn

SLOPE = 0.1


class Block(nn.Module):
    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.conv1, self.norm1 = _convolution(inputs, width, 3), nn.BatchNorm2d(width)
        self.conv2, self.norm2 = _convolution(width, width, 3), nn.BatchNorm2d(width)
        self.conv3, self.norm3 = _convolution(width, width, 3), nn.BatchNorm2d(width)
        self.shortcut = nn.Sequential(_convolution(inputs, width, 1), nn.BatchNorm2d(width))

    def forward(self, x: Tensor) -> Tensor:
        x = x.movedim(1, -1).contiguous().movedim(-1, 1)  # channels last, in a form that vmap takes
        y = F.leaky_relu(self.norm1(self.conv1(x)), SLOPE)
        y = F.leaky_relu(self.norm2(self.conv2(y)), SLOPE)
        return F.max_pool2d(F.leaky_relu(self.norm3(self.conv3(y)) + self.shortcut(x), SLOPE), 2)


def resnet12(way: int = 5, channels: int = 3, widths: Sequence[int] = (64, 160, 320, 640)) -> nn.Module:
    if len(widths) != 4 or min(widths) < 1:
        raise ValueError("widths must be four numbers of filters, one for each block")
    sizes = zip((channels, *widths), widths, strict=False)
    blocks = {f"block{number}": Block(*pair) for number, pair in enumerate(sizes, 1)}
    return nn.Sequential(
        OrderedDict(**blocks, pool=nn.AdaptiveAvgPool2d(1), flatten=nn.Flatten(), head=nn.Linear(widths[-1], way))
    )


def _convolution(inputs: int, width: int, side: int) -> nn.Conv2d:
    layer = nn.Conv2d(inputs, width, side, padding=side // 2, bias=False)
    nn.init.kaiming_normal_(layer.weight, mode="fan_out", nonlinearity="leaky_relu")
    return layer

"""Conv-4's primitives in PyTorch, which are the reference for the other sets."""

from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.grad import conv2d_weight

from metasplit.models.kernels.autograd import Conv
from metasplit.models.kernels.protocol import Kernels

# Up to torch 2.9, max-pooling on a GPU indexes with 32 bits. The first block of 32 tasks passes that at 298 images.
LARGEST_POOLED = 2**31 - 1


class PortableKernels(Kernels):
    """Runs on any device and in any precision."""

    def prepare(self, inputs: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
        images = inputs.to(torch.promote_types(dtype, torch.float32)) / 255
        pixels = images.permute(1, 2, 3, 0, 4).flatten(3).contiguous().permute(0, 3, 1, 2)
        return pixels.to(dtype), *self.patch_moments(images)

    def conv(self, x: Tensor, weight: Tensor) -> Tensor:
        return F.conv2d(x, weight, padding=1, groups=x.shape[1] // weight.shape[1])

    def conv_input_grad(self, grad: Tensor, weight: Tensor) -> Tensor:
        return F.conv_transpose2d(grad, weight, padding=1, groups=grad.shape[1] // weight.shape[1])

    def conv_weight_grad(self, x: Tensor, grad: Tensor, tasks: int) -> Tensor:
        shape = (grad.shape[1], x.shape[1] // tasks, 3, 3)
        return conv2d_weight(x, shape, grad, padding=1, groups=tasks)

    def pool(self, z: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        pooled, choice = map(
            _joined, zip(*(F.max_pool2d(part, 2, return_indices=True) for (part,) in _parts(z)), strict=True)
        )
        z = _widen(z)
        mean = z.mean((0, 2, 3))
        return pooled, choice, mean, (z - mean[:, None, None]).square_().mean((0, 2, 3))

    def unpool(self, pooled: Tensor, choice: Tensor, shift: Tensor, scale: Tensor, z: Tensor) -> Tensor:
        # Not scatter_add, whose deterministic form reads values back on older torch and so cannot be captured.
        backward = torch.ops.aten.max_pool2d_with_indices_backward
        spread = _joined(
            [backward(grad, part, 2, 2, 0, 1, False, won) for part, grad, won in _parts(z, pooled, choice)]
        )
        return spread.add_(torch.addcmul(shift.to(z.dtype)[:, None, None], scale.to(z.dtype)[:, None, None], z))

    def unpool_adjoint(self, grad: Tensor, choice: Tensor, z: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        picked = _pixels(grad).gather(1, _pixels(choice)).unflatten(1, choice.shape[2:]).permute(0, 3, 1, 2)
        grad = _widen(grad)
        return picked, grad.sum((0, 2, 3)), (grad * z).sum((0, 2, 3))

    def patch_moments(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Mean and covariance of the zero-padded 3×3 patches of (tasks, images, rows, columns, channels)."""
        windows = F.pad(images, (0, 0, 1, 1, 1, 1)).unfold(2, 3, 1).unfold(3, 3, 1)
        patches = windows.permute(0, 1, 2, 3, 5, 6, 4).flatten(4).flatten(2, 3)
        mean = patches.mean((1, 2))
        patches = patches - mean[:, None, None]
        # One product for each image: a single long, thin one would leave most of a GPU idle.
        return mean, (patches.mT @ patches).mean(1) / patches.shape[2]

    def stem(self, x: Tensor, taps: Tensor, bias: Tensor) -> Tensor:
        weight = taps.unflatten(1, (3, 3, -1)).permute(0, 3, 1, 2)
        pooled = _joined([F.max_pool2d(part, 2) for (part,) in _parts(Conv.apply(self, x, weight.to(x.dtype)))])
        return (pooled + bias.to(x.dtype)[:, None, None]).relu_()


def _parts(feature_map: Tensor, *smaller: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """The same few images of each, so that max-pooling can index them."""
    maps, images = (feature_map, *smaller), max(1, LARGEST_POOLED // feature_map.shape[1:].numel())
    return iter([maps]) if images >= len(feature_map) else zip(*(one.split(images) for one in maps), strict=True)


def _joined(parts: Sequence[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(list(parts))


def _pixels(feature_map: Tensor) -> Tensor:
    return feature_map.permute(0, 2, 3, 1).flatten(1, 2)


def _widen(feature_map: Tensor) -> Tensor:
    """Statistics are never summed in bfloat16."""
    return feature_map.to(torch.promote_types(feature_map.dtype, torch.float32))

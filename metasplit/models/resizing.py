"""Pillow's resizing and cropping in PyTorch's operations, so that an exported classifier takes pictures of any size."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from metasplit.errors import MetasplitError

LUMA = (19595, 38470, 7471)  # Pillow's shares of red, green and blue in grey, out of 65,536


class Resizing(NamedTuple):
    """A picture is scaled, and then its middle is cut out, or padded with `fill`, to `size` × `size`."""

    size: int
    channels: int
    scaled: int
    """The length, before the cut, of both sides (`squash`), the shorter (`center`) or the longer (`border`)."""
    mode: str = "squash"
    filter: str = "lanczos"
    fill: tuple[int, ...] = (0,)


class Resize(nn.Module):
    """From RGB pictures of (N, 3, H, W), as bytes or as floats from 0 to 1, to such floats of the `Resizing`'s shape.

    The sides enter as tensors, since arithmetic on them as numbers would tie an exported program to one aspect ratio.
    """

    def __init__(self, resizing: Resizing) -> None:
        super().__init__()
        if resizing.filter not in FILTERS:
            raise MetasplitError(
                f"The encoder resizes with the filter {resizing.filter}, which cannot be exported. Choose one that "
                f"uses {', '.join(FILTERS)}."
            )
        self._resizing = resizing

    def forward(self, pictures: Tensor) -> Tensor:
        resizing, x = self._resizing, pictures * 255 if pictures.is_floating_point() else pictures.float()
        stored = _unchanged if pictures.is_floating_point() else _as_bytes  # Pillow rounds after every step
        if resizing.channels == 1:
            x = stored(sum(share / 65536 * x[:, [k]] for k, share in enumerate(LUMA)))  # type: ignore[arg-type]
        places = [torch.arange(length, dtype=torch.float64, device=x.device) + 0.5 for length in x.shape[2:]]
        sides = torch.stack([one.max() + 0.5 for one in places])
        if resizing.mode == "squash":
            scaled = torch.full_like(sides, resizing.scaled)
        elif resizing.mode == "border":
            scaled = (sides / (sides.max() / resizing.scaled)).round()
        else:
            scaled = (resizing.scaled * sides / sides.min()).floor()
        rows, columns = (self._weights(places[axis], sides[axis], scaled[axis]).to(x.dtype) for axis in (0, 1))
        x = stored(rows @ stored(x @ columns.T))
        is_inside = rows.any(1)[:, None] & columns.any(1)
        return torch.where(is_inside, x, torch.stack([x.new_full((1, 1), one) for one in resizing.fill])) / 255

    def _weights(self, places: Tensor, side: Tensor, scaled: Tensor) -> Tensor:
        """(size, side): what each pixel of the result takes from each of the picture. Padding takes nothing."""
        size, step = self._resizing.size, side / scaled
        first = torch.where(scaled < size, -((size - scaled) / 2).floor(), ((scaled - size) / 2).round())
        centres = (torch.arange(size, dtype=side.dtype, device=side.device) + first + 0.5)[:, None]
        weights = FILTERS[self._resizing.filter]((places - centres * step).abs() / step.clamp_min(1))
        return torch.where((centres > 0) & (centres < scaled), weights / weights.sum(1, keepdim=True), 0)


def _unchanged(values: Tensor) -> Tensor:
    return values


def _as_bytes(values: Tensor) -> Tensor:
    return (values + 0.5).floor().clamp(0, 255)


def _bilinear(x: Tensor) -> Tensor:
    return (1 - x).clamp_min(0)


def _bicubic(x: Tensor) -> Tensor:
    return torch.where(x < 1, (1.5 * x - 2.5) * x * x + 1, -0.5 * (((x - 5) * x + 8) * x - 4)) * (x < 2)


def _lanczos(x: Tensor) -> Tensor:
    return x.sinc() * (x / 3).sinc() * (x < 3)


FILTERS = {"bilinear": _bilinear, "bicubic": _bicubic, "lanczos": _lanczos}

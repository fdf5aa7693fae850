"""Random changes to training images: (tasks, images, rows, columns, channels) bytes in, and the same out.

The chance is drawn on the host, so a GPU sees the images that a CPU does.
"""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

TURNS = 4
LEAST_AREA, MOST_STRETCH, OVERHANG, COLOUR_RANGE = 0.5, 1.15, 0.1, 0.4


def rotate(images: Tensor, turns: Tensor) -> Tensor:
    result = images
    for turn in range(1, TURNS):
        result = torch.where(turns[..., None, None, None] == turn, images.rot90(turn, (2, 3)), result)
    return result.contiguous()


def draw_shifts(rng: np.random.Generator, count: int, size: int, mirrors: bool) -> np.ndarray:
    """The source row and column of each pixel: a shift of up to a tenth, and perhaps a mirror image."""
    reach = max(1, size // 10)
    source = np.clip(np.arange(size) + rng.integers(-reach, reach + 1, (count, 2, 1)), 0, size - 1)
    if mirrors:
        mirrored = rng.random(count) < 0.5
        source[mirrored, 1] = source[mirrored, 1, ::-1]
    return source


def shift(images: Tensor, source: Tensor) -> Tensor:
    """Whole rows first, and then bytes along them: a gather of three channels at a time is five times as slow."""
    (rows, columns), (size, _, channels) = source.flatten(0, 1).unbind(1), images.shape[2:]
    rows = rows + size * torch.arange(len(rows), device=rows.device)[:, None]
    moved = images.flatten(3).flatten(0, 2).index_select(0, rows.flatten()).unflatten(0, rows.shape)
    places = channels * columns[..., None] + torch.arange(channels, device=rows.device)
    return moved.gather(2, places.flatten(1)[:, None].expand_as(moved)).view(images.shape)


def draw_crops(rng: np.random.Generator, count: int, size: int, mirrors: bool) -> np.ndarray:
    """For each image: a crop's half width and height and its centre, then saturation, contrast and brightness."""
    stretch = MOST_STRETCH ** (rng.uniform(-1, 1, (count, 1)) * [1, -1])
    sides = np.minimum(1, np.sqrt(rng.uniform(LEAST_AREA, 1, (count, 1))) * stretch)
    centres = rng.uniform(-1, 1, (count, 2)) * (1 + OVERHANG - sides)
    sides[:, 0] *= rng.choice([-1, 1], count) if mirrors else 1
    return np.hstack([sides, centres, 1 + rng.uniform(-COLOUR_RANGE, COLOUR_RANGE, (count, 3))]).astype(np.float32)


def crop(images: Tensor, crops: Tensor) -> Tensor:
    sides, centres, colours = crops.flatten(0, 1).split([2, 2, 3], dim=1)
    size = images.shape[2]
    places = torch.linspace(1 / size - 1, 1 - 1 / size, size, device=images.device)
    across, down = torch.addcmul(centres[..., None], sides[..., None], places).unbind(1)
    grid = torch.stack(torch.broadcast_tensors(across[:, None, :], down[:, :, None]), dim=-1)
    x = F.grid_sample(images.flatten(0, 1).permute(0, 3, 1, 2).float(), grid, "bilinear", "border", False)
    saturation, contrast, brightness = colours.T[..., None, None, None]
    grey = x.mean(1, keepdim=True)
    x = grey.mean((2, 3), keepdim=True).lerp(grey.lerp(x, saturation), contrast).mul_(brightness)
    return x.round_().clamp_(0, 255).byte().permute(0, 2, 3, 1).contiguous().view(images.shape)


AUGMENTATIONS = {"shift": (draw_shifts, shift), "crop": (draw_crops, crop)}

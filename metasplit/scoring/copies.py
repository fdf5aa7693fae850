"""Finds the copies among a user's examples. Held out beside its copy, a picture is right for nothing."""

import numpy as np
import torch
from PIL import Image
from torch import Tensor

SIDE = 32
NEAR = 0.06  # of a picture's contrast: what resizing it, or saving it again as a JPEG, changes in its thumbnail
NEARER = 0.15  # of its distance from the other classes, since a fixed camera makes all pictures alike
ROWS_AT_ONCE = 256


def thumbnail(picture: Image.Image) -> np.ndarray:
    return np.asarray(picture.convert("RGB").resize((SIDE, SIDE), Image.Resampling.BILINEAR))


def copies_among(thumbnails: Tensor, labels: Tensor) -> Tensor:
    """Whether each picture repeats an earlier one of its class, be it resized, saved again, mirrored or turned."""
    is_copy = torch.zeros(len(labels), dtype=torch.bool)
    for label in labels.unique():
        rows = (labels == label).nonzero()[:, 0]
        own = thumbnails[rows]
        views = [view.rot90(turns, (1, 2)) for view in (own, own.flip(2)) for turns in range(4)]
        distances = torch.stack([_distances(view, own) for view in views]).amin(0)
        distances += torch.full_like(distances, torch.inf).triu()  # only an earlier picture counts
        nearest = distances.amin(1)
        contrast = (own.double() - own.double().mean((1, 2), keepdim=True)).flatten(1).norm(dim=1)
        if (suspects := nearest <= NEAR * contrast).any():
            others = thumbnails[labels != label].split(ROWS_AT_ONCE)
            apart = torch.cat([_distances(own[suspects], some) for some in others], dim=1).amin(1)
            is_copy[rows[suspects]] = nearest[suspects] <= NEARER * apart
    return is_copy


def _distances(first: Tensor, second: Tensor) -> Tensor:
    """Sums of products of bytes are exact in float64, so a copy's distance is 0."""
    return torch.cdist(first.flatten(1).double(), second.flatten(1).double())

"""The code on a Conv-4's card: the source of plain functions that compute what metasplit does with the weights."""

import inspect
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from metasplit.config.settings import Settings
from metasplit.models.plain_conv4 import BLOCKS, EPSILON, last_side, plain_conv4

HEADER = f"""\
from collections import OrderedDict
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

BLOCKS, EPSILON = {BLOCKS}, {EPSILON}
"""


def conv4_code(settings: Settings, with_ridge_head: bool) -> str:
    """It defines `network` and `features` and, for a ridge head that starts at zero, `classify`."""
    model, data = settings.model, settings.data
    functions: list[Callable] = [last_side, plain_conv4, inductive_features]
    transforms = f"prior_images={model.prior_images}, blur={model.feature_blur}, length={model.feature_length}"
    lines = [
        'stored = torch.load("weights.pt", weights_only=True)',
        f"network = plain_conv4({settings.train_shape[0]}, {model.filters}, {data.channels}, {data.size})",
        "network.load_state_dict({name: stored[name] for name in network.state_dict()})",
        "backbone = network[:-1]  # alone, it uses the statistics of the batch that it is given",
        f"features = partial(inductive_features, backbone, stored, {transforms})",
    ]
    if with_ridge_head:
        functions.append(ridge_scores)
        head = f"lam={settings.lam}, centred={bool(model.feature_length)}"
        lines.append(f"classify = partial(ridge_scores, features, {head})")
    return "\n\n".join([HEADER, *map(inspect.getsource, functions), "\n".join(lines) + "\n"])


def inductive_features(
    backbone: nn.Module,
    stored: dict[str, Tensor],
    support: Tensor,
    queries: Tensor,
    prior_images: int,
    blur: bool,
    length: float | None,
) -> tuple[Tensor, Tensor]:
    """What the head reads of each set. Only the support gives statistics, as in the inductive scores."""
    x, n = torch.cat([support, queries]), len(support)
    share = prior_images / (prior_images + n)  # the training data's moments count as that many more images
    for name, layer in backbone.named_children():
        if not isinstance(layer, nn.BatchNorm2d):
            x = layer(x)
            continue
        variance, mean = torch.var_mean(x[:n], (0, 2, 3), correction=0)
        if prior_images:
            gap = stored[f"{name}.running_mean"] - mean
            variance = variance.lerp(stored[f"{name}.running_var"], share) + share * (1 - share) * gap**2
            mean = mean + share * gap
        scale = layer.weight / (variance + layer.eps).sqrt()
        x = x * scale[:, None, None] + (layer.bias - mean * scale)[:, None, None]
    if length:
        x = x - (x[:n].mean(0).lerp(stored["feature_mean"], share) if prior_images else x[:n].mean(0))
    if blur:  # by [1, 2, 1]/4 along both axes
        side = last_side(support.shape[-1])
        maps = F.pad(x.reshape(len(x), -1, side, side), (1, 1, 1, 1), mode="replicate")
        x = F.avg_pool2d(F.avg_pool2d(maps, 2, 1), 2, 1).flatten(1)
    x = length * F.normalize(x) if length else x
    return x[:n], x[n:]


@torch.no_grad()
def ridge_scores(
    features: Callable, support: Tensor, labels: Tensor, queries: Tensor, lam: float, centred: bool
) -> Tensor:
    """Each query's score for each class. `labels` is a tensor of class numbers from 0."""
    known, new = (part.double() for part in features(support, queries))
    counts = labels.bincount().double()
    penalty = lam * len(counts) * counts[labels]  # each class weighs the same
    targets = F.one_hot(labels).double() - centred / len(counts)
    return new @ known.T @ torch.linalg.solve(known @ known.T + penalty.diag(), targets)

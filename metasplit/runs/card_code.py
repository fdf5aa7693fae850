"""The code on a Conv-4's card: plain PyTorch that computes what metasplit does with the weights."""

from metasplit.config.settings import Settings
from metasplit.models.plain_conv4 import last_side

NETWORK = """\
from collections import OrderedDict

import torch
import torch.nn.functional as F
from torch import nn

layers = OrderedDict()
for k in (1, 2, 3, 4):
    layers[f"conv{{k}}"] = nn.Conv2d({channels} if k == 1 else {filters}, {filters}, 3, padding=1, bias=False)
    layers[f"norm{{k}}"] = nn.BatchNorm2d({filters}, track_running_stats=False)
    layers[f"relu{{k}}"], layers[f"pool{{k}}"] = nn.ReLU(), nn.MaxPool2d(2)
network = nn.Sequential(layers | {{"flatten": nn.Flatten(), "head": nn.Linear({features}, {way})}})
stored = torch.load("weights.pt", weights_only=True)
network.load_state_dict({{name: stored[name] for name in network.state_dict()}})
backbone = network[:-1]  # alone, it uses the statistics of the batch that it is given


def features(support, queries):
    \"\"\"What the head reads of each. Only the support gives statistics, as in the inductive scores.\"\"\"
    x, n = torch.cat([support, queries]), len(support)
"""
SHARE = "    share = {prior} / ({prior} + n)  # the training data's moments count as {prior} more images\n"
STATISTICS = """\
    for name, layer in backbone.named_children():
        if isinstance(layer, nn.BatchNorm2d):
            variance, mean = torch.var_mean(x[:n], (0, 2, 3), correction=0)
"""
POOLED = """\
            gap = stored[f"{{name}}.running_mean"] - mean
            variance = variance.lerp(stored[f"{{name}}.running_var"], share) + share * (1 - share) * gap**2
            mean = mean + share * gap
"""
NORMALISED = """\
            scale = layer.weight / (variance + layer.eps).sqrt()
            x = x * scale[:, None, None] + (layer.bias - mean * scale)[:, None, None]
        else:
            x = layer(x)
"""
CENTRED = "    x = x - x[:n].mean(0)\n"
CENTRED_WITH_PRIOR = '    x = x - x[:n].mean(0).lerp(stored["feature_mean"], share)\n'
BLURRED = """\
    maps = F.pad(x.reshape(len(x), -1, {side}, {side}), (1, 1, 1, 1), mode="replicate")
    x = F.avg_pool2d(F.avg_pool2d(maps, 2, 1), 2, 1).flatten(1)  # a blur of [1, 2, 1]/4 along both axes
"""
SCALED = "    x = {length} * F.normalize(x)\n"
RETURNED = "    return x[:n], x[n:]\n"
RIDGE = """

@torch.no_grad()
def classify(support, labels, queries):
    \"\"\"Each query's score for each class, from a ridge head. `labels` is a tensor of class numbers from 0.\"\"\"
    known, new = (part.double() for part in features(support, queries))
    counts = labels.bincount().double()
    penalty = {lam} * len(counts) * counts[labels]  # each class weighs the same
    targets = F.one_hot(labels).double(){less_the_mean}
    return new @ known.T @ torch.linalg.solve(known @ known.T + penalty.diag(), targets)
"""


def conv4_code(settings: Settings, with_ridge_head: bool) -> str:
    """It defines `network` and `features` and, for a ridge head that starts at zero, `classify`."""
    model, side = settings.model, last_side(settings.data.size)
    prior, length = model.prior_images, model.feature_length
    parts = [
        (NETWORK, True),
        (SHARE, prior),
        (STATISTICS, True),
        (POOLED, prior),
        (NORMALISED, True),
        (CENTRED_WITH_PRIOR if prior else CENTRED, length),
        (BLURRED, model.feature_blur),
        (SCALED, length),
        (RETURNED, True),
        (RIDGE, with_ridge_head),
    ]
    return "".join(text for text, applies in parts if applies).format(
        channels=settings.data.channels,
        filters=model.filters,
        side=side,
        features=model.filters * side**2,
        way=settings.train_shape[0],
        prior=prior,
        length=length,
        lam=settings.lam,
        less_the_mean=" - 1 / len(counts)" if length else "",
    )

"""One small network in many guises. Those that compute the same function also start from the same weights."""

import collections
import dataclasses
import threading

import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd.function import once_differentiable
from torch.utils.checkpoint import checkpoint

Pair = collections.namedtuple("Pair", ["hidden", "scores"])


@dataclasses.dataclass(slots=True)
class Record:
    loss: None
    logits: torch.Tensor


OUTPUTS = {
    "plain": lambda features, logits: logits,
    "features first": lambda features, logits: (features, logits),
    "logits first": lambda features, logits: [logits, features],
    "nested": lambda features, logits: ([features, -features.abs()], {"out": logits, "note": "text"}),
    "with probabilities": lambda features, logits: (logits.softmax(1), logits, logits.log_softmax(1)),
    "named": lambda features, logits: {"sharp": 9 * logits, "logits": logits},
    "named tuple": Pair,
    "record": lambda features, logits: Record(None, logits),
    "ambiguous": lambda features, logits: (logits, 9 * logits),
    "features only": lambda features, logits: (features[:, :2], None),
}

BRIEF = {"steps": 1, "meta_batch": 1, "eval.episodes": 2, "eval.val_episodes": 1, "eval.test_queries": 1}
"""The least that still trains and scores."""


class Inherits(nn.BatchNorm2d):
    def forward(self, x):
        return F.silu(super().forward(x))


class Functional(nn.BatchNorm2d):
    def __init__(self, width):
        super().__init__(width)
        self.act = nn.SiLU(inplace=True)

    def forward(self, x):
        return self.act(F.batch_norm(x, self.running_mean, self.running_var, self.weight, self.bias, self.training))


class AlwaysTraining(nn.BatchNorm2d):
    def forward(self, x):
        return F.silu(F.batch_norm(x, None, None, self.weight, self.bias, training=True))


class ByHand(nn.BatchNorm2d):
    def forward(self, x):
        return x - self.running_mean[:, None, None]


def hooked(width):
    layer = nn.BatchNorm2d(width)
    layer.register_forward_hook(lambda _, __, result: F.silu(result))
    return layer


class Swish(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        ctx.slope = x.sigmoid() * (1 + x * (1 - x.sigmoid()))
        return F.silu(x)

    @staticmethod
    def backward(ctx, pull):
        (x,) = ctx.saved_tensors
        return pull * x.sigmoid() * (1 + x * (1 - x.sigmoid()))


class SwishOnce(Swish):
    backward = staticmethod(once_differentiable(Swish.backward))


class SwishFromOutsideTheGraph(Swish):
    @staticmethod
    def backward(ctx, pull):
        return pull * ctx.slope


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def then(function):
    return lambda width: nn.Sequential(nn.BatchNorm2d(width), Apply(function))


NORMS = {
    "plain": then(F.silu),
    "inherits": Inherits,
    "functional": Functional,
    "always training": AlwaysTraining,
    "hooked": hooked,
    "own function": then(Swish.apply),
    "once": then(SwishOnce.apply),
    "outside the graph": then(SwishFromOutsideTheGraph.apply),
    "by hand": ByHand,
    "numpy": then(lambda x: torch.from_numpy(x.numpy())),
}


class Cosine(nn.Linear):
    def forward(self, x):
        return 10 * F.linear(F.normalize(x), F.normalize(self.weight))


class Divided(nn.Linear):
    def forward(self, x):
        return x @ (self.weight / self.weight.norm(dim=1, keepdim=True)).T


class Scaled(nn.Linear):
    def __init__(self, *sizes):
        super().__init__(*sizes)
        self.scale = nn.Parameter(torch.tensor(3.0))

    def forward(self, x):
        return self.scale * super().forward(F.normalize(x))


HEADS = {
    "plain": nn.Linear,
    "scaled": Scaled,
    "cosine": Cosine,
    "divided": Divided,
    "weight norm": lambda *sizes: nn.utils.weight_norm(nn.Linear(*sizes)),
    "parametrised": lambda *sizes: nn.utils.parametrizations.weight_norm(nn.Linear(*sizes)),
}


class Net(nn.Module):
    def __init__(self, outputs="plain", norm="plain", head="plain", quirk=None):
        super().__init__()
        # One more feature than classes, which is the width of the head that a run tries first.
        self.conv, self.norm, self.fc = nn.Conv2d(3, 6, 3, stride=3), NORMS[norm](6), HEADS[head](6, 5)
        self.outputs, self.quirk = outputs, quirk
        if quirk == "weight norm":
            nn.utils.weight_norm(self.conv)
        if quirk == "lock":
            self.conv.guard = threading.Lock()
        if quirk == "lambda":
            self.first = lambda x: self.conv(x)

    def first(self, x):
        return checkpoint(self.conv, x, use_reentrant=False) if self.quirk == "checkpoint" else self.conv(x)

    def forward(self, x):
        features = self.norm(self.first(x)).mean((2, 3))
        return OUTPUTS[self.outputs](features, self.fc(features))

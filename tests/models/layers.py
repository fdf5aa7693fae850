"""Layers as people write them. Each maps (examples, 4) to (examples, 4)."""

import functools

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

from tests.models.modules import Apply, Swish, SwishFromOutsideTheGraph, SwishOnce


class Net(nn.Module):
    """`function(self, x)` of the given layers and parameters."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.function(self, x)


def linear():
    return nn.Linear(4, 4)


def block():
    return nn.Sequential(linear(), nn.Tanh(), linear())


class Cached(nn.Module):
    """Keeps a function of its weight in eval mode, in one of the ways that vision transformers do."""

    late = None

    def __init__(self, how):
        super().__init__()
        self.weight, self.how, self.table, self.kept = nn.Parameter(torch.randn(4, 4) / 2), how, {}, None
        self.register_buffer("buffer", None, persistent=False)
        self.constant = torch.arange(4.0, dtype=torch.float64) / 4

    def train(self, mode=True):
        self.table, self.kept, self.buffer = {}, None, None
        if self.how == "in train()":
            self.kept = self.weight.detach().sin()
        return super().train(mode)

    @functools.cached_property
    def as_property(self):
        return self.weight.sin()

    def matrix(self):
        if self.training or self.how == "never" or (self.how == "without grad" and torch.is_grad_enabled()):
            return self.weight.sin()
        if self.how in ("in a dict", "without grad"):
            return self.table.setdefault("cpu", self.weight.sin())
        if self.how == "in a property":
            return self.as_property
        name = {"in a buffer": "buffer", "over a default": "late"}.get(self.how, "kept")
        if getattr(self, name) is None:
            setattr(self, name, self.weight.sin().detach() if self.how == "detached" else self.weight.sin())
        return getattr(self, name)

    def forward(self, x):
        return x @ self.matrix() + self.constant.to(x)


CACHES = "in a dict", "without grad", "in an attribute", "detached", "in a buffer", "in a property", "in train()"


class Recomputed(torch.autograd.Function):
    """Checkpointing of a library's own."""

    @staticmethod
    def forward(ctx, layer, x):
        ctx.layer, ctx.x = layer, x.detach()
        return layer(x)

    @staticmethod
    def backward(ctx, pull):
        with torch.enable_grad():
            ctx.layer(x := ctx.x.requires_grad_()).backward(pull)
        return None, x.grad


class Clamped(nn.Linear):
    def forward(self, x):
        self.weight.data = torch.renorm(self.weight.data, 2, 0, 0.25)
        return super().forward(x)


def listed():
    layer = linear()
    return Net(lambda net, x: x @ net.weights[0] + net.layer(x), layer=layer, weights=[layer.weight])


def tied():
    first, second = linear(), linear()
    second.weight = first.weight
    return nn.Sequential(first, nn.Tanh(), second)


def counting(net, x):
    net.calls += 1
    net.seen.append(x)
    net.total += x.detach().sum()
    return net.layer(x)


def slope_in_the_inputs(net, x):
    with torch.enable_grad():
        x = x.clone().requires_grad_()
        return torch.autograd.grad(net.block(x).sum(), x, create_graph=True)[0]


def attention():
    layer = nn.TransformerEncoderLayer(2, 1, 3, dropout=0, batch_first=True, layer_norm_eps=0.1)
    return Net(lambda net, x: net.layer(x.view(-1, 2, 2)).flatten(1), layer=layer)


def pooled():
    convolution = nn.Sequential(nn.Conv1d(1, 2, 3, padding=1), nn.ReLU(inplace=True), nn.MaxPool1d(2), nn.Flatten())
    return nn.Sequential(nn.Unflatten(1, (1, 4)), convolution)


def recurrent(kind):
    return Net(lambda net, x: net.rnn(x.view(-1, 2, 2))[0][:, -1], rnn=kind(2, 4, batch_first=True))


LAYERS = {
    "linear": linear,
    "tanh": nn.Tanh,
    "gelu": nn.GELU,
    "prelu": nn.PReLU,
    "hardsigmoid": nn.Hardsigmoid,
    "convolution, relu and max-pool": pooled,
    "batch norm": lambda: nn.BatchNorm1d(4, eps=0.1),
    "batch norm in eval mode": lambda: nn.BatchNorm1d(4).eval(),
    "cumulative batch norm": lambda: nn.BatchNorm1d(4, eps=0.1, momentum=None),
    "layer norm": lambda: nn.LayerNorm(4, eps=0.1),
    "group norm": lambda: nn.GroupNorm(1, 4, eps=0.1),
    "attention": attention,
    "lstm": lambda: recurrent(nn.LSTM),
    "gru": lambda: recurrent(nn.GRU),
    "tied": tied,
    "used twice": lambda: Net(lambda net, x: net.layer(net.layer(x).tanh()), layer=linear()),
    "in a list": listed,
    "weight norm": lambda: parametrizations.weight_norm(linear()),
    "weight norm by a hook": lambda: nn.utils.weight_norm(linear(), dim=1),
    "weight norm of the whole": lambda: parametrizations.weight_norm(linear(), dim=None),
    "spectral norm in eval mode": lambda: parametrizations.spectral_norm(linear()).eval(),
    "orthogonal": lambda: parametrizations.orthogonal(linear(), orthogonal_map="cayley"),
    "checkpoint": lambda: Net(lambda net, x: checkpoint(net.block, x, use_reentrant=False), block=block()),
    "own function": lambda: Apply(Swish.apply),
    "distances": lambda: Net(lambda net, x: torch.cdist(x, net.centres), centres=nn.Parameter(torch.randn(4, 4))),
    "branch on a value": lambda: Net(lambda net, x: net.layer(x if x[0, 0] > 0.1 else -x), layer=linear()),
    "keeps a record": lambda: Net(counting, layer=linear(), calls=0, seen=[], total=torch.zeros(())),
    "unused": lambda: Net(lambda net, x: x, layer=linear()),
}
REFUSED = {
    "once differentiable": (lambda: Apply(SwishOnce.apply), "differentiated twice"),
    "outside the graph": (lambda: Apply(SwishFromOutsideTheGraph.apply), "differentiated twice"),
    "own checkpoint": (lambda: Net(lambda net, x: Recomputed.apply(net.layer, x), layer=linear()), "runs again"),
    "clamps its weight": (lambda: Clamped(4, 4), "changes its weight"),
}
CHECKPOINTS = {
    "reentrant": lambda net, x: checkpoint(net.block, x, use_reentrant=True),
    "nested": lambda net, x: checkpoint(lambda x: checkpoint(net.block, x, use_reentrant=False), x, use_reentrant=True),
    "sequential": lambda net, x: checkpoint_sequential(net.block, 2, x, use_reentrant=False),
}
EMBEDDINGS = {
    "padding": lambda: nn.Sequential(nn.Embedding(6, 4, padding_idx=0), Apply(lambda x: x.mean(1))),
    "padding from the end": lambda: Net(
        lambda net, x: F.embedding(x, net.rows, -1).sum(1), rows=nn.Parameter(torch.randn(6, 4))
    ),
    "sparse": lambda: nn.Sequential(nn.Embedding(6, 4, sparse=True), Apply(lambda x: x.mean(1))),
    "by frequency": lambda: nn.Sequential(nn.Embedding(6, 4, scale_grad_by_freq=True), Apply(lambda x: x.mean(1))),
    **{f"bag {mode}": functools.partial(nn.EmbeddingBag, 6, 4, mode=mode) for mode in ("sum", "mean", "max")},
    **{
        f"padded bag {mode}": functools.partial(nn.EmbeddingBag, 6, 4, mode=mode, padding_idx=1)
        for mode in ("mean", "max")
    },
    "bag with offsets": lambda: Net(
        lambda net, x: net.bag(x.flatten(), 3 * torch.arange(len(x)), x.flatten().to(net.bag.weight) / 6),
        bag=nn.EmbeddingBag(6, 4, mode="sum"),
    ),
}


def classifier(*layers):
    return nn.Sequential(*layers, nn.Tanh(), nn.Linear(4, 3)).double()

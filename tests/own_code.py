"""What a user would keep in a package of their own."""

import torch
from torch import nn

from metasplit.meta import Outcome, adapt


class Net(nn.Module):
    def __init__(self, width=4):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(3, width, 3, stride=2), nn.BatchNorm2d(width), nn.Tanh(), nn.Dropout(0.5))
        self.neck = nn.Sequential(nn.Flatten(), nn.LazyLinear(8), nn.BatchNorm1d(8), nn.Tanh())
        self.neck(self.body(torch.zeros(2, 3, 16, 16)))
        self.unused = nn.Parameter(torch.ones(1))
        self.fc = nn.Linear(8, 1000)

    def forward(self, x):
        return self.fc(self.neck(self.body(x)))


def halved_envelope(task, w0):
    weights, _ = adapt(task, w0)
    return Outcome(task.lam / 2 * (w0 - weights), weights, metrics={"moved": (w0 - weights).norm(dim=1)})


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.fc = nn.TransformerEncoderLayer(16, 2, 8, batch_first=True), nn.Linear(16, 2)

    def forward(self, x):
        return self.fc(self.layer(x[:, 0]).mean(1))


class FunctionalNorm(nn.Module):
    def __init__(self, softmax=False):
        super().__init__()
        self.fc, self.last = nn.Linear(768, 2), nn.Softmax(1) if softmax else nn.LogSoftmax(1)

    def forward(self, x):
        return self.last(self.fc(nn.functional.batch_norm(x, None, None, training=True).flatten(1)))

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

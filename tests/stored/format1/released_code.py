"""A rule and a module as a user of the first release wrote them. This text is part of their runs' hashes."""

from torch import nn

from metasplit.meta import Outcome, adapt

SHARE = 0.5


def blended(task, w0):
    weights, lowest = adapt(task, w0)
    _, gradient = task.outer.loss_and_gradient(weights)
    return Outcome(SHARE * (gradient + task.lam * (w0 - weights)), weights, lowest)


class Net(nn.Module):
    def __init__(self, width=2):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(1, width, 4, stride=4), nn.BatchNorm2d(width), nn.Tanh(), nn.Flatten())
        self.fc = nn.Linear(16 * width, 2)

    def forward(self, x):
        return self.fc(self.body(x))

"""Turns examples with any number of each class into tasks that have equally many, as every training task has.

Weighting the loss is not enough. The mean of ten examples lies nearer to any query than one example does, and the
centre of the features, batch statistics and minibatches all lean towards the larger classes.
"""

import math

import torch
from torch import Tensor

LARGEST_TASK = 2000  # examples, unless there are more classes. A ridge head's time grows with their cube
FEWEST_IN_REFERENCE = 4  # of each class
STEADYING_EXAMPLES = 4  # each class's spread is pooled with the mean spread, which counts as this many examples


def balanced_tasks(labels: Tensor) -> Tensor:
    """Rows of (tasks, examples), in rounds of one from each class. Together the tasks have every example."""
    shot = _shot(labels)
    tasks = math.ceil(int(labels.bincount().max()) / shot)
    return _rounds(labels, tasks * shot).view(tasks, -1)


def balanced_reference(labels: Tensor) -> Tensor:
    """The rows of one such task that is large enough to stand for them all. Small classes may repeat in it."""
    return _rounds(labels, max(_shot(labels), 1 if is_balanced(labels) else FEWEST_IN_REFERENCE)).flatten()


def distinct_reference(labels: Tensor) -> Tensor:
    """As many rows as a task may have, for statistics that serve all tasks. A row that repeated would seem typical."""
    return torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))[:LARGEST_TASK].sort().values


def is_balanced(labels: Tensor) -> bool:
    return len(labels.bincount().unique()) == 1


def levelling(outputs: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """The matrix and bias that give every class's output the same spread, and the same level on the other classes.

    The output of a class with few examples is the noisiest, and would win more than its share by chance.
    """
    classes, counts = outputs.shape[1], labels.bincount().to(outputs)
    others = 1 - torch.eye(classes).to(outputs)
    centring = 1 - others - 1 / classes
    groups = [outputs[labels.to(outputs.device) == label] @ centring for label in range(classes)]
    squares = torch.cat([group - group.mean(0) for group in groups]).square().sum(0)
    variances = squares + STEADYING_EXAMPLES * squares.mean() / (len(labels) - classes)
    # An example is evidence only as far as the tasks left it out, so nearly equal classes are left nearly as they are.
    left_out = 1 - counts.min() / counts
    strength = (left_out * counts).sum() / counts.sum()
    scales = (variances.mean() / variances).nan_to_num(1.0) ** (strength / 2)  # identical examples have no spread
    means, evidence = torch.stack([group.mean(0) for group in groups]) * scales, left_out[:, None] * others
    excess = means - (evidence * means).sum() / evidence.sum()
    return scales[:, None] * centring, -strength * (evidence * excess).sum(0) / (evidence.sum(0) + 1)


def _shot(labels: Tensor) -> int:
    counts = labels.bincount()
    parts = math.ceil(int(counts.min()) / max(1, LARGEST_TASK // len(counts)))
    return math.ceil(int(counts.min()) / parts)


def _rounds(labels: Tensor, count: int) -> Tensor:
    """A larger class is shuffled, since neighbouring files are often alike."""
    counts, generator, columns = labels.bincount().tolist(), torch.Generator().manual_seed(0), []
    shot = _shot(labels)
    for label, size in enumerate(counts):
        rows = (labels == label).nonzero()[:, 0]
        rows = rows[torch.randperm(size, generator=generator)] if size > shot else rows
        columns.append(rows[torch.arange(count) % size])
    return torch.stack(columns, dim=1)

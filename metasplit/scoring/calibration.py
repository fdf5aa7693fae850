"""Cross-validation on a user's examples: how often a classifier is right, how sure it may be, and what is familiar."""

import math
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

FOLDS = 5
UNFAMILIAR_SHARE = 0.05  # of held-out examples
OWN_LEAD = 12.0  # with nothing held out: how far an example's own logit lies above its others
ROWS_AT_ONCE = 1024

Outputs = Callable[[Tensor], tuple[Tensor, Tensor]]
"""From the rows of some examples to the features and the outputs of all, for a classifier fitted on those rows."""


class HeldOut(NamedTuple):
    """What classifiers made of examples that they were not fitted on. A class's only example is never among them."""

    labels: Tensor
    outputs: Tensor
    likeness: Tensor

    @property
    def weights(self) -> Tensor:
        """Each class weighs the same, and they sum to 1."""
        shares = 1 / self.labels.bincount()[self.labels].double()
        return shares / shares.sum()

    @property
    def accuracy(self) -> float:
        return min(1.0, round(float(self.weights @ (self.outputs.argmax(1) == self.labels).double()), 12))

    @property
    def size(self) -> float:
        """How many examples of equal weight would tell as much."""
        return 1 / float(self.weights.square().sum())

    def confusions(self) -> list[tuple[int, int, int]]:
        """Two classes, and how often either was taken for the other. The commonest come first."""
        pairs = zip(self.labels.tolist(), self.outputs.argmax(1).tolist(), strict=True)
        counted = Counter((min(pair), max(pair)) for pair in pairs if pair[0] != pair[1])
        return sorted(((*pair, count) for pair, count in counted.items()), key=lambda one: (-one[2], one))


class Calibrated(nn.Module):
    """From features and outputs to each class's probability, and whether the picture is like any of the examples."""

    examples: Tensor
    scale: Tensor
    least_likeness: Tensor

    def __init__(self, examples: Tensor, scale: Tensor, least_likeness: Tensor) -> None:
        super().__init__()
        for name, value in (("examples", examples), ("scale", scale), ("least_likeness", least_likeness)):
            self.register_buffer(name, value)

    def forward(self, features: Tensor, outputs: Tensor) -> tuple[Tensor, Tensor]:
        return (self.scale * outputs.double()).softmax(1), likeness(features, self.examples) >= self.least_likeness


def likeness(features: Tensor, examples: Tensor) -> Tensor:
    """The cosine to the nearest of the `examples`, which have length 1."""
    return (F.normalize(features) @ examples.T).amax(1)


def cross_validate(outputs_of: Outputs, labels: Tensor) -> HeldOut | None:
    """None with one example a class."""
    counts, generator = labels.bincount(), torch.Generator().manual_seed(0)
    if counts.max() < 2:
        return None
    folds = torch.full_like(labels, -1)
    for label in (counts > 1).nonzero()[:, 0]:
        folds[labels == label] = torch.randperm(int(counts[label]), generator=generator) % FOLDS
    parts = []
    for fold in range(int(folds.max()) + 1):
        is_held = folds == fold
        features, outputs = (one.cpu() for one in outputs_of((~is_held).nonzero()[:, 0]))
        known = F.normalize(features[~is_held])
        alike = torch.cat([likeness(some, known) for some in features[is_held].split(ROWS_AT_ONCE)])
        parts.append((labels[is_held], outputs[is_held].double(), alike.double()))
    return HeldOut(*map(torch.cat, zip(*parts, strict=True)))


def calibrate(features: Tensor, outputs: Tensor, labels: Tensor, held_out: HeldOut | None) -> Calibrated:
    """`features` and `outputs` are the examples' own, from the classifier that was fitted on them all."""
    if held_out is None:
        scale, least = _usual_scale(outputs.double().cpu(), labels), -math.inf
    else:
        scale, least = _fitted_scale(held_out), _least_likeness(held_out.likeness)
    numbers = (torch.tensor(one, dtype=torch.float64, device=features.device) for one in (scale, least))
    return Calibrated(F.normalize(features), *numbers)


def _fitted_scale(held_out: HeldOut) -> float:
    """The inverse temperature at which the held-out examples' mean confidence is their accuracy.

    The accuracy counts one more right and one more wrong answer, so that a few examples never give certainty.
    """
    outputs, weights, count = held_out.outputs, held_out.weights, held_out.size
    wanted, spread = (held_out.accuracy * count + 1) / (count + 2), float(outputs.std(1).mean())
    if not _stands_out(spread, outputs):
        return 1.0
    low, high = 1e-3 / spread, 1e3 / spread
    for _ in range(40):
        middle = math.sqrt(low * high)
        low, high = (middle, high) if weights @ (middle * outputs).softmax(1).amax(1) < wanted else (low, middle)
    return low


def _usual_scale(outputs: Tensor, labels: Tensor) -> float:
    """Heads differ by orders of magnitude in the size of their outputs, and this gives them all one size."""
    classes = outputs.shape[1]
    lead = float(outputs.gather(1, labels[:, None]).mean() - outputs.mean()) * classes / (classes - 1)
    return OWN_LEAD / lead if _stands_out(lead, outputs) else 1.0


def _stands_out(difference: float, outputs: Tensor) -> bool:
    """From rounding, which is all that tells identical classes apart."""
    return difference > 1e-5 * float(outputs.abs().max())


def _least_likeness(alike: Tensor) -> float:
    """A new picture of a known class falls below the k-th lowest of n held-out ones k times in n + 1."""
    ordered = alike.sort().values
    if (rank := int(UNFAMILIAR_SHARE * (len(alike) + 1))) >= 1:
        return float(ordered[rank - 1])
    # Too few for that. Their spread tells how far beyond the lowest it lies.
    from scipy.stats import t  # slow to import

    spread = float(alike.std()) * math.sqrt(1 + 1 / len(alike))
    return min(float(ordered[0]), float(alike.mean()) + t.ppf(UNFAMILIAR_SHARE, len(alike) - 1) * spread)

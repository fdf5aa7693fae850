"""The head that `fit` uses without a run: a linear discriminant on an encoder's vectors."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from metasplit.meta.heads import one_hot

PRIOR_EXAMPLES = 100  # how many the identity counts as, beside the examples' covariance. 30 to 400 do nearly as well


class Discriminant(nn.Module):
    """Its outputs are the cosines between a vector and each class's mean, once both are centred and whitened.

    Whitening shrinks the directions in which the examples of a class differ, such as the light or the background.
    With one example a class there are none, and this is the nearest mean.
    """

    directions: Tensor
    shrinking: Tensor
    centre: Tensor
    means: Tensor

    def __init__(self, directions: Tensor, shrinking: Tensor, centre: Tensor, means: Tensor) -> None:
        super().__init__()
        for name, value in {"directions": directions, "shrinking": shrinking, "centre": centre, "means": means}.items():
            self.register_buffer(name, value.contiguous())

    @staticmethod
    def fit(vectors: Tensor, labels: Tensor) -> "Discriminant":
        x, labels = F.normalize(vectors), labels.to(vectors.device)
        members = one_hot(labels, int(labels.max()) + 1, x.dtype).T
        means = members @ x / members.sum(1, keepdim=True)
        _, spreads, directions = torch.linalg.svd(x - means[labels], full_matrices=False)
        # The covariance within classes, scaled to a mean eigenvalue of 1, has this weight beside the identity.
        weight = (len(x) - len(means)) / PRIOR_EXAMPLES
        variances = x.shape[1] * spreads.square() / spreads.square().sum().clamp_min(1e-12)
        shrinking = 1 - (1 + weight * variances).rsqrt()
        means = _whitened(means, directions, shrinking)
        # Each class's mean has length 1, so that one with few examples is no further from a query than the others.
        return Discriminant(directions, shrinking, means.mean(0), F.normalize(means - means.mean(0)))

    def forward(self, vectors: Tensor) -> tuple[Tensor, Tensor]:
        """The whitened vectors, and the outputs."""
        features = _whitened(F.normalize(vectors), self.directions, self.shrinking)
        return features, F.normalize(features - self.centre) @ self.means.T


def _whitened(vectors: Tensor, directions: Tensor, shrinking: Tensor) -> Tensor:
    return vectors - (vectors @ directions.T * shrinking) @ directions

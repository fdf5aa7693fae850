"""The head that `fit` uses without a run: a linear discriminant on an encoder's vectors."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Discriminant(nn.Module):
    """Its outputs are the cosines between a vector and each class's mean, after centring and whitening."""

    centre: Tensor
    whitening: Tensor
    means: Tensor

    def __init__(self, centre: Tensor, whitening: Tensor, means: Tensor) -> None:
        super().__init__()
        for name, value in (("centre", centre), ("whitening", whitening), ("means", means)):
            self.register_buffer(name, value)

    @staticmethod
    def fit(vectors: Tensor, labels: Tensor) -> "Discriminant":
        x = F.normalize(vectors)
        means = torch.stack([x[labels == c].mean(0) for c in labels.unique()])
        return Discriminant(means.mean(0), torch.eye(x.shape[1]), F.normalize(means - means.mean(0)))

    def forward(self, vectors: Tensor) -> tuple[Tensor, Tensor]:
        features = (F.normalize(vectors) - self.centre) @ self.whitening
        return features, F.normalize(features) @ self.means.T

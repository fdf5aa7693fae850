"""The linear tasks of Bai et al.: x ~ N(0, I), y = xᵀw + noise, and w ~ N(centroid, I/d)."""

import sys
from collections.abc import Sequence

import numpy as np

from metasplit.data.episodes import Batch, EpisodeSource, Shape, episode_generator


class LinearEpisodes(EpisodeSource):
    def __init__(self, dim: int, noise: float, seed: int) -> None:
        super().__init__()
        self.fingerprint = f"linear-{dim}-{noise!r}-{seed}"
        self.centroid = np.random.default_rng(seed).normal(0, dim**-0.5, dim)
        self._noise, self.array_shape = noise, (dim,)

    def sample(self, split: str, seed: int, index: int, count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """One task's inputs, targets and true weights."""
        rng, dim = episode_generator(split, seed, index), len(self.centroid)
        weights = self.centroid + rng.normal(0, dim**-0.5, dim)
        draws = rng.standard_normal((count, dim + 1))
        return draws[:, :dim], draws[:, :dim] @ weights + self._noise * draws[:, dim], weights

    def draw(self, split: str, seed: int, indices: Sequence[int], shape: Shape) -> Batch:
        inputs, targets, _ = zip(*(self.sample(split, seed, index, shape.per_class) for index in indices), strict=True)
        return Batch(self._send(np.stack(inputs)), self._send(np.stack(targets)))

    def capacity(self, split: str) -> tuple[Shape, str]:
        return Shape(1, sys.maxsize), ""

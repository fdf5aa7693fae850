"""Episodes from a store, gathered on the device that trains."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from metasplit.data.episodes import ALL, Batch, EpisodeSource, Shape, episode_generator, round_robin_labels
from metasplit.data.settings import DataSettings
from metasplit.data.standards import is_standard
from metasplit.data.store import SPLITS, Store

TURNS = 4
NEGLIGIBLE_COPIES = 0.005  # of the scored images; the benchmarks themselves have a few
RESIDENT_SHARE = 0.3  # of a GPU's free memory; the rest is for activations


class ImageEpisodes(EpisodeSource):
    def __init__(self, store: Store, settings: DataSettings) -> None:
        super().__init__()
        self.store, self.fingerprint = store, store.fingerprint
        self._settings = settings
        self._resident: Tensor | None = None
        self._starts, self._sizes = (
            {**each, ALL: np.concatenate([each[split] for split in SPLITS])} for each in (store.starts, store.sizes)
        )

    def move_to(self, device: torch.device) -> None:
        super().move_to(device)
        self._resident, images = None, self.store.images
        if device.type == "cuda" and images.nbytes < RESIDENT_SHARE * torch.cuda.mem_get_info(device)[0]:
            self._resident = torch.empty(images.shape, dtype=torch.uint8, device=device)
            for start in range(0, len(images), 4096):
                self._resident[start : start + 4096] = torch.tensor(images[start : start + 4096])

    def capacity(self, split: str) -> tuple[Shape, str]:
        names = [name for part in (SPLITS if split == ALL else [split]) for name in self.store.classes[part]]
        sizes = self._sizes[split]
        return Shape(len(names) * self._turns(split), int(sizes.min())), names[sizes.argmin()]

    def describe(self) -> dict[str, Any]:
        return {
            "form": self.store.manifest["form"],
            "standard": is_standard(self._settings.name, self.store),
            "classes": {split: len(sizes) for split, sizes in self.store.sizes.items()},
            "images": {split: int(sizes.sum()) for split, sizes in self.store.sizes.items()},
            "duplicates_across_splits": len(self.store.manifest["duplicates"]),
        }

    def leaks(self) -> list[str]:
        scored = int(self.store.sizes["val"].sum() + self.store.sizes["test"].sum())
        counts = {
            "are in more than one split": len(self.store.manifest["duplicates"]),
            "of val and test repeat another of their class": self.store.manifest["repeats"],
        }
        return [
            f"{count} images {problem}, which raises the scores. Remove the copies."
            for problem, count in counts.items()
            if count > NEGLIGIBLE_COPIES * scored
        ]

    def draw(self, split: str, seed: int, indices: Sequence[int], shape: Shape) -> Batch:
        generators = [episode_generator(split, seed, index) for index in indices]
        chosen = [self._choose(rng, split, shape) for rng in generators]
        rows = np.stack([rows for rows, _ in chosen])
        images = self._send(self.store.images[rows]) if self._resident is None else self._resident[self._send(rows)]
        if self._turns(split) > 1:
            images = _rotate(images, self._send(np.stack([turns for _, turns in chosen])))
        if split == "train" and self._settings.augment:
            images = _resample(images, self._send(np.stack([self._jitter(rng, rows.shape[1]) for rng in generators])))
        return Batch(images, round_robin_labels(len(indices), shape, self.device))

    def _turns(self, split: str) -> int:
        return TURNS if split == "train" and self._settings.rotations else 1

    def _choose(self, rng: np.random.Generator, split: str, shape: Shape) -> tuple[np.ndarray, np.ndarray]:
        """Rows of the store and quarter turns. The classes come in random order, which makes their labels fresh."""
        starts, sizes = self._starts[split], self._sizes[split]
        turns, classes = np.divmod(rng.choice(len(sizes) * self._turns(split), shape.way, replace=False), len(sizes))
        # A prefix of a permutation, so that asking for more queries leaves the support as it is.
        rows = np.stack([starts[c] + rng.permutation(sizes[c])[: shape.per_class] for c in classes], axis=1)
        return rows.ravel(), np.tile(turns, shape.per_class)

    def _jitter(self, rng: np.random.Generator, count: int) -> np.ndarray:
        """The source row and column of each pixel: a shift of up to a tenth, and for photographs a mirror image."""
        size = self.store.images.shape[1]
        reach = max(1, size // 10)
        source = np.clip(np.arange(size) + rng.integers(-reach, reach + 1, (count, 2, 1)), 0, size - 1)
        if self._settings.name not in ("glyphs", "omniglot"):
            mirrored = rng.random(count) < 0.5
            source[mirrored, 1] = source[mirrored, 1, ::-1]
        return source


def _rotate(images: Tensor, turns: Tensor) -> Tensor:
    result = images
    for turn in range(1, TURNS):
        result = torch.where(turns[..., None, None, None] == turn, images.rot90(turn, (2, 3)), result)
    return result.contiguous()


def _resample(images: Tensor, source: Tensor) -> Tensor:
    rows, columns = source[:, :, 0, :, None, None], source[:, :, 1, None, :, None]
    return images.gather(2, rows.expand_as(images)).gather(3, columns.expand_as(images))

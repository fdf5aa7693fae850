"""Episodes from a store, gathered on the device that trains."""

import copy
import functools
import hashlib
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from metasplit.data.augmentation import AUGMENTATIONS, TURNS, rotate
from metasplit.data.class_names import meaningful_names
from metasplit.data.episodes import ALL, Batch, DataClass, EpisodeSource, Shape, episode_generator, round_robin_labels
from metasplit.data.settings import DataSettings
from metasplit.data.standards import is_standard
from metasplit.data.store import SPLITS, Store

NEGLIGIBLE_COPIES = 0.005  # of the scored images; the benchmarks themselves have a few
RESIDENT_SHARE = 0.3  # of a GPU's free memory; the rest is for activations


class StoreEpisodes(EpisodeSource):
    def __init__(self, store: Store, settings: DataSettings) -> None:
        super().__init__()
        self.store, self.fingerprint = store, store.fingerprint
        self._settings = settings
        self.array_shape = None if store.has_pictures else store.examples.shape[1:]
        self.is_encoded = bool(store.manifest.encoder)
        self._resident: Tensor | None = None
        self._places: np.ndarray | None = None  # of the rows in `_resident`, where that has only some
        names = {split: np.array(list(store.classes[split]), dtype=object) for split in SPLITS}
        self._names, self._starts, self._sizes = (
            {**each, ALL: np.concatenate([each[split] for split in SPLITS])}
            for each in (names, store.starts, store.sizes)
        )
        self._meaningful = meaningful_names(self._names[ALL].tolist())
        self._seed_offsets: dict[str, int] = {}  # of the splits that lost classes
        # A query that is a copy of an example would be right for nothing. Earlier runs keep their episodes.
        copies = store.manifest.repeats, len(store.manifest.duplicates)
        self.leaves_out_copies = any(map(self._are_many, copies)) and not settings.legacy
        self.scores_copies = self._are_many(copies[0]) and not self.leaves_out_copies
        self._distinct: dict[range, np.ndarray] = {}

    def move_to(self, device: torch.device) -> None:
        super().move_to(device)
        self._resident, examples = None, self.store.examples
        if device.type == "cuda" and examples.nbytes < RESIDENT_SHARE * torch.cuda.mem_get_info(device)[0]:
            self._resident = torch.empty(examples.shape, dtype=getattr(torch, examples.dtype.name), device=device)
            for start in range(0, len(examples), 4096):
                self._resident[start : start + 4096] = torch.tensor(examples[start : start + 4096])

    def capacity(self, split: str) -> tuple[Shape, str]:
        if not len(names := self._names[split]):
            return Shape(0, 0), ""
        sizes = np.array([len(self._rows(split, index)) for index in range(len(names))])
        return Shape(len(names) * self.turns(split), int(sizes.min())), names[sizes.argmin()]

    def classes(self, split: str) -> list[DataClass]:
        rows = map(range, self._starts[split], self._starts[split] + self._sizes[split])
        return [
            DataClass(
                name,
                name in self._meaningful,
                functools.partial(self.store.digests, own),
                functools.partial(self.store.source_digests, own),
            )
            for name, own in zip(self._names[split], rows, strict=True)
        ]

    def without(self, names: Collection[str]) -> "StoreEpisodes":
        fewer, unwanted = copy.copy(self), set(names)
        kept = {
            split: np.array([split == "train" or name not in unwanted for name in own], dtype=bool)
            for split, own in self._names.items()
        }
        fewer._names, fewer._starts, fewer._sizes = (
            {split: values[kept[split]] for split, values in each.items()}
            for each in (self._names, self._starts, self._sizes)
        )
        # Under the same seed, fewer classes can still give the same first episode, by which scores are told apart.
        fewer._seed_offsets = self._seed_offsets | {
            split: int.from_bytes(hashlib.sha256(repr(starts.tolist()).encode()).digest()[:8], "big")
            for split, starts in fewer._starts.items()
            if not kept[split].all()
        }
        return fewer

    def describe(self) -> dict[str, Any]:
        is_whole = all(len(self._sizes[split]) == len(self.store.sizes[split]) for split in SPLITS)
        return {
            "form": self.store.manifest.form,
            "split": self.store.split_source,
            "warnings": self.store.manifest.warnings,
            "standard": is_standard(self._settings.name, self.store) and is_whole,
            "classes": {split: len(self._sizes[split]) for split in SPLITS},
            "images": {split: int(self._sizes[split].sum()) for split in SPLITS},
            "duplicates_across_splits": len(self.store.manifest.duplicates),
        }

    def leaks(self) -> list[str]:
        warnings, manifest = list(self.store.manifest.warnings), self.store.manifest
        if self._are_many(count := len(manifest.duplicates)):
            dropped, kept = (
                ". Those of training classes are left out of the scores",
                ", which raises the scores. Remove the copies",
            )
            warnings.append(f"{count} images are in more than one split{dropped if self.leaves_out_copies else kept}.")
        if self._are_many(count := manifest.repeats):
            outcome = "and are left out" if self.leaves_out_copies else "which raises the scores. Remove the copies"
            warnings.append(f"{count} images of val and test repeat another of their class, {outcome}.")
        return warnings

    def _are_many(self, copies: int) -> bool:
        return bool(copies > NEGLIGIBLE_COPIES * (self.store.sizes["val"].sum() + self.store.sizes["test"].sum()))

    def _rows(self, split: str, index: int) -> np.ndarray:
        """Those that episodes draw from, for one class of the split."""
        start, size = int(self._starts[split][index]), int(self._sizes[split][index])
        if split == "train" or not self.leaves_out_copies:
            return np.arange(start, start + size)
        if (own := range(start, start + size)) not in self._distinct:
            rows = dict(zip(self.store.digests(own), own, strict=True))
            new = [row for digest, row in rows.items() if digest not in self._training_digests]
            # With more, it is a training class under another name, which the weights' own record catches.
            self._distinct[own] = np.array(new if len(rows) - len(new) < max(2, size / 10) else list(rows.values()))
        return self._distinct[own]

    @functools.cached_property
    def _training_digests(self) -> set[bytes]:
        return set(self.store.digests(range(self.training_images()))) if self.store.manifest.duplicates else set()

    def draw(self, split: str, seed: int, indices: Sequence[int], shape: Shape) -> Batch:
        rows, turns, generators = self.choose(split, seed, indices, shape)
        augment = "shift" if split == "train" and self._settings.augment else None
        inputs = self._inputs(rows, turns if self.turns(split) > 1 else None, augment, generators)
        return Batch(inputs, round_robin_labels(len(indices), shape, self.device))

    def through(self, function: Callable[[Tensor], Tensor], split: str, most: int) -> "StoreEpisodes | None":
        if self._sizes[split].sum() > most:
            return None
        rows = np.concatenate([self._rows(split, index) for index in range(len(self._names[split]))])
        parts = np.split(rows, range(0, len(rows), 64 if self.store.has_pictures else 1024)[1:])
        mapped = copy.copy(self)
        mapped._resident = torch.cat([function(self._inputs(part[None], None, None, []))[0] for part in parts])
        mapped._places = np.zeros(len(self.store.examples), np.int64)
        mapped._places[rows] = np.arange(len(rows))
        return mapped

    def choose(
        self, split: str, seed: int, indices: Sequence[int], shape: Shape
    ) -> tuple[np.ndarray, np.ndarray, list[np.random.Generator]]:
        """Each episode's rows of the store, their quarter turns, and the generator that goes on to augment them."""
        generators = [episode_generator(split, seed + self._seed_offsets.get(split, 0), index) for index in indices]
        rows, turns = zip(*(self._choose(rng, split, shape) for rng in generators), strict=True)
        return np.stack(rows), np.stack(turns), generators

    def rows_of(self, split: str) -> np.ndarray:
        """All that its episodes draw from, in ascending order."""
        return np.sort(np.concatenate([self._rows(split, index) for index in range(len(self._names[split]))]))

    def first_episode(self, split: str, seed: int, shape: Shape) -> bytes:
        if self.is_encoded:  # devices round the vectors differently, and the fingerprint tells what is in each row
            return self.choose(split, seed, [0], shape)[0].astype("<i8").tobytes()
        return super().first_episode(split, seed, shape)

    def training_images(self) -> int:
        return int(self._sizes["train"].sum())

    def draw_examples(self, seed: int, indices: Sequence[int], count: int, augment: str | None) -> Batch:
        generators = [np.random.default_rng([seed, index]) for index in indices]
        epochs, places = np.divmod(np.array(indices)[:, None] * count + np.arange(count), self.training_images())
        rows = np.empty_like(places)
        for epoch in np.unique(epochs):
            rows[epochs == epoch] = _shuffled(self.training_images(), seed, int(epoch))[places[epochs == epoch]]
        starts = self._starts["train"]
        labels, turns = starts.searchsorted(rows, side="right") - 1, None  # the training split comes first in a store
        if self.turns("train") > 1:
            turns = np.stack([rng.integers(TURNS, size=count) for rng in generators])
            labels += len(starts) * turns
        return Batch(self._inputs(rows, turns, augment, generators), self._send(labels))

    def _inputs(
        self, rows: np.ndarray, turns: np.ndarray | None, augment: str | None, generators: list[np.random.Generator]
    ) -> Tensor:
        rows = rows if self._places is None else self._places[rows]
        images = (
            self._send(self.store.examples.take(rows, 0))
            if self._resident is None
            else _rows_of(self._resident, self._send(rows))
        )
        if turns is not None:
            images = rotate(images, self._send(turns))
        if augment is None or not self.store.has_pictures:
            return images
        (draw, apply), mirrors = AUGMENTATIONS[augment], self._settings.may_be_mirrored
        count, size = images.shape[1:3]
        return apply(images, self._send(np.stack([draw(rng, count, size, mirrors) for rng in generators])))

    def turns(self, split: str) -> int:
        return TURNS if split == "train" and self._settings.rotations and self.store.has_pictures else 1

    def _choose(self, rng: np.random.Generator, split: str, shape: Shape) -> tuple[np.ndarray, np.ndarray]:
        """Rows of the store and quarter turns. The classes come in random order, which makes their labels fresh."""
        count = len(self._names[split])
        turns, classes = np.divmod(rng.choice(count * self.turns(split), shape.way, replace=False), count)
        # A prefix of a permutation, so that asking for more queries leaves the support as it is.
        rows = np.stack([rng.permutation(self._rows(split, c))[: shape.per_class] for c in classes], axis=1)
        return rows.ravel(), np.tile(turns, shape.per_class)


def _rows_of(table: Tensor, rows: Tensor) -> Tensor:
    return table.index_select(0, rows.flatten()).unflatten(0, rows.shape)


@functools.lru_cache(maxsize=4)
def _shuffled(images: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch, images]).permutation(images)

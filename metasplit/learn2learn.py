"""Bridges to learn2learn, in both directions. The package itself is imported only by `meta_dataset`."""

import hashlib
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from metasplit.config.composition import compose
from metasplit.config.settings import EvalSettings
from metasplit.data.episodes import (
    Batch,
    GivenEpisodes,
    Shape,
    episode_generator,
    global_generators_from,
    round_robin_labels,
)
from metasplit.data.preparation import open_store
from metasplit.data.settings import DataSettings
from metasplit.data.store import SPLITS, Store, refuse_shared_classes
from metasplit.errors import MetasplitError
from metasplit.schema import build

__all__ = ["TasksetEpisodes", "meta_dataset"]

PROBED_TASKS = 50


class TasksetEpisodes(GivenEpisodes):
    """Episodes from three `Taskset`s of square images, for `train(episodes=...)`.

    `white` is the value of a white pixel in them: learn2learn gives 255 for miniImageNet and 1 for the others.
    """

    def __init__(self, train: Any, val: Any, test: Any, *, white: float = 1.0) -> None:
        super().__init__()
        self._tasksets, self._white = dict(zip(SPLITS, (train, val, test), strict=True)), white
        self._refuse_leaks()
        digest, self._capacity = hashlib.sha256(repr(float(white)).encode()), {}
        for split in SPLITS:
            tasks = [self._sample(split, 0, index) for index in range(4)]
            self._capacity[split] = Shape(min(map(len, tasks)), min(len(group) for task in tasks for group in task))
            images = torch.cat([group for task in tasks for group in task])
            digest.update(repr(len(self._tasksets[split].dataset)).encode() + images.numpy().tobytes())
            brightest = float(images.abs().max())
            if not white / 32 < brightest < 32 * white:
                raise MetasplitError(
                    f"The {split} Taskset has pixels up to {brightest:g}, but white={white:g}. Set white to 1 or 255."
                )
        self.fingerprint, self._image_shape = digest.hexdigest()[:16], images.shape[1:]

    def data_settings(self) -> DataSettings:
        channels, size, _ = self._image_shape
        return build(DataSettings, {"name": "taskset", "size": size, "channels": channels})

    def defaults(self) -> dict[str, Any]:
        """Tasksets fix their own way, and the starter set's short test is not meant for them."""
        return {"recipe": "short", "eval.episodes": EvalSettings().episodes}

    def capacity(self, split: str) -> tuple[Shape, str]:
        return self._capacity[split], "in a task of the Taskset"

    def draw(self, split: str, seed: int, indices: Sequence[int], shape: Shape) -> Batch:
        tasks = [self._sample(split, seed, index)[: shape.way] for index in indices]
        rounds = [torch.stack([group[: shape.per_class] for group in task], dim=1).flatten(0, 1) for task in tasks]
        images = torch.stack(rounds).permute(0, 1, 3, 4, 2).contiguous() * (255 / self._white)
        return Batch(self._send(images.numpy()), round_robin_labels(len(indices), shape, self.device))

    def _sample(self, split: str, seed: int, index: int) -> list[Tensor]:
        """The images of each class, with the classes in random order."""
        rng, taskset = episode_generator(split, seed, index), self._tasksets[split]
        with global_generators_from(rng):
            images, labels = taskset.get_task(taskset.sample_task_description())
        if images.ndim != 4 or images.shape[2] != images.shape[3]:
            raise MetasplitError(
                f"The {split} Taskset gives {tuple(images.shape)}. It must give (images, channels, size, size)."
            )
        images, labels = images.cpu().float(), labels.cpu()
        return [images[labels == label] for label in rng.permutation(labels.unique().numpy()).tolist()]

    def _refuse_leaks(self) -> None:
        """Labels can be compared only between Tasksets that sample from one data set, as those of its Omniglot do."""
        sources, labels = {}, {}
        for split, taskset in self._tasksets.items():
            sampled = getattr(taskset.task_transforms[0], "dataset", taskset.dataset)
            with global_generators_from(episode_generator(split, 0, 0)):
                tasks = [[item.index for item in taskset.sample_task_description()] for _ in range(PROBED_TASKS)]
            if any(len(set(rows)) < len(rows) for rows in tasks):
                raise MetasplitError(
                    f"The {split} Taskset repeats images in a task, so queries would be in the support. "
                    "Sample without replacement."
                )
            labels[split] = [str(sampled.indices_to_labels[row]) for rows in tasks for row in rows]
            while hasattr(sampled, "indices_to_labels") and hasattr(sampled, "dataset"):
                sampled = sampled.dataset
            sources[split] = sampled.fingerprint if isinstance(sampled, _StoreDataset) else id(sampled)
        for pair in itertools.combinations(SPLITS, 2):
            if sources[pair[0]] == sources[pair[1]]:
                refuse_shared_classes({split: labels[split] for split in pair}, "the Tasksets")


class _StoreDataset(Dataset[tuple[Tensor, int]]):
    def __init__(self, store: Store, split: str) -> None:
        first = sum(len(store.sizes[earlier]) for earlier in SPLITS[: SPLITS.index(split)])
        self.labels: list[int] = (first + np.repeat(np.arange(len(store.sizes[split])), store.sizes[split])).tolist()
        self.fingerprint = store.fingerprint
        self._images = store.examples[store.starts[split][0] :][: len(self.labels)]

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        return torch.tensor(self._images[index]).permute(2, 0, 1).contiguous() / 255, self.labels[index]


def meta_dataset(split: str, **settings: Any) -> Any:
    """One split of a data set as a `MetaDataset`: pixels from 0 to 1, and labels that no other split uses."""
    if split not in SPLITS:
        raise MetasplitError(f"split must be train, val or test, not {split!r}.")
    try:
        from learn2learn.data import MetaDataset
    except ImportError as error:
        raise MetasplitError(
            "learn2learn is not installed. Run scripts/install_learn2learn.sh, from metasplit's repository."
        ) from error
    dataset = _StoreDataset(open_store(compose(settings).data), split)
    return MetaDataset(dataset, indices_to_labels=dict(enumerate(dataset.labels)))

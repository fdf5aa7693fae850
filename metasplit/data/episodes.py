"""Episodes: each is a pure function of a seed, a split and an index."""

import contextlib
import random
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from metasplit.data.settings import DataSettings
from metasplit.data.store import SPLITS

ALL = "all"  # the classes of every split together, for scoring a run that was trained on other data
_GLOBAL_GENERATORS = threading.RLock()


class Batch(NamedTuple):
    """Tasks on the leading axis. Within a task, examples come in rounds of one from each class."""

    inputs: Tensor
    targets: Tensor


class Shape(NamedTuple):
    way: int
    per_class: int


class Sampling(NamedTuple):
    """Which training tasks a run sees."""

    shape: Shape
    seed: int
    meta_batch: int
    pool: int | None
    """How many different tasks there are, if they come round again."""


class DataClass(NamedTuple):
    """One class of a data set, with what tells it from the classes of other data."""

    name: str
    """No other class of this data has it, in any split."""
    is_named: bool
    """False if the name is only a number, such as `17` or `class-000017`, and so means nothing in other data."""
    digests: Callable[[], list[bytes]]
    """16 bytes for each picture as it is stored, which depends on data.size and data.channels. It reads the pixels."""
    source_digests: Callable[[], list[bytes]]
    """The same for each picture before resizing, in any lossless form. Empty for a store that has no record of them.

    An RGB picture that is stored at its own size has one digest of both kinds, so the two can be pooled in one set.
    """


class EpisodeSource(ABC):
    fingerprint: str
    leaves_out_copies = False
    """Whether validation and tests pass over pictures that the data holds more than once."""
    scores_copies = False
    """Whether they have many such pictures, which raise the scores."""
    is_encoded = False
    """Whether its examples are an encoder's vectors."""
    array_shape: tuple[int, ...] | None = None
    """Of one example. None for pictures, which run from 0 to 255 as (rows, columns, channels)."""

    def __init__(self) -> None:
        self.device = torch.device("cpu")

    def move_to(self, device: torch.device) -> None:
        """From now on, `draw` returns tensors on `device`."""
        self.device = device

    @abstractmethod
    def draw(self, split: str, seed: int, indices: Sequence[int], shape: Shape) -> Batch:
        """Safe to call from several threads."""

    @abstractmethod
    def capacity(self, split: str) -> tuple[Shape, str]:
        """The largest episode that a split can always give, and the name of the class that limits it."""

    def first_episode(self, split: str, seed: int, shape: Shape) -> bytes:
        """The first episode's content, which vouches for the sampler."""
        return self.draw(split, seed, [0], shape).inputs.cpu().numpy().tobytes()

    def classes(self, split: str) -> list[DataClass]:
        """Those that the split (or ALL) draws from, in order and without rotations. Empty where they are not known."""
        return []

    def without(self, names: Collection[str]) -> "EpisodeSource":
        """The same data, with the classes of these names left out of val, test and ALL. This source stays as it is.

        The training episodes and `fingerprint` do not change, nor does a split that loses no class. One that does has
        other episodes, so its scores have another fingerprint. `capacity` tells whether enough classes remain.
        """
        return self

    def through(self, function: Callable[[Tensor], Tensor], split: str, most: int) -> "EpisodeSource | None":
        """The split's episodes, after each of its examples has passed `function` once, as the inputs of one task.

        None if it has more than `most` examples, or no list of them.
        """
        return None

    def training_images(self) -> int:
        """How many examples the training classes have. Data that has only tasks has none."""
        return 0

    def draw_examples(self, seed: int, indices: Sequence[int], count: int, augment: str | None) -> Batch:
        """Groups of `count` training images with their classes. In order, they go through one shuffle after another."""
        raise NotImplementedError

    def describe(self) -> dict[str, Any]:
        """What `results.json` records about the data."""
        return {}

    def leaks(self) -> list[str]:
        """Warnings about anything in the data that would raise the scores, or that was passed over in reading it."""
        return []

    def _send(self, array: np.ndarray) -> Tensor:
        tensor = torch.from_numpy(array)
        # From pinned memory the copy is queued, so the host goes on to the next episodes while the GPU works.
        return (tensor.pin_memory() if self.device.type == "cuda" else tensor).to(self.device, non_blocking=True)


class GivenEpisodes(EpisodeSource):
    """Those that a program hands to `train` and `evaluate`."""

    @abstractmethod
    def data_settings(self) -> DataSettings:
        """What a run records in place of its own."""

    @abstractmethod
    def defaults(self) -> dict[str, Any]:
        """The keywords of `train` that suit them."""


def episode_generator(split: str, seed: int, index: int) -> np.random.Generator:
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=((*SPLITS, ALL).index(split), index)))


def round_robin_labels(tasks: int, shape: Shape, device: torch.device) -> Tensor:
    return torch.arange(shape.way, device=device).repeat(tasks, shape.per_class)


@contextlib.contextmanager
def global_generators_from(rng: np.random.Generator) -> Iterator[None]:
    """For code that draws from those of Python, NumPy and PyTorch. They are put back afterwards."""
    seed = int(rng.integers(2**32))
    with _GLOBAL_GENERATORS, torch.random.fork_rng(devices=[]):
        python_state, numpy_state = random.getstate(), np.random.get_state()
        random.seed(seed)
        np.random.seed(seed)
        torch.default_generator.manual_seed(seed)
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)

"""Episodes from a function that makes one task."""

import contextlib
import hashlib
import sys
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import ArrayLike

from metasplit.data.episodes import Batch, GivenEpisodes, Shape, episode_generator, global_generators_from
from metasplit.data.settings import DataSettings
from metasplit.data.store import SPLITS
from metasplit.errors import MetasplitError

FINGERPRINTED = 32  # tasks of each split
FEW = Shape(1, 2)


class Episodes(Protocol):
    """What `train(episodes=...)` takes: a function, or an object that can be called."""

    def __call__(self, split: str, rng: np.random.Generator, way: int, count: int, /) -> tuple[ArrayLike, ArrayLike]:
        """The inputs and targets of one task of "train", "val" or "test", with its chance drawn from `rng`.

        Labels, which are whole numbers or names, make it `count` examples of each of `way` classes, in any order.
        Floats make it a regression on `count` examples, and `way` is then 1.
        """


class SampledEpisodes(GivenEpisodes):
    def __init__(self, sample: Episodes, source: str = "", is_built_in: bool = False) -> None:
        """`source` is a digest of its code. A user's function may also draw from the global generators."""
        super().__init__()
        self._sample, self._is_built_in = sample, is_built_in
        inputs, targets = self._sampled("train", episode_generator("train", 0, 0), FEW)
        self._input_shape, self._target_shape = inputs.shape[1:], targets.shape[1:]
        self._outputs = targets[0].size if targets.dtype.kind == "f" else None
        are_square = inputs.ndim == 4 and inputs.shape[1] == inputs.shape[2] and inputs.shape[3] in (1, 3)
        self.array_shape = None if are_square and inputs.dtype == np.uint8 else self._input_shape or (1,)
        self._shape = FEW if self._outputs else Shape(2, 2)
        if self._digest(1) != self._digest(1):
            raise MetasplitError("`episodes` gives two different tasks for one seed. Draw all its chance from `rng`.")
        drawn = (self._sampled("train", episode_generator("train", 0, index), Shape(1, 8))[1] for index in range(8))
        if self._outputs and all((one == one[0].round()).all() for one in drawn):
            raise MetasplitError(
                "`episodes` gives floats, which make a regression, but each task has one whole number for all its "
                "targets. Give class labels as integers."
            )
        self.fingerprint = hashlib.sha256(source.encode() + self._digest(FINGERPRINTED)).hexdigest()[:16]

    def data_settings(self) -> DataSettings:
        if self.array_shape is None:
            size, _, channels = self._input_shape
            return DataSettings("episodes", size=size, channels=channels, outputs=self._outputs)
        return DataSettings("episodes", shape=self.array_shape, outputs=self._outputs)

    def defaults(self) -> dict[str, Any]:
        if self._outputs:
            return {"data": "sine"}
        return {"data": "arrays"} if self.array_shape else {"data": "folder", "recipe": "short"}

    def capacity(self, split: str) -> tuple[Shape, str]:
        return Shape(1 if self._outputs else sys.maxsize, sys.maxsize), ""

    def draw(self, split: str, seed: int, indices: Sequence[int], shape: Shape) -> Batch:
        tasks = [self._task(split, episode_generator(split, seed, index), shape) for index in indices]
        return Batch(*(self._send(np.stack(part)) for part in zip(*tasks, strict=True)))

    def _task(self, split: str, rng: np.random.Generator, shape: Shape) -> tuple[np.ndarray, np.ndarray]:
        inputs, targets = self._sampled(split, rng, shape)
        form = inputs.shape[1:], targets.shape[1:], targets.dtype.kind == "f"
        if form != (self._input_shape, self._target_shape, bool(self._outputs)):
            raise MetasplitError(
                f"`episodes` gave a {split} task inputs of shape {form[0]} and {targets.dtype} targets of shape "
                f"{form[1]}, unlike its first task. Give every example the same shape and type."
            )
        if self.array_shape:
            inputs = inputs.reshape(len(inputs), *self.array_shape).astype(np.promote_types(inputs.dtype, np.float32))
        if self._outputs:
            order = slice(None) if self._is_built_in else rng.permutation(len(inputs))  # they may be sorted
            return inputs[order], targets.reshape(len(targets), -1)[order]
        rows = _in_rounds(targets, rng, shape, split)
        return inputs[rows], np.tile(np.arange(shape.way), shape.per_class)

    def _sampled(self, split: str, rng: np.random.Generator, shape: Shape) -> tuple[np.ndarray, np.ndarray]:
        call = f"episodes({split!r}, rng, way={shape.way}, count={shape.per_class})"
        try:
            with contextlib.nullcontext() if self._is_built_in else global_generators_from(rng):
                inputs, targets = map(_as_array, self._sample(split, rng, *shape))
        except Exception as error:
            raise MetasplitError(
                f"{call} failed ({type(error).__name__}: {error}). It must return inputs and targets. If that is too "
                "many examples, lower shot, eval.test_queries or eval.val_batches."
            ) from error
        if not (inputs.shape[:1] == targets.shape[:1] == (shape.way * shape.per_class,)):
            raise MetasplitError(
                f"{call} gave inputs of shape {inputs.shape} and targets of shape {targets.shape}. Both must begin "
                f"with way × count, which is {shape.way * shape.per_class}."
            )
        numbers = [inputs, targets] if targets.dtype.kind == "f" else [inputs]
        if not all(one.dtype.kind in "biuf" and np.isfinite(one).all() for one in numbers):
            raise MetasplitError(f"{call} gave values that are not finite numbers. Remove or replace them.")
        return inputs, targets

    def _digest(self, tasks: int) -> bytes:
        drawn = (self._task(s, episode_generator(s, 0, index), self._shape) for s in SPLITS for index in range(tasks))
        return hashlib.sha256(b"".join(_coarse(part) for task in drawn for part in task)).digest()


def _in_rounds(labels: np.ndarray, rng: np.random.Generator, shape: Shape, split: str) -> np.ndarray:
    """Rows with one of each class in turn. The classes are shuffled, so no output keeps a meaning across tasks."""
    names, counts = np.unique(labels, return_counts=True)
    if labels.ndim != 1 or counts.tolist() != [shape.per_class] * shape.way:
        raise MetasplitError(
            f"`episodes` gave a {split} task with {len(names)} classes of {counts.min()} to {counts.max()} examples. "
            f"It needs {shape.way} of {shape.per_class} each, with one label an example. For a regression, give floats."
        )
    return np.stack([rng.permutation(np.flatnonzero(labels == name)) for name in rng.permutation(names)], 1).ravel()


def _as_array(values: ArrayLike) -> np.ndarray:
    return values.detach().cpu().numpy() if isinstance(values, torch.Tensor) else np.asarray(values)


def _coarse(values: np.ndarray) -> bytes:
    """To three digits, since the last bits of a sine depend on the CPU."""
    fraction, exponent = np.frexp(values.astype(np.float64))
    return fraction.astype(np.float16).tobytes() + exponent.tobytes()

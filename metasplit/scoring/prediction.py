"""Classifies a user's images with a run and a few examples of each class."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from metasplit.data.images import ImageShape, decode, in_parallel
from metasplit.data.readers.base import ClassFiles, class_folders, images_under, report_skipped
from metasplit.errors import MetasplitError
from metasplit.runs.folder import RunFolder
from metasplit.scoring.adaptation import Adapter

QUERIES_AT_ONCE = 128

logger = logging.getLogger(__name__)


class Prediction(NamedTuple):
    path: str
    label: str
    confidence: float
    """The softmax probability of `label`. It is not calibrated."""


def classify(folder: RunFolder, support: Path, query: Path, overrides: Mapping[str, Any]) -> list[Prediction]:
    adapter = Adapter(folder, overrides)
    if adapter.data.name == "taskset":
        logger.warning("This run was trained on Tasksets, whose image transforms `predict` cannot apply.")
    classes, queries = _support_classes(support), _query_files(query)
    shape = ImageShape(adapter.data.size, adapter.data.channels)

    def load(files: Sequence[str]) -> Tensor:
        return torch.from_numpy(np.stack(list(in_parallel(lambda file: decode(file, shape).pixels, files))))

    names, counts = list(classes), torch.tensor([len(files) for files in classes.values()])
    adapter.fit(load([file for files in classes.values() for file in files]), torch.repeat_interleave(counts))
    predictions: list[Prediction] = []
    for start in range(0, len(queries), QUERIES_AT_ONCE):
        files = queries[start : start + QUERIES_AT_ONCE]
        confidences, best = (values.tolist() for values in adapter.logits(load(files)).softmax(1).max(1))
        predictions += map(Prediction, files, (names[index] for index in best), confidences)
    return predictions


def _support_classes(support: Path) -> ClassFiles:
    if not support.is_dir():
        raise MetasplitError(f"support={support} is not a folder. Give one with a subfolder of images for each class.")
    classes = class_folders(support)
    if len(classes) < 2:
        raise MetasplitError(
            f"support={support} has {len(classes)} class folders. It needs one for each class, and at least two."
        )
    return classes


def _query_files(query: Path) -> list[str]:
    if not query.exists():
        raise MetasplitError(f"query={query} does not exist. Give an image, or a folder of them.")
    skipped: list[str] = []
    files = images_under(query, skipped) if query.is_dir() else [str(query)]
    report_skipped(skipped)
    if not files:
        raise MetasplitError(f"query={query} holds no images. Give an image, or a folder of them.")
    return files

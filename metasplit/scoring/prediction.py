"""Classifies a user's images with a finished run and a few examples of each class."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from metasplit.data.episodes import Batch
from metasplit.data.images import ImageShape, decode, in_parallel
from metasplit.data.readers.base import ClassFiles, class_folders, images_under, report_skipped
from metasplit.errors import MetasplitError
from metasplit.runs.folder import RunFolder
from metasplit.runtime.hardware import numerics, resolve_hardware
from metasplit.scoring.rescoring import ADAPTATION_KEYS, reopen, restore_model
from metasplit.training.engine import build_model
from metasplit.training.learner import Learner
from metasplit.training.method import resolve_method

QUERIES_AT_ONCE = 128

logger = logging.getLogger(__name__)


class Prediction(NamedTuple):
    path: str
    label: str
    confidence: float
    """The softmax probability of `label`. It is not calibrated."""


def classify(folder: RunFolder, support: Path, query: Path, overrides: Mapping[str, Any]) -> list[Prediction]:
    settings, checkpoint = reopen(folder, overrides, ADAPTATION_KEYS)
    if settings.data.name == "linear":
        raise MetasplitError(f"{folder.path} was trained on data=linear, which has no images. Give a run on images.")
    if settings.data.name == "taskset":
        logger.warning("This run was trained on Tasksets, whose image transforms `predict` cannot apply.")
    classes, queries = _support_classes(support), _query_files(query)
    hardware = resolve_hardware(settings, checkpoint)
    model = build_model(settings, hardware)
    restore_model(model, settings, checkpoint, folder)
    learner = Learner(model, resolve_method(settings), settings, hardware, len(classes))
    shape = ImageShape(settings.data.size, settings.data.channels)

    def load(files: Sequence[str], labels: Tensor) -> Batch:
        images = torch.from_numpy(np.stack(list(in_parallel(lambda file: decode(file, shape), files))))
        return Batch(images[None].to(hardware.device), labels[None].to(hardware.device))

    names, counts = list(classes), torch.tensor([len(files) for files in classes.values()])
    labels = torch.repeat_interleave(counts)
    importance = (len(labels) / (len(counts) * counts[labels].double())).to(hardware.device, hardware.weight_dtype)
    predictions: list[Prediction] = []
    with numerics(settings.compute, hardware.device):
        examples = learner.objective(load([file for files in classes.values() for file in files], labels), importance)
        weights = learner.adapt_for_test(learner.vector(checkpoint["weights"]), examples, tasks=1)
        for start in range(0, len(queries), QUERIES_AT_ONCE):
            files = queries[start : start + QUERIES_AT_ONCE]
            with torch.no_grad():
                logits = learner.objective(load(files, labels.new_zeros(len(files)))).outputs(weights, examples)[0]
            if not logits.isfinite().all():
                raise MetasplitError("The inner loop diverged on this support folder. Lower inner.lr.")
            confidences, best = (values.tolist() for values in logits.softmax(1).max(1))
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

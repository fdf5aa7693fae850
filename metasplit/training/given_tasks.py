"""Checks the tensors that a user hands to `MetaLearner`, wherever a mistake would otherwise give a number."""

from typing import Any

import torch
from torch import Tensor

from metasplit.errors import MetasplitError


def joined(x: Any, y: Any, x_val: Any = None, y_val: Any = None) -> tuple[Tensor, Tensor]:
    sets = [(x, y)] if x_val is None and y_val is None else [(x, y), (x_val, y_val)]
    if not all(isinstance(part, Tensor) for pair in sets for part in pair):
        raise MetasplitError("x and y must be tensors, and so must both of x_val and y_val if either is given.")
    for inputs, targets in sets:
        alike = all(a.shape[:1] + a.shape[2:] == b.shape[:1] + b.shape[2:] for a, b in ((inputs, x), (targets, y)))
        if not alike or min(inputs.ndim, targets.ndim) < 2 or inputs.shape[:2] != targets.shape[:2] or not x.numel():
            shapes = ", ".join(str(tuple(part.shape)) for pair in sets for part in pair)
            raise MetasplitError(
                f"The tensors have the shapes {shapes}. Inputs and targets must both lead with (tasks, examples), "
                "which for `adapt` is (examples) alone, and two sets may differ only in their number of examples."
            )
    return torch.cat([inputs.detach() for inputs, _ in sets], 1), torch.cat([part.detach() for _, part in sets], 1)


def require_labels(targets: Tensor, classes: int, method: str) -> None:
    """A solved head makes its targets one-hot, and anything but a label would become a row of zeros."""
    if targets.is_floating_point() or targets.ndim != 2 or not ((targets >= 0) & (targets < classes)).all():
        raise MetasplitError(
            f"method={method} fits a head of {classes} outputs, so each example needs one whole number from 0 to "
            f"{classes - 1} as its target. For regression, use train-val with floats and the ridge head."
        )


def refuse_regression(targets: Tensor) -> None:
    """Cross-entropy takes any floats for probabilities. Over one output it is always 0."""
    if not targets.is_floating_point():
        return
    has_classes = targets.ndim > 2 and targets.shape[2] > 1
    if not (has_classes and (targets >= 0).all() and ((targets.sum(2) - 1).abs() < 0.02).all()):
        raise MetasplitError(
            "The default loss is cross-entropy, and these targets are floats but not probabilities. Give labels as "
            "torch.long, or a loss such as loss=torch.nn.functional.mse_loss."
        )

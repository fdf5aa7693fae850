"""Argument checks that the closed forms and the simulation settings share."""

import math
from numbers import Integral

import numpy as np
from numpy.typing import ArrayLike

from metasplit.errors import MetasplitError


def require_positive(name: str, value: float) -> None:
    if not 0 < value < math.inf:
        raise MetasplitError(f"{name}={value} is out of range: use a finite number above 0.")


def require_non_negative(name: str, value: float) -> None:
    if not 0 <= value < math.inf:
        raise MetasplitError(f"{name}={value} is out of range: use a finite number of at least 0.")


def require_integer(name: str, value: int, minimum: int) -> None:
    if not isinstance(value, Integral) or value < minimum:
        raise MetasplitError(f"{name}={value} is out of range: use an integer of at least {minimum}.")


def as_inputs(x: ArrayLike) -> np.ndarray:
    """The inputs of a pool of tasks as float64, of shape (tasks, n, d)."""
    inputs = np.asarray(x, dtype=np.float64)
    if inputs.ndim != 3 or inputs.size == 0:
        raise MetasplitError(f"x has shape {inputs.shape}: pass a non-empty array of shape (tasks, n, d).")
    if not np.isfinite(inputs).all():
        raise MetasplitError("x holds NaN or infinity: remove those examples.")
    return inputs


def as_labels(y: ArrayLike, x: np.ndarray) -> np.ndarray:
    """The labels that belong to `x` as float64, of shape (tasks, n)."""
    labels = np.asarray(y, dtype=np.float64)
    if labels.shape != x.shape[:2]:
        raise MetasplitError(f"y has shape {labels.shape}: pass one label for each row of x, shape {x.shape[:2]}.")
    if not np.isfinite(labels).all():
        raise MetasplitError("y holds NaN or infinity: remove those examples.")
    return labels

"""The outer update. Unlike `torch.optim`, it can drop a non-finite step without asking the host."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from metasplit.config.settings import OuterSettings

BETAS, EPSILON = (0.9, 0.999), 1e-8


class OuterState(NamedTuple):
    w0: Tensor
    """With the method's state after it, if it has any."""
    first_moment: Tensor
    second_moment: Tensor
    updates: Tensor
    """Steps that reached the weights."""

    @classmethod
    def start(cls, w0: Tensor) -> "OuterState":
        return cls(w0, torch.zeros_like(w0), torch.zeros_like(w0), w0.new_zeros((), dtype=torch.int64))


def outer_update(
    state: OuterState, gradient: Tensor, rate: float, settings: OuterSettings
) -> tuple[OuterState, Tensor]:
    """The next state, and the gradient's norm before clipping."""
    norm = gradient.norm()
    if settings.clip is not None:
        gradient = gradient * (settings.clip / norm).clamp_max(1)
    first, second, updates = state.first_moment, state.second_moment, state.updates + 1
    if settings.optimizer == "adam":
        first, second = first.lerp(gradient, 1 - BETAS[0]), second.lerp(gradient.square(), 1 - BETAS[1])
        first_bias, second_bias = (1 - beta ** updates.double() for beta in BETAS)
        gradient = first / first_bias / ((second / second_bias).sqrt() + EPSILON)
    proposed = OuterState(state.w0 - rate * gradient, first, second, updates)
    finite = norm.isfinite() & proposed.w0.isfinite().all()
    return OuterState(*(torch.where(finite, new, old) for new, old in zip(proposed, state, strict=True))), norm


def outer_rate(settings: OuterSettings, step: int, steps: int) -> float:
    """The rate of step number `step`, counted from 0."""
    done = step / steps
    return (
        settings.lr
        * {"constant": 1, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}[settings.schedule]
    )

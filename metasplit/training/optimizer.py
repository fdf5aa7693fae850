"""The outer update. Unlike `torch.optim`, it can drop a non-finite step without asking the host."""

import math
from collections.abc import Callable, Collection
from typing import NamedTuple

import torch
from torch import Tensor

from metasplit.config.settings import OuterSettings
from metasplit.models.base import Weights
from metasplit.models.layout import Layout
from metasplit.runtime.executor import Executor
from metasplit.runtime.graphs import Outputs

BETAS, EPSILON = (0.9, 0.999), 1e-8
NEWTON_SCHULZ = 3.4445, -4.7750, 2.0315  # of Jordan et al. (2024), for five rounds
MUON_RATE = 4  # as a multiple of Adam's, for its steps and its decay alike

Precondition = Callable[[Tensor, Tensor, Tensor | None], None]
"""Overwrites parts of a step's direction, from the momentum and the decay."""


class OuterState(NamedTuple):
    w0: Tensor
    """With the method's state and the inner Adam's after it, if there are any."""
    first_moment: Tensor
    second_moment: Tensor
    updates: Tensor
    """Steps that reached the weights."""

    @classmethod
    def start(cls, w0: Tensor) -> "OuterState":
        return cls(w0, torch.zeros_like(w0), torch.zeros_like(w0), w0.new_zeros((), dtype=torch.int64))


def outer_update(
    state: OuterState,
    gradient: Tensor,
    rate: float | Tensor,
    settings: OuterSettings,
    decay: Tensor | None = None,
    precondition: Precondition | None = None,
    carried: Tensor | None = None,
) -> tuple[OuterState, Tensor]:
    """The next state, and the gradient's norm before clipping. `decay` is each weight's, and is decoupled.

    `carried` replaces the end of w0, unless the step is dropped.
    """
    norm = gradient.norm()
    if settings.clip is not None:
        gradient = gradient * (settings.clip / norm).clamp_max(1)
    direction, first, second, updates = gradient, state.first_moment, state.second_moment, state.updates + 1
    if settings.optimizer != "sgd":
        first, second = first.lerp(gradient, 1 - BETAS[0]), second.lerp(gradient.square(), 1 - BETAS[1])
        first_bias, second_bias = (1 - beta ** updates.double() for beta in BETAS)
        direction = first / first_bias / ((second / second_bias).sqrt() + EPSILON)
    shrinking = None if decay is None else decay * state.w0
    if shrinking is not None:
        direction = direction + shrinking
    if precondition:
        precondition(direction, gradient.lerp(first, BETAS[0]), shrinking)
    proposed = OuterState(state.w0 - rate * direction, first, second, updates)
    if carried is not None:
        proposed.w0[-len(carried) :] = carried
    finite = norm.isfinite() & proposed.w0.sum().isfinite()
    if finite.is_cpu:  # where asking costs nothing, and choosing on the device would copy everything
        return proposed if finite else state, norm
    return OuterState(*(torch.where(finite, new, old) for new, old in zip(proposed, state, strict=True))), norm


class OuterOptimizer:
    """`outer_update` through the executor. Launched one by one, its small operations would keep a GPU waiting."""

    def __init__(
        self, executor: Executor, settings: OuterSettings, decay: Tensor | None, precondition: Precondition | None
    ) -> None:
        self._executor, self._settings, self._decay, self._precondition = executor, settings, decay, precondition

    def __call__(
        self, state: OuterState, gradient: Tensor, rate: float, carried: Tensor | None = None
    ) -> tuple[OuterState, Tensor]:
        # The rate is a tensor, or a graph would keep its first value.
        inputs = *state, gradient, gradient.new_full((), rate), *([] if carried is None else [carried])
        outputs = self._executor.update(self._update, *inputs)
        return OuterState(*(outputs[name] for name in OuterState._fields)), outputs["norm"]

    def _update(self, *inputs: Tensor) -> Outputs:
        w0, first, second, updates, gradient, rate, *carried = inputs
        state = OuterState(w0, first, second, updates)
        state, norm = outer_update(state, gradient, rate, self._settings, self._decay, self._precondition, *carried)
        return state._asdict() | {"norm": norm}


def muon(executor: Executor, layout: Layout, head: Collection[str], reduced: bool = False) -> Precondition:
    """The matrices between the first and the head follow their Nesterov momentum, with its singular values near 1.

    A `reduced` iteration runs in bfloat16, as Jordan et al.'s does.
    """
    alike: dict[torch.Size, list[str]] = {}
    for name in [name for name, shape in layout.shapes.items() if len(shape) > 1][1:]:
        if name not in head:
            alike.setdefault(layout.shapes[name], []).append(name)
    # Like tasks: a GPU stacks those of one shape, and a core takes one at a time. The largest start first.
    groups = list(alike.values()) if executor.chunk > 1 else [[name] for group in alike.values() for name in group]
    groups.sort(key=lambda group: -layout.shapes[group[0]].numel())

    def named(vector: Tensor) -> Weights:
        return layout.unflatten(vector[: layout.size])  # a method's state may follow

    def precondition(direction: Tensor, momentum: Tensor, shrinking: Tensor | None) -> None:
        directions, momenta, decays = named(direction), named(momentum), {} if shrinking is None else named(shrinking)

        def follow(group: list[str]) -> None:
            matrices = torch.stack([momenta[name].flatten(1) for name in group])
            steps = _orthogonalised(matrices.bfloat16() if reduced else matrices)
            for name, step in zip(group, steps, strict=True):
                directions[name].copy_(step.reshape(layout.shapes[name])).add_(decays.get(name, 0)).mul_(MUON_RATE)

        executor.each(follow, groups)

    return precondition


def _orthogonalised(matrices: Tensor) -> Tensor:
    if matrices.shape[1] > matrices.shape[2]:
        return _orthogonalised(matrices.mT).mT
    x, (a, b, c) = matrices / (matrices.norm(dim=(1, 2), keepdim=True) + EPSILON), NEWTON_SCHULZ
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


def outer_rate(settings: OuterSettings, step: int, steps: int) -> float:
    """The rate of step number `step`, counted from 0."""
    done = step / steps
    return (
        settings.lr
        * {"constant": 1, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}[settings.schedule]
    )

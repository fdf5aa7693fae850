"""Gives the batch norms of a user's adapted module the statistics of its examples."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm


@torch.no_grad()
def take_statistics(module: nn.Module, run: Callable[[], object]) -> None:
    """For the layers that are in training mode, so that after `.eval()` they give the same outputs in `run`."""
    seen: dict[Any, list[tuple[Tensor, Tensor]]] = defaultdict(list)

    def take(layer: nn.Module, arguments: tuple[Tensor, ...]) -> None:
        # The layer's own update would store the unbiased variance, which is not the one that it divides by.
        seen[layer].append(torch.var_mean(arguments[0].transpose(0, 1).flatten(1), dim=1, correction=0))

    norms = [layer for layer in module.modules() if isinstance(layer, _BatchNorm) and layer.training]
    hooks = [layer.register_forward_pre_hook(take) for layer in norms]
    if hooks:
        run()
    for hook in hooks:
        hook.remove()
    for layer, calls in seen.items():
        variances, means = map(torch.stack, zip(*calls, strict=True))
        # What the layer did not have stays out of its state dict, which so still fits the original.
        for name, value in (("running_mean", means[0]), ("running_var", variances[0])):
            layer.register_buffer(name, value.clone(), persistent=layer.track_running_stats)
        if len(calls) > 1:
            layer.register_buffer("means_in_turn", means, persistent=False)
            layer.register_buffer("variances_in_turn", variances, persistent=False)
            turns = _InTurn()
            layer.register_forward_pre_hook(turns)
            module.register_forward_pre_hook(turns.restart)


class _InTurn:
    """A layer that runs several times in a call has other statistics each time."""

    def __init__(self) -> None:
        self._turn = 0

    def restart(self, *_: Any) -> None:
        self._turn = 0

    def __call__(self, layer: Any, _: Any) -> None:
        if not layer.training:
            turn, self._turn = self._turn % len(layer.means_in_turn), self._turn + 1
            layer.running_mean = layer.means_in_turn[turn].clone()
            layer.running_var = layer.variances_in_turn[turn].clone()

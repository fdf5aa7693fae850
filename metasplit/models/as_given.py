"""A module and a loss exactly as the user gave them, on inputs of any kind."""

import contextlib
import functools
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.func import vmap

from metasplit.errors import MetasplitError
from metasplit.models.base import Model, Weights
from metasplit.models.calling import call, head_input

Loss = Callable[[Tensor, Tensor], Tensor]


class ModuleAsGiven(Model):
    """Its weights are the parameters that require a gradient. Each call gets copies of the buffers to update."""

    ends_in_head = False  # the module may do anything after its head, so it always runs whole

    def __init__(self, module: nn.Module, loss: Loss, head: str | None, vectorised: bool) -> None:
        self._module, self._loss, self._vectorised = module, loss, vectorised
        self._weights: Weights = {name: value for name, value in module.named_parameters() if value.requires_grad}
        if not self._weights or any(map(nn.parameter.is_lazy, self._weights.values())):
            raise MetasplitError("The module has no parameter to learn. Unfreeze some, and run any lazy layer once.")
        if len({(value.dtype, value.device) for value in self._weights.values()}) > 1:
            raise MetasplitError("The module's parameters differ in dtype or device. Move them all with module.to().")
        layers = {name: layer for name, layer in module.named_modules() if isinstance(layer, nn.Linear)}
        if head is not None and head not in layers:
            raise MetasplitError(f"head={head} must name an nn.Linear of the module. It has: {', '.join(layers)}.")
        self._head_name = next(reversed(layers), "") if head is None else head
        own = layers[self._head_name].named_parameters(self._head_name) if layers else ()
        names = tuple(name for name, _ in own)
        self.head = names if set(names) <= self._weights.keys() else ()

    def initial_weights(self, way: int, seed: int) -> Weights:
        return {name: value.detach() for name, value in self._weights.items()}

    def weight_dtype(self, activations: torch.dtype) -> torch.dtype:
        return activations

    def prepare(self, inputs: Tensor, precise: bool = False) -> Tensor:
        return inputs

    def features(self, weights: Weights, batch: Tensor, statistics_from: Tensor | None = None) -> Tensor:
        return self._run(functools.partial(head_input, self._head_name), weights, batch)

    def forward(self, weights: Weights, batch: Tensor, statistics_from: Tensor | None = None) -> Tensor:
        return self._run(_outputs, weights, batch)

    def mean_loss(self, outputs: Tensor, targets: Tensor, importance: Tensor | None) -> Tensor:
        together = self._vectorised and len(outputs) > 1
        losses = vmap(self._loss)(outputs, targets) if together else torch.stack([*map(self._loss, outputs, targets)])
        if losses.numel() != len(outputs):
            raise MetasplitError(f"loss must return one task's mean loss, not a tensor of {tuple(losses.shape[1:])}.")
        return losses.flatten()

    def accuracy(self, outputs: Tensor, targets: Tensor) -> Tensor | None:
        has_classes = outputs.shape[:-1] == targets.shape and targets.ndim == 2 and outputs.shape[-1] > 1
        return super().accuracy(outputs, targets) if has_classes and not targets.is_floating_point() else None

    def _run(self, function: Callable[..., Tensor], weights: Weights, batch: Tensor) -> Tensor:
        buffers = {name: value.expand(len(batch), *value.shape).clone() for name, value in self._module.named_buffers()}
        run, tensors = functools.partial(function, self._module), weights | buffers
        if self._vectorised and len(batch) > 1:
            return vmap(run, randomness="different")(tensors, batch)
        return torch.stack([run({name: value[k] for name, value in tensors.items()}, x) for k, x in enumerate(batch)])


def last_linear_to_run(module: nn.Module, inputs: Tensor) -> str | None:
    """Which need not be the last that the module defines."""
    names = {layer: name for name, layer in module.named_modules() if isinstance(layer, nn.Linear)}
    ran: list[str] = []
    with contextlib.ExitStack() as hooks, torch.no_grad(), torch.random.fork_rng(devices=[]):
        for layer in names:
            hooks.enter_context(layer.register_forward_pre_hook(lambda layer, _: ran.append(names[layer])))
        call(module, {name: value.clone() for name, value in module.named_buffers()}, inputs)
    return ran[-1] if ran else None


def _outputs(module: nn.Module, weights: Weights, inputs: Tensor) -> Tensor:
    if not isinstance(outputs := call(module, weights, inputs), Tensor):
        raise MetasplitError(
            f"The module returns a {type(outputs).__name__}. Wrap it in one that returns the one tensor for the loss."
        )
    return outputs

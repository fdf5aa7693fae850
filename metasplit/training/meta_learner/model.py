"""A module and a loss exactly as the user gave them, on inputs of any kind."""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from metasplit.errors import MetasplitError
from metasplit.models.base import Model, Weights
from metasplit.models.bridge.calling import Caller, Function, seeded
from metasplit.models.bridge.frozen_front import FrozenFronts
from metasplit.models.bridge.head import head_input, layer_tied_to, linear_layers
from metasplit.models.bridge.nested import Nesting, pick, tensors_of
from metasplit.training.meta_learner.checks import Checked, learned_weights, loss_function, working_dtype
from metasplit.training.meta_learner.examples import Examples


class Batch(NamedTuple):
    positions: Tensor
    """Of its examples in each task."""
    inputs: list[Tensor]
    seed: int | None
    """Of the module's random numbers, if they are the same in every call."""
    fronts: FrozenFronts | None


class Packing(NamedTuple):
    """How all that a loss needs of one task lies in one vector, since a method takes the outputs for one tensor."""

    outputs: Nesting
    parts: list[tuple[torch.Size, torch.dtype]]
    """The outputs' tensors, the offsets of the targets, and the loss's weights."""
    own: int
    """How many are the outputs' tensors."""

    def unpacked(self, vectors: Tensor) -> list[Tensor]:
        pieces = zip(vectors.split([shape.numel() for shape, _ in self.parts], dim=1), self.parts, strict=True)
        return [piece.reshape(len(vectors), *shape).to(dtype) for piece, (shape, dtype) in pieces]


class ModuleWeights(Model):
    """The parameters that require a gradient, and the head among them. It is all that is known before any example."""

    ends_in_head = False  # the module may do anything after its head, so it always runs whole

    def __init__(self, module: nn.Module, head: str | None) -> None:
        self.learned = learned_weights(module)
        self.dtype = working_dtype(self.learned)
        layers = linear_layers(module)
        if head is not None and head not in layers:
            raise MetasplitError(f"head={head} must name an nn.Linear of the module. It has: {', '.join(layers)}.")
        self._head_name = next(reversed(layers), "") if head is None else head
        self._head_layer, self._names = layers.get(self._head_name), {id(v): k for k, v in self.learned.items()}
        own = sorted(self._head_layer.parameters() if self._head_layer else (), key=lambda value: value.ndim == 0)
        self.head = tuple(self._names[id(value)] for value in own if id(value) in self._names)
        self._start = {name: value.detach() for name, value in self.learned.items()}

    def initial_weights(self, way: int, seed: int) -> Weights:
        return self._start

    def prepare(self, inputs: Tensor, precise: bool = False) -> Any:
        return inputs


class ModuleAsGiven(ModuleWeights):
    """On one call's tasks. What a method takes for inputs is the examples' `positions` in their task.

    Whatever else requires a gradient is a shared weight, so that each method gives it its own kind of gradient. For
    inputs and targets that weight is an offset of zero, since w0 is the same for all tasks.
    """

    def __init__(self, checked: Checked, inputs: Examples, targets: Examples, fixes_draws: bool) -> None:
        self._bridge, self._checked, self._inputs, self._targets = checked.module, checked, inputs, targets
        super().__init__(self._bridge.caller.state.module, checked.head)
        self._fixes_draws, self._packings = fixes_draws and self._bridge.is_random, dict[int, Packing]()
        self.outside: Weights = {}
        """What requires a gradient in the module or the loss, and is no parameter of the module."""
        self._module_names = {name: name for name in self.learned} | self._shared_with(self._bridge.caller)
        self._loss_names = self._shared_with(checked.loss.caller) if checked.loss else {}
        self.offsets: Weights = {
            f"<{role} {key}>": tensor
            for role, examples in (("input", inputs), ("target", targets))
            for key, tensor in examples.tensors.items()
            if tensor.requires_grad
        }
        """The examples that require a gradient, by the name of their offset."""
        self._offset_targets = [key for key in targets.tensors if f"<target {key}>" in self.offsets]
        self.shared = (*self.outside, *self.offsets)
        self._start |= {name: value.detach() for name, value in self.outside.items()}
        self._start |= {name: value.new_zeros(value.shape[1:]) for name, value in self.offsets.items()}

    def hold_shared(self) -> None:
        """For adapting, where nothing gets an outer gradient. Only the module's parameters are then weights."""
        self._start = {name: self._start[name] for name in self.learned}
        self._module_names, self._loss_names = (
            {own: name for own, name in names.items() if name in self.learned}
            for names in (self._module_names, self._loss_names)
        )
        self.shared = ()

    def copy_with(self, weights: Weights) -> nn.Module:
        return self._bridge.copy_with(weights)

    def method_targets(self, positions: Tensor) -> Tensor:
        """What a method takes for the targets. For a mapping or a tuple of them, that is the positions again."""
        return positions if self._targets.alone is None else _at(self._targets.alone.detach(), positions)

    def prepare(self, inputs: Tensor, precise: bool = False) -> Batch:
        seed = int(torch.randint(2**31, ())) if self._fixes_draws else None
        tensors = [_at(tensor.detach(), inputs) for tensor in self._inputs.tensors.values()]
        are_constant = not any(tensor.requires_grad for tensor in self._inputs.tensors.values())
        return Batch(inputs, tensors, seed, FrozenFronts() if are_constant else None)

    def features(self, weights: Weights, batch: Batch, statistics_from: Batch | None = None) -> Tensor:
        self._require_plain_head()
        return self._run(functools.partial(head_input, self._head_name, self._inputs.call), weights, batch)

    def forward(self, weights: Weights, batch: Batch, statistics_from: Batch | None = None) -> Tensor:
        besides = [_at(weights[f"<target {key}>"], batch.positions) for key in self._offset_targets]
        besides += [weights[name] for name in self._loss_names.values()]
        place, count = self._checked.logits if self._checked.gives_logits_only else None, batch.positions.shape[1]

        def outputs_of(module: nn.Module, *inputs: Tensor) -> Tensor:
            outputs = pick(self._inputs.call(module, *inputs), place or ())
            if isinstance(outputs, Tensor) and not besides:
                return outputs
            own = tensors_of(outputs)
            parts = [(one.shape, one.dtype) for one in own] + [(one.shape[1:], one.dtype) for one in besides]
            packing = Packing(Nesting(outputs), parts, len(own))
            if any(one.is_complex() for one in own) or self._packings.setdefault(count, packing).parts != parts:
                raise MetasplitError(
                    "The module's outputs must be real, and have the same shapes for the same number of examples. "
                    "Return only what the loss needs."
                )
            return torch.cat([one.flatten().to(self.dtype) for one in own])

        outputs = self._run(outputs_of, weights, batch)
        return torch.cat([outputs, *(one.reshape(len(one), -1) for one in besides)], dim=1) if besides else outputs

    def mean_loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        assert self._checked.loss is not None, "the ridge head has its own loss"
        nesting, own, besides = self._unpacked(outputs, targets)
        is_alone = self._targets.alone is not None
        given = {key: targets if is_alone else _at(one.detach(), targets) for key, one in self._targets.tensors.items()}
        for key in self._offset_targets:
            given[key] = given[key] + besides.pop(0)
        function, weights = loss_function(nesting, len(own), self._targets), zip(self._loss_names, besides, strict=True)
        return self._checked.loss.run(function, dict(weights), [*own, *given.values()])

    def accuracy(self, outputs: Tensor, targets: Tensor) -> Tensor | None:
        if self._checked.logits is None or self._targets.alone is None:
            return None
        if targets.shape[1] in self._packings:
            nesting, own, _ = self._unpacked(outputs, targets)
            outputs = pick(nesting.holding(own), () if self._checked.gives_logits_only else self._checked.logits)
        has_classes = outputs.shape[:-1] == targets.shape and targets.ndim == 2 and outputs.shape[-1] > 1
        return super().accuracy(outputs, targets) if has_classes and not targets.is_floating_point() else None

    def _run(self, function: Function, weights: Weights, batch: Batch) -> Tensor:
        inputs = [
            tensor + _at(weights[name], batch.positions) if (name := f"<input {key}>") in self.offsets else tensor
            for key, tensor in zip(self._inputs.tensors, batch.inputs, strict=True)
        ]
        state, device = self._bridge.caller.state, batch.positions.device
        with contextlib.nullcontext() if batch.seed is None else seeded(state, device, batch.seed):
            own_weights = {own: weights[name] for own, name in self._module_names.items()}
            return self._bridge.run(function, own_weights, inputs, batch.fronts)

    def _unpacked(self, outputs: Tensor, targets: Tensor) -> tuple[Nesting, Sequence[Tensor], list[Tensor]]:
        """The form of the module's outputs, their tensors, and what travels with them."""
        if (packing := self._packings.get(targets.shape[1])) is None:
            return Nesting(outputs), [outputs], []
        parts = packing.unpacked(outputs)
        return packing.outputs, parts[: packing.own], parts[packing.own :]

    def _shared_with(self, caller: Caller) -> dict[str, str]:
        """Our name for each tensor outside the caller's weights. A loss that reads the module's sees the task's."""
        names = {}
        for own, value in caller.held_outside().items():
            if id(value) not in self._names:
                self._names[id(value)] = name = f"<outside {len(self.outside)}>"
                self.outside[name] = value
            names[own] = self._names[id(value)]
        return names

    def _require_plain_head(self) -> None:
        """A solved head is written into the layer's own weight and bias, which must change nothing else."""
        layer, module = self._head_layer, self._bridge.caller.state.module
        own = [] if layer is None else [layer._parameters.get("weight"), *[layer.bias] * (layer.bias is not None)]
        is_tied = layer is not None and layer_tied_to(layer, module) is not None
        if is_tied or [self._names.get(id(value)) for value in own] != list(self.head):
            raise MetasplitError(
                f"This method solves for the head {self._head_name!r}, which must be a plain nn.Linear whose weights "
                "are learned, and are its own. Give it such a head, or use a method with inner steps."
            )


def _at(tensor: Tensor, positions: Tensor) -> Tensor:
    positions = positions.to(tensor.device)
    return tensor[torch.arange(len(positions), device=tensor.device)[:, None], positions]

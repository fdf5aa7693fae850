"""Adapts a run's weights to labelled examples, and gives the result as a plain module."""

import itertools
import logging
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from metasplit.config.checks import inner_rate_warnings
from metasplit.config.components import Components
from metasplit.errors import MetasplitError
from metasplit.models.base import Model, Weights
from metasplit.models.conv4 import Conv4
from metasplit.models.given_features import GivenFeatures, linear_layer
from metasplit.models.meta_model import Learned
from metasplit.models.objective import ModelObjective
from metasplit.models.own_module.batch_norm import BesideSupport
from metasplit.models.transforms import Transforms, insert_before
from metasplit.runs.folder import RunFolder
from metasplit.runtime.numerics import float32_products, numerics
from metasplit.scoring.balancing import balanced_reference, balanced_tasks, distinct_reference, is_balanced, levelling
from metasplit.scoring.reopening import ADAPTATION_KEYS, Reopened

PICTURES_AT_ONCE = {"cpu": 8, "cuda": 128}  # on a CPU, so that their feature maps stay in its cache

logger = logging.getLogger(__name__)


def open_classifying_run(folder: RunFolder, overrides: Mapping[str, Any]) -> tuple[Components, Learned]:
    run = Reopened(folder, overrides)
    if not (data := run.checkpoint.settings.data).has_classes:
        raise MetasplitError(
            f"{folder.path} was trained on data={data.name}, which has no images or classes. Give a run on classes."
        )
    return run.build_components(run.settings(overrides, ADAPTATION_KEYS)), run.checkpoint.learned


class Network(nn.Module):
    """Gives what a classifier's head reads, and its outputs. Without a plain `head`, the outputs stand for both."""

    def __init__(self, module: nn.Module, head: nn.Module | None, last: nn.Module | None) -> None:
        super().__init__()
        self.module, self.last = module, last
        self._head = next((name for name, layer in module.named_modules() if layer is head), None)
        self._runs_singly = any(isinstance(layer, BesideSupport) for layer in module.modules())
        self.eval()

    def plain(self) -> nn.Module:
        """A module that gives the outputs alone."""
        return self.module if self.last is None else nn.Sequential(self.module, self.last).eval()

    def forward(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        if self._head is None:
            outputs = self._outputs(inputs)
            return outputs - outputs.mean(1, keepdim=True), outputs
        seen: list[Tensor] = []
        with self.module.get_submodule(self._head).register_forward_pre_hook(
            lambda _, given, named: seen.extend([*given, *named.values()]), with_kwargs=True
        ):
            outputs = self._outputs(inputs)
        return (torch.cat([one[-1:] for one in seen]) if self._runs_singly else seen[0]).flatten(1), outputs

    def _outputs(self, inputs: Tensor) -> Tensor:
        return self.module(inputs) if self.last is None else self.last(self.module(inputs))


class Adapter:
    """Each class weighs the same, and batch norms keep the examples' statistics, so no query affects another."""

    def __init__(self, components: Components, learned: Learned, inputs: Tensor, labels: Tensor) -> None:
        """Pictures run from 0 to 255, as (examples, rows, columns, channels)."""
        self._components, self._inputs, self._labels = components, inputs, labels
        self._device, self._dtype = components.hardware.device, components.hardware.weight_dtype
        self._meta_model = components.meta_model(way := int(labels.max()) + 1)
        for warning in inner_rate_warnings(components.settings, components.algorithm, way):
            logger.warning(warning)
        self._parameters, model = self._meta_model.pack(learned), components.model
        runs_once = components.algorithm.keeps_backbone and model.has_features  # for all tasks and folds together
        self._reference = self._as_taken(
            inputs[distinct_reference(labels) if runs_once else balanced_reference(labels)]
        )
        if runs_once:
            weights = self._meta_model.unpack(self._parameters).weights
            backbone = plain_network(components, model, weights, self._reference, None, None)
            self._inputs = self._run(backbone, torch.arange(len(labels)))[0]
            self._meta_model = self._meta_model.with_model(GivenFeatures(model))

    def network(self) -> Network:
        """Adapted to all the examples. It takes pictures from 0 to 1, as (N, C, H, W)."""
        weights, centre, correction = self._adapted(torch.arange(len(self._labels)))
        return plain_network(self._components, self._components.model, weights, self._reference, centre, correction)

    def outputs(self, known: Tensor) -> tuple[Tensor, Tensor]:
        """The features and the outputs of all the examples, after adapting to those in the rows `known`."""
        return self._run(self._own_network(known, *self._adapted(known)), torch.arange(len(self._labels)))

    def _adapted(self, rows: Tensor) -> tuple[Weights, Tensor | None, nn.Module | None]:
        """The weights, the centre of the features, and a last layer if one is needed.

        Where the classes differ in size, the result stands for the mean of several balanced tasks' outputs. It has the
        mean of their weights, and the last layer restores their mean output and levels the classes.
        """
        labels = self._labels[rows]
        tasks, reference = rows[balanced_tasks(labels)], self._objective(rows[balanced_reference(labels)])
        total = mean_output = torch.zeros((), dtype=self._dtype)
        with numerics(self._components.settings.compute, self._device):
            for support in map(self._objective, tasks):
                with torch.enable_grad():
                    flat = _require_finite(self._meta_model.adapt(self._parameters, support))
                total = total + flat
                if len(tasks) > 1:
                    mean_output = mean_output + reference.outputs(flat, support)[0].mean(0) / len(tasks)
            flat = total / len(tasks)
            adapted = self._meta_model.layout.unflatten(flat[0]), self._centre(reference, flat)
            if len(tasks) == 1:
                return *adapted, None
            shift = _require_finite(mean_output - reference.outputs(flat, reference)[0].mean(0))
        if is_balanced(labels):
            return *adapted, linear_layer(torch.eye(len(shift)).to(shift), shift)
        matrix, bias = levelling(self._run(self._own_network(rows, *adapted, None), rows)[1] + shift, labels)
        return *adapted, linear_layer(matrix, matrix @ shift + bias)

    def _centre(self, reference: ModelObjective, weights: Tensor) -> Tensor | None:
        if self._components.transforms == Transforms():
            return None
        return self._meta_model.model.feature_mean(reference.backbone.features(weights))[0, 0]

    def _own_network(self, rows: Tensor, weights: Weights, centre: Tensor | None, last: nn.Module | None) -> Network:
        """One that takes the examples in the form in which they are kept here."""
        reference = self._as_taken(self._inputs[rows[balanced_reference(self._labels[rows])]])
        return plain_network(self._components, self._meta_model.model, weights, reference, centre, last)

    def _objective(self, rows: Tensor) -> ModelObjective:
        return self._meta_model.objective(*(each[rows][None].to(self._device) for each in (self._inputs, self._labels)))

    def _run(self, network: Network, rows: Tensor) -> tuple[Tensor, Tensor]:
        return run_network(network, self._inputs[rows], self._are_pictures(self._inputs))

    def _as_taken(self, inputs: Tensor) -> Tensor:
        """By a plain module."""
        inputs = inputs.to(self._device, self._dtype)
        return _channels_first(inputs) if self._are_pictures(inputs) else inputs

    def _are_pictures(self, inputs: Tensor) -> bool:
        return inputs.ndim == 4 and self._components.settings.data.array_shape is None


@torch.no_grad()
def run_network(network: nn.Module, inputs: Tensor, are_pictures: bool) -> tuple[Tensor, Tensor]:
    """Its features and outputs. Pictures run from 0 to 255, as (N, H, W, C)."""
    like = next(one for one in itertools.chain(network.parameters(), network.buffers()) if one.is_floating_point())
    at_once = 1024 if inputs.ndim == 2 else PICTURES_AT_ONCE[like.device.type]
    with float32_products(tf32_convolutions=False):
        parts = [
            network(_channels_first(some.to(like)) if are_pictures else some.to(like)) for some in inputs.split(at_once)
        ]
    features, outputs = map(torch.cat, zip(*parts, strict=True))
    return features, _require_finite(outputs)


def plain_network(
    components: Components,
    model: Model,
    weights: Weights,
    reference: Tensor,
    centre: Tensor | None,
    last: nn.Module | None,
) -> Network:
    """With the batch statistics of `reference`. The transforms come with the `centre` of the features, if at all."""
    with numerics(components.settings.compute, components.hardware.device):
        module = model.as_module(weights, reference)
    if isinstance(model, Conv4):  # nearly twice as fast on a CPU. A user's module may rely on the usual order
        module.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    name = "head" if isinstance(model, GivenFeatures) else model.head[0].removesuffix(".weight")
    # Whatever wraps the model puts the same prefix on every name.
    named = {path: layer for path, layer in module.named_modules() if f".{path}".endswith(f".{name}")}
    head = named[min(named, key=len)]
    if centre is not None:
        insert_before(name, module, components.transforms.layers(centre))
    return Network(module, head if model.has_features else None, last)


def restored_network(components: Components, classes: int, state: Weights) -> Network:
    """The network that had this state dict, made again without its examples."""
    data, model, hardware = components.settings.data, components.model, components.hardware
    count = next((len(value) for name, value in state.items() if name.endswith(".support")), 2)
    shape = count, *(data.array_shape or (data.channels, data.size, data.size))
    reference = torch.rand(shape, generator=torch.Generator()).to(hardware.device, hardware.weight_dtype)
    weights = {name: value.to(reference) for name, value in model.initial_weights(classes, 0).items()}
    centre = None if components.transforms == Transforms() else torch.zeros_like(weights[model.head[0]][0])
    last = linear_layer(reference.new_zeros(classes, classes), reference.new_zeros(classes))
    network = plain_network(components, model, weights, reference, centre, last if "last.bias" in state else None)
    try:
        network.load_state_dict(state)
    except RuntimeError as error:
        raise MetasplitError("The model's layers have changed since it was saved. Restore its code.") from error
    return network


def _channels_first(pictures: Tensor) -> Tensor:
    return pictures.permute(0, 3, 1, 2).contiguous() / 255


def _require_finite(values: Tensor) -> Tensor:
    if not values.isfinite().all():
        raise MetasplitError("The inner loop diverged on these examples. Lower inner.lr.")
    return values

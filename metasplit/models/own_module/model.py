"""An `nn.Module` as `train` uses it: with a new head, and each task's batch statistics."""

import fnmatch
import functools
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from metasplit.device_errors import reraise_if_of_the_device
from metasplit.errors import MetasplitError
from metasplit.models.base import Model, Weights
from metasplit.models.bridge.bridge import Bridge
from metasplit.models.bridge.calling import Caller, Function, copy_of
from metasplit.models.bridge.first_use import InputsError
from metasplit.models.bridge.frozen_front import FrozenFronts
from metasplit.models.bridge.head import head_input
from metasplit.models.bridge.module_state import ModuleState
from metasplit.models.bridge.naming import describe_failed, first_line
from metasplit.models.bridge.nested import pick
from metasplit.models.bridge.sample import Sample
from metasplit.models.own_module.batch_norm import (
    TASK_NORMS,
    BesideSupport,
    set_support,
    use_batch_statistics,
    with_statistics_of,
)
from metasplit.models.own_module.factory import Instance
from metasplit.models.own_module.head import (
    PREFIX,
    Logits,
    find_head,
    find_logits,
    find_predictions,
    passes_head_on,
    with_head,
)
from metasplit.models.own_module.inputs import InputForm, Standardise
from metasplit.models.settings import ModelSettings


class Batch(NamedTuple):
    inputs: Tensor
    fronts: FrozenFronts | None = None
    reduced: bool = False


class ModuleModel(Model):
    def __init__(
        self, instance: Instance, settings: ModelSettings, form: InputForm, outputs: int | None, trained: bool
    ) -> None:
        """`outputs` are those of a regression. A module that is `trained` is not asked whether it can be."""
        module, self._originals, self.brings_weights = instance
        self.autocasts = form.is_reduced
        self._form, self._outputs, self._standardise = form, outputs, Standardise(settings, form)
        if settings.head and isinstance(module, nn.DataParallel):
            raise MetasplitError(
                "The model is an nn.DataParallel, which cannot take a task's weights. Give its .module."
            )
        module.to(form.device, form.dtype).eval()  # eval turns dropout off
        x, prefix = self._standardise.stored(form.random(4))[0], "" if settings.head else PREFIX
        self._module = module = module if settings.head else self._with_head(module, x)
        if settings.batch_norm == "batch":
            use_batch_statistics(module)
        self._head_name = head = find_head(module, settings.head or "head", trained)
        self._head_layer: Any = module.get_submodule(head)
        self._keeps_head = bool(settings.head) and self._head_layer.out_features == outputs
        self.head = (f"{head}.weight", *([] if self._head_layer.bias is None else [f"{head}.bias"]))
        parameters = dict(module.named_parameters())
        learnable = [name for name, value in parameters.items() if value.requires_grad]
        adapted = learnable if settings.adapt is None else _matching("model.adapt", settings.adapt, module, prefix)
        self.shared = tuple(
            name for name in _matching("model.shared", settings.shared, module, prefix) if name not in self.head
        )
        self._trained = [name for name in parameters if name in {*adapted, *self.shared, *self.head}]
        self.is_frozen = set(self._trained) == set(self.head)
        module.requires_grad_(False)
        self._mixes_examples = False
        self._examine(x, trained)
        has_norms = any(isinstance(layer, TASK_NORMS) for layer in module.modules())
        self.uses_batch_statistics = has_norms or self._mixes_examples

    def initial_weights(self, way: int, seed: int) -> Weights:
        """Classes are numbered afresh in each task, so their head starts at zero. A regression's does not."""
        weights = {name: self._module.get_parameter(name).detach().clone() for name in self._trained}
        if self._outputs is None:
            return weights | {name: weights[name].new_zeros(way, *weights[name].shape[1:]) for name in self.head}
        if self._keeps_head:
            return weights
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            drawn = nn.Linear(weights[self.head[0]].shape[1], self._outputs).parameters()
        return weights | {name: one.detach().to(weights[name]) for name, one in zip(self.head, drawn, strict=False)}

    def layer_kinds(self) -> list[str]:
        return [type(layer).__name__ for layer in self._module.modules()]

    def fixed_state(self) -> Weights:
        trained = {id(self._module.get_parameter(name)) for name in self._trained}  # under any of their names
        state = self._module.state_dict(keep_vars=True)
        return {name: one.detach() for name, one in state.items() if isinstance(one, Tensor) and id(one) not in trained}

    def load_fixed_state(self, state: Weights) -> None:
        self._module.load_state_dict(state, strict=False)
        self._module.train().eval()  # a layer may store something of its weights when its mode is set
        self._bridge.serve_threads(self._module)

    def prepare(self, inputs: Tensor, precise: bool = False) -> Batch:
        runs_once = self.is_frozen and self.has_features  # its features are kept instead
        fronts, reduced = None if runs_once else FrozenFronts(), self._form.is_reduced and not precise
        return Batch(self._standardise.stored(inputs), fronts, reduced)

    def features(self, weights: Weights, batch: Batch, statistics_from: Batch | None = None) -> Tensor:
        return self._run(functools.partial(head_input, self._head_name, _call), weights, batch, statistics_from)

    def forward(self, weights: Weights, batch: Batch, statistics_from: Batch | None = None) -> Tensor:
        def outputs(module: nn.Module, x: Tensor) -> Tensor:
            return pick(module(x), self._place).reshape(len(x), -1)  # a regression may have dropped its last axis

        return self._run(outputs, weights, batch, statistics_from)

    def as_module(self, weights: Weights, support: Tensor) -> nn.Module:
        module = self._bridge.copy_with(weights)
        for name in weights:
            module.get_parameter(name).requires_grad_()
        head = module.get_submodule(self._head_name)
        head.out_features = len(weights[self.head[0]])  # type: ignore[assignment]
        fix = BesideSupport if self._mixes_examples else with_statistics_of
        module = Logits(module, self._place) if self._place else module
        return nn.Sequential(self._standardise.as_layer(), fix(module, self._standardise(support)))

    def _run(self, function: Function, weights: Weights, batch: Batch, support: Batch | None) -> Tensor:
        """`function(module, inputs)` for each task."""
        if support is None:
            return self._bridge.run(function, weights, [batch.inputs], batch.fronts, batch.reduced).to(self._form.dtype)
        leading = support.inputs.shape[1]

        def beside_support(module: nn.Module, x: Tensor) -> Tensor:
            set_support(module, leading)  # the bridge undoes it
            return function(module, x)[leading:]

        parts = batch.inputs.split(1, dim=1) if self._mixes_examples else [batch.inputs]
        joined = (torch.cat([support.inputs, queries], dim=1) for queries in parts)
        outputs = [self._bridge.run(beside_support, weights, [x], reduced=batch.reduced) for x in joined]
        return torch.cat(outputs, dim=1).to(self._form.dtype)

    def _with_head(self, backbone: nn.Module, x: Tensor) -> nn.Module:
        try:
            return with_head(backbone, x)
        except MetasplitError:
            raise
        except Exception as error:
            raise self._form.refused_by(backbone, error) from error

    def _examine(self, x: Tensor, trained: bool) -> None:
        """Makes the bridge, and finds the head's outputs and whether examples mix other than in batch-norm layers."""
        rows = self._outputs or self._head_layer.out_features + 1
        weights = {name: self._module.get_parameter(name).detach() for name in self._trained}
        weights |= {name: weights[name].new_zeros(rows, *weights[name].shape[1:]) for name in self.head}
        matrix = torch.randn(weights[self.head[0]].shape, generator=torch.Generator()).to(x)
        weights[self.head[0]] = matrix / matrix.shape[1] ** 0.5
        self._bridge = self._checked_bridge(weights, x, trained)
        caller = self._bridge.caller

        def outputs_at(scale: float) -> Any:
            return caller.call(_call, weights | {self.head[0]: scale * matrix}, [x])

        with torch.no_grad():
            if self._outputs:
                self._place = find_predictions((len(x), rows), outputs_at)
            else:
                self._place = find_logits(self._head_name, (len(x), rows), outputs_at, may_normalise=trained)
            passes = functools.partial(passes_head_on, self._head_name, self._place)
            self.ends_in_head = caller.call(passes, weights, [x])
            one_task = {name: value[None] for name, value in (weights | {self.head[0]: matrix}).items()}
            first, second = (
                self.forward(one_task, Batch(x[None, [2, other]]), Batch(x[None, :2]))[:, 0] for other in (2, 3)
            )
        self._mixes_examples = not torch.allclose(first, second, rtol=1e-5, atol=1e-6)
        if self._form.is_reduced:
            self._require_autocast(one_task, x)
        # Later, a check could fall into a CUDA graph, or share the random numbers with another thread.
        if x.is_cuda or self._bridge.is_random:
            self._bridge.check_now(together=True)

    def _require_autocast(self, weights: Weights, x: Tensor) -> None:
        try:
            self.forward(weights, Batch(x[None], reduced=True))
        except Exception as error:
            reraise_if_of_the_device(error)
            failed = describe_failed(self._bridge.caller.state.module, error)
            raise MetasplitError(
                f"{failed} fails under autocast: {first_line(error)} Set precision=float32."
            ) from error

    def _checked_bridge(self, weights: Weights, x: Tensor, trained: bool) -> Bridge:
        """The first release trained some modules that are now refused, and their runs must open."""
        own = [] if trained else [self._module.get_parameter(name) for name in self._trained]
        # Tried as a thread has it, which is as a copy. A path to the original's weights then shows in the graph.
        state = ModuleState(copy_of(self._module, [*self._module.parameters(), *self._module.buffers()]))
        for value in own:
            value.requires_grad_(True)
        try:
            bridge = Bridge(Sample(Caller(state), _call, weights, ([x[:3]], [x[1:]])), training=not trained)
        except InputsError as error:
            raise self._form.refused_by(state.module, error.__cause__ or error) from error
        finally:
            self._module.requires_grad_(False)
        indirect = [name for name in self._trained if name in bridge.caller.indirect]
        indirect += [self._originals[id(one)] for one in bridge.caller.outside.values() if id(one) in self._originals]
        if indirect:
            raise MetasplitError(
                f"The model uses its weight {indirect[0]!r} through a lambda, a tuple or a global, which cannot be "
                "copied for each task. Use it as an attribute, in a method of the module."
            )
        bridge.serve_threads(self._module)
        return bridge


def _call(module: nn.Module, x: Tensor) -> Any:
    return module(x)


def _matching(key: str, patterns: Iterable[str], module: nn.Module, prefix: str) -> list[str]:
    """A pattern is any name of a parameter or a submodule, less `prefix`, and may hold * and ?."""
    first_names = {value: name for name, value in module.named_parameters()}
    named = module.named_parameters(remove_duplicate=False)
    matched, own = [], {name.removeprefix(prefix): first_names[one] for name, one in named if name.startswith(prefix)}
    for pattern in patterns:
        found = [
            own[name] for name in own if fnmatch.fnmatchcase(name, pattern) or fnmatch.fnmatchcase(name, f"{pattern}.*")
        ]
        if not found:
            children = ", ".join(dict.fromkeys(name.split(".")[0] for name in own))
            raise MetasplitError(f"{key} has {pattern!r}, which matches no weight. The model has: {children}.")
        matched += found
    return matched

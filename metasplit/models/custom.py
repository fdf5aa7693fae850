"""A user's own `nn.Module` on images, as `train` uses it: with a zero head and each task's batch statistics."""

import fnmatch
import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from metasplit.errors import MetasplitError
from metasplit.importing import locate
from metasplit.models.base import Model, Weights
from metasplit.models.batch_norm import TASK_NORMS, BesideSupport, set_support, use_batch_statistics, with_statistics_of
from metasplit.models.bridge import Bridge
from metasplit.models.calling import Caller, Function, copy_of
from metasplit.models.first_use import InputsError, Trial
from metasplit.models.head import head_input, passes_head_on
from metasplit.models.headless import PREFIX, fails_on_images, with_head
from metasplit.models.module_state import ModuleState
from metasplit.models.naming import first_line
from metasplit.models.nested import pick
from metasplit.models.outputs import Logits, find_logits, normalised_head
from metasplit.models.settings import ModelSettings


class CustomModel(Model):
    def __init__(
        self,
        settings: ModelSettings,
        channels: int,
        size: int,
        seed: int,
        dtype: torch.dtype,
        device: torch.device,
        module: nn.Module | None = None,
        trained: bool = False,
    ) -> None:
        """Without a `module`, `model._target_` makes it. One that is `trained` is not asked whether it can be."""
        if any(len(values) not in (1, channels) for values in (settings.mean, settings.std)):
            raise MetasplitError(f"model.mean and model.std need 1 or {channels} values, as data.channels={channels}.")
        self._dtype = dtype
        self._mean, self._std = (torch.tensor(v, dtype=dtype, device=device) for v in (settings.mean, settings.std))
        self._originals: dict[int, str] = {}
        if module is None:
            module, self._originals = _own_instance(str(settings._target_), settings.args, seed)
        if settings.head and isinstance(module, nn.DataParallel):
            raise MetasplitError(
                "The model is an nn.DataParallel, which cannot take a task's weights. Give its .module."
            )
        module.to(device, dtype).eval()  # eval turns dropout off
        images = torch.randint(256, (1, 4, size, size, channels), generator=torch.Generator()).to(device)
        head, prefix = settings.head or "head", "" if settings.head else PREFIX
        self._module = module = module if settings.head else with_head(module, self.prepare(images)[0])
        if settings.batch_norm == "batch":
            use_batch_statistics(module)
        self._head_name = head = _find_head(module, head, trained)
        self._head_layer: Any = module.get_submodule(head)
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
        self._probe(images, trained)
        has_norms = any(isinstance(layer, TASK_NORMS) for layer in module.modules())
        self.uses_batch_statistics = has_norms or self._mixes_examples

    def initial_weights(self, way: int, seed: int) -> Weights:
        weights = {name: self._module.get_parameter(name).detach().clone() for name in self._trained}
        return weights | {name: weights[name].new_zeros(way, *weights[name].shape[1:]) for name in self.head}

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

    def prepare(self, inputs: Tensor, precise: bool = False) -> Tensor:
        return ((inputs.to(self._dtype) / 255 - self._mean) / self._std).permute(0, 1, 4, 2, 3).contiguous()

    def features(self, weights: Weights, batch: Tensor, statistics_from: Tensor | None = None) -> Tensor:
        return self._run(functools.partial(head_input, self._head_name, _call), weights, batch, statistics_from)

    def forward(self, weights: Weights, batch: Tensor, statistics_from: Tensor | None = None) -> Tensor:
        return self._run(lambda module, x: pick(module(x), self._place), weights, batch, statistics_from)

    def as_module(self, weights: Weights, support: Tensor) -> nn.Module:
        from torchvision.transforms import Normalize  # slow to import, and needed only here

        module = self._bridge.copy_with(weights)
        for name in weights:
            module.get_parameter(name).requires_grad_()
        head = module.get_submodule(self._head_name)
        head.out_features = len(weights[self.head[0]])  # type: ignore[assignment]
        normalise = Normalize(self._mean.tolist(), self._std.tolist())
        fix = BesideSupport if self._mixes_examples else with_statistics_of
        module = Logits(module, self._place) if self._place else module
        return nn.Sequential(normalise, fix(module, normalise(support)))

    def _run(self, function: Function, weights: Weights, batch: Tensor, support: Tensor | None) -> Tensor:
        """`function(module, images)` for each task."""
        if support is not None and self._mixes_examples and batch.shape[1] > 1:
            return torch.cat([self._run(function, weights, query, support) for query in batch.split(1, dim=1)], dim=1)
        leading = None if support is None else support.shape[1]

        def beside_support(module: nn.Module, images: Tensor) -> Tensor:
            if leading is not None:
                set_support(module, leading)  # the bridge undoes it
            return function(module, images)

        images = batch if support is None else torch.cat([support, batch], dim=1)
        return self._bridge.run(beside_support, weights, [images])[:, leading:]

    def _probe(self, images: Tensor, trained: bool) -> None:
        """Makes the bridge, and finds the logits and whether examples mix other than in batch-norm layers."""
        way, x = self._head_layer.out_features + 1, self.prepare(images)
        weights = {name: self._module.get_parameter(name).detach() for name in self._trained}
        weights |= {name: weights[name].new_zeros(way, *weights[name].shape[1:]) for name in self.head}
        matrix = torch.randn(weights[self.head[0]].shape, generator=torch.Generator()).to(x)
        weights[self.head[0]] = matrix / matrix.shape[1] ** 0.5
        self._bridge = self._checked_bridge(weights, x[0], trained)
        caller = self._bridge.caller

        def outputs_at(scale: float) -> Any:
            return caller.call(_call, weights | {self.head[0]: scale * matrix}, [x[0]])

        with torch.no_grad():
            self._place = find_logits(self._head_name, (x.shape[1], way), outputs_at, may_normalise=trained)
            passes = functools.partial(passes_head_on, self._head_name, self._place)
            self.ends_in_head = caller.call(passes, weights, [x[0]])
            one_task = {name: value[None] for name, value in (weights | {self.head[0]: matrix}).items()}
            first, second = (self.forward(one_task, x[:, [2, other]], x[:, :2])[:, 0] for other in (2, 3))
        self._mixes_examples = not torch.allclose(first, second, rtol=1e-5, atol=1e-6)
        # Later, a check could fall into a CUDA graph, or share the random numbers with another thread.
        if x.is_cuda or self._bridge.is_random:
            self._bridge.check_now(together=True)

    def _checked_bridge(self, weights: Weights, x: Tensor, trained: bool) -> Bridge:
        """The first release trained some modules that are now refused, and their runs must open."""
        own = [] if trained else [self._module.get_parameter(name) for name in self._trained]
        # Tried as a thread has it, which is as a copy. A path to the original's weights then shows in the graph.
        state = ModuleState(copy_of(self._module, [*self._module.parameters(), *self._module.buffers()]))
        for value in own:
            value.requires_grad_(True)
        try:
            bridge = Bridge(Trial(Caller(state), _call, weights, ([x[:3]], [x[1:]])), training=not trained)
        except InputsError as error:
            raise fails_on_images(state.module, error.__cause__ or error, x) from error
        finally:
            self._module.requires_grad_(False)
        indirect = [name for name in self._trained if name in bridge.caller.indirect]
        indirect += [self._originals[id(one)] for one in bridge.caller.outside.values() if id(one) in self._originals]
        if indirect:
            raise MetasplitError(
                f"The model reaches its weight {indirect[0]!r} through a lambda, a tuple or a global, which cannot be "
                "copied for each task. Use it as an attribute, in a method of the module."
            )
        bridge.serve_threads(self._module)
        return bridge


def _call(module: nn.Module, images: Tensor) -> Any:
    return module(images)


def _own_instance(target: str, args: Mapping[str, Any], seed: int) -> tuple[nn.Module, dict[int, str]]:
    """A run changes its module, so it takes a copy where the factory hands out layers that the user keeps.

    The names of the original's parameters then come with it, by their ids.
    """
    module, again = (
        instantiate(f"model._target_={target}", locate("model._target_", target), args, seed) for _ in range(2)
    )
    parts, others = ({*map(id, [*one.modules(), *one.parameters()])} for one in (module, again))
    if not parts & others:
        return module, {}
    return copy_of(module), {id(value): name for name, value in module.named_parameters()}


def instantiate(name: str, factory: Callable[..., Any], args: Mapping[str, Any], seed: int) -> nn.Module:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        try:
            module = factory(**args)
        except Exception as error:
            raise MetasplitError(f"Calling {name} failed: {first_line(error)} Check model.args.") from error
    if not isinstance(module, nn.Module):
        raise MetasplitError(f"{name} gives a {type(module).__name__}. It must give an nn.Module.")
    if any(nn.parameter.is_lazy(weight) for weight in module.parameters()):
        raise MetasplitError(f"{name} has lazy layers. Give them sizes, or run it once where it is made.")
    return module


def _find_head(module: nn.Module, name: str, trained: bool) -> str:
    """The first of the layer's names, which is the one that its weights have."""
    named = dict(module.named_modules(remove_duplicate=False))
    layers = {layer: path for path, layer in module.named_modules() if isinstance(layer, nn.Linear) and path}
    if (layer := named.get(name)) not in layers:
        known = ", ".join(list(layers.values())[-4:]) or "none, so drop model.head"
        found = "" if layer is None else f", not a {type(layer).__name__}"
        raise MetasplitError(f"model.head={name} must name the last nn.Linear of the model{found}. It has: {known}.")
    if "weight" not in layer._parameters:  # computed from others, as by `weight_norm`
        raise normalised_head(name)
    own = set(layer.parameters(recurse=False))
    tied = [path for path, other in named.items() if other is not layer and own & {*other.parameters(recurse=False)}]
    if tied and not trained:
        raise MetasplitError(
            f"The head {name!r} shares a weight with the layer {tied[0]!r}, and a run replaces the head with a zero "
            "one. Give it weights of its own."
        )
    return layers[layer]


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

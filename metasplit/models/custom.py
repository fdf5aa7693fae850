"""The bridge from a user's own `nn.Module` to the `Model` contract."""

import fnmatch
import functools
import logging
import threading
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import vmap

from metasplit.errors import MetasplitError
from metasplit.importing import locate
from metasplit.models.base import Model, Weights
from metasplit.models.batch_norm import TASK_NORMS, BesideSupport, set_support, use_batch_statistics, with_statistics_of
from metasplit.models.calling import (
    call,
    copy_of,
    describe,
    first_line,
    head_input,
    layer_that_raised,
    logits,
    passes_head_on,
)
from metasplit.models.derivatives import second_order_fault
from metasplit.models.headless import PREFIX, with_head
from metasplit.models.outputs import Logits, Place, find_logits, normalised_head
from metasplit.models.settings import ModelSettings

logger = logging.getLogger(__name__)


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
        if module is None:
            target = str(settings._target_)
            module = instantiate(f"model._target_={target}", locate("model._target_", target), settings.args, seed)
        if settings.head and isinstance(module, nn.DataParallel):
            raise MetasplitError(
                "The model is an nn.DataParallel, which cannot take a task's weights. Give its .module."
            )
        module.eval().to(device, dtype)  # eval turns dropout off
        images = torch.randint(256, (1, 4, size, size, channels), generator=torch.Generator()).to(device)
        head, prefix = settings.head or "head", "" if settings.head else PREFIX
        self._module = module = module if settings.head else with_head(module, self.prepare(images)[0])
        if settings.batch_norm == "batch":
            use_batch_statistics(module)
        self._head_name, self._head_layer = head, _find_head(module, head)
        self.head = (f"{head}.weight", *([] if self._head_layer.bias is None else [f"{head}.bias"]))
        parameters = dict(module.named_parameters())
        learnable = [name for name, value in parameters.items() if value.requires_grad]
        adapted = learnable if settings.adapt is None else _matching("model.adapt", settings.adapt, parameters, prefix)
        self.shared = tuple(
            name for name in _matching("model.shared", settings.shared, parameters, prefix) if name not in self.head
        )
        self._trained = [name for name in parameters if name in {*adapted, *self.shared, *self.head}]
        self.is_frozen = set(self._trained) == set(self.head)
        module.requires_grad_(False)
        self._thread = threading.local()
        self._mixes_examples, self._maps_over_tasks = False, True
        self._place: Place = ()
        self._second_order_fault: str | None = None
        self._probe(images, trained)
        has_norms = any(isinstance(layer, TASK_NORMS) for layer in module.modules())
        self.uses_batch_statistics = has_norms or self._mixes_examples

    def initial_weights(self, way: int, seed: int) -> Weights:
        weights = {name: self._module.get_parameter(name).detach().clone() for name in self._trained}
        return weights | {name: weights[name].new_zeros(way, *weights[name].shape[1:]) for name in self.head}

    def fixed_state(self) -> Weights:
        return {name: value for name, value in self._module.state_dict().items() if name not in self._trained}

    def load_fixed_state(self, state: Weights) -> None:
        self._module.load_state_dict(state, strict=False)
        self._thread = threading.local()

    def prepare(self, inputs: Tensor, precise: bool = False) -> Tensor:
        return ((inputs.to(self._dtype) / 255 - self._mean) / self._std).permute(0, 1, 4, 2, 3).contiguous()

    def features(self, weights: Weights, batch: Tensor, statistics_from: Tensor | None = None) -> Tensor:
        return self._run(functools.partial(head_input, self._head_name), weights, batch, statistics_from)

    def forward(self, weights: Weights, batch: Tensor, statistics_from: Tensor | None = None) -> Tensor:
        return self._run(functools.partial(logits, self._place), weights, batch, statistics_from)

    def as_module(self, weights: Weights, support: Tensor) -> nn.Module:
        from torchvision.transforms import Normalize  # slow to import, and needed only here

        module = copy_of(self._module)
        for name, value in weights.items():
            module.get_parameter(name).requires_grad_().data = value.clone()
        head = module.get_submodule(self._head_name)
        head.out_features = len(weights[self.head[0]])  # type: ignore[assignment]
        normalise = Normalize(self._mean.tolist(), self._std.tolist())
        fix = BesideSupport if self._mixes_examples else with_statistics_of
        module = Logits(module, self._place) if self._place else module
        return nn.Sequential(normalise, fix(module, normalise(support)))

    def _run(self, function: Callable[..., Tensor], weights: Weights, batch: Tensor, support: Tensor | None) -> Tensor:
        """`function(module, weights, images)` for each task."""
        if support is not None and self._mixes_examples and batch.shape[1] > 1:
            return torch.cat([self._run(function, weights, query, support) for query in batch.split(1, dim=1)], dim=1)
        module, leading = self._own_copy(), None if support is None else support.shape[1]
        set_support(module, leading)
        images = batch if support is None else torch.cat([support, batch], dim=1)
        outputs = self._over_tasks(functools.partial(function, module), weights, images)
        if self._second_order_fault and outputs.requires_grad:
            outputs.register_hook(self._refuse_second_order)
        return outputs[:, leading:]

    def _over_tasks(self, function: Callable[[Weights, Tensor], Tensor], weights: Weights, images: Tensor) -> Tensor:
        if len(images) > 1 and self._maps_over_tasks:
            try:
                return vmap(function)(weights, images)
            except torch.OutOfMemoryError:
                raise
            except RuntimeError as error:  # a fault that is not vmap's comes again below
                self._maps_over_tasks, module = False, self._own_copy()
                layer = describe(module, layer_that_raised(module, error) or module)
                logger.warning("%s cannot go through torch.vmap, so the tasks run one by one.", layer)
        return torch.stack(
            [function({name: value[task] for name, value in weights.items()}, x) for task, x in enumerate(images)]
        )

    def _refuse_second_order(self, _: Tensor) -> None:
        """Whether a method needs second derivatives shows only when it builds a graph of the backward pass."""
        if torch.is_grad_enabled():
            raise MetasplitError(self._second_order_fault)

    def _own_copy(self) -> nn.Module:
        """`functional_call` changes the module while it runs, so each thread has one. They share their tensors."""
        if not hasattr(self._thread, "module"):
            self._thread.module = copy_of(self._module, [*self._module.parameters(), *self._module.buffers()])
        return self._thread.module

    def _probe(self, images: Tensor, trained: bool) -> None:
        """Finds the logits, whether examples mix other than in batch-norm layers, and how far derivatives hold."""
        way, x, module = self._head_layer.out_features + 1, self.prepare(images), self._own_copy()
        weights = self.initial_weights(way, 0)
        matrix = torch.randn(weights[self.head[0]].shape, generator=torch.Generator()).to(x)

        def outputs_at(scale: float) -> Any:
            try:
                return call(module, weights | {self.head[0]: scale * matrix}, x[0])
            except MetasplitError:
                raise
            except Exception as error:
                raise MetasplitError(
                    f"{describe(module, layer_that_raised(module, error) or module)} fails on images of shape "
                    f"{tuple(x.shape[2:])}: {first_line(error)} Check data.size and data.channels."
                ) from error

        self._place = find_logits(self._head_name, (x.shape[1], way), outputs_at, may_normalise=trained)
        self.ends_in_head = passes_head_on(self._head_name, self._place, module, x[0])
        weights[self.head[0]] = matrix
        one_task = {name: value[None] for name, value in weights.items()}
        first, second = (self.forward(one_task, x[:, [2, other]], x[:, :2])[:, 0] for other in (2, 3))
        self._mixes_examples = not torch.allclose(first, second, rtol=1e-5, atol=1e-6)
        if not trained:  # the first release trained some modules that this refuses, and their runs must open
            self._second_order_fault = second_order_fault(
                module, weights, lambda leaves: self.forward({name: value[None] for name, value in leaves.items()}, x)
            )
        self._thread = threading.local()  # that copy may have kept tensors of the probe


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


def _find_head(module: nn.Module, name: str) -> nn.Linear:
    layers = {path: layer for path, layer in module.named_modules() if isinstance(layer, nn.Linear) and path}
    if name not in layers:
        known = ", ".join(list(layers)[-4:]) or "none, so drop model.head"
        other = dict(module.named_modules()).get(name)
        found = "" if other is None else f", not a {type(other).__name__}"
        raise MetasplitError(f"model.head={name} must name the last nn.Linear of the model{found}. It has: {known}.")
    if "weight" not in layers[name]._parameters:  # computed from others, as by `weight_norm`
        raise normalised_head(str(name))
    return layers[name]


def _matching(key: str, patterns: Iterable[str], names: Iterable[str], prefix: str) -> list[str]:
    """A pattern is a parameter's name or a submodule's, less `prefix`, and may hold * and ?."""
    matched, own = [], {name.removeprefix(prefix): name for name in names if name.startswith(prefix)}
    for pattern in patterns:
        found = [
            own[name] for name in own if fnmatch.fnmatchcase(name, pattern) or fnmatch.fnmatchcase(name, f"{pattern}.*")
        ]
        if not found:
            children = ", ".join(dict.fromkeys(name.split(".")[0] for name in own))
            raise MetasplitError(f"{key} has {pattern!r}, which matches no weight. The model has: {children}.")
        matched += found
    return matched

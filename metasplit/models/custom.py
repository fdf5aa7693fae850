"""The bridge from a user's own `nn.Module` to the `Model` contract."""

import copy
import fnmatch
import functools
import threading
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import vmap

from metasplit.errors import MetasplitError
from metasplit.importing import locate
from metasplit.models.base import Model, Weights
from metasplit.models.batch_norm import BesideSupport, set_support, use_batch_statistics, with_statistics_of
from metasplit.models.calling import call, head_input, passes_head_on
from metasplit.models.settings import ModelSettings


class CustomModel(Model):
    def __init__(
        self, settings: ModelSettings, channels: int, size: int, seed: int, dtype: torch.dtype, device: torch.device
    ) -> None:
        if any(len(values) not in (1, channels) for values in (settings.mean, settings.std)):
            raise MetasplitError(f"model.mean and model.std need 1 or {channels} values, as data.channels={channels}.")
        self._dtype = dtype
        self._mean, self._std = (torch.tensor(v, dtype=dtype, device=device) for v in (settings.mean, settings.std))
        self._module = module = _instantiate(settings, seed).eval()  # eval turns dropout off
        if settings.batch_norm == "batch":
            use_batch_statistics(module)
        self._head_name, self._head_layer = str(settings.head), _find_head(module, settings.head)
        self.head = tuple(f"{settings.head}.{name}" for name, _ in self._head_layer.named_parameters())
        parameters = dict(module.named_parameters())
        learnable = [name for name, value in parameters.items() if value.requires_grad]
        adapted = learnable if settings.adapt is None else _matching("model.adapt", settings.adapt, parameters)
        self.shared = tuple(
            name for name in _matching("model.shared", settings.shared, parameters) if name not in self.head
        )
        self._trained = [name for name in parameters if name in {*adapted, *self.shared, *self.head}]
        module.requires_grad_(False).to(device, dtype)
        self._thread = threading.local()
        self._mixes_examples = False
        self._probe(torch.randint(256, (1, 4, size, size, channels), generator=torch.Generator()).to(device))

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
        return self._run(call, weights, batch, statistics_from)

    def as_module(self, weights: Weights, support: Tensor) -> nn.Module:
        from torchvision.transforms import Normalize  # slow to import, and needed only here

        module = copy.deepcopy(self._module)
        for name, value in weights.items():
            module.get_parameter(name).requires_grad_().data = value.clone()
        head = module.get_submodule(self._head_name)
        head.out_features = len(weights[self.head[0]])  # type: ignore[assignment]
        normalise = Normalize(self._mean.tolist(), self._std.tolist())
        fix = BesideSupport if self._mixes_examples else with_statistics_of
        return nn.Sequential(normalise, fix(module, normalise(support)))

    def _run(self, function: Callable[..., Tensor], weights: Weights, batch: Tensor, support: Tensor | None) -> Tensor:
        """`function(module, weights, images)` for each task."""
        if support is not None and self._mixes_examples and batch.shape[1] > 1:
            return torch.cat([self._run(function, weights, query, support) for query in batch.split(1, dim=1)], dim=1)
        module, leading = self._own_copy(), None if support is None else support.shape[1]
        set_support(module, leading)
        images = batch if support is None else torch.cat([support, batch], dim=1)
        if len(images) == 1:
            outputs = function(module, {name: value[0] for name, value in weights.items()}, images[0])[None]
        else:
            outputs = vmap(functools.partial(function, module))(weights, images)
        return outputs[:, leading:]

    def _own_copy(self) -> nn.Module:
        """`functional_call` changes the module while it runs, so each thread has one. They share their tensors."""
        if not hasattr(self._thread, "module"):
            tensors = [*self._module.parameters(), *self._module.buffers()]
            self._thread.module = copy.deepcopy(self._module, {id(tensor): tensor for tensor in tensors})
        return self._thread.module

    def _probe(self, images: Tensor) -> None:
        """Checks that the module gives logits, and finds whether it mixes examples other than in batch-norm layers."""
        way, x = self._head_layer.out_features + 1, self.prepare(images)
        weights = {name: value[None] for name, value in self.initial_weights(way, 0).items()}
        try:
            outputs = self.forward(weights, x)
        except Exception as error:
            raise MetasplitError(
                f"The model fails on images of shape {tuple(x.shape[2:])}: {error}. Check data.size and data.channels."
            ) from error
        # A zero head gives zeros, or after log-softmax, which is harmless, negative numbers.
        if outputs.shape != (1, 4, way) or (outputs > 0).any():
            raise MetasplitError(
                "The model does not return the logits of model.head. "
                "Name its last nn.Linear there, and drop any softmax."
            )
        self.ends_in_head = passes_head_on(self._head_name, self._module, x[0])
        head = weights[self.head[0]]
        head.copy_(torch.randn(head.shape, generator=torch.Generator()))
        first, second = (self.forward(weights, x[:, [2, other]], x[:, :2])[:, 0] for other in (2, 3))
        self._mixes_examples = not torch.allclose(first, second, rtol=1e-5, atol=1e-6)


def _instantiate(settings: ModelSettings, seed: int) -> nn.Module:
    factory: Any = locate("model._target_", str(settings._target_))
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        try:
            module = factory(**settings.args)
        except Exception as error:
            raise MetasplitError(f"Calling {settings._target_} failed: {error}. Check model.args.") from error
    if not isinstance(module, nn.Module):
        raise MetasplitError(
            f"model._target_={settings._target_} gives a {type(module).__name__}. It must give an nn.Module."
        )
    if any(nn.parameter.is_lazy(weight) for weight in module.parameters()):
        raise MetasplitError(f"{settings._target_} has lazy layers. Give them sizes, or run it once where it is made.")
    return module


def _find_head(module: nn.Module, name: str | None) -> nn.Linear:
    layers = {path: layer for path, layer in module.named_modules() if isinstance(layer, nn.Linear) and path}
    if name not in layers:
        known = ", ".join(list(layers)[-4:]) or "none, so add one"
        raise MetasplitError(f"model.head={name} must name the last nn.Linear of the model. It has: {known}.")
    return layers[name]


def _matching(key: str, patterns: Iterable[str], names: Iterable[str]) -> list[str]:
    """A pattern is a parameter's name or a submodule's, and may hold * and ?."""
    matched = []
    for pattern in patterns:
        found = [
            name for name in names if fnmatch.fnmatchcase(name, pattern) or fnmatch.fnmatchcase(name, f"{pattern}.*")
        ]
        if not found:
            children = ", ".join(dict.fromkeys(name.split(".")[0] for name in names))
            raise MetasplitError(f"{key} has {pattern!r}, which matches no weight. The model has: {children}.")
        matched += found
    return matched

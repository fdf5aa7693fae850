"""The bridge from a user's own `nn.Module` to the `Model` contract."""

import copy
import fnmatch
import threading
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call, vmap
from torch.nn.modules.batchnorm import _BatchNorm

from metasplit.errors import MetasplitError
from metasplit.importing import locate
from metasplit.models.base import Model, Weights
from metasplit.settings import ModelSettings


class TaskBatchNorm(nn.Module):
    """Batch norm without running statistics. If `support` is set, that many leading examples give them."""

    def __init__(self, original: _BatchNorm) -> None:
        super().__init__()
        self.weight, self.bias, self.eps = original.weight, original.bias, original.eps
        self.support: int | None = None

    def forward(self, x: Tensor) -> Tensor:
        axes, per_channel = (0, *range(2, x.ndim)), (-1, *[1] * (x.ndim - 2))
        mean = x[: self.support].mean(axes, keepdim=True)
        centred = x - mean
        scale = (centred[: self.support].square().mean(axes, keepdim=True) + self.eps).rsqrt()
        result = centred * (scale if self.weight is None else scale * self.weight.view(per_channel))
        return result if self.bias is None else result + self.bias.view(per_channel)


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
            _use_batch_statistics(module)
        self._head_layer = _find_head(module, settings.head)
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
        self._check_forward(torch.zeros(1, 2, size, size, channels, dtype=torch.uint8, device=device))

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

    def forward(self, weights: Weights, batch: Tensor, statistics_from: Tensor | None = None) -> Tensor:
        module = self._own_copy()
        support = None if statistics_from is None else statistics_from.shape[1]
        for layer in module.modules():
            if isinstance(layer, TaskBatchNorm):
                layer.support = support
        images = batch if statistics_from is None else torch.cat([statistics_from, batch], dim=1)
        if len(images) == 1:
            outputs = functional_call(module, {name: value[0] for name, value in weights.items()}, (images[0],))[None]
        else:
            outputs = vmap(lambda own, x: functional_call(module, own, (x,)))(weights, images)
        return outputs[:, support:]

    def _own_copy(self) -> nn.Module:
        """`functional_call` changes the module while it runs, so each thread has one. They share their tensors."""
        if not hasattr(self._thread, "module"):
            tensors = [*self._module.parameters(), *self._module.buffers()]
            self._thread.module = copy.deepcopy(self._module, {id(tensor): tensor for tensor in tensors})
        return self._thread.module

    def _check_forward(self, images: Tensor) -> None:
        way = self._head_layer.out_features + 1
        weights = {name: value[None] for name, value in self.initial_weights(way, 0).items()}
        shape = tuple(self.prepare(images).shape[1:])
        try:
            outputs = self.forward(weights, self.prepare(images))
        except Exception as error:
            raise MetasplitError(
                f"The model fails on images of shape {shape}: {error}. Check data.size and data.channels."
            ) from error
        if outputs.shape != (1, 2, way):
            raise MetasplitError("The model does not return the logits of model.head. Name its last nn.Linear there.")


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
    return module


def _use_batch_statistics(module: nn.Module) -> None:
    for name, child in module.named_children():
        if isinstance(child, _BatchNorm):
            setattr(module, name, TaskBatchNorm(child))
        else:
            _use_batch_statistics(child)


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

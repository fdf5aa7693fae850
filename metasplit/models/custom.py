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
from metasplit.models.settings import ModelSettings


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

    def forward(self, weights: Weights, batch: Tensor, statistics_from: Tensor | None = None) -> Tensor:
        if statistics_from is not None and self._mixes_examples and batch.shape[1] > 1:
            return torch.cat([self.forward(weights, query, statistics_from) for query in batch.split(1, dim=1)], dim=1)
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


def _use_batch_statistics(module: nn.Module) -> None:
    for name, child in module.named_children():
        if isinstance(child, _BatchNorm):
            if type(child).forward not in (_BatchNorm.forward, nn.SyncBatchNorm.forward):
                raise MetasplitError(
                    f"The batch norm {type(child).__name__} has a forward of its own, which batch statistics would "
                    "replace. Set model.batch_norm=frozen, or use PyTorch's layers."
                )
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

"""Batch norm for a task: the statistics are those of the batch, or of the task's support."""

import copy
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.overrides import TorchFunctionMode

from metasplit.errors import MetasplitError
from metasplit.models.bridge.plain_forms import widened

Pooled = Callable[[Tensor, Tensor, int], tuple[Tensor, Tensor]]
"""From the mean and variance of so many examples to those that are used."""
BY_AXES = {2: nn.BatchNorm1d, 3: nn.BatchNorm1d, 4: nn.BatchNorm2d, 5: nn.BatchNorm3d}


def normalise(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, support: int | None, pooled: Pooled | None = None
) -> Tensor:
    x = widened(x, torch.float32)  # under autocast
    axes, per_channel = (0, *range(2, x.ndim)), (-1, *[1] * (x.ndim - 2))
    mean = x[:support].mean(axes)
    centred = x - mean.view(per_channel)
    variance = centred[:support].square().mean(axes)
    if pooled:
        mean, variance = pooled(mean, variance, len(x[:support]))
        centred = x - mean.view(per_channel)
    scale = (variance.view(per_channel) + eps).rsqrt()
    result = centred * (scale if weight is None else scale * weight.view(per_channel))
    return result if bias is None else result + bias.view(per_channel)


class TaskBatchNorm(nn.Module):
    """Batch norm without running statistics. If `support` is set, that many leading examples give them."""

    def __init__(self, original: _BatchNorm) -> None:
        super().__init__()
        self.weight, self.bias, self.eps = original.weight, original.bias, original.eps
        self.support: int | None = None
        self.pooled: Pooled | None = None

    def forward(self, x: Tensor) -> Tensor:
        return normalise(x, self.weight, self.bias, self.eps, self.support, self.pooled)

    def fixed_at(self, x: Tensor) -> nn.Module:
        """PyTorch's own layer, with the statistics of `x` as its running ones."""
        layer = BY_AXES[x.ndim](x.shape[1], self.eps).to(x).eval()
        layer.weight, layer.bias = self.weight, self.bias
        variance, mean = statistics_of(x)
        layer.running_mean, layer.running_var = self.pooled(mean, variance, len(x)) if self.pooled else (mean, variance)
        return layer


class FusedTaskBatchNorm(nn.Module):
    """The same for a batch norm that does more, such as an activation. It runs whole, but for its `F.batch_norm`."""

    wrapped: _BatchNorm

    def __init__(self, original: _BatchNorm) -> None:
        super().__init__()
        # It stands in the original's place and shares its tables, so that every weight keeps its name.
        tables = {name: vars(original)[name] for name in ("_parameters", "_buffers", "_modules")}
        vars(self).update(tables, wrapped=original)
        self.support: int | None = None

    def forward(self, *arguments: Any, **keywords: Any) -> Any:
        with _TaskStatistics(self.support) as mode:
            result = self.wrapped(*arguments, **keywords)
        if not mode.calls:
            raise MetasplitError(
                f"The batch norm {type(self.wrapped).__name__} never calls F.batch_norm, so it cannot be given the "
                "batch's statistics. Set model.batch_norm=frozen, or use PyTorch's layers."
            )
        return result

    def fixed_at(self, *arguments: Any, **keywords: Any) -> nn.Module | None:
        """The original, with these inputs' statistics as its running ones. None if it would not use them."""
        with _TaskStatistics(None) as mode:
            self.wrapped(*copy.deepcopy(arguments), **keywords)  # it may work in place
        (x, running_mean), *others = mode.calls
        if others or running_mean is None or running_mean is not self.wrapped.running_mean:
            return None
        self.wrapped.running_var, self.wrapped.running_mean = statistics_of(x)
        return self.wrapped


class _TaskStatistics(TorchFunctionMode):
    """Answers `F.batch_norm` with `normalise`. `calls` has each input, and the running mean that was asked for."""

    def __init__(self, support: int | None) -> None:
        super().__init__()
        self._support = support
        self.calls: list[tuple[Tensor, Tensor | None]] = []

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not F.batch_norm:
            return func(*args, **kwargs or {})
        x, running_mean, _ = args
        self.calls.append((x, None if kwargs["training"] else running_mean))
        return normalise(x, kwargs["weight"], kwargs["bias"], kwargs["eps"], self._support)


TASK_NORMS = (TaskBatchNorm, FusedTaskBatchNorm)


class BesideSupport(nn.Module):
    """Runs each example in a batch with the support, for a module whose statistics cannot be fixed."""

    support: Tensor

    def __init__(self, module: nn.Module, support: Tensor) -> None:
        super().__init__()
        self.module = module
        self.register_buffer("support", support)
        set_support(module, len(support))

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([self.module(torch.cat([self.support, one]))[-1:] for one in x.split(1)])


def use_batch_statistics(module: nn.Module) -> None:
    for name, child in module._modules.items():  # `named_children` leaves out a layer's second place
        if isinstance(child, torch.jit.ScriptModule):
            if any(buffer.endswith("running_mean") for buffer, _ in child.named_buffers()):
                raise MetasplitError(
                    f"The layer {name!r} is TorchScript, so its batch norm cannot be given the batch's statistics. "
                    "Set model.batch_norm=frozen, or do not script it."
                )
        elif child is not None:
            use_batch_statistics(child)
            if isinstance(child, _BatchNorm):
                setattr(module, name, TaskBatchNorm(child) if _is_plain(child) else FusedTaskBatchNorm(child))


def set_support(module: nn.Module, count: int | None) -> None:
    for layer in module.modules():
        if isinstance(layer, TASK_NORMS):
            layer.support = count


def with_statistics_of(module: nn.Module, support: Tensor) -> nn.Module:
    """Changes `module` so that its batch norms always use the statistics that they have on `support`."""
    layers = {name: layer for name, layer in module.named_modules() if isinstance(layer, TASK_NORMS)}
    fixed = defaultdict(list)
    hooks = [
        layer.register_forward_pre_hook(
            lambda layer, x, keywords, name=name: fixed[name].append(layer.fixed_at(*x, **keywords)), with_kwargs=True
        )
        for name, layer in layers.items()
    ]
    with torch.no_grad():
        module(support)
    for hook in hooks:
        hook.remove()
    # A layer that runs twice has two sets of statistics, and one that stands in two places would keep only one.
    twice = len({id(getattr(layer, "wrapped", layer)) for layer in layers.values()}) < len(layers)
    if twice or any(len(calls) > 1 or None in calls for calls in fixed.values()):
        return BesideSupport(module, support)
    for name in layers:
        module.set_submodule(name, fixed[name][0] if name in fixed else nn.Identity())
    return module


def _is_plain(layer: _BatchNorm) -> bool:
    own_forward = "forward" in vars(layer) or type(layer).forward not in (_BatchNorm.forward, nn.SyncBatchNorm.forward)
    return not (own_forward or layer._modules or layer._forward_hooks or layer._forward_pre_hooks)


def statistics_of(x: Tensor) -> tuple[Tensor, Tensor]:
    """The variance and the mean of each channel."""
    return torch.var_mean(x, (0, *range(2, x.ndim)), correction=0)

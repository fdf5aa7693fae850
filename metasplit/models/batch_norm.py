"""Batch norm for a task: the statistics are those of the batch, or of the task's support."""

from collections import defaultdict

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from metasplit.errors import MetasplitError

BY_AXES = {2: nn.BatchNorm1d, 3: nn.BatchNorm1d, 4: nn.BatchNorm2d, 5: nn.BatchNorm3d}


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

    def fixed_at(self, x: Tensor) -> nn.Module:
        """PyTorch's own layer, with the statistics of `x` as its running ones."""
        layer = BY_AXES[x.ndim](x.shape[1], self.eps).to(x).eval()
        layer.weight, layer.bias = self.weight, self.bias
        layer.running_var, layer.running_mean = torch.var_mean(x, (0, *range(2, x.ndim)), correction=0)
        return layer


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
    for name, child in module.named_children():
        if isinstance(child, _BatchNorm):
            if type(child).forward not in (_BatchNorm.forward, nn.SyncBatchNorm.forward):
                raise MetasplitError(
                    f"The batch norm {type(child).__name__} has a forward of its own, which batch statistics would "
                    "replace. Set model.batch_norm=frozen, or use PyTorch's layers."
                )
            setattr(module, name, TaskBatchNorm(child))
        else:
            use_batch_statistics(child)


def set_support(module: nn.Module, count: int | None) -> None:
    for layer in module.modules():
        if isinstance(layer, TaskBatchNorm):
            layer.support = count


def with_statistics_of(module: nn.Module, support: Tensor) -> nn.Module:
    """Changes `module` so that its `TaskBatchNorm`s always use the statistics that they have on `support`."""
    layers = {name: layer for name, layer in module.named_modules() if isinstance(layer, TaskBatchNorm)}
    fixed = defaultdict(list)
    hooks = [
        layer.register_forward_pre_hook(lambda layer, x, name=name: fixed[name].append(layer.fixed_at(*x)))
        for name, layer in layers.items()
    ]
    with torch.no_grad():
        module(support)
    for hook in hooks:
        hook.remove()
    if any(len(calls) > 1 for calls in fixed.values()):  # a layer that runs twice has two sets of statistics
        return BesideSupport(module, support)
    for name in layers:
        module.set_submodule(name, fixed[name][0] if name in fixed else nn.Identity())
    return module

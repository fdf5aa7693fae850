"""What a module receives for the data's examples."""

import copy
from typing import NamedTuple

import torch
from torch import Tensor, nn

from metasplit.errors import MetasplitError
from metasplit.models.bridge.naming import describe_failed, first_line
from metasplit.models.settings import ModelSettings


class InputForm(NamedTuple):
    shape: tuple[int, ...]
    """Of one example as the module receives it. The first axis is that of the channels."""
    are_pictures: bool
    """Those are stored as bytes with their channels last. Arrays reach the module as they are stored."""
    dtype: torch.dtype
    device: torch.device
    is_reduced: bool
    """Whether the module runs under autocast to bfloat16, wherever the caller does not need more precision."""

    def random(self, count: int) -> Tensor:
        """One task's examples as they are stored, the same each time."""
        if self.are_pictures:
            shape = 1, count, *self.shape[1:], self.shape[0]
            return torch.randint(256, shape, generator=torch.Generator()).to(self.device)
        return torch.rand((1, count, *self.shape), generator=torch.Generator()).to(self.device)

    def refused_by(self, module: nn.Module, error: BaseException) -> MetasplitError:
        kind, remedy = ("pictures", "data.size and data.channels") if self.are_pictures else ("arrays", "model.args")
        return MetasplitError(
            f"{describe_failed(module, error)} fails on {kind} of shape {self.shape}: {first_line(error)} "
            f"Check {remedy}."
        )


class Standardise(nn.Module):
    """Subtracts `model.mean` from each channel, and divides it by `model.std`."""

    mean: Tensor
    std: Tensor

    def __init__(self, settings: ModelSettings, form: InputForm) -> None:
        super().__init__()
        self.form, channels = form, form.shape[0]
        for key in ("mean", "std"):
            values = torch.tensor(getattr(settings, key), dtype=form.dtype, device=form.device)
            if len(values) not in (1, channels):
                raise MetasplitError(
                    f"model.{key} has {len(values)} values, and the examples have {channels} channels, in the shape "
                    f"{form.shape}. Give one value, or one for each."
                )
            self.register_buffer(key, values.expand(channels).reshape(-1, *[1] * (len(form.shape) - 1)).clone())

    def forward(self, x: Tensor) -> Tensor:
        return (x - self.mean) / self.std

    def stored(self, examples: Tensor) -> Tensor:
        """For examples as they are stored."""
        x = examples.to(self.form.dtype)
        return self((x / 255).movedim(-1, -3) if self.form.are_pictures else x).contiguous()

    def as_layer(self) -> nn.Module:
        """For pictures it is one of PyTorch's own, so that a saved classifier loads without metasplit."""
        if not self.form.are_pictures:
            return copy.deepcopy(self)
        channels = len(self.mean)
        layer = nn.Conv2d(channels, channels, 1, groups=channels, device="meta")
        layer.weight, layer.bias = nn.Parameter(1 / self.std[:, None]), nn.Parameter((-self.mean / self.std).flatten())
        return layer.requires_grad_(False)

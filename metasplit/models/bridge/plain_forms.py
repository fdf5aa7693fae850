"""Plain forms of the operations that go wrong, or fail, with other weights, under `vmap` or differentiated twice."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

CASTS = (Tensor.float, Tensor.half, Tensor.bfloat16)
IS_LEARNED = Tensor.requires_grad.__get__  # type: ignore[attr-defined]


def _embedding(input: Tensor, weight: Tensor, padding_idx: int | None = None, **options: Any) -> Tensor:
    """Under `vmap`, PyTorch's leaves the padding row out of the first task's gradient only."""
    rows = F.embedding(input, weight, **options | {"sparse": False})
    return rows if padding_idx is None else rows.where((input != padding_idx % len(weight))[..., None], rows.detach())


def _bare_embedding(
    weight: Tensor, indices: Tensor, padding_idx: int = -1, scale_grad_by_freq: bool = False, sparse: bool = False
) -> Tensor:
    """For `torch.embedding`, where -1 stands for no padding."""
    return _embedding(indices, weight, None if padding_idx < 0 else padding_idx, scale_grad_by_freq=scale_grad_by_freq)


def _embedding_bag(
    input: Tensor,
    weight: Tensor,
    offsets: Tensor | None = None,
    mode: str = "mean",
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
    **options: Any,
) -> Tensor:
    """PyTorch's has no second derivative."""
    tokens, places = input.flatten(), torch.arange(input.numel(), device=input.device)
    if input.ndim == 2 or offsets is None:
        count, bags = len(input), places // input.shape[1]
    else:
        count, bags = len(offsets) - include_last_offset, torch.searchsorted(offsets.long(), places, right=True) - 1
    if padding_idx is not None:
        bags = bags.where(tokens != padding_idx % len(weight), count)  # a further bag, which is dropped
    rows = _embedding(tokens, weight, **options)
    if per_sample_weights is not None:
        rows = rows * per_sample_weights.reshape(-1, 1)
    empty = rows.new_zeros(count + 1, rows.shape[1])
    if mode == "max":
        return empty.scatter_reduce(0, bags[:, None].expand_as(rows), rows, "amax", include_self=False)[:count]
    sums = empty.index_add(0, bags, rows)[:count]
    return sums if mode == "sum" else sums / empty.index_add(0, bags, torch.ones_like(rows))[:count].clamp_min(1)


def _weight_norm(v: Tensor, g: Tensor, dim: int = 0) -> Tensor:
    """PyTorch's second derivative takes the norm for a constant."""
    others = [axis for axis in range(v.ndim) if dim == -1 or axis != dim % v.ndim]  # -1 stands for the whole
    return v * (g / (torch.linalg.vector_norm(v, dim=others, keepdim=True) if others else v.abs()))


def _hardsigmoid(input: Tensor, inplace: bool = False) -> Tensor:
    """PyTorch's has no second derivative."""
    result = F.relu6(input + 3) / 6
    return input.copy_(result) if inplace else result


def _cdist(x1: Tensor, x2: Tensor, p: float = 2.0, compute_mode: str | None = None) -> Tensor:
    """PyTorch's has no second derivative. A distance of zero has no gradient, as there."""
    gaps = x1[..., :, None, :] - x2[..., None, :, :]
    apart = (gaps != 0).any(-1)
    return torch.linalg.vector_norm(gaps.where(apart[..., None], 1), p, dim=-1) * apart


FORMS: dict[Callable[..., Any], Callable[..., Tensor]] = {
    F.embedding: _embedding,
    F.embedding_bag: _embedding_bag,
    F.hardsigmoid: _hardsigmoid,
    torch.embedding: _bare_embedding,
    torch._weight_norm: _weight_norm,
    torch.cdist: _cdist,
}


def _in_bfloat16(convolution: Callable[..., Tensor], /, *arguments: Any, **keywords: Any) -> Tensor:
    def cast(value: Any) -> Any:
        return value.bfloat16() if isinstance(value, Tensor) and torch.is_autocast_enabled(value.device.type) else value

    return convolution(*map(cast, arguments), **{key: cast(value) for key, value in keywords.items()})


AUTOCAST_FORMS: dict[Any, Callable[..., Tensor]] = {
    one: functools.partial(_in_bfloat16, one) for one in (F.conv1d, F.conv2d, F.conv3d)
}
"""Under `vmap`, a convolution becomes an operation that the CPU's autocast leaves in float32."""


class PlainForms(TorchFunctionMode):
    """In this thread, answers the operations in `forms` with their plain forms.

    `stand_ins` replace tensors by their `id`. With `least`, no floating-point tensor is narrower than that.
    Autocast is turned off, unless it `keeps_autocast`.
    """

    def __init__(
        self,
        forms: Mapping[Any, Callable[..., Tensor]],
        stand_ins: Mapping[int, Tensor],
        least: torch.dtype | None,
        keeps_autocast: bool = False,
    ) -> None:
        super().__init__()
        self._without_autocast = () if keeps_autocast else ("cpu", "cuda")
        self._forms, self._stand_ins, self._least = forms, stand_ins, least

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        func, kwargs = self._forms.get(func, func), kwargs or {}
        # Code that picks out the learned weights must find the same ones under `no_grad`.
        if (self._stand_ins or self._least) and func != IS_LEARNED:
            args, kwargs = self._given(args), {key: self._given(value) for key, value in kwargs.items()}
            if self._least and func in CASTS:
                return args[0].to(self._least)
        for device in self._without_autocast:
            if torch.is_autocast_enabled(device):
                with torch.autocast(device, enabled=False):
                    return func(*args, **kwargs)
        result = func(*args, **kwargs)
        return widened(result, self._least) if self._least and isinstance(result, Tensor) else result

    def _given(self, value: Any) -> Any:
        if type(value) in (tuple, list):
            return type(value)(map(self._given, value))
        if isinstance(value, Tensor):
            return widened(self._stand_ins.get(id(value), value), self._least)
        return self._least if isinstance(value, torch.dtype) and is_narrower(value, self._least) else value


def is_narrower(dtype: torch.dtype, least: torch.dtype | None) -> bool:
    return least is not None and dtype.is_floating_point and dtype.itemsize < least.itemsize


def widened(tensor: Tensor, least: torch.dtype | None) -> Tensor:
    return tensor.to(least) if is_narrower(tensor.dtype, least) else tensor

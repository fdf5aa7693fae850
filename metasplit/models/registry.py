"""Every model that `model=` can name."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import nn

from metasplit.errors import MetasplitError
from metasplit.importing import locate
from metasplit.models.base import Model
from metasplit.models.conv4 import Conv4, conv4_kernels
from metasplit.models.custom import CustomModel, instantiate
from metasplit.models.linear import Linear
from metasplit.models.plain_conv4 import BLOCKS
from metasplit.models.resnet12 import resnet12
from metasplit.models.settings import CONV4_KEYS, ModelSettings
from metasplit.models.timm_models import completed, timm_arguments


class Context(NamedTuple):
    """What a model must know of the data and the hardware."""

    channels: int
    size: int
    dim: int
    """Of an input that is not an image."""
    seed: int
    device: torch.device
    dtype: torch.dtype
    """Of the activations."""
    kernels: str
    trained: bool = False
    """The model is a stored run's, and will only be scored."""
    chunk: int | None = None


def _conv4(settings: ModelSettings, context: Context) -> Model:
    own = {key: getattr(settings, key) for key in (*CONV4_KEYS, "feature_length")}
    if settings != ModelSettings(**own):
        keys = ", ".join(f"model.{key}" for key in own)
        raise MetasplitError(f"model=conv4 takes only {keys}. The other model keys need model._target_.")
    if context.size < 2**BLOCKS:
        raise MetasplitError(
            f"data.size={context.size} is too small for Conv-4, which halves it four times. Use {2**BLOCKS} or more."
        )
    kernels = conv4_kernels(context.kernels, settings.filters, context.channels, context.dtype, context.chunk)
    shape = settings.filters, context.channels, context.size
    return Conv4(*shape, context.dtype, kernels, settings.prior_images, context.device)


def _linear(settings: ModelSettings, context: Context) -> Model:
    if given := [key for key in ("feature_length", "feature_blur", "prior_images") if getattr(settings, key)]:
        raise MetasplitError(f"model=linear has no learned features. Drop model.{given[0]}.")
    return Linear(context.dim, context.dtype)


def _resnet12(settings: ModelSettings, context: Context) -> Model:
    module = instantiate("model=resnet12", resnet12, {"channels": context.channels} | settings.args, context.seed)
    return _module(replace(settings, head="head"), context, module)


def _timm(settings: ModelSettings, context: Context) -> Model:
    arguments = timm_arguments(settings, context.channels, context.size)
    module = instantiate("timm.create_model", locate("model", "timm.create_model"), arguments, context.seed)
    return _module(completed(settings, module, context.channels), context, module)


def _module(settings: ModelSettings, context: Context, module: nn.Module | None = None) -> Model:
    shape = context.channels, context.size
    return CustomModel(settings, *shape, context.seed, context.dtype, context.device, module, context.trained)


MODELS: dict[str, Callable[[ModelSettings, Context], Model]] = {
    "conv4": _conv4,
    "linear": _linear,
    "resnet12": _resnet12,
    "timm": _timm,
}


def build_model(settings: ModelSettings, context: Context) -> Model:
    if settings._target_ is not None:
        return _module(settings, context)
    if settings.name not in MODELS:
        raise MetasplitError(
            f"model={settings.name} needs model._target_, the dotted path of a class or function that gives an "
            "nn.Module."
        )
    return MODELS[settings.name](settings, context)

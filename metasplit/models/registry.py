"""Every model that `model=` can name."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch

from metasplit.errors import MetasplitError
from metasplit.models.base import Model
from metasplit.models.conv4 import Conv4, conv4_kernels
from metasplit.models.dense import Perceptron, Projection
from metasplit.models.linear import Linear
from metasplit.models.own_module.factory import Instance, instantiate, own_instance
from metasplit.models.own_module.inputs import InputForm
from metasplit.models.own_module.model import ModuleModel
from metasplit.models.own_module.with_prior import ModuleWithPrior
from metasplit.models.plain_conv4 import BLOCKS
from metasplit.models.resnet12 import resnet12
from metasplit.models.settings import CONV4_KEYS, ModelSettings, PerceptronSettings
from metasplit.models.timm_models import completed, create_timm_model, timm_arguments
from metasplit.schema import build

WIDEST_PROJECTION = 8192
FOR_PICTURES = ("conv4", "resnet12", "timm")


class Context(NamedTuple):
    """What a model must know of the data and the hardware."""

    channels: int
    size: int
    array_shape: tuple[int, ...] | None
    """Of an input that is not a picture."""
    outputs: int | None
    """Of a regression."""
    seed: int
    device: torch.device
    dtype: torch.dtype
    """Of the activations."""
    kernels: str
    trained: bool = False
    """The model is a stored run's, and will only be scored."""
    chunk: int | None = None

    @property
    def has_classes(self) -> bool:
        return self.outputs is None


def _conv4(settings: ModelSettings, context: Context) -> Model:
    _refuse_module_keys(settings)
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
    return Linear(math.prod(context.array_shape or ()), context.dtype)


def _projection(settings: ModelSettings, context: Context) -> Model:
    _refuse_module_keys(settings)
    if context.array_shape is None:
        raise MetasplitError("model=projection takes vectors, and this data has pictures. Add encoder=dinov2.")
    if (size := math.prod(context.array_shape)) > WIDEST_PROJECTION:
        raise MetasplitError(
            f"model=projection would need {size:,} × {size:,} weights for examples of shape {context.array_shape}. "
            "Use model=mlp, or a model of your own."
        )
    return Projection(size, context.dtype, context.has_classes)


def _mlp(settings: ModelSettings, context: Context) -> Model:
    _refuse_module_keys(replace(settings, args={}))
    size = math.prod(context.array_shape or (context.channels, context.size, context.size))
    widths = build(PerceptronSettings, settings.args).widths or [min(max(size, 40), 256)] * 2
    return Perceptron([size, *widths], context.dtype, context.array_shape is None, context.has_classes)


def _refuse_module_keys(settings: ModelSettings) -> None:
    own = {key: getattr(settings, key) for key in ("name", *CONV4_KEYS, "feature_length")}
    if given := [key for key, value in vars(ModelSettings(**own)).items() if getattr(settings, key) != value]:
        raise MetasplitError(f"model={settings.name} does not take model.{given[0]}, which needs model._target_.")


def _resnet12(settings: ModelSettings, context: Context) -> Model:
    module = instantiate("model=resnet12", resnet12, {"channels": context.channels} | settings.args, context.seed)
    return _module(replace(settings, head="head"), context, Instance(module))


def _timm(settings: ModelSettings, context: Context) -> Model:
    arguments = timm_arguments(settings, context.channels, context.size)
    module = instantiate("timm.create_model", create_timm_model, arguments, context.seed)
    return _module(completed(settings, module, context.channels), context, Instance(module))


def _module(settings: ModelSettings, context: Context, instance: Instance) -> Model:
    shape = context.array_shape or (context.channels, context.size, context.size)
    dtype = torch.promote_types(context.dtype, torch.float32)
    form = InputForm(shape, context.array_shape is None, dtype, context.device, is_reduced=dtype != context.dtype)
    kind = ModuleWithPrior if settings.has("prior_images") else ModuleModel
    return kind(instance, settings, form, context.outputs, context.trained)


MODELS: dict[str, Callable[[ModelSettings, Context], Model]] = {
    "conv4": _conv4,
    "linear": _linear,
    "mlp": _mlp,
    "projection": _projection,
    "resnet12": _resnet12,
    "timm": _timm,
}


def build_model(settings: ModelSettings, context: Context) -> Model:
    if settings._target_ is not None:
        return _module(settings, context, own_instance(settings._target_, settings.args, context.seed))
    if settings.name not in MODELS:
        raise MetasplitError(
            f"model={settings.name} needs model._target_, the dotted path of a class or function that gives an "
            "nn.Module."
        )
    if settings.name in FOR_PICTURES and context.array_shape is not None:
        raise MetasplitError(
            f"model={settings.name} takes pictures, and here it would get arrays of shape {context.array_shape}. Use "
            "model=projection, model=mlp or a model of your own."
        )
    if settings.name not in FOR_PICTURES and context.dtype == torch.bfloat16:
        raise MetasplitError(f"model={settings.name} does not run in bfloat16. Set precision=float32.")
    return MODELS[settings.name](settings, context)

"""Builds the algorithm, the model and the hardware that the settings name, each from its own share of them."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from metasplit.config.checks import check_memory
from metasplit.config.settings import Settings
from metasplit.data.episodes import EpisodeSource
from metasplit.errors import MetasplitError
from metasplit.meta.algorithm import Algorithm, find_rule, make_algorithm, make_method
from metasplit.meta.splits import SplitRequest
from metasplit.models.base import Model
from metasplit.models.conv4 import Conv4Shape
from metasplit.models.encoders import TimmEncoder
from metasplit.models.meta_model import MetaModel
from metasplit.models.plain_conv4 import last_side
from metasplit.models.registry import FOR_PICTURES, Context, build_model
from metasplit.models.transforms import Transforms
from metasplit.paths import user_path
from metasplit.runtime.executor import Executor
from metasplit.runtime.hardware import Hardware, resolve_hardware
from metasplit.runtime.numerics import numerics


@dataclass(frozen=True)
class Components:
    settings: Settings
    algorithm: Algorithm
    model: Model
    hardware: Hardware

    def meta_model(self, way: int) -> MetaModel:
        """For tasks of `way` classes. A regression's head has a row for each output instead."""
        settings, hardware = self.settings, self.hardware
        rows, learn_head = settings.data.outputs or way, settings.outer.learn_head
        return MetaModel(
            self.model, self.algorithm, rows, hardware.device, hardware.activation_dtype, learn_head, self.transforms
        )

    @property
    def transforms(self) -> Transforms:
        model = self.settings.model
        return Transforms(
            model.feature_length, last_side(self.settings.data.size) if model.has("feature_blur") else None
        )

    def executor(self) -> Executor:
        return Executor(self.settings.compute, self.hardware.device, self.model.tasks_at_once)

    @contextlib.contextmanager
    def running(self, episodes: EpisodeSource, executor: Executor) -> Iterator[None]:
        """Sets PyTorch's switches and moves the episodes to the device. Afterwards it closes the executor."""
        with numerics(self.settings.compute, self.hardware.device), torch.enable_grad(), contextlib.closing(executor):
            episodes.move_to(self.hardware.device)
            yield


def build_components(settings: Settings, hardware: Hardware | None = None, trained: bool = False) -> Components:
    """A model that is `trained` is a stored run's, and will only be scored."""
    algorithm, hardware = algorithm_of(settings), hardware or hardware_of(settings)
    check_memory(settings, hardware.device, training=False)
    return Components(settings, algorithm, model_of(settings, hardware, settings.seed, trained), hardware)


def algorithm_of(settings: Settings) -> Algorithm:
    chosen, tests = settings.method, settings.eval
    method = make_method(find_rule(chosen.rule), chosen.args, chosen.name)
    request = SplitRequest(*settings.train_shape, chosen.split, settings.inner_share, settings.cv)
    return make_algorithm(
        method, chosen, request, settings.lam, settings.inner, settings.cg, tests.inner_steps, tests.inner_way
    )


def model_of(settings: Settings, hardware: Hardware, seed: int, trained: bool) -> Model:
    data = settings.data
    inputs = data.channels, data.size, data.array_shape, data.outputs
    place = hardware.device, hardware.activation_dtype, hardware.kernels
    return build_model(settings.model, Context(*inputs, seed, *place, trained, settings.compute.chunk))


def encoder_of(settings: Settings, device: torch.device) -> TimmEncoder | None:
    """The one that the data set's pictures go through, if any."""
    data, model = settings.data, settings.model
    if not settings.encoder.name:
        return None
    if data.is_given:
        raise MetasplitError(
            "An encoder cannot take a program's `episodes`. Encode them there, or use metasplit.prepare."
        )
    if not data.has_store or data.name == "arrays":
        raise MetasplitError(f"data={data.name} has no pictures for an encoder. Set encoder=none.")
    if model.is_built_in(*FOR_PICTURES):
        raise MetasplitError(
            f"model={model.name} takes pictures, and an encoder gives vectors. Drop model=, or set encoder=none."
        )
    return TimmEncoder(settings.encoder, device, user_path("data.cache", data.cache))


def hardware_of(settings: Settings, trained_in: str | None = None) -> Hardware:
    """`precision=auto` keeps the precision that a run was `trained_in`."""
    precision = trained_in if trained_in and settings.precision == "auto" else settings.precision
    model, data = settings.model, settings.data
    conv4 = Conv4Shape(model.filters, data.channels, data.size) if model.name == "conv4" else None
    return resolve_hardware(settings.device, precision, settings.compute, conv4)

"""Hands each lower package its share of the settings. Nothing below this sees them whole."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

from metasplit.config.limits import check_limits, check_memory
from metasplit.config.settings import Settings
from metasplit.data.episodes import EpisodeSource
from metasplit.errors import MetasplitError
from metasplit.meta.plan import Plan, find_rule, make_method, make_plan
from metasplit.meta.splits import SplitRequest
from metasplit.models.base import Model
from metasplit.models.conv4 import Conv4Shape
from metasplit.models.plain_conv4 import last_side
from metasplit.models.pretrained import overlap_warnings
from metasplit.models.problem import Problem
from metasplit.models.registry import Context, build_model
from metasplit.runtime.executor import Executor
from metasplit.runtime.hardware import Hardware, resolve_hardware
from metasplit.runtime.numerics import numerics


@dataclass(frozen=True)
class Setup:
    """The settings, and the method, model and hardware that they name."""

    settings: Settings
    plan: Plan
    model: Model
    hardware: Hardware

    def problem(self, way: int) -> Problem:
        device, dtype = self.hardware.device, self.hardware.activation_dtype
        learn_head, length = self.settings.outer.learn_head, self.settings.model.feature_length
        return Problem(self.model, self.plan, way, device, dtype, learn_head, length, self.blurred_side)

    @property
    def blurred_side(self) -> int | None:
        return last_side(self.settings.data.size) if self.settings.model.has("feature_blur") else None

    def model_warnings(self) -> list[str]:
        return overlap_warnings(self.settings.model, self.settings.data.name)

    def executor(self) -> Executor:
        return Executor(self.settings.compute, self.hardware.device, self.model.tasks_at_once)

    @contextlib.contextmanager
    def running(self, episodes: EpisodeSource, executor: Executor) -> Iterator[None]:
        """Sets PyTorch's switches and moves the episodes to the device. Afterwards it closes the executor."""
        with numerics(self.settings.compute, self.hardware.device), torch.enable_grad(), contextlib.closing(executor):
            episodes.move_to(self.hardware.device)
            yield


def set_up(settings: Settings, hardware: Hardware | None = None, trained: bool = False) -> Setup:
    plan, hardware, data = plan_of(settings), hardware or hardware_of(settings), settings.data
    check_memory(settings, hardware.device, training=False)
    context = Context(
        data.channels, data.size, data.dim, settings.seed, hardware.device, hardware.activation_dtype, hardware.kernels
    )
    context = context._replace(trained=trained, chunk=settings.compute.chunk)
    return Setup(settings, plan, build_model(settings.model, context), hardware)


def plan_of(settings: Settings) -> Plan:
    check_limits(settings)  # a plan lists every fold, so an absurd shot would fill the memory
    chosen = settings.method
    method = make_method(find_rule(chosen.rule), chosen.args, chosen.name)
    request = SplitRequest(*settings.train_shape, chosen.split, settings.inner_share, settings.cv)
    return make_plan(method, chosen, request, settings.lam, settings.inner, settings.cg, settings.eval.inner_steps)


def without_unused_steps(settings: Settings) -> Settings:
    """So that one sweep, with one `steps`, can hold methods that train on episodes and methods that do not."""
    if plan_of(settings).method.trains_on_episodes:
        return settings
    if settings.extend is not None:
        raise MetasplitError(f"method={settings.method.name} has no episodes to extend. Raise pretrain.epochs instead.")
    return replace(settings, steps=0)


def hardware_of(settings: Settings, trained_in: str | None = None) -> Hardware:
    """`precision=auto` keeps the precision that a run was `trained_in`."""
    precision = trained_in if trained_in and settings.precision == "auto" else settings.precision
    model, data = settings.model, settings.data
    conv4 = Conv4Shape(model.filters, data.channels, data.size) if model.name == "conv4" else None
    return resolve_hardware(settings.device, precision, settings.compute, conv4)

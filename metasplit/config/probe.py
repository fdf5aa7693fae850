"""Runs a user's model and method on fixed inputs, and keeps a few numbers of what they do.

That sees through helper files, globals, environment variables and weights files alike. The numbers do not depend on
the run's seed, precision or device.
"""

import contextlib
import functools
import logging
import math
import random
import re
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from metasplit.config.behaviour import STEEP, STEEP_TOLERANCE, Probe, Probes, are_close
from metasplit.config.components import Components, algorithm_of, model_of
from metasplit.config.defining_source import defining_source, own_code
from metasplit.config.identity import short_hash
from metasplit.config.settings import Settings
from metasplit.meta.rules import RULES
from metasplit.models.base import Model, Weights
from metasplit.models.meta_model import Learned
from metasplit.runtime.hardware import Hardware
from metasplit.runtime.numerics import numerics

IMAGES, CLASSES = 3, 2  # of the model's task
SKETCH = 8  # numbers for each figure
LONG = 50  # the length of a wide network's features
TASK_FIELDS = {"lam": "lam", "inner": "loop", "cg": "solver"}


def probed_parts(settings: Settings) -> list[str]:
    """The "model" if it is a module, and the "method" if it is the user's."""
    return ["model"] * settings.model.is_module + ["method"] * (settings.method.rule not in RULES)


def probes_of(settings: Settings, device: torch.device) -> Probes:
    """Each is run on the CPU in float64 or, if it cannot be, in float32, and at last on `device`."""
    places = dict.fromkeys([("cpu", "float64"), ("cpu", "float32"), (str(device), "float32")])
    choices = [Hardware(torch.device(name), precision, "portable") for name, precision in places]
    build = functools.cache(lambda hardware: model_of(settings, hardware, seed=0, trained=True))
    probes = {"model": _model_probe, "method": _method_probe}
    return {part: _first_that_runs(probes[part], settings, choices, build) for part in probed_parts(settings)}


def _first_that_runs(
    probe: Callable[[Components], Probe],
    settings: Settings,
    choices: list[Hardware],
    build: Callable[[Hardware], Model],
) -> Probe:
    for hardware in choices:
        try:
            with _isolated(settings, hardware.device):
                model = build(hardware)
            with _isolated(settings, hardware.device):
                return probe(Components(settings, algorithm_of(settings), model, hardware)) | {
                    "precision": hardware.precision
                }
        except Exception as error:  # a user's code may raise anything, and the run itself reports a real fault
            failure = type(error).__name__
    return {"failure": failure, "once": uuid.uuid4().hex}  # so that no other probe agrees with it


def unread_settings(components: Components) -> frozenset[str]:
    """Among `lam`, `inner` and `cg`, those that a user's method neither names in its source nor touches on a task."""
    settings, unread = components.settings, set()
    if settings.method.rule in RULES:
        return frozenset()
    source = defining_source(own_code(settings)["method"])
    for key, field in TASK_FIELDS.items():
        if not re.search(rf"\.{field}\b" + r"|(?<!def )\badapt\(" * (key != "cg"), source):
            withheld = _Withheld()
            with contextlib.suppress(Exception), _isolated(settings, components.hardware.device):
                _method_figures(components, 1, 1, {field: withheld})
                unread |= set() if withheld.was_touched else {key}
    return frozenset(unread)


class _Withheld:
    """Stands for a setting, and fails on any use."""

    was_touched = False

    def __getattr__(self, *_: Any) -> Any:
        self.was_touched = True  # the method may catch the error
        raise AttributeError

    __bool__ = __eq__ = __float__ = __format__ = __getattr__


@contextlib.contextmanager
def _isolated(settings: Settings, device: torch.device) -> Iterator[None]:
    """Seeds the global generators, and mutes the warnings that the run's own model has given. All is put back."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng(devices=[device] if device.type == "cuda" else []))
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        stack.callback(logging.disable, logging.root.manager.disable)
        stack.enter_context(numerics(replace(settings.compute, tf32=False), device))
        stack.enter_context(torch.enable_grad())
        logging.disable(logging.WARNING)
        torch.default_generator.manual_seed(0)
        random.seed(0)
        np.random.seed(0)
        if device.type == "cuda":
            torch.cuda.manual_seed(0)
        yield


def _model_probe(components: Components) -> Probe:
    """The figures `weights`, `scales` and `start` are of its initial weights. The others hold for any weights."""
    model, data, generator = components.model, components.settings.data, torch.Generator().manual_seed(0)
    weights = model.initial_weights(CLASSES, 0)
    fixed = {name: value.clone() for name, value in model.fixed_state().items()}
    if data.array_shape:
        inputs = uniform((1, IMAGES, *data.array_shape), generator)
    else:
        shape = 1, IMAGES, data.size, data.size, data.channels
        inputs = torch.randint(256, shape, generator=generator, dtype=torch.uint8)
    batch = model.prepare(inputs.to(components.hardware.device))

    initial = (weights | fixed).values()
    norms = [_numbers(value).norm() for value in initial]
    drawn = {name: value[None].requires_grad_() for name, value in drawn_like(weights, generator).items()}
    with torch.no_grad():
        with_a_head = {name: drawn[name] if name in model.head else weights[name][None] for name in drawn}
        start = model.forward(with_a_head, batch)
    try:
        floats = {name: value for name, value in fixed.items() if value.is_floating_point()}
        model.load_fixed_state(fixed | drawn_like(floats, generator))
        outputs = model.forward(drawn, batch)
        slope = uniform(outputs.shape, generator).to(outputs)
        gradient = torch.autograd.grad(outputs, list(drawn.values()), slope, materialize_grads=True)
    finally:
        model.load_fixed_state(fixed)
    shapes = [{name: list(value.shape) for name, value in part.items()} for part in (weights, fixed)]
    return {
        "structure": short_hash([shapes, model.head, model.shared, model.uses_batch_statistics, model.layer_kinds()]),
        # Each tensor at length 1, or a small one could change unseen beside a large one.
        "weights": _sketch(_numbers(value) / (norm or 1) for value, norm in zip(initial, norms, strict=True)),
        "scales": _sketch(norm.log() for norm in norms),
        "start": _sketch([start]),
        "outputs": _sketch([outputs]),
        "backward": _sketch(gradient),
    }


def _method_probe(components: Components) -> Probe:
    """With short features, and again with long ones, whose gradients reach a threshold such as that of clipping."""
    probe = _method_figures(components, 1, len(components.algorithm.splits))
    if components.settings.data.has_classes and components.hardware.precision == "float64":
        with contextlib.suppress(Exception):  # it may diverge
            steep, nudged = (_steep_figures(components, LONG * factor) for factor in (1, 1 + 1e-7))
            probe |= {STEEP + k: one for k, one in steep.items() if are_close(one, nudged[k], STEEP_TOLERANCE / 10)}
    return probe


def _steep_figures(components: Components, length: float) -> Probe:
    with _isolated(components.settings, components.hardware.device):
        figures = _method_figures(components, length, 1)
    return {name: figures[name] for name in ("gradient", "adapted")}


def _method_figures(components: Components, length: float, splits: int, changes: Mapping[str, Any] = {}) -> Probe:
    """One training task of the run's own shape and settings, and the test-time adaptation to it."""
    algorithm, hardware, generator = components.algorithm, components.hardware, torch.Generator().manual_seed(0)
    (way, per_class), outputs = components.settings.train_shape, components.settings.data.outputs
    model = StandIn(components.model, hardware.activation_dtype, length) if components.model.head else components.model
    meta_model = replace(components, model=model).meta_model(way)
    weights = drawn_like(model.initial_weights(meta_model.way, 0), generator)
    width = weights[model.readout[0]].shape[-1]
    inputs = uniform((1, way * per_class, width), generator)
    if outputs is None:
        targets = torch.arange(way).repeat(1, per_class)
    else:
        targets = uniform((1, per_class, outputs) if model.head else (1, per_class), generator)
    examples = meta_model.objective(inputs.to(hardware.device), targets.to(hardware.device))
    parameters = meta_model.pack(Learned(weights, {}))
    figures: dict[str, list[Tensor]] = defaultdict(list)
    for split in algorithm.splits[:splits]:
        task, w0 = meta_model.task(parameters, examples.window(*split.inner), examples.window(*split.outer))
        outcome = algorithm.method.gradient(replace(task, **changes), w0)
        figures["gradient"].append(outcome.gradient)
        for name, gradient in outcome.state_gradients.items():
            figures[f"state.{name}"].append(task.state[name])
            figures[f"gradient.{name}"].append(gradient)
    task, w0 = meta_model.task(parameters, examples, examples, testing=True)
    figures["adapted"].append(algorithm.method.adapt(replace(task, **changes), w0) - w0)
    if not all(value.isfinite().all() for values in figures.values() for value in values):
        raise FloatingPointError
    return {name: _sketch(values) for name, values in figures.items()}


class StandIn(Model):
    """Has a model's weights and number of features, and takes vectors of that length. It is cheap, and smooth.

    So a method can be probed on a task of the run's own shape, and no kink of a ReLU turns rounding into a difference.
    """

    uses_batch_statistics = False

    def __init__(self, model: Model, dtype: torch.dtype, length: float = 1) -> None:
        """`length` is roughly that of its features. At 1, no usual inner rate diverges."""
        self.head, self.shared = model.head, model.shared
        self.ends_in_head, self.is_frozen = model.ends_in_head, model.is_frozen
        self._model, self._dtype, self._length = model, dtype, length

    def initial_weights(self, way: int, seed: int) -> Weights:
        shapes = {name: value.shape for name, value in self._model.initial_weights(way, seed).items()}
        blank = {name: torch.empty(shape, dtype=self._dtype) for name, shape in shapes.items()}
        return drawn_like(blank, torch.Generator().manual_seed(seed))

    def prepare(self, inputs: Tensor, precise: bool = False) -> Tensor:
        return inputs.to(self._dtype)

    def features(self, weights: Weights, batch: Tensor, statistics_from: Tensor | None = None) -> Tensor:
        tasks, _, width = batch.shape
        body = [value.reshape(tasks, -1) for name, value in weights.items() if name not in self.head]
        flat = torch.cat([*body, batch.new_zeros(tasks, 1)], dim=1)
        rows = F.pad(flat, (0, -flat.shape[1] % width)).view(tasks, -1, width)
        gain = 1 + (rows.sum(1, keepdim=True) / math.sqrt(rows.shape[1])).sin() / 2
        return (gain * batch).tanh() * (2 * self._length / math.sqrt(width))


def uniform(shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
    """From -1 to 1. Other distributions are rounded differently from one CPU to the next."""
    return 2 * torch.rand(shape, generator=generator, dtype=torch.float64, device="cpu") - 1


def drawn_like(weights: Weights, generator: torch.Generator) -> Weights:
    """None is zero, which would hide the layers behind it. Vectors are positive, since some are variances."""

    def draw(value: Tensor) -> Tensor:
        noise = uniform(value.shape, generator)
        return noise * math.sqrt(3 / max(1, math.prod(value.shape[1:]))) if value.ndim > 1 else 0.55 + 0.45 * noise

    return {name: draw(value).to(value) for name, value in weights.items()}


def _numbers(value: Tensor) -> Tensor:
    value = value.detach().cpu().to_dense()
    real = torch.view_as_real(value) if value.is_complex() else value
    return real.double().flatten().nan_to_num(0.5, 1, -1)  # masks hold infinities


def _sketch(values: Iterable[Tensor]) -> list[float]:
    """A random projection, which keeps the distance between two figures in proportion to their length."""
    generator, total = torch.Generator().manual_seed(0), torch.zeros(SKETCH, dtype=torch.float64)
    for numbers in map(_numbers, values):
        mixed = numbers * uniform(numbers.shape, generator)
        total += F.pad(mixed, (0, -len(mixed) % SKETCH)).view(-1, SKETCH).sum(0)
        total = total.roll(1)  # single numbers would all fall on the first
    return total.nan_to_num().tolist()

"""Runs a user's model and method on fixed inputs, and keeps a few numbers of what they do.

That sees through helper files, globals, environment variables and weights files alike. The numbers do not depend on
the run's seed, precision or device.
"""

import contextlib
import functools
import logging
import random
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from metasplit.config.behaviour import STEEP, STEEP_TOLERANCE, Probe, Probes, are_close
from metasplit.config.identity import short_hash
from metasplit.config.settings import Settings
from metasplit.config.setup import Setup, plan_of
from metasplit.config.stand_in import StandIn, drawn_like, uniform
from metasplit.meta.rules import RULES
from metasplit.models.base import Model
from metasplit.models.problem import Learned
from metasplit.models.registry import Context, build_model
from metasplit.models.settings import MODULES
from metasplit.runtime.hardware import Hardware
from metasplit.runtime.numerics import numerics

IMAGES, CLASSES = 3, 2  # of the model's task
SKETCH = 8  # numbers for each figure
LONG = 50  # the length of a wide network's features


def probed_parts(settings: Settings) -> list[str]:
    """The "model" if it is a module, and the "method" if it is the user's."""
    is_module = settings.model._target_ is not None or settings.model.name in MODULES
    return ["model"] * is_module + ["method"] * (settings.method.rule not in RULES)


def probes_of(settings: Settings, device: torch.device) -> Probes:
    """Each is run on the CPU in float64 or, if it cannot be, in float32, and at last on `device`."""
    places = dict.fromkeys([("cpu", "float64"), ("cpu", "float32"), (str(device), "float32")])
    choices = [Hardware(torch.device(name), precision, "portable") for name, precision in places]
    build = functools.cache(functools.partial(_build, settings))
    probes = {"model": _model_probe, "method": _method_probe}
    return {part: _first_that_runs(probes[part], settings, choices, build) for part in probed_parts(settings)}


def _first_that_runs(
    probe: Callable[[Setup], Probe], settings: Settings, choices: list[Hardware], build: Callable[[Hardware], Model]
) -> Probe:
    for hardware in choices:
        try:
            with _isolated(settings, hardware.device):
                model = build(hardware)
            with _isolated(settings, hardware.device):
                return probe(Setup(settings, plan_of(settings), model, hardware)) | {"precision": hardware.precision}
        except Exception as error:  # a user's code may raise anything, and the run itself reports a real fault
            failure = type(error).__name__
    return {"failure": failure, "once": uuid.uuid4().hex}  # so that no other probe agrees with it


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


def _build(settings: Settings, hardware: Hardware) -> Model:
    data = settings.data
    context = Context(
        data.channels, data.size, data.dim, 0, hardware.device, hardware.activation_dtype, hardware.kernels
    )
    return build_model(settings.model, context._replace(trained=True))


def _model_probe(setup: Setup) -> Probe:
    """The figures `weights`, `scales` and `start` are of its initial weights. The others hold for any weights."""
    model, data, generator = setup.model, setup.settings.data, torch.Generator().manual_seed(0)
    weights = model.initial_weights(CLASSES, 0)
    fixed = {name: value.clone() for name, value in model.fixed_state().items()}
    shape = 1, IMAGES, data.size, data.size, data.channels
    batch = model.prepare(torch.randint(256, shape, generator=generator, dtype=torch.uint8).to(setup.hardware.device))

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


def _method_probe(setup: Setup) -> Probe:
    """With short features, and again with long ones, whose gradients reach a threshold such as that of clipping."""
    probe = _method_figures(setup, 1, len(setup.plan.splits))
    if setup.settings.data.has_classes and setup.hardware.precision == "float64":
        with contextlib.suppress(Exception):  # it may diverge
            steep, nudged = (_steep_figures(setup, LONG * factor) for factor in (1, 1 + 1e-7))
            probe |= {STEEP + k: one for k, one in steep.items() if are_close(one, nudged[k], STEEP_TOLERANCE / 10)}
    return probe


def _steep_figures(setup: Setup, length: float) -> Probe:
    with _isolated(setup.settings, setup.hardware.device):
        figures = _method_figures(setup, length, 1)
    return {name: figures[name] for name in ("gradient", "adapted")}


def _method_figures(setup: Setup, length: float, splits: int) -> Probe:
    """One training task of the run's own shape and settings, and the test-time adaptation to it."""
    plan, hardware, generator = setup.plan, setup.hardware, torch.Generator().manual_seed(0)
    (way, per_class), has_classes = setup.settings.train_shape, setup.settings.data.has_classes
    model = StandIn(setup.model, hardware.activation_dtype, length) if has_classes else setup.model
    problem = replace(setup, model=model).problem(way)
    weights = drawn_like(model.initial_weights(way, 0), generator)
    width = weights[model.readout[0]].shape[-1]
    inputs = uniform((1, way * per_class, width), generator)
    targets = torch.arange(way).repeat(1, per_class) if has_classes else uniform((1, per_class), generator)
    examples = problem.objective(inputs.to(hardware.device), targets.to(hardware.device))
    parameters = problem.pack(Learned(weights, {}))

    figures: dict[str, list[Tensor]] = defaultdict(list)
    for split in plan.splits[:splits]:
        task, w0 = problem.task(parameters, examples.window(*split.inner), examples.window(*split.outer))
        outcome = plan.method.gradient(task, w0)
        figures["gradient"].append(outcome.gradient)
        for name, gradient in outcome.state_gradients.items():
            figures[f"state.{name}"].append(task.state[name])
            figures[f"gradient.{name}"].append(gradient)
    figures["adapted"].append(problem.adapt(parameters, examples) - w0)
    if not all(value.isfinite().all() for values in figures.values() for value in values):
        raise FloatingPointError
    return {name: _sketch(values) for name, values in figures.items()}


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

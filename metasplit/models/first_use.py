"""Finds what a module needs to run right with other weights, and checks its gradient against plain autograd."""

import contextlib
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from metasplit.device_errors import reraise_if_of_the_device
from metasplit.errors import MetasplitError
from metasplit.models.base import Weights
from metasplit.models.calling import Caller, Function, seeded
from metasplit.models.derivatives import first_to_differ, flat, gradients, leaves, leaves_reached, nearby
from metasplit.models.module_state import PYTORCHS_OWN, Cache, ModuleState
from metasplit.models.naming import describe, describe_failed, describe_owner, first_line
from metasplit.models.plain_forms import widened

AWAY = 0.1  # how far from the module's own weights it is tried, as a share of their size


class InputsError(MetasplitError):
    """The module raises an error of its own on the examples."""


@dataclass(frozen=True)
class Trial:
    """A module on a few examples of two tasks."""

    caller: Caller
    function: Function
    weights: Weights
    tasks: tuple[Sequence[Tensor], Sequence[Tensor]]
    """The inputs of each. Derivatives are also taken in those that require a gradient."""
    is_random: bool = True
    is_repeatable: bool = True
    """Whether one seed gives the same outputs. If not, no two calls can be compared."""
    makes_leaves: bool = False
    """Whether a call makes tensors that require a gradient, as one does to differentiate in the inputs."""
    strays: Sequence[Tensor] = ()
    """Tensors that a gradient has reached on other examples than these."""

    def but(self, **changes: Any) -> "Trial":
        return replace(self, caller=self.caller.but(**changes))

    def in_float64(self) -> "Trial":
        weights = {name: value.double() for name, value in self.weights.items()}
        with torch.enable_grad():
            first, second = ([widened(one, torch.float64) for one in task] for task in self.tasks)
        return replace(self.but(least=torch.float64), weights=weights, tasks=(first, second))

    def other_weights(self, seed: int = 1) -> Weights:
        return dict(zip(self.weights, nearby(list(self.weights.values()), AWAY, seed), strict=True))

    def same_draws(self) -> contextlib.AbstractContextManager[None]:
        device = self.tasks[0][0].device
        return seeded(self.caller.state, device) if self.is_random else contextlib.nullcontext()

    def run(self, weights: Weights, task: int = 0, then: Callable[[Any], Any] = flat) -> Any:
        """`then` is given the outputs while the module is still lent."""
        inputs = [one.detach().clone() for one in self.tasks[task]]
        with self.same_draws(), self.caller.lent(weights) as module:
            return then(self.function(module, *inputs))

    @contextlib.contextmanager
    def watching(self, hook: Callable[..., None], before: bool = False) -> Iterator[None]:
        """`hook` sees each call of a layer: the layer, its arguments, its keywords and, unless `before`, its result."""
        with contextlib.ExitStack() as hooks:
            for layer in self.caller.state.layers.values():
                if not isinstance(layer, torch.jit.ScriptModule):
                    register = layer.register_forward_pre_hook if before else layer.register_forward_hook
                    hooks.enter_context(register(hook, with_kwargs=True))
            yield


def prepared(trial: Trial, training: bool) -> Trial:
    """With a caller that suits the module. Unless it is for `training`, only a module that cannot run is refused."""
    with torch.enable_grad(), warnings.catch_warnings(action="ignore"):
        trial = _with_own_copies(trial, training)
        trial = _with_caches_emptied(trial)
        if training:
            trial = _with_every_path(trial)
        trial = _with_caching_layers_training(trial)
        if training and trial.is_repeatable:
            _require_plain_gradient(trial)
    return trial


def _with_own_copies(trial: Trial, training: bool) -> Trial:
    """Runs the module on copies of all its tensors, to see which it changes and whether it draws random numbers."""
    state, least = trial.caller.state, trial.caller.least
    own = {name: widened(value.detach(), least) for name, value in (state.tensors | trial.weights).items()}
    # With a graph first, or a cache outside the module would pass for a constant from then on.
    for graph in (True, False)[not training :]:
        copies = _copies(own | (_leaves(trial.weights) if graph else {}))
        try:
            trial.but(forms={}).run(copies)
            break
        except MetasplitError:
            raise
        except Exception as error:
            reraise_if_of_the_device(error)
            if not graph:
                shapes = " and ".join(str(tuple(one.shape)) for one in trial.tasks[0])
                failed = describe_failed(state.module, error)
                raise InputsError(f"{failed} fails on inputs of shape {shapes}: {first_line(error)}") from error
    written = frozenset(name for name in own if copies[name]._version or not _equal(copies[name], own[name]))
    if training and (name := next((name for name in trial.weights if name in written), None)):
        raise MetasplitError(
            f"{describe_owner(state.module, name)} changes its weight {name!r} as it runs, as max_norm does, so a "
            "task's steps are not gradient steps. Freeze it, or constrain it after your optimiser's step instead."
        )
    trial = trial.but(written=written)
    with torch.no_grad():
        try:
            trial.run(_copies(trial.weights))
        except RuntimeError as error:
            reraise_if_of_the_device(error)
            trial = trial.but(needs_graph=True)
        outputs, again = (trial.run(_copies(trial.weights)) for _ in range(2))
        with seeded(state, outputs.device, seed=1):
            before = _draws(outputs.device)
            other = replace(trial, is_random=False).run(_copies(trial.weights))
            is_random = before != _draws(outputs.device) or not _agree(other, outputs) or bool(state.generators)
    return replace(trial, is_random=is_random, is_repeatable=_agree(again, outputs))


def _with_caches_emptied(trial: Trial) -> Trial:
    """A cache is an attribute that the layer fills again from its weights, whatever the inputs."""
    state, kinds = trial.caller.state, defaultdict(set)
    for name, attribute in state.kept:
        layer = state.layers.get(name)
        if layer is not None and not (attribute in layer._buffers and type(layer).__module__.startswith("torch.nn.")):
            kinds[type(layer), attribute].add((name, attribute))
    for places in map(sorted, kinds.values()):
        attempts = (trial.but(caches=trial.caller.caches | way) for way in _ways_to_empty(trial, places))
        trial = next((attempt for attempt in attempts if _is_cache(attempt, places)), trial)
    return trial


def _ways_to_empty(trial: Trial, places: list[tuple[str, str]]) -> Iterator[set[Cache]]:
    """The further ones cost calls, so they are only for layers that have a weight which gets no gradient."""
    yield {(*place, "empty") for place in places}
    state, sources = trial.caller.state, _leaves(trial.weights)
    layers = {name: state.layers[name] for name, _ in places}
    own = {id(value) for layer in layers.values() for value in layer.parameters()}
    if not (own := {id(sources[name]) for name in sources if id(state.tensors.get(name)) in own}):
        return
    try:
        if own <= set(map(id, leaves_reached([trial.run(_copies(sources))]))):
            return
    except Exception:
        return  # the check of the gradient says why
    yield {(*place, "delete") for place in places}
    for key in sorted(set().union(*map(vars, layers.values())) - PYTORCHS_OWN):
        flags = {name: vars(layer)[key] for name, layer in layers.items() if isinstance(vars(layer).get(key), int)}
        if flags and _are_set_back(trial, key, flags):
            yield {(name, key, "flip") for name in flags}


def _are_set_back(trial: Trial, key: str, flags: dict[str, int]) -> bool:
    """A layer itself sets what says that its cache is filled, such as a length. It leaves a setting alone."""
    layers, flipped = trial.caller.state.layers, trial.but(caches=frozenset((name, key, "flip") for name in flags))
    try:
        with torch.no_grad():
            after = flipped.run(_copies(trial.weights), then=lambda _: [vars(layers[name])[key] for name in flags])
    except Exception:
        return False
    return [*map(bool, after)] == [*map(bool, flags.values())] and (any(after) or isinstance(after[0], bool))


def _is_cache(trial: Trial, places: list[tuple[str, str]]) -> bool:
    layers = trial.caller.state.layers

    def contents(weights: Weights, task: int) -> Tensor:
        return trial.run(weights, task, lambda _: flat([getattr(layers[name], key, None) for name, key in places]))

    try:
        with torch.no_grad():
            if not (filled := contents(_copies(trial.weights), 0)).numel():
                return False
            moved, beside = contents(trial.other_weights(), 0), contents(_copies(trial.weights), 1)
    except Exception:
        return False  # the layer cannot do without it
    return not _equal(moved, filled) and _agree(beside, filled)


def _with_every_path(trial: Trial) -> Trial:
    """Follows the graph to what a gradient would reach besides the stand-ins, and gives that stand-ins too."""
    state = trial.caller.state

    def results(trial: Trial) -> list[tuple[nn.Module, dict[int, Tensor]]]:
        """What the result of each layer reaches, and last that of the module."""
        sources, found = _leaves(trial.weights), []
        own = {name: value for name, value in state.tensors.items() if value.requires_grad}  # a call would detach them
        with trial.watching(lambda layer, _, __, result: found.append((layer, flat(result)))):
            found.append((state.module, _differentiably(trial, own | _copies(sources))))
        if not leaves_reached([found[-1][1]], sources.values()):
            return [(state.module, {})]
        return [(layer, {id(leaf): leaf for leaf in leaves_reached([one], sources.values())}) for layer, one in found]

    def strays(trial: Trial) -> tuple[list[Tensor], nn.Module, bool]:
        """The tensors, the first layer to reach one, and whether the module also makes leaves of its own."""
        if not (first := results(trial))[-1][1]:
            return [], state.module, False
        again = results(trial)[-1][1]
        lasting = [leaf for key, leaf in first[-1][1].items() if key in again]
        layer = next((layer for layer, reached in first if reached.keys() & again.keys()), state.module)
        return lasting, layer, len(lasting) < len(again)

    found, _, makes_leaves = strays(trial)
    found = list({id(value): value for value in (*found, *trial.strays)}.values())
    trial = replace(trial, makes_leaves=makes_leaves)
    if not found:
        return trial
    names = {id(value): name for name, value in state.tensors.items()}
    reached = {names.get(id(value), f"<tensor {number}>"): value for number, value in enumerate(found)}
    outside = {name: value for name, value in reached.items() if name not in trial.weights}
    weights = trial.weights | {name: widened(value.detach(), trial.caller.least) for name, value in outside.items()}
    trial = replace(trial.but(outside=outside, indirect=frozenset(reached)), weights=weights)
    found, layer, _ = strays(trial)
    if found:
        raise MetasplitError(
            f"{describe(state.module, layer)} uses a tensor that was computed before the call and requires a "
            "gradient, such as a state that it carries on or a cache outside the module. Compute it in the call, or "
            "detach it."
        )
    return trial


def _with_caching_layers_training(trial: Trial) -> Trial:
    """In eval mode, a layer may use what its `train(False)` or a first call has computed without a graph."""
    state = trial.caller.state
    sources = _leaves(trial.weights)
    names = {id(state.tensors[name]): name for name in sources if name in state.tensors}

    def reached(attempt: Trial) -> tuple[set[str], set[str]]:
        """The weights that get a gradient, and the layers that then keep a tensor."""
        weights = {name: source.clone() for name, source in sources.items()}
        outputs, kept = attempt.run(weights, then=lambda result: (flat(result), ModuleState(state.module).kept))
        found = set(map(id, leaves_reached([outputs])))
        return {name for name, source in sources.items() if id(source) in found}, {name for name, _ in kept}

    if all(layer.training for layer in state.layers.values()):
        return trial
    try:
        found, keeping = reached(trial)
    except Exception:
        return trial  # the check of the gradient says why
    for name, layer in reversed(state.layers.items()):
        missing = {names[id(value)] for value in layer.parameters() if id(value) in names} - found
        if layer.training or name not in keeping or not missing:
            continue
        attempt = trial.but(modes={**trial.caller.modes, name: True})
        try:
            now, _ = reached(attempt)
            with torch.no_grad():
                own = attempt.run(_copies(trial.weights))
                before = trial.run(_copies(trial.weights))
                with seeded(state, own.device, seed=1):
                    is_fixed = trial.is_random or _agree(replace(attempt, is_random=False).run(trial.weights), own)
        except Exception:
            continue
        # What its own `train` has stored may be out of date by now, so the outputs need not agree.
        may_be_stale = own.shape == before.shape and type(layer).train is not nn.Module.train
        if now & missing and (may_be_stale or _agree(own, before)):
            if not is_fixed:
                raise MetasplitError(
                    f"{describe(state.module, layer)} uses a stored copy of {min(now & missing)!r} in eval mode, and "
                    "is random in training mode. Compute that copy in its forward, or freeze the weight."
                )
            trial, found = attempt, now
    return trial


def _require_plain_gradient(trial: Trial) -> None:
    module = trial.caller.state.module
    _require_no_memory(trial)
    fault = _gradient_fault(trial)
    if fault is not None:  # in float32, rounding may have carried one value over a kink
        with contextlib.suppress(RuntimeError, MetasplitError):
            fault = _gradient_fault(trial.in_float64())
    if fault is not None:
        raise MetasplitError(
            f"{describe_owner(module, fault)} gives {f'{fault!r} another gradient' if fault else 'other outputs'} "
            "with a task's weights than it does as its own. Replace it, or freeze it."
        )


def _require_no_memory(trial: Trial) -> None:
    """A cache outside the module, such as a global or an `lru_cache`, shows when a second call has other weights."""
    results: list[list[tuple[nn.Module, Tensor]]] = []
    with trial.watching(lambda layer, _, __, result: results[-1].append((layer, flat(result).detach()))):
        for graph in (False, True):
            results.append([])
            weights = {name: value.requires_grad_(graph).clone() for name, value in trial.other_weights().items()}
            with torch.set_grad_enabled(graph):
                results[-1].append((trial.caller.state.module, _differentiably(trial, weights).detach()))
    if not _agree(results[0][-1][1], results[1][-1][1]):
        layer = next(layer for (layer, one), (_, other) in zip(*results, strict=False) if not _agree(one, other))
        raise MetasplitError(
            f"{describe(trial.caller.state.module, layer)} gives other outputs under torch.no_grad(), as if it kept "
            "earlier weights in a cache outside the module. Keep that in an attribute of the layer."
        )


def _gradient_fault(trial: Trial) -> str | None:
    """The name of a weight whose gradient is not plain autograd's, or an empty one if the outputs differ."""
    module, point = trial.caller.state.module, list(trial.other_weights().values())

    def with_gradients(outputs: Any) -> list[Tensor]:
        return [flat(outputs).detach(), *gradients(flat(outputs), sources)]

    def refuse(layer: nn.Module, *_: Any) -> None:  # by now the layer has its own weights again
        raise MetasplitError(
            f"{describe(module, layer)} runs again in the backward pass. Turn its gradient checkpointing off, or use "
            "torch.utils.checkpoint."
        )

    sources = leaves(point)
    outputs = _differentiably(trial, dict(zip(trial.weights, sources, strict=True)))
    try:
        with trial.watching(refuse, before=True):
            found = with_gradients(outputs)
    except MetasplitError:
        raise
    except Exception as error:
        reraise_if_of_the_device(error)
        layer = _first_without_gradient(trial)
        raise MetasplitError(f"{describe(module, layer)} cannot be differentiated: {first_line(error)}") from error
    # As in ordinary training: PyTorch's own operations, and a backward pass while the module still has the weights.
    sources = leaves(point)
    expected = trial.but(forms={}).run(dict(zip(trial.weights, sources, strict=True)), then=with_gradients)
    if not _agree(found[0], expected[0]):
        return ""
    position = first_to_differ(found[:0:-1], expected[:0:-1])  # a fault spreads to the layers before it
    return None if position is None else list(trial.weights)[-1 - position]


def _first_without_gradient(trial: Trial) -> nn.Module:
    """The first layer from whose result the backward pass fails."""
    results: list[tuple[nn.Module, Tensor]] = []
    with trial.watching(lambda layer, _, __, result: results.append((layer, flat(result)))):
        trial.run(sources := _leaves(trial.weights))
    for layer, result in results:
        try:
            if result.requires_grad:
                torch.autograd.grad(result.sum(), list(sources.values()), retain_graph=True, allow_unused=True)
        except Exception:
            return layer
    return trial.caller.state.module


def _differentiably(trial: Trial, weights: Weights) -> Tensor:
    try:
        return trial.run(weights)
    except MetasplitError:
        raise
    except Exception as error:
        reraise_if_of_the_device(error)
        failed = describe_failed(trial.caller.state.module, error)
        raise MetasplitError(f"{failed} cannot be differentiated: {first_line(error)}") from error


def _draws(device: torch.device) -> bytes:
    return (torch.cuda.get_rng_state(device) if device.type == "cuda" else torch.get_rng_state()).numpy().tobytes()


def _leaves(weights: Weights) -> Weights:
    return dict(zip(weights, leaves(weights.values()), strict=True))


def _copies(weights: Weights) -> Weights:
    return {name: value.clone() for name, value in weights.items()}


def _equal(one: Tensor, other: Tensor) -> bool:
    """A NaN equals a NaN."""
    return one.shape == other.shape and (one.is_sparse or bool(((one == other) | (other != other)).all()))


def _agree(one: Tensor, other: Tensor) -> bool:
    return first_to_differ([one], [other], tolerance=1e-4) is None

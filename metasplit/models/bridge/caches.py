"""A tensor that a layer computes from its weights and keeps would give every task the first task's weights.

What can be done depends on where it is kept. One in an attribute is emptied before each call. One that the layer
fills when it is put in eval mode is avoided by running that layer in training mode. One outside the module is refused.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor, nn

from metasplit.errors import MetasplitError
from metasplit.models.base import Weights
from metasplit.models.bridge.calling import seeded
from metasplit.models.bridge.derivatives import flat, leaves_reached
from metasplit.models.bridge.module_state import PYTORCHS_OWN, Cache, ModuleState
from metasplit.models.bridge.naming import describe
from metasplit.models.bridge.sample import Sample, agree, are_equal, as_leaves, copies_of


def with_caches_emptied(sample: Sample) -> Sample:
    """A cache is an attribute that the layer fills again from its weights, whatever the inputs."""
    state, kinds = sample.caller.state, defaultdict(set)
    for name, attribute in state.kept:
        layer = state.layers.get(name)
        if layer is not None and not (attribute in layer._buffers and type(layer).__module__.startswith("torch.nn.")):
            kinds[type(layer), attribute].add((name, attribute))
    for places in map(sorted, kinds.values()):
        attempts = (sample.but(caches=sample.caller.caches | way) for way in _ways_to_empty(sample, places))
        sample = next((attempt for attempt in attempts if _is_cache(attempt, places)), sample)
    return sample


def _ways_to_empty(sample: Sample, places: list[tuple[str, str]]) -> Iterator[set[Cache]]:
    """The further ones cost calls, so they are only for layers that have a weight which gets no gradient."""
    yield {(*place, "empty") for place in places}
    state, sources = sample.caller.state, as_leaves(sample.weights)
    layers = {name: state.layers[name] for name, _ in places}
    own = {id(value) for layer in layers.values() for value in layer.parameters()}
    if not (own := {id(sources[name]) for name in sources if id(state.tensors.get(name)) in own}):
        return
    try:
        if own <= set(map(id, leaves_reached([sample.run(copies_of(sources))]))):
            return
    except Exception:
        return  # the check of the gradient says why
    yield {(*place, "delete") for place in places}
    for key in sorted(set().union(*map(vars, layers.values())) - PYTORCHS_OWN):
        flags = {name: vars(layer)[key] for name, layer in layers.items() if isinstance(vars(layer).get(key), int)}
        if flags and _are_set_back(sample, key, flags):
            yield {(name, key, "flip") for name in flags}


def _are_set_back(sample: Sample, key: str, flags: dict[str, int]) -> bool:
    """A layer itself sets what says that its cache is filled, such as a length. It leaves a setting alone."""
    layers, flipped = sample.caller.state.layers, sample.but(caches=frozenset((name, key, "flip") for name in flags))
    try:
        with torch.no_grad():
            after = flipped.run(copies_of(sample.weights), then=lambda _: [vars(layers[name])[key] for name in flags])
    except Exception:
        return False
    return [*map(bool, after)] == [*map(bool, flags.values())] and (any(after) or isinstance(after[0], bool))


def _is_cache(sample: Sample, places: list[tuple[str, str]]) -> bool:
    layers = sample.caller.state.layers

    def contents(weights: Weights, task: int) -> Tensor:
        return sample.run(weights, task, lambda _: flat([getattr(layers[name], key, None) for name, key in places]))

    try:
        with torch.no_grad():
            if not (filled := contents(copies_of(sample.weights), 0)).numel():
                return False
            moved, beside = contents(sample.other_weights(), 0), contents(copies_of(sample.weights), 1)
    except Exception:
        return False  # the layer cannot do without it
    return not are_equal(moved, filled) and agree(beside, filled)


def with_caching_layers_training(sample: Sample) -> Sample:
    """In eval mode, a layer may use what its `train(False)` or a first call has computed without a graph."""
    state = sample.caller.state
    sources = as_leaves(sample.weights)
    names = {id(state.tensors[name]): name for name in sources if name in state.tensors}

    def reached(attempt: Sample) -> tuple[set[str], set[str]]:
        """The weights that get a gradient, and the layers that then keep a tensor."""
        weights = {name: source.clone() for name, source in sources.items()}
        outputs, kept = attempt.run(weights, then=lambda result: (flat(result), ModuleState(state.module).kept))
        found = set(map(id, leaves_reached([outputs])))
        return {name for name, source in sources.items() if id(source) in found}, {name for name, _ in kept}

    if all(layer.training for layer in state.layers.values()):
        return sample
    try:
        found, keeping = reached(sample)
    except Exception:
        return sample  # the check of the gradient says why
    for name, layer in reversed(state.layers.items()):
        missing = {names[id(value)] for value in layer.parameters() if id(value) in names} - found
        if layer.training or name not in keeping or not missing:
            continue
        attempt = sample.but(modes={**sample.caller.modes, name: True})
        try:
            now, _ = reached(attempt)
            with torch.no_grad():
                own = attempt.run(copies_of(sample.weights))
                before = sample.run(copies_of(sample.weights))
                with seeded(state, own.device, seed=1):
                    is_fixed = sample.is_random or agree(replace(attempt, is_random=False).run(sample.weights), own)
        except Exception:
            continue
        # What its own `train` has stored may be out of date by now, so the outputs need not agree.
        may_be_stale = own.shape == before.shape and type(layer).train is not nn.Module.train
        if now & missing and (may_be_stale or agree(own, before)):
            if not is_fixed:
                raise MetasplitError(
                    f"{describe(state.module, layer)} uses a stored copy of {min(now & missing)!r} in eval mode, and "
                    "is random in training mode. Compute that copy in its forward, or freeze the weight."
                )
            sample, found = attempt, now
    return sample


def refuse_outside_caches(sample: Sample) -> None:
    """A cache outside the module, such as a global or an `lru_cache`, shows when a second call has other weights."""
    results: list[list[tuple[nn.Module, Tensor]]] = []
    with sample.watching(lambda layer, _, __, result: results[-1].append((layer, flat(result).detach()))):
        for graph in (False, True):
            results.append([])
            weights = {name: value.requires_grad_(graph).clone() for name, value in sample.other_weights().items()}
            with torch.set_grad_enabled(graph):
                results[-1].append((sample.caller.state.module, sample.run_with_graph(weights).detach()))
    if not agree(results[0][-1][1], results[1][-1][1]):
        layer = next(layer for (layer, one), (_, other) in zip(*results, strict=False) if not agree(one, other))
        raise MetasplitError(
            f"{describe(sample.caller.state.module, layer)} gives other outputs under torch.no_grad(), as if it kept "
            "earlier weights in a cache outside the module. Keep that in an attribute of the layer."
        )

"""The one way in which `train` and `MetaLearner` call a module with each task's weights. It checks itself."""

import functools
import logging
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from metasplit.device_errors import reraise_if_of_the_device
from metasplit.errors import MetasplitError
from metasplit.models.base import Weights
from metasplit.models.bridge.batching import batching_fault
from metasplit.models.bridge.calling import Caller, Function, copy_of
from metasplit.models.bridge.derivatives import first_to_differ, flat, leaves_reached
from metasplit.models.bridge.first_use import prepared
from metasplit.models.bridge.frozen_front import FrozenFronts, front_fault
from metasplit.models.bridge.module_state import ModuleState
from metasplit.models.bridge.naming import describe, describe_failed, describe_owner, first_line
from metasplit.models.bridge.nested import Nesting, tensors_of
from metasplit.models.bridge.plain_forms import PlainForms, widened
from metasplit.models.bridge.sample import Sample
from metasplit.models.bridge.second_order import second_order_fault

Check = Callable[[Sample], str | None]

logger = logging.getLogger(__name__)


class StrayTensorError(MetasplitError):
    """A gradient would go to a tensor that the bridge has not met."""

    def __init__(self, message: str, module: nn.Module | None = None, tensors: Sequence[Tensor] = ()) -> None:
        super().__init__(message)
        self.module, self.tensors = module, tensors


class Bridge:
    """Each check runs once, on a few examples, when it is first needed:

    - at once, the gradient against the module's plain autograd;
    - on the first batch, the outputs with the frozen front skipped against those without, which serve if they differ;
    - when tasks first come together, `vmap` against the tasks one by one, which is how they run if it differs;
    - when a method first asks for second derivatives, those against finite differences.

    Unless it is for `training`, nothing is refused that can run.
    """

    def __init__(self, sample: Sample, training: bool = True) -> None:
        self._sample = prepared(sample, training)
        self._faults: dict[Check, str | None] = {} if training else {second_order_fault: None}
        self._lock = threading.Lock()
        self._threads: threading.local | None = None

    @property
    def caller(self) -> Caller:
        """For this thread."""
        if self._threads is None:
            return self._sample.caller
        if not hasattr(self._threads, "caller"):
            own = self._sample.caller.state
            module = copy_of(own.module, [*own.parameters.values(), *own.buffers.values()])
            self._threads.caller = self._sample.caller.but(state=ModuleState(module))
        return self._threads.caller

    @property
    def sample(self) -> Sample:
        return replace(self._sample, caller=self.caller)

    @property
    def is_random(self) -> bool:
        return self._sample.is_random

    def serve_threads(self, module: nn.Module) -> None:
        """From now on each thread calls a new copy of `module`, with which it shares the parameters and buffers."""
        self._sample, self._threads = self._sample.but(state=ModuleState(module)), threading.local()

    def renew(self, state: ModuleState) -> None:
        """For the same module, which its owner has used since. Each graph is then searched for stray tensors."""
        self._sample = self._sample.but(state=state, shows_strays=not self._sample.makes_leaves)

    def check_now(self, together: bool) -> None:
        """Makes the checks that would otherwise wait."""
        self._fault(front_fault)
        self._fault(second_order_fault)
        if together:
            self._fault(batching_fault)

    def run(
        self,
        function: Function,
        weights: Weights,
        inputs: Sequence[Tensor],
        fronts: FrozenFronts | None = None,
        reduced: bool = False,
    ) -> Tensor:
        """`function(module, *inputs)` for each task. Every tensor, and the result, leads with the task axis.

        Inputs that will come again with other weights bring their own `fronts`, which the first call fills.
        A `reduced` call runs under autocast to bfloat16.
        """
        caller = self.caller.but(autocast_on=inputs[0].device.type) if reduced else self.caller
        outputs = None if fronts is None else self._after_the_front(caller, function, weights, inputs, fronts)
        if outputs is None:
            outputs = self._over_tasks(caller, function, weights, inputs)
        if self._sample.caller.shows_strays and (strays := leaves_reached([outputs], [*weights.values(), *inputs])):
            module = self.caller.state.module
            raise StrayTensorError(
                f"{describe(module, module)} uses a tensor that requires a gradient, and is neither a weight nor an "
                "input of the task. Return it with the module's outputs, or detach it.",
                module,
                strays,
            )
        if outputs.requires_grad and self._faults.get(second_order_fault, "unknown"):
            outputs.register_hook(self._require_second_order)
        return outputs

    def copy_with(self, weights: Weights) -> nn.Module:
        """A module of its own, with one task's weights, which computes what `run` does with them."""
        caller = self.caller
        module = copy_of(caller.state.module)
        state, sample = ModuleState(module), self.sample
        for value in state.tensors.values():
            value.data, value.grad = widened(value.data, caller.least), None
        if caller.least:  # the steps would round away in the module's own type
            module.register_forward_pre_hook(functools.partial(_widen_inputs, caller.least), with_kwargs=True)
        for name, value in weights.items():
            state.parameters[name].data = value.detach().to(state.parameters[name].dtype, copy=True)
        for cache in caller.caches:
            state.empty(*cache)
        for name in caller.modes:  # so that the layer stores its new weights
            modes = {layer: layer.training for layer in state.layers[name].modules()}
            state.layers[name].train().eval()
            for layer, mode in modes.items():
                layer.training = mode
        if sample.is_repeatable:
            try:
                self._require_same(sample, weights, module)
            except MetasplitError:
                if not caller.least:
                    raise
                # Its own code may cast to 16 bits.
                wide = functools.partial(_call_widely, caller.least, module.forward)
                module.forward = functools.update_wrapper(wide, module.forward)
                self._require_same(sample, weights, module)
        return module

    def _require_same(self, sample: Sample, weights: Weights, module: nn.Module) -> None:
        state, caller, refilled = ModuleState(module), sample.caller, {}

        def keep_caches(outputs: Any) -> Tensor:
            refilled.update({(name, key): getattr(state.layers[name], key, None) for name, key, _ in caller.caches})
            return flat(outputs)

        plain = Caller(state, written=caller.written & state.tensors.keys(), needs_graph=caller.needs_graph)
        with torch.no_grad():
            try:
                found = replace(sample, caller=plain).run({}, then=keep_caches)
            except Exception as error:
                raise MetasplitError(
                    f"{describe_failed(module, error)} fails in the adapted copy: {first_line(error)}"
                ) from error
            if first_to_differ([found], [sample.run(weights)]) is not None:
                subject = describe_owner(module, min(caller.indirect & weights.keys(), default=""))
                raise MetasplitError(
                    f"{subject} does not use the adapted weights in a copy of the module, as happens behind a lambda "
                    "or a global. Reach it as an attribute, in a method of the module."
                )
        for (name, attribute), value in refilled.items():
            if isinstance(value, Tensor):  # such as the `weight` of `weight_norm`, which its owner may read
                setattr(state.layers[name], attribute, value)

    def _after_the_front(
        self, caller: Caller, function: Function, weights: Weights, inputs: Sequence[Tensor], fronts: FrozenFronts
    ) -> Tensor | None:
        """None where the module must run whole."""
        if self._fault(front_fault):
            return None
        together = len(inputs[0]) > 1 and not self._fault(batching_fault)
        try:
            fronts.record(caller, function, weights, inputs, module_version=self._sample)
            return fronts.replay(caller, function, weights, inputs, together)
        except Exception as error:  # a fault that is not the replay's comes again in the whole call
            reraise_if_of_the_device(error)
            self._record(front_fault, first_line(error))
            return None

    def _over_tasks(self, caller: Caller, function: Function, weights: Weights, inputs: Sequence[Tensor]) -> Tensor:
        if len(inputs[0]) > 1 and not self._fault(batching_fault):
            try:
                return caller.together(function, weights, inputs)
            except MetasplitError:
                raise
            except Exception as error:  # a fault that is not vmap's comes again below
                reraise_if_of_the_device(error)
                outputs = caller.one_by_one(function, weights, inputs)
                self._record(batching_fault, describe_failed(caller.state.module, error))
                return outputs
        return caller.one_by_one(function, weights, inputs)

    def _require_second_order(self, _: Tensor) -> None:
        """Whether a method needs second derivatives shows only when it builds a graph of the backward pass."""
        if torch.is_grad_enabled() and (fault := self._fault(second_order_fault)):
            raise MetasplitError(fault)

    def _fault(self, check: Check) -> str | None:
        with self._lock:
            if check not in self._faults:
                self._record(check, check(self.sample))
        return self._faults[check]

    def _record(self, check: Check, fault: str | None) -> None:
        self._faults[check] = fault
        if fault and check is batching_fault:
            logger.info("%s cannot go through torch.vmap, so the tasks run one by one.", fault)


def _call_widely(least: torch.dtype, forward: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    with PlainForms({}, {}, least):
        return forward(*arguments, **keywords)


def _widen_inputs(least: torch.dtype, _: nn.Module, arguments: Any, keywords: Any) -> Any:
    narrow = tensors_of([arguments, keywords])
    return Nesting((arguments, keywords)).holding([widened(tensor, least) for tensor in narrow])

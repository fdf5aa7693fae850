"""A user's module and loss, each behind its bridge. They are checked again whenever they may run other code."""

import contextlib
import copy
import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from metasplit.errors import MetasplitError
from metasplit.models.base import Weights
from metasplit.models.bridge.bridge import Bridge, StrayTensorError
from metasplit.models.bridge.calling import Caller, seeded
from metasplit.models.bridge.derivatives import first_to_differ, flat, leaves, leaves_reached
from metasplit.models.bridge.first_use import InputsError
from metasplit.models.bridge.module_state import ModuleState
from metasplit.models.bridge.naming import Unnamed, first_line
from metasplit.models.bridge.nested import Nesting, Place, pick, tensors_in, tensors_of
from metasplit.models.bridge.plain_forms import is_narrower
from metasplit.models.bridge.sample import Sample
from metasplit.training.meta_learner.examples import Examples

Loss = Callable[[Any, Any], Tensor]
Result = TypeVar("Result")
FEW = 3  # examples of a task that the checks use
RETRIES = 16  # a module may make a new tensor in each call
REMEMBERED = 8  # a loop may go back and forth, as between training and eval mode


class Checked(NamedTuple):
    module: Bridge
    loss: Bridge | None
    head: str | None
    """The last `nn.Linear` to run, which need not be the last that the module defines."""
    logits: Place | None
    """Where they are among the outputs, if that is clear."""
    gives_logits_only: bool
    """Whether the loss receives those alone."""


class _LossLayer(Unnamed):
    subject = "The loss"

    def __init__(self, loss: Loss) -> None:
        super().__init__()
        self.loss = loss

    def forward(self, outputs: Any, targets: Any) -> Tensor:
        loss = self.loss(outputs, targets)
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            found = f"tensor of {tuple(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
            raise MetasplitError(f"loss must return one task's mean loss, not a {found}.")
        return loss.reshape(())


def loss_function(outputs: Nesting, count: int, targets: Examples) -> Callable[..., Tensor]:
    """For the loss's bridge, whose inputs are the `count` tensors of the outputs and then those of the targets."""
    return lambda loss, *tensors: loss(outputs.holding(tensors[:count]), targets.holding(tensors[count:]))


def learned_weights(module: nn.Module) -> Weights:
    """The parameters that require a gradient."""
    weights: Weights = {name: value for name, value in module.named_parameters() if value.requires_grad}
    if not weights or any(map(nn.parameter.is_lazy, (*module.parameters(), *module.buffers()))):
        raise MetasplitError("The module has no parameter to learn. Unfreeze some, and run any lazy layer once.")
    if len({value.device for value in weights.values()}) > 1:
        raise MetasplitError("The module's parameters are on several devices. Move them all with module.to().")
    if name := next((name for name, value in weights.items() if value.is_complex()), None):
        raise MetasplitError(f"The parameter {name!r} is complex. Store it as real pairs, for torch.view_as_complex.")
    return weights


def working_dtype(weights: Weights) -> torch.dtype:
    """An inner step is too small for 16 bits."""
    return torch.float64 if any(value.dtype == torch.float64 for value in weights.values()) else torch.float32


class Checks:
    def __init__(self, module: nn.Module, loss: Loss | None, is_own_loss: bool, head: str | None) -> None:
        """Without a `loss`, only the features are used."""
        self._module, self._is_own_loss, self._head = module, is_own_loss, head
        self._loss = None if loss is None else _LossLayer(loss)
        self._known: dict[Hashable, Checked] = {}
        self._strays: dict[nn.Module | None, list[Tensor]] = {}

    def __getstate__(self) -> dict[str, Any]:
        """A copy has other layers, and checks them itself."""
        return vars(self) | {"_known": {}}

    def with_every_tensor_found(self, work: Callable[[], Result]) -> Result:
        """Repeats `work`, after new checks, if its graph shows a tensor that the checks did not meet.

        A closure may hold another tensor by now, or only some examples may lead to one.
        """
        try:
            for _ in range(RETRIES):
                try:
                    return work()
                except StrayTensorError as error:
                    known = self._strays.get(error.module, [])
                    if not (new := [one for one in error.tensors if not any(one is old for old in known)]):
                        raise
                    self._strays[error.module] = known + new
                    self._known.clear()
            return work()
        finally:
            self._strays.clear()

    def on(
        self, inputs: Examples, targets: Examples, support: int, check_targets: Callable[[str | None], None]
    ) -> Checked:
        """For tasks like these, whose first set has `support` examples. `check_targets` is given the head's name."""
        learned_weights(self._module)
        state, loss_state = ModuleState(self._module), None if self._loss is None else ModuleState(self._loss)
        key = state.signature(), loss_state and loss_state.signature(), inputs.form(), targets.form()
        if (checked := self._known.pop(key, None)) is None:
            check = functools.partial(self._check, state, loss_state, inputs, targets, check_targets)
            checked = _on_few(check, next(iter(inputs.tensors.values())).shape[1], support)
        else:
            check_targets(checked.head)
        self._known = dict([*self._known.items(), (key, checked)][-REMEMBERED:])
        checked.module.renew(state)
        if checked.loss and loss_state:
            checked.loss.renew(loss_state)
        return checked

    def _check(
        self,
        state: ModuleState,
        loss_state: ModuleState | None,
        inputs: Examples,
        targets: Examples,
        check_targets: Callable[[str | None], None],
        count: int,
    ) -> Checked:
        learned = learned_weights(self._module)
        dtype = working_dtype(learned)
        least = dtype if any(is_narrower(value.dtype, dtype) for value in state.parameters.values()) else None
        weights = {name: value.detach().to(dtype) for name, value in learned.items()}
        # Without the examples, which a bridge would otherwise keep alive.
        form, target_form = (part.each(lambda _: torch.empty(0)) for part in (inputs, targets))
        strays = self._strays.get(self._module, ())
        bridge = Bridge(Sample(Caller(state, least), form.call, weights, _two_tasks(inputs, count), strays=strays))
        sample, head = bridge.sample, self._head or _last_linear_to_run(bridge.sample)
        check_targets(head)
        logits = _logits(sample, head)
        if loss_state is None:
            return Checked(bridge, None, head, logits, True)
        if logits is None and not self._is_own_loss:
            raise MetasplitError(
                "The default loss cannot tell which of the module's outputs are the logits. Name them 'logits', or "
                "give a loss, which receives whatever the module returns."
            )
        place = () if self._is_own_loss or logits is None else logits
        with torch.no_grad():
            results = [sample.run(sample.other_weights(), task, lambda one: pick(one, place)) for task in (0, 1)]
        labels = _two_tasks(targets, count)
        first, second = (
            [*(one.detach().clone().requires_grad_(one.is_floating_point()) for one in tensors_of(result)), *own]
            for result, own in zip(results, labels, strict=True)
        )
        if not (own := len(first) - len(labels[0])):
            raise MetasplitError(f"The module returns a {type(results[0]).__name__} without a tensor for the loss.")
        if self._is_own_loss:
            _require_only_outputs_read(sample, loss_state, target_form.holding([one.detach() for one in labels[0]]))
        function = loss_function(Nesting(results[0]), own, target_form)
        is_narrow = least or any(is_narrower(value.dtype, dtype) for value in loss_state.tensors.values())
        caller, strays = Caller(loss_state, dtype if is_narrow else None), self._strays.get(self._loss, ())
        loss = Bridge(Sample(caller, function, {}, (first, second), strays=strays))
        if self._is_own_loss:
            _require_only_tensors_read(loss.sample, loss_function(Nesting(results[1]), own, target_form))
        return Checked(bridge, loss, head, logits, not self._is_own_loss)


def _on_few(check: Callable[[int], Checked], total: int, support: int) -> Checked:
    """A module or a loss may need a whole set, to pair the examples up."""
    *fewer, last = dict.fromkeys([min(FEW, total), support, total])
    for count in fewer:
        with contextlib.suppress(InputsError):
            return check(count)
    return check(last)


def _two_tasks(examples: Examples, count: int) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
    """The first examples of the first task, and the last of the last."""
    first, second = (
        [one[part].detach().clone().requires_grad_(one.requires_grad) for one in examples.tensors.values()]
        for part in ((0, slice(count)), (-1, slice(-count, None)))
    )
    return first, second


def _last_linear_to_run(sample: Sample) -> str | None:
    names = {layer: name for name, layer in sample.caller.state.layers.items() if isinstance(layer, nn.Linear)}
    ran: list[nn.Module] = []
    with torch.no_grad(), sample.watching(lambda layer, *_: ran.append(layer), before=True):
        sample.run(sample.other_weights())
    return next((names[layer] for layer in reversed(ran) if layer in names), None)


def _logits(sample: Sample, head: str | None) -> Place | None:
    """The only tensor, the one named `logits`, or the only one that moves with the head."""
    state, sources = sample.caller.state, dict(zip(sample.weights, leaves(sample.weights.values()), strict=True))
    found = sample.run(sources, then=lambda one: dict(tensors_in(one)))
    own = set() if head is None else set(state.module.get_submodule(head).parameters())
    of_head = {id(sources[name]) for name, value in state.parameters.items() if value in own and name in sources}
    named = [place for place in found if place[-1:] == ("logits",)]
    moving = [place for place, one in found.items() if one.ndim > 1 and of_head & set(map(id, leaves_reached([one])))]
    return next((places[0] for places in (list(found), named, moving) if len(places) == 1), None)


def _require_only_tensors_read(loss: Sample, with_other_form: Callable[..., Tensor]) -> None:
    """Of the outputs, only the tensors are kept for each task. The rest is that of the first call."""
    if not loss.is_repeatable:
        return
    with torch.no_grad():
        try:
            found, expected = (
                replace(loss, function=one).run(loss.weights) for one in (with_other_form, loss.function)
            )
        except Exception:
            return  # outputs of other shapes are refused when they come
    if first_to_differ([found], [expected], tolerance=1e-6) is not None:
        raise MetasplitError(
            "The loss reads a number or an array among the module's outputs, which is not kept for each task. Return "
            "it as a tensor."
        )


def _require_only_outputs_read(sample: Sample, state: ModuleState, targets: Any) -> None:
    """What a module stores on itself, such as an auxiliary loss, is gone when the loss runs."""

    def loss(outputs: Any) -> Tensor:
        with seeded(state, sample.tasks[0][0].device), Caller(state, sample.caller.least).lent({}):
            return flat(state.module(copy.deepcopy(outputs), copy.deepcopy(targets)))  # it may work in place

    with torch.no_grad():
        try:
            weights = dict(zip(sample.weights, leaves(sample.weights.values()), strict=True))
            outputs, expected = sample.run(weights, then=lambda one: (one, loss(one)))
        except Exception:
            return  # the loss's own bridge says why
        try:
            fault = "It then gives another value." * (first_to_differ([loss(outputs)], [expected]) is not None)
        except Exception as error:
            fault = first_line(error)
    if fault:
        raise MetasplitError(
            f"The loss reads something that the module stores as it runs, which is not kept for each task. {fault} "
            "Return it with the module's outputs."
        )

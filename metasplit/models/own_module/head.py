"""Finds a module's head, or gives it one, and finds the head's outputs among whatever the module returns."""

import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from metasplit.errors import MetasplitError
from metasplit.models.bridge.calling import Caller
from metasplit.models.bridge.head import layer_tied_to, linear_layers
from metasplit.models.bridge.module_state import ModuleState
from metasplit.models.bridge.nested import Place, pick, tensors_in

PREFIX = "backbone."
OutputsAt = Callable[[float], Any]
"""Runs the module with a random head matrix times a scale, and a zero bias."""

logger = logging.getLogger(__name__)


class WithHead(nn.Module):
    """Maps of features are flattened."""

    def __init__(self, backbone: nn.Module, features: int) -> None:
        super().__init__()
        self.backbone, self.head = backbone, nn.utils.skip_init(nn.Linear, features, 2)
        for weight in self.head.parameters():
            nn.init.zeros_(weight)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.backbone(x).flatten(1))


class Logits(nn.Module):
    """A module that returns only the tensor at `place`."""

    def __init__(self, module: nn.Module, place: Place) -> None:
        super().__init__()
        self.module, self.place = module, place

    def forward(self, x: Tensor) -> Tensor:
        return pick(self.module(x), self.place)


def with_head(backbone: nn.Module, x: Tensor) -> nn.Module:
    given: dict[str, Tensor] = {}
    hooks = [
        layer.register_forward_hook(lambda _, __, result, name=name: given.update({name: result}))
        for name, layer in backbone.named_modules()
        if type(layer) is nn.Linear
    ]
    try:
        with torch.no_grad(), Caller(ModuleState(backbone)).lent({}):
            features = backbone(x.clone())
    finally:
        for hook in hooks:
            hook.remove()
    if not isinstance(features, Tensor) or features.ndim < 2 or len(features) != len(x):
        raise MetasplitError(
            "Without model.head the model is a backbone, which must return one tensor with each example's features. "
            "Return that, or name its last nn.Linear in model.head."
        )
    if last := next((name for name, result in given.items() if result is features), None):
        logger.warning("The outputs of %r are taken as features. If it is the head, set model.head=%s.", last, last)
    return WithHead(backbone, features[0].numel()).to(x.device, x.dtype).eval()


def find_head(module: nn.Module, name: str, trained: bool) -> str:
    """The first of the layer's names, which is the one that its weights have."""
    layers = {path: layer for path, layer in linear_layers(module).items() if path}
    if (head := layers.get(name)) is None:
        other = dict(module.named_modules(remove_duplicate=False)).get(name)
        known = ", ".join(list(layers)[-4:]) or "none, so drop model.head"
        found = "" if other is None else f", not a {type(other).__name__}"
        raise MetasplitError(f"model.head={name} must name the last nn.Linear of the model{found}. It has: {known}.")
    if "weight" not in head._parameters:  # computed from others, as by `weight_norm`
        raise _normalised(name)
    if not trained and (tied := layer_tied_to(head, module)) is not None:
        raise MetasplitError(
            f"The head {name!r} shares a weight with the layer {tied!r}, and a run replaces the head. Give it weights "
            "of its own."
        )
    return next(path for path, layer in layers.items() if layer is head)


def find_logits(head: str, shape: tuple[int, int], outputs_at: OutputsAt, may_normalise: bool) -> Place:
    zero, small, double = (dict(tensors_in(outputs_at(scale))) for scale in (0.0, 2**-7, 2**-6))
    shaped = [place for place, value in zero.items() if value.shape == shape and value.is_floating_point()]
    # Features may be as many as the classes, but they do not move with the head.
    moving = [place for place in shaped if not torch.equal(zero[place], double[place])] or shaped
    for place in moving:
        first, second = (small[place] - zero[place]).norm(), (double[place] - small[place]).norm()
        ignores_scale = first > 1e-3 and second < first / 20
        if (ignores_scale and not may_normalise) or (zero[place].isnan().any() and small[place].isfinite().all()):
            raise _normalised(head)
    # A zero head gives zeros, or after log-softmax, which is harmless, negative numbers.
    places = [place for place in moving if not (zero[place] > 0).any()]
    if not places:
        raise MetasplitError(
            "The model does not return the logits of model.head. Name its last nn.Linear there, and drop any softmax."
        )
    return _only({place: double[place].log_softmax(1) for place in places}, "logits")


def find_predictions(shape: tuple[int, int], outputs_at: OutputsAt) -> Place:
    """Of a regression, whose module may go on after its head, and may drop the axis of a single output."""
    zero, *others = (dict(tensors_in(outputs_at(scale))) for scale in (0.0, 1.0, -1.0))  # it may end in a ReLU
    found = {
        place: others[0][place].reshape(shape)
        for place, value in zero.items()
        if value.is_floating_point() and value.shape[:1] == shape[:1] and value[0].numel() == shape[1]
        if not all(torch.equal(value, other[place]) for other in others)
    }
    if not found:
        raise MetasplitError(
            f"The targets have {shape[1]} values for each example, and the model returns no such tensor from "
            "model.head. Name its last nn.Linear there, and return all of that layer's outputs."
        )
    return _only(found, "predictions")


def passes_head_on(head: str, place: Place, module: nn.Module, inputs: Tensor) -> bool:
    """Whether the module returns the very tensor that a plain head gave, so that the head can be run without it."""
    layer, seen = module.get_submodule(head), []
    plain = type(layer) is nn.Linear and not layer._forward_hooks
    with layer.register_forward_hook(lambda _, __, result: seen.append((result, result._version))):
        outputs = pick(module(inputs), place)
    return plain and len(seen) == 1 and seen[0][0] is outputs and seen[0][1] == outputs._version and outputs.ndim == 2


def _only(found: dict[Place, Tensor], what: str) -> Place:
    """The one named `logits`, or any of them if they are equal."""
    first, *others = [place for place in found if place[-1:] == ("logits",)] or found
    if not all(torch.allclose(found[place], found[first], atol=1e-5) for place in others):
        named = " and ".join("".join(f"[{key!r}]" for key in place) for place in (first, *others))
        raise MetasplitError(f"The model's outputs {named} could each be the {what}. Return one, or name it 'logits'.")
    return first


def _normalised(head: str) -> MetasplitError:
    return MetasplitError(
        f"The head {head!r} normalises its weights, which a run replaces, for classes with zeros. Use a plain "
        "nn.Linear there. It may be given normalised features."
    )

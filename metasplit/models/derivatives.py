"""Finds out whether a user's module can be differentiated, once and twice, and which layer is to blame if not."""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.nn.attention import SDPBackend, sdpa_kernel

from metasplit.errors import MetasplitError
from metasplit.models.base import Weights
from metasplit.models.calling import copy_of, describe, first_line, layer_that_raised
from metasplit.models.outputs import tensors_in

Call = tuple[nn.Module, tuple[Any, ...], dict[str, Any]]
STEP = 1e-7


def second_order_fault(module: nn.Module, weights: Weights, run: Callable[[Weights], Tensor]) -> str | None:
    """What to say if a method asks for second derivatives; None if they are right. Wrong first ones are refused.

    `run` calls `module` with the weights that it is given.
    """
    leaves = {name: value.detach().requires_grad_() for name, value in weights.items()}
    with torch.enable_grad(), sdpa_kernel(SDPBackend.MATH), warnings.catch_warnings(action="ignore"):
        calls, outputs = _differentiate_once(module, leaves, run)
        try:
            _differentiate_twice(outputs, list(leaves.values()))
            culprit = _first(calls, _has_wrong_curvature) if _uses_own_function(outputs) else None
        except Exception:
            culprit = _first(calls, lambda call: _fails(call, _differentiate_twice)) or module
    if culprit is None:
        return None
    return (
        f"{describe(module, culprit)} cannot be differentiated twice, and this method needs that. Replace it, "
        "or use method=train-train, fomaml, reptile or anil."
    )


def _differentiate_once(
    module: nn.Module, leaves: Weights, run: Callable[[Weights], Tensor]
) -> tuple[list[Call], Tensor]:
    """The calls that a gradient passes through, each layer before those that hold it, and the outputs."""
    calls: list[Call] = []

    def record(layer: nn.Module, arguments: tuple[Any, ...], keywords: dict[str, Any], result: Any) -> None:
        if any(value.requires_grad for _, value in tensors_in(result)):
            calls.append((layer, arguments, keywords))

    def refuse(layer: nn.Module, _: Any) -> None:  # by now the layer has its own weights again, not the task's
        raise MetasplitError(
            f"{describe(module, layer)} runs again in the backward pass. Turn its gradient checkpointing off."
        )

    own: Weights = {name: module.get_parameter(name) for name in leaves}
    layers = [layer for layer in module.modules() if not isinstance(layer, torch.jit.ScriptModule)]
    try:
        with _requiring_gradients(own), contextlib.ExitStack() as hooks:
            for layer in layers:
                hooks.enter_context(layer.register_forward_hook(record, with_kwargs=True))
            outputs = run(leaves)
            for layer in layers:
                hooks.enter_context(layer.register_forward_pre_hook(refuse))
            sources = [*own.values(), *leaves.values()]
            found = torch.autograd.grad(outputs.sum(), sources, allow_unused=True, retain_graph=True)
    except MetasplitError:
        raise
    except Exception as error:
        culprit = layer_that_raised(module, error) or _first(calls, lambda call: _fails(call, _gradient)) or module
        raise MetasplitError(f"{describe(module, culprit)} cannot be differentiated: {first_line(error)}") from error
    for name, gradient in zip(own, found, strict=False):
        if gradient is not None:
            raise MetasplitError(
                f"The model reaches its weight {name!r} through a lambda, a list or a script, which cannot be copied "
                "for each task. Use it as an attribute, in a method of the module."
            )
    return calls, outputs


@contextlib.contextmanager
def _requiring_gradients(weights: Weights) -> Iterator[None]:
    try:
        for value in weights.values():
            value.requires_grad_(True)
        yield
    finally:
        for value in weights.values():
            value.requires_grad_(False)


def _gradient(outputs: Tensor, sources: list[Tensor], graph: bool = False) -> list[Tensor]:
    found = torch.autograd.grad(outputs.square().sum(), sources, create_graph=graph, allow_unused=True)
    return [gradient for gradient in found if gradient is not None]


def _differentiate_twice(outputs: Tensor, sources: list[Tensor]) -> None:
    # Not `autograd.grad`, which passes over a `once_differentiable` function without a word.
    torch.stack([gradient.sum() for gradient in _gradient(outputs, sources, graph=True)]).sum().backward()


def _first(calls: list[Call], faulty: Callable[[Call], bool]) -> nn.Module | None:
    return next((call[0] for call in calls if faulty(call)), None)


def _alone(call: Call, dtype: torch.dtype | None = None) -> tuple[Callable[[Tensor], Tensor], Tensor, list[Tensor]]:
    """A copy of the layer as a function of its first input, that input, and the copy's weights."""
    original, (first, *others), keywords = call
    layer = copy_of(original).to(dtype or first.dtype).requires_grad_()
    rest = [other.detach().to(dtype or other.dtype) if _is_real(other) else other for other in others]

    def function(x: Tensor) -> Tensor:
        results = tensors_in(layer(x.clone(), *rest, **keywords))
        return torch.cat([value.flatten() for _, value in results if value.is_floating_point()])

    return function, first.detach().to(dtype or first.dtype).requires_grad_(), list(layer.parameters())


def _fails(call: Call, differentiate: Callable[[Tensor, list[Tensor]], object]) -> bool:
    try:
        function, x, weights = _alone(call)
        outputs = function(x)
    except Exception:
        return False  # it cannot be tried alone, so the layer that holds it is named
    try:
        differentiate(outputs, [x, *weights])
    except Exception:
        return True
    return False


def _has_wrong_curvature(call: Call) -> bool:
    """A backward that a user wrote may use values from outside the graph. Finite differences show that."""
    try:
        function, x, _ = _alone(call, torch.float64)
        if not _uses_own_function(outputs := function(x)):
            return False
    except Exception:
        return False
    generator = torch.Generator().manual_seed(0)

    def noise(like: Tensor) -> Tensor:
        return torch.randn(like.shape, generator=generator).to(like)

    def differs() -> bool:
        across, along, pull, pull_change = noise(x), noise(x), noise(outputs), noise(outputs)

        def slope(t: Tensor) -> Tensor:
            moved = x + t * along
            (gradient,) = torch.autograd.grad(function(moved), moved, pull + t * pull_change, create_graph=True)
            return (gradient * across).sum()

        t = x.new_zeros(()).requires_grad_()
        value, measured = slope(t), (slope(t + STEP) - slope(t - STEP)) / (2 * STEP)
        claimed = torch.autograd.grad(value, t, materialize_grads=True)[0] if value.requires_grad else 0 * t
        return not torch.isclose(claimed, measured, rtol=1e-3, atol=1e-6)

    try:
        return all(differs() for _ in range(3))  # one step may cross a kink
    except RuntimeError:
        return False  # no gradient reaches its input, or its backward has no float64


def _uses_own_function(outputs: Tensor) -> bool:
    seen, waiting = set(), [outputs.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return any(isinstance(node, BackwardCFunction) for node in seen)


def _is_real(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()

"""A function's derivatives along fixed random directions, by autograd and by finite differences."""

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from metasplit.models.bridge.nested import tensors_of

Differentiable = Callable[[list[Tensor]], Tensor]

# Each step and its tolerance. The first is so short that it rarely crosses a kink of ReLU or max-pooling, and the
# second serves if it did. The long one is for functions that round to float32 inside.
SHORT_STEPS, LONG_STEP = ((1e-9, 1e-3), (1e-11, 1e-3)), (1e-3, 2e-2)
TOLERANCE = 1e-3
FLOOR = 1e-2  # of the tolerance on all the tensors together: a tensor of rounding errors is not judged by its own size


class Differences(NamedTuple):
    """What finite differences confirm."""

    first: bool
    """The gradient is the slope of the outputs. A detach or a straight-through estimator makes it differ on purpose."""
    second: bool
    """Differentiating the gradient gives its slope."""


def flat(value: Any) -> Tensor:
    """All the floating-point numbers in a tensor, or in a tuple, mapping or record of them."""
    real = [torch.view_as_real(part) if part.is_complex() else part for part in tensors_of(value)]
    return torch.cat([part.flatten() for part in real if part.is_floating_point()] or [torch.zeros(0)])


def noise(likes: Iterable[Tensor], seed: int) -> list[Tensor]:
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(like.shape, generator=generator).to(like) for like in likes]


def size_of(tensor: Tensor) -> float:
    """The root mean square. A tensor that starts at or near zero, which hides what lies before it, counts as 0.5."""
    size = float(tensor.detach().double().square().mean().sqrt())
    return size if size > 1e-3 else 0.5


def nearby(tensors: Sequence[Tensor], distance: float, seed: int = 1) -> list[Tensor]:
    """A point in general position, where no two values tie and none is zero. No value changes its sign."""
    steps = [distance * size_of(one) * step.abs() for one, step in zip(tensors, noise(tensors, seed), strict=True)]
    return [one.detach() + step.copysign(one.detach()) for one, step in zip(tensors, steps, strict=True)]


def leaves(tensors: Iterable[Tensor]) -> list[Tensor]:
    return [tensor.detach().clone().requires_grad_() for tensor in tensors]


def gradients(outputs: Tensor, sources: list[Tensor], pull: Tensor | None = None, graph: bool = False) -> list[Tensor]:
    """Of the outputs weighted by `pull`, which by default is the same noise each time."""
    if not (outputs.requires_grad and sources):
        return [torch.zeros_like(source) for source in sources]
    pull = noise([outputs], 2)[0] if pull is None else pull
    found = torch.autograd.grad(outputs, sources, pull, create_graph=graph, materialize_grads=True)
    return [gradient.to_dense() for gradient in found]


def by_autograd(function: Differentiable, point: Sequence[Tensor], twice: bool) -> list[Tensor]:
    """The outputs, the gradients and, if `twice`, their derivatives along one direction."""
    sources = leaves(point)
    outputs = function(sources)
    pull = noise([outputs], 2)[0].requires_grad_(twice)
    first = gradients(outputs, sources, pull, graph=twice)
    return [outputs.detach(), *first, *(_along(first, _direction(point, first), [*sources, pull]) if twice else ())]


def first_to_differ(
    found: Sequence[Tensor], expected: Sequence[Tensor], tolerance: float = TOLERANCE, rounding: float = 0
) -> int | None:
    """The position of a tensor that differs. Where the expected one is not finite, nothing can be said."""
    sizes = [float(one.detach().double().norm()) for one in expected]
    floor = FLOOR * tolerance * max((size for size in sizes if size < float("inf")), default=0) + rounding
    for position, (one, other, size) in enumerate(zip(found, expected, sizes, strict=True)):
        if one.shape != other.shape:
            return position
        if size < float("inf") and not (one.double() - other).detach().norm() <= tolerance * size + floor:
            return position
    return None


def by_differences(function: Differentiable, point: Sequence[Tensor], in_float64: bool) -> Differences:
    """Compares what `by_autograd` gives with one further gradient, a short way along its direction."""
    results, count = by_autograd(function, point, twice=True), len(point)
    outputs, first, second, moved = results[0], results[1 : count + 1], results[count + 1 : -1], results[-1]
    direction, pull, sizes = _direction(point, first), noise([outputs], 2)[0], [size_of(one) for one in point]
    claimed = sum((gradient.detach() * step).sum() for gradient, step in zip(first, direction, strict=True))
    # The second derivative in the pull is how the outputs move, which must agree with the gradient itself.
    is_consistent = _is_sum(claimed, pull * moved, TOLERANCE)

    def scaled(tensors: Iterable[Tensor]) -> list[Tensor]:
        return [size * one.detach() for size, one in zip(sizes, tensors, strict=True)]

    def compare(step: float, tolerance: float) -> Differences:
        there = [one + step * along for one, along in zip(point, direction, strict=True)]
        after = by_autograd(function, there, twice=False)
        slope, *slopes = ((new - old.detach()) / step for new, old in zip(after, [outputs, *first], strict=True))
        rounding = 100 * torch.finfo(outputs.dtype).eps / step * float(flat(scaled(first)).norm())
        is_right = first_to_differ(scaled(second), scaled(slopes), tolerance, rounding) is None
        return Differences(_is_sum(claimed, pull * slope, tolerance / 10), is_right and is_consistent)

    steps = list(SHORT_STEPS) if in_float64 else [LONG_STEP]
    found = compare(*steps.pop(0))
    for step in steps + [LONG_STEP] * (in_float64 and not found.first):
        found = found if found.second else found._replace(second=compare(*step).second)
    return found


def graph_nodes(outputs: Iterable[Tensor], stops: Collection[Any]) -> set[Any]:
    """The nodes of the outputs' graph, but for `stops` and those that lie behind them."""
    seen, waiting = set(), [_node_of(one) for one in outputs]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen and node not in stops:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return seen


def leaves_reached(outputs: Iterable[Tensor], ends: Iterable[Tensor] = ()) -> list[Tensor]:
    """The tensors that a backward pass would give a gradient, other than through `ends`."""
    return [node.variable for node in graph_nodes(outputs, set(map(_node_of, ends))) if hasattr(node, "variable")]


def _node_of(tensor: Tensor) -> Any:
    return torch.autograd.graph.get_gradient_edge(tensor).node if tensor.requires_grad else None


def _direction(point: Sequence[Tensor], first: Sequence[Tensor]) -> list[Tensor]:
    """Nothing moves that has no gradient, such as a padding row or a layer under `no_grad`."""
    steps = zip(point, noise(point, 3), first, strict=True)
    return [size_of(one) * step * (gradient != 0) for one, step, gradient in steps]


def _along(first: list[Tensor], direction: list[Tensor], sources: list[Tensor]) -> list[Tensor]:
    slope = torch.stack([(gradient * step).sum() for gradient, step in zip(first, direction, strict=True)]).sum()
    return gradients(slope, sources, torch.ones_like(slope))


def _is_sum(total: Any, terms: Tensor, tolerance: float) -> bool:
    """The terms have random signs, so their norm is the size to expect of their sum."""
    return not abs(total - terms.sum()) > tolerance * terms.norm()

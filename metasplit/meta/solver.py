"""Conjugate gradient for many systems at once, and the curvature products that it is given."""

from typing import NamedTuple

import torch
from torch import Tensor

from metasplit.meta.task import Curvature, Objective


class Solution(NamedTuple):
    value: Tensor
    residual: Tensor | None
    """‖g − Av‖/‖g‖ of the last iterate; 1 where there is none."""
    fell_back: Tensor
    """Whether the task met non-positive curvature."""


def conjugate_gradient(matrix: Curvature, target: Tensor, steps: int, with_residual: bool = True) -> Solution:
    """Solves A·v = target for each row, from v = 0, in exactly `steps` steps. Only the residual needs a last product.

    A row that has converged or met non-positive curvature keeps its last iterate. With no iterate, v = target.
    """
    # At unit length, no square below can underflow or overflow.
    length = target.norm(dim=1, keepdim=True)
    residual = direction = target / length.clamp_min(torch.finfo(target.dtype).tiny)
    value = torch.zeros_like(target)
    square = dot(residual, residual)
    moved = fell_back = torch.zeros_like(square, dtype=torch.bool)
    for remaining in reversed(range(steps)):
        applied = matrix(direction) if remaining or with_residual else None
        if matrix.along and not remaining:  # even beside a product, so that logging a step leaves its bits as they are
            curvature = matrix.along(direction)
        else:
            curvature = dot(direction, matrix(direction) if applied is None else applied)
        unfinished = ~fell_back & (square > torch.finfo(target.dtype).eps ** 2)
        active = unfinished & (curvature > 0)
        fell_back, moved = fell_back | (unfinished & ~active), moved | active
        step = square / curvature
        value = torch.where(active, value.addcmul(step, direction), value)
        if applied is not None:
            residual = torch.where(active, residual.addcmul(step, applied, value=-1), residual)
            square, earlier = dot(residual, residual), square
            direction = torch.where(active, residual.addcmul(square / earlier, direction), direction)
    remainder = square.sqrt()[:, 0] if with_residual else None
    return Solution(torch.where(moved, value * length, target), remainder, fell_back[:, 0])


def beside_identity(curvature: Curvature, factor: float, mask: Tensor | None) -> Curvature:
    """I + factor·C, for vectors that are zero wherever `mask` is."""
    along = curvature.along
    return Curvature(
        lambda v: v.add(curvature(v) if mask is None else mask * curvature(v), alpha=factor),
        along and (lambda v: dot(v, v).add(along(v), alpha=factor)),
    )


def hessian_product(objective: Objective, weights: Tensor) -> Curvature:
    """v ↦ Hv."""
    return objective.fused_hessian(weights) or autograd_hessian_product(objective, weights)


def autograd_hessian_product(objective: Objective, weights: Tensor) -> Curvature:
    """The gradient's graph is built once and serves every product."""
    weights = weights.detach().requires_grad_()
    (gradient,) = torch.autograd.grad(objective.loss(weights).sum(), weights, create_graph=True)
    return Curvature(lambda vector: _pull_back(gradient, weights, vector))


def gauss_newton_product(objective: Objective, weights: Tensor) -> Curvature:
    """v ↦ Jᵀ·(the loss's Hessian in the outputs)·Jv, which is never indefinite."""
    weights = weights.detach().requires_grad_()
    outputs = objective.outputs(weights)
    # Jᵀu is linear in u, so its gradient in u gives Jv without forward-mode rules for the kernels.
    probe = torch.zeros_like(outputs, requires_grad=True)
    (transposed,) = torch.autograd.grad(outputs, weights, probe, create_graph=True)
    leaf = outputs.detach().requires_grad_()
    (slope,) = torch.autograd.grad(objective.loss_of(leaf).sum(), leaf, create_graph=True)
    return Curvature(lambda v: _pull_back(outputs, weights, _pull_back(slope, leaf, _pull_back(transposed, probe, v))))


def _pull_back(output: Tensor, source: Tensor, vector: Tensor) -> Tensor:
    return torch.autograd.grad(output, source, vector, retain_graph=True)[0]


def dot(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum(1, keepdim=True)

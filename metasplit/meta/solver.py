"""Conjugate gradient for many systems at once, and the curvature products that it is given."""

from typing import NamedTuple

import torch
from torch import Tensor

from metasplit.meta.task import Objective, Product


class Solution(NamedTuple):
    value: Tensor
    residual: Tensor
    """‖g − Av‖/‖g‖ of the last iterate; 1 where there is none."""
    fell_back: Tensor
    """Whether the task met non-positive curvature."""


def conjugate_gradient(product: Product, target: Tensor, steps: int) -> Solution:
    """Solves A·v = target for each row, from v = 0, in exactly `steps` products.

    A row that has converged or met non-positive curvature keeps its last iterate. With no iterate, v = target.
    """
    # At unit length, no square below can underflow or overflow.
    length = target.norm(dim=1, keepdim=True)
    residual = direction = target / length.clamp_min(torch.finfo(target.dtype).tiny)
    value = torch.zeros_like(target)
    square = _dot(residual, residual)
    moved = fell_back = torch.zeros_like(square, dtype=torch.bool)
    for _ in range(steps):
        applied = product(direction)
        curvature = _dot(direction, applied)
        unfinished = ~fell_back & (square > torch.finfo(target.dtype).eps ** 2)
        active = unfinished & (curvature > 0)
        fell_back, moved = fell_back | (unfinished & ~active), moved | active
        step = square / curvature
        value = torch.where(active, value + step * direction, value)
        residual = torch.where(active, residual - step * applied, residual)
        square, earlier = _dot(residual, residual), square
        direction = torch.where(active, residual + square / earlier * direction, direction)
    return Solution(torch.where(moved, value * length, target), square.sqrt()[:, 0], fell_back[:, 0])


def hessian_product(objective: Objective, weights: Tensor) -> Product:
    """v ↦ Hv. The gradient's graph is built once and serves every product."""
    if fused := objective.fused_hessian(weights):
        return fused
    weights = weights.detach().requires_grad_()
    (gradient,) = torch.autograd.grad(objective.loss(weights).sum(), weights, create_graph=True)
    return lambda vector: _pull_back(gradient, weights, vector)


def gauss_newton_product(objective: Objective, weights: Tensor) -> Product:
    """v ↦ Jᵀ·(the loss's Hessian in the outputs)·Jv, which is never indefinite."""
    weights = weights.detach().requires_grad_()
    outputs = objective.outputs(weights)
    # Jᵀu is linear in u, so its gradient in u gives Jv without forward-mode rules for the kernels.
    probe = torch.zeros_like(outputs, requires_grad=True)
    (transposed,) = torch.autograd.grad(outputs, weights, probe, create_graph=True)
    leaf = outputs.detach().requires_grad_()
    (slope,) = torch.autograd.grad(objective.loss_of(leaf).sum(), leaf, create_graph=True)
    return lambda vector: _pull_back(outputs, weights, _pull_back(slope, leaf, _pull_back(transposed, probe, vector)))


def _pull_back(output: Tensor, source: Tensor, vector: Tensor) -> Tensor:
    return torch.autograd.grad(output, source, vector, retain_graph=True)[0]


def _dot(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum(1, keepdim=True)

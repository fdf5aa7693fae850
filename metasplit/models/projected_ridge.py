"""The meta-gradient of `model=projection` under the ridge head, summed over tasks, in closed form.

All tasks share the projection, so it takes one product forward and one backward. Behind a zero head, all that lies
between depends only on the inner products of the scaled features Φ, which are far fewer numbers than the features.
"""

import torch
from torch import Tensor

from metasplit.meta.heads import ridge_solver
from metasplit.meta.splits import Split, Window
from metasplit.models.transforms import EPSILON


def summed_gradient(
    projection: Tensor, x: Tensor, wanted: Tensor, split: Split, lam: float, length: float, envelope: bool
) -> Tensor:
    """`x` is (tasks, examples, features), and `wanted` the centred targets, as (tasks, examples, outputs)."""
    inner, outer = (_rows(window, x) for window in (split.inner, split.inner if envelope else split.outer))
    x = x - x[:, inner].mean(1, keepdim=True)  # centring commutes with the projection
    features = x @ projection.T
    scales = length * (torch.linalg.vector_norm(features, dim=2, keepdim=True).double().square() + EPSILON).rsqrt()
    gram = (features @ features[:, inner].mT).double() * scales * scales[:, inner].mT  # of Φ with the support's Φ
    solve = ridge_solver(gram[:, inner], lam)
    # The head is AᵀΦ. The gradient at Φ is B·(AᵀΦ) + A·(BᵀΦ), where B comes from the loss.
    a, b = torch.zeros_like(wanted), torch.zeros_like(wanted)
    a[:, inner] = solve(wanted[:, inner])
    outputs = gram @ a[:, inner]
    if envelope:
        b = -lam / 2 * a
    else:
        b[:, outer] = (outputs - wanted)[:, outer] / split.outer.size
        b[:, inner] -= solve(gram.mT @ b)
    along = (b * outputs).sum(
        2, keepdim=True
    )  # each feature's product with its gradient, which the fixed length removes
    along[:, inner] += (a[:, inner] * (gram.mT @ b)).sum(2, keepdim=True)
    left, right = ((torch.cat(pair, 2) * scales).to(x.dtype) for pair in ((b, a), (a, b)))
    radial = features * (-along * (scales / length).square()).to(x.dtype)
    return radial.baddbmm_(left, right.mT @ features).flatten(0, 1).T @ x.flatten(0, 1)


def _rows(window: Window, x: Tensor) -> slice | Tensor:
    start, end = window.start, window.start + window.size
    return slice(start, end) if end <= x.shape[1] else torch.arange(start, end, device=x.device) % x.shape[1]

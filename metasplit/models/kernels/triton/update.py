"""One update of the inner loop, in one or two launches. It follows `meta.update`, which is its reference."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from metasplit.meta.update import ADAM_DECAY, ADAM_EPSILON, Descent, Step
from metasplit.models.kernels.triton.launch import launch, tiles
from metasplit.models.kernels.triton.tiles import Pointer, Scalar, Tile, total


def fused_update(descent: Descent, w0: Tensor, loss: Tensor | None, gradient: Tensor, step: Step) -> Descent:
    weights, w0, gradient = dense_rows(descent.weights), dense_rows(w0), gradient.contiguous()
    (tasks, size), moment = weights.shape, descent.second_moment
    grid, strides = (tasks, tiles(descend, 0, size)), (weights.stride(0), w0.stride(0))
    parts = lowest = None
    if loss is not None:
        parts, lowest, loss = weights.new_empty(*grid, 4), weights.new_empty(tasks), loss.contiguous()
        last = descent.previous or (None, None)
        last_stride = descent.previous[0].stride(0) if descent.previous else 0
        launch(squared_lengths, 0, grid, weights, w0, gradient, *last, parts, *strides, last_stride, size)
    moved, new_moment = torch.empty_like(gradient), None if moment is None else torch.empty_like(gradient)
    inputs = weights, w0, gradient, loss, parts, descent.lowest, None if moment is None else moment.contiguous()
    rates = float(step.lr), float(step.lam), 1 - ADAM_DECAY, 1 - ADAM_DECAY ** (step.number + 1), ADAM_EPSILON
    earlier = None if step.earlier is None else step.earlier.contiguous()
    launch(descend, 0, grid, *inputs, earlier, moved, lowest, new_moment, *strides, size, *rates, math.log(ADAM_DECAY))
    return Descent(moved, new_moment, (weights, gradient) if step.guarded and moment is None else None, lowest)


def dense_rows(vectors: Tensor) -> Tensor:
    """Rows may lie any distance apart, so that a w0 which all tasks share is not copied."""
    return vectors if vectors.stride(1) == 1 else vectors.contiguous()


@triton.jit
def _row(vectors: Pointer, stride: Scalar, size: Scalar, BLOCK: tl.constexpr) -> Tile:
    index = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    return tl.load(vectors + tl.program_id(0).to(tl.int64) * stride + index, index < size, 0.0)


@triton.jit(do_not_specialize=["stride", "start_stride", "last_stride", "size"])
def squared_lengths(
    weights: Pointer, w0: Pointer, gradient: Pointer, last_weights: Pointer, last_gradient: Pointer, parts: Pointer,
    stride: Scalar, start_stride: Scalar, last_stride: Scalar, size: Scalar, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Parts of ‖w − w0‖² and, after the first step, of ‖Δw‖² and ‖Δ∇L‖²."""
    own = _row(weights, stride, size, BLOCK)
    displacement, moved, change = own - _row(w0, start_stride, size, BLOCK), 0.0, 0.0
    if last_weights is not None:
        step = own - _row(last_weights, last_stride, size, BLOCK)
        difference = _row(gradient, size, size, BLOCK) - _row(last_gradient, size, size, BLOCK)
        moved, change = tl.sum(step * step), tl.sum(difference * difference)
    which = tl.arange(0, 4)
    lengths = tl.where(which == 0, tl.sum(displacement * displacement), tl.where(which == 1, moved, change))
    tl.store(parts + (tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)) * 4 + which, lengths)


@triton.jit(do_not_specialize=["stride", "start_stride", "size"])
def descend(
    weights: Pointer, w0: Pointer, gradient: Pointer, loss: Pointer, parts: Pointer, lowest: Pointer, moment: Pointer,
    earlier: Pointer, new_weights: Pointer, new_lowest: Pointer, new_moment: Pointer, stride: Scalar,
    start_stride: Scalar, size: Scalar, rate: Scalar, lam: Scalar, forgetting: Scalar, correction: Scalar,
    epsilon: Scalar, log_decay: Scalar, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Adam if there is a `moment`, and otherwise SGD, at no more than the inverse of the curvature in `parts`."""
    task, index = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    own, cell = _row(weights, stride, size, BLOCK), task.to(tl.int64) * size + index
    pull = _row(gradient, size, size, BLOCK) + lam * (own - _row(w0, start_stride, size, BLOCK))
    if parts is not None:
        lengths, which = total(parts + task * tl.num_programs(1) * 4, tl.num_programs(1), 4, 4, 128), tl.arange(0, 4)
        value = tl.load(loss + task) + lam / 2 * tl.sum(tl.where(which == 0, lengths, 0.0)).to(tl.float32)
        if lowest is not None:
            value = tl.minimum(value, tl.load(lowest + task), propagate_nan=tl.PropagateNan.ALL)
        tl.store(new_lowest + task, value, tl.program_id(1) == 0)
        moved = tl.sqrt(tl.sum(tl.where(which == 1, lengths, 0.0))).to(tl.float32)
        change = tl.sqrt(tl.sum(tl.where(which == 2, lengths, 0.0))).to(tl.float32)
        capped = rate * change > moved
        rate = tl.where(capped, moved / tl.where(capped, change, 1.0), rate)
    if moment is None:
        own -= rate / (1 + rate * lam) * pull
    else:
        square = _row(moment, size, size, BLOCK)
        square += forgetting * (pull * pull - square)
        tl.store(new_moment + cell, square, index < size)
        if earlier is not None:
            correction += (1 - correction) * (1 - tl.exp(tl.load(earlier + task) * log_decay))
        own -= rate * pull / (tl.sqrt_rn(square / correction) + epsilon)
    tl.store(new_weights + cell, own, index < size)

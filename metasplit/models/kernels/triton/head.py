"""The linear head and its mean cross-entropy. A row of the head is [filter][pixel], and the biases follow the rows."""

import triton
import triton.language as tl

from metasplit.models.kernels.triton.tiles import Pointer, Scalar, Tile


@triton.jit
def _feature(
    index: Tile, image: Tile, task: Scalar, tasks: Scalar, PIXELS: tl.constexpr, FILTERS: tl.constexpr
) -> Tile:
    return ((image.to(tl.int64) * PIXELS + index % PIXELS) * tasks + task) * FILTERS + index // PIXELS


@triton.jit(do_not_specialize=["task_stride", "way"], do_not_specialize_on_alignment=["head", "labels"])
def classify(
    y: Pointer, head: Pointer, labels: Pointer, errors: Pointer, losses: Pointer, grad: Pointer,
    task_stride: Scalar, way: Scalar,
    PIXELS: tl.constexpr, FILTERS: tl.constexpr, CLASSES: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """For one image: its share of the loss, and that share's gradients in the logits and in the features."""
    SIZE: tl.constexpr = PIXELS * FILTERS
    image, task, images, tasks = tl.program_id(0), tl.program_id(1), tl.num_programs(0), tl.num_programs(1)
    row = tl.arange(0, CLASSES)
    head += task.to(tl.int64) * task_stride
    logits = tl.load(head + way * SIZE + row, row < way, float("-inf"))
    for first in range(0, SIZE, BLOCK):
        index = first + tl.arange(0, BLOCK)
        rows = tl.load(head + row[:, None] * SIZE + index[None, :], (row < way)[:, None] & (index < SIZE)[None, :], 0.0)
        features = tl.load(y + _feature(index, image, task, tasks, PIXELS, FILTERS), index < SIZE, 0.0)
        logits += tl.sum(rows * features[None, :], 1)
    logits = (logits - tl.max(logits)).to(tl.float64)  # near a loss of zero, float32 would keep no digit of it
    right = row == tl.load(labels + task * images + image)
    odds = tl.exp(logits)
    tl.store(losses + task * images + image, (tl.log(tl.sum(odds)) - tl.sum(tl.where(right, logits, 0.0))) / images)
    error = ((odds / tl.sum(odds) - right.to(tl.float64)) / images).to(tl.float32)
    tl.store(errors + (task * images + image) * CLASSES + row, error)
    for first in range(0, SIZE, BLOCK):
        index = first + tl.arange(0, BLOCK)
        rows = tl.load(head + row[:, None] * SIZE + index[None, :], (row < way)[:, None] & (index < SIZE)[None, :], 0.0)
        tl.store(
            grad + _feature(index, image, task, tasks, PIXELS, FILTERS), tl.sum(rows * error[:, None], 0), index < SIZE
        )


@triton.jit(do_not_specialize=["gradient_stride", "images", "way"], do_not_specialize_on_alignment=["gradient"])
def head_gradient(
    y: Pointer, errors: Pointer, losses: Pointer, gradient: Pointer, loss: Pointer,
    gradient_stride: Scalar, images: Scalar, way: Scalar,
    PIXELS: tl.constexpr, FILTERS: tl.constexpr, CLASSES: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Sums over the images. The bias is one more feature, which is always 1."""
    SIZE: tl.constexpr = PIXELS * FILTERS
    task, tasks = tl.program_id(1), tl.num_programs(1)
    index, row = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[None, :], tl.arange(0, CLASSES)[:, None]
    sums, shares, first = tl.zeros((CLASSES, BLOCK), tl.float32), tl.zeros((16,), tl.float32), 0
    while first < images:
        image = first + tl.arange(0, 16)
        error = tl.load(errors + (task * images + image[None, :]) * CLASSES + row, (image < images)[None, :], 0.0)
        offset = _feature(index, image[:, None], task, tasks, PIXELS, FILTERS)
        features = tl.load(y + offset, (image < images)[:, None] & (index < SIZE), 1.0)
        sums = tl.dot(error, features, sums, input_precision="ieee")
        shares += tl.load(losses + task * images + image, image < images, 0.0)
        first += 16
    cell = tl.where(index < SIZE, row * SIZE + index, way * SIZE + row)
    tl.store(gradient + task.to(tl.int64) * gradient_stride + cell, sums, (row < way) & (index <= SIZE))
    tl.store(loss + task, tl.sum(shares), tl.program_id(0) == 0)

"""The C kernels in bfloat16, against the float64 ones that test_conv4.py ties to the plain module."""

import pytest
import torch

from metasplit.meta.solver import hessian_product
from metasplit.models.kernels import native
from metasplit.models.kernels.compiler import tiled_library
from metasplit.models.kernels.native import NativeKernels
from tests.helpers import relative_error
from tests.models.test_conv4 import autograd, make

# filters, channels, rows, columns
SHAPES = [(32, 3, 84, 84), (32, 3, 21, 37), (32, 3, 2, 2), (32, 3, 128, 127), (64, 1, 28, 28), (64, 1, 5, 33)]


def both_sets(filters, channels):
    if not tiled_library(filters, channels):
        pytest.skip("needs AMX")
    return NativeKernels(filters, channels, torch.bfloat16), NativeKernels(filters, channels, torch.float64)


def narrow(*shape):
    """Values that bfloat16 holds exactly, so that any error is the kernel's and not rounding."""
    return torch.randn(shape).bfloat16().float()


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_the_later_convolutions_agree(shape):
    filters, channels, *size = shape
    tiled, exact = both_sets(filters, channels)
    tiled.conv_backward(*(torch.full((filters, filters, side, side), torch.nan) for side in (45, 3, 45)))  # leftovers
    inputs = x, weight, grad = narrow(3, filters, *size), narrow(filters, filters, 3, 3), narrow(3, filters, *size)
    input_grad, weight_grad = exact.conv_backward(*(tensor.double() for tensor in inputs))
    found = tiled.conv(x, weight), tiled.conv_input_grad(grad, weight), tiled.conv_weight_grad(x, grad, 1)
    wanted = exact.conv(x.double(), weight.double()), input_grad, weight_grad, input_grad, weight_grad
    for one, other in zip(found + tiled.conv_backward(*inputs), wanted, strict=True):
        assert relative_error(one, other) < 1e-5


@pytest.mark.parametrize("shape", [*SHAPES, (32, 3, 256, 256)], ids=str)
def test_the_first_block_agrees_on_any_bytes_and_weights(shape):
    filters, channels, *size = shape
    tiled, exact = both_sets(filters, channels)
    x, weight = torch.randint(0, 256, (3, channels, *size)) / 255, torch.randn(filters, 9 * channels + 1)
    wanted, choice = exact.fused_stem(x.double(), weight.double(), None)
    found, own_choice = tiled.fused_stem(x, weight, None)
    assert relative_error(found, wanted) < 1e-4 and (own_choice != choice).float().mean() < 1e-3
    assert relative_error(tiled.fused_stem(x, -weight, choice)[0], -wanted) < 1e-4
    grad = narrow(*wanted.shape)
    weight_grad = exact.fused_stem_weight_grad(x.double(), grad.double(), choice)
    assert relative_error(tiled.fused_stem_weight_grad(x, grad, choice), weight_grad) < 1e-5


def test_the_network_is_within_bfloat16s_rounding_of_the_plain_one():
    both_sets(32, 3)
    fast, plain, exact = make("native", 1, 32, 3, 34, torch.bfloat16)
    weights, vector = exact.float(), torch.randn_like(exact)
    assert 1e-4 < relative_error(fast.outputs(weights), plain.outputs(exact)) < 0.02
    assert relative_error(fast.loss_and_gradient(weights)[1], autograd(plain, exact)) < 0.25  # some ReLUs flip
    product = hessian_product(fast.precise(), weights)(vector.float())
    assert relative_error(product, hessian_product(plain, exact)(vector)) < 0.25
    for name in fast._layout.unflatten(weights):
        spoilt = weights.clone()
        fast._layout.unflatten(spoilt)[name].view(-1)[0] = torch.nan
        assert fast.loss_and_gradient(spoilt)[0].isnan().all(), name


def test_without_amx_they_are_the_float32_kernels(monkeypatch):
    assert tiled_library(16, 3) is None
    monkeypatch.setattr(native, "tiled_library", lambda *_: None)
    gradients = []
    for dtype in (torch.bfloat16, torch.float32):
        torch.manual_seed(0)
        fast, _, weights = make("native", 1, 32, 3, 16, dtype)
        gradients.append(fast.loss_and_gradient(weights.float())[1])
    assert torch.equal(*gradients)

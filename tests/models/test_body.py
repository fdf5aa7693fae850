"""The fused blocks of Conv-4, under any head, against autograd through the portable ones."""

import pytest
import torch

from metasplit.models.conv4 import Conv4
from metasplit.models.kernels.native import NativeKernels
from metasplit.models.layout import Layout
from tests.helpers import relative_error


@pytest.mark.parametrize(("channels", "size"), [(1, 19), (3, 35)])
def test_two_passes_may_wait_for_their_gradients_at_once(channels, size):
    kernels, model = NativeKernels(16, channels, torch.float64), Conv4(16, channels, size, torch.float64)
    layout = Layout(model.initial_weights(2, 0))
    weights = (0.3 * torch.randn(1, layout.size, dtype=torch.float64)).requires_grad_()
    batches = [torch.randint(256, (1, count, size, size, channels), dtype=torch.uint8) for count in (5, 3)]
    bodies = [kernels.body(weights.detach(), *kernels.prepare(batch, torch.float64)) for batch in batches]
    for batch, body in zip(batches, bodies, strict=True):
        features = model.features(layout.unflatten(weights), model.prepare(batch))[0]
        grad, gradient = torch.randn_like(features), torch.zeros_like(weights)
        body.backward(grad.view(body.maps.shape), gradient)
        assert relative_error(body.maps.flatten(1), features) < 1e-10
        assert relative_error(gradient, torch.autograd.grad(features, weights, grad)[0]) < 1e-10

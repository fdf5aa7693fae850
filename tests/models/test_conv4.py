"""Every fast path of Conv-4 against the plain module."""

import pytest
import torch
import torch.nn.functional as F

from metasplit.data.episodes import Batch
from metasplit.meta.heads import linear_head
from metasplit.meta.solver import gauss_newton_product, hessian_product
from metasplit.models.conv4 import Conv4
from metasplit.models.kernels import memory
from metasplit.models.kernels.native import NativeKernels
from metasplit.models.layout import Layout, resize_head
from metasplit.models.objective import ModelObjective, Network
from metasplit.models.plain_conv4 import plain_conv4
from tests.helpers import relative_error

WAY = 3
# kernels, tasks, filters, channels, size, dtype, tolerance
CASES = [
    ("portable", 1, 5, 3, 16, torch.float64, 1e-10),
    ("portable", 3, 4, 1, 37, torch.float64, 1e-10),
    ("portable", 2, 4, 3, 23, torch.float32, 1e-4),
    ("native", 1, 16, 3, 16, torch.float64, 1e-10),
    ("native", 1, 16, 3, 47, torch.float64, 1e-10),
    ("native", 1, 48, 1, 29, torch.float64, 1e-10),
    ("native", 1, 32, 3, 34, torch.float32, 1e-4),
    ("native", 1, 32, 3, 84, torch.float64, 1e-10),  # the sizes that people train at
    ("native", 1, 64, 3, 32, torch.float64, 1e-10),
]


class Plain(ModelObjective):
    def fused_hessian(self, weights):
        return None

    def outputs(self, weights, statistics_from=None, centre=None):
        images = self.backbone.inputs.permute(0, 1, 4, 2, 3).double() / 255
        pairs = zip(weights, images, strict=True)
        return torch.stack([torch.func.functional_call(self.network, self._layout.unflatten(w), x) for w, x in pairs])


def make(kernels, tasks, filters, channels, size, dtype, images=7):
    model = Conv4(
        filters, channels, size, dtype, NativeKernels(filters, channels, dtype) if kernels == "native" else None
    )
    layout = Layout(model.initial_weights(WAY, 0))
    # Half of the batch-norm scales are negative.
    weights = 0.3 * torch.randn(tasks, len(layout.flatten(model.initial_weights(WAY, 0))), dtype=torch.float64)
    pixels = torch.randint(0, 256, (tasks, images, size, size, channels), dtype=torch.uint8)
    batch = Batch(pixels, torch.randint(0, WAY, (tasks, images)))
    plain = Plain(Network(model, layout), *batch)
    plain.network = plain_conv4(WAY, filters, channels, size).double()
    return ModelObjective(Network(model, layout), *batch, reduced=True), plain, weights


def autograd(objective, weights):
    weights = weights.clone().requires_grad_()
    return torch.autograd.grad(objective.loss(weights).sum(), weights)[0]


def errors_of_a_draw(kernels, tasks, filters, channels, size, dtype):
    fast, plain, exact = make(kernels, tasks, filters, channels, size, dtype)
    weights, vector = exact.to(dtype), torch.randn_like(exact)
    loss, gradient = fast.loss_and_gradient(weights)
    pairs = [
        (fast.outputs(weights), plain.outputs(exact)),
        (loss, plain.loss(exact)),
        (gradient, autograd(plain, exact)),
        (autograd(fast, weights), autograd(plain, exact)),
    ]
    for product in (hessian_product, gauss_newton_product):
        pairs.append((product(fast, weights)(vector.to(weights)), product(plain, exact)(vector)))
    return [relative_error(*pair) for pair in pairs]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_outputs_gradients_and_curvature_products_agree(case):
    *arguments, dtype, tolerance = case
    # In an odd draw float32 settles a near tie of the pooling the other way, and which draw depends on the CPU.
    draws = 5 if dtype == torch.float32 else 1
    errors = torch.tensor([errors_of_a_draw(*arguments, dtype) for _ in range(draws)])
    assert errors.median(0).values.max() < tolerance
    assert errors.max() < 0.05


@pytest.mark.parametrize("kernels", ["portable", "native"])
def test_flat_backgrounds_whose_windows_tie_give_the_same_gradient(kernels):
    fast, plain, weights = make(kernels, 1, 16, 3, 32, torch.float64)
    fast.backbone.inputs[:, :, :20] = 255
    assert relative_error(fast.loss_and_gradient(weights)[1], autograd(plain, weights)) < 1e-10


@pytest.mark.parametrize("last_weight", [0, 1])
def test_the_backward_pass_is_skipped_only_behind_a_head_of_zeros(last_weight):
    fast, plain, weights = make("native", 1, 16, 3, 32, torch.float64)
    named = fast._layout.unflatten(weights)
    named["head.weight"].zero_().view(-1)[-1], named["norm4.bias"][:] = last_weight, 1
    wanted = autograd(plain, weights)
    assert wanted[0, :10].any() == bool(last_weight)
    assert relative_error(fast.loss_and_gradient(weights)[1], wanted) < 1e-10


@pytest.mark.parametrize("kernels", ["portable", "native"])
def test_a_nan_in_any_layer_reaches_the_loss(kernels):
    fast, _, weights = make(kernels, 1, 16, 3, 16, torch.float64)
    for name in fast._layout.unflatten(weights):
        spoilt = weights.clone()
        fast._layout.unflatten(spoilt)[name].view(-1)[0] = torch.nan
        assert fast.loss_and_gradient(spoilt)[0].isnan().all(), name


def test_bfloat16_keeps_float32_weights_and_a_float32_solver():
    fast, plain, exact = make("portable", 2, 8, 3, 32, torch.bfloat16, images=12)
    gradient = fast.loss_and_gradient(exact.float())[1]
    assert gradient.dtype == fast.backbone.prepared.patch_covariance.dtype == torch.float32
    assert 1e-3 < relative_error(gradient, autograd(plain, exact)) < 0.4
    vector = torch.randn_like(exact)
    found = hessian_product(fast.precise(), exact.float())(vector.float())
    assert relative_error(found, hessian_product(plain, exact)(vector)) < 1e-3


@pytest.mark.parametrize("kernels", ["portable", "native"])
def test_inductive_queries_use_the_supports_statistics_and_ignore_each_other(kernels):
    fast, plain, weights = make(kernels, 1, 16, 3, 21, torch.float64, images=10)
    support, queries = fast.window(0, 6), fast.window(6, 4)
    together = queries.outputs(weights, support)
    alone = torch.cat([queries.window(index, 1).outputs(weights, support) for index in range(4)], dim=1)
    torch.testing.assert_close(together, alone, rtol=1e-12, atol=1e-12)
    assert relative_error(queries.outputs(weights)[:, :2], queries.window(0, 2).outputs(weights)) > 0.01

    plain.network.load_state_dict(fast._layout.unflatten(weights[0]))
    x = fast.backbone.inputs[0].permute(0, 3, 1, 2).double() / 255
    for layer in plain.network:
        if isinstance(layer, torch.nn.BatchNorm2d):
            variance, mean = torch.var_mean(x[:6].detach(), (0, 2, 3), correction=0)
            x = F.batch_norm(x, mean, variance, layer.weight, layer.bias)
        else:
            x = layer(x)
    torch.testing.assert_close(together[0], x[6:])


def test_the_head_starts_at_zero_and_follows_the_number_of_classes():
    weights = Conv4(32, 3, 84, torch.float32).initial_weights(5, 0)
    assert weights["head.weight"].shape == (5, 800)
    assert not weights["head.weight"].any() and not weights["head.bias"].any()
    rows = {"head": torch.tensor([[1.0], [2], [6]])}
    assert resize_head(rows, ["head"], 2)["head"].tolist() == [[1], [2]]
    assert resize_head(rows, ["head"], 5)["head"].tolist() == [[1], [2], [6], [3], [3]]


def test_passes_that_are_alive_together_keep_their_own_memory_and_later_ones_reuse_it(monkeypatch):
    fast, plain, first = make("native", 1, 16, 3, 16, torch.float64)
    starts = first, first.flip(1)
    expected = [autograd(plain, weights) for weights in starts]

    def gradients():
        leaves = [weights.clone().requires_grad_() for weights in starts]
        losses = [fast.loss_of(linear_head(fast.features(leaf), *fast.head(leaf))) for leaf in leaves]
        fast.loss_and_gradient(2 * first)  # would overwrite memory that was given back too soon
        return torch.autograd.grad(sum(losses).sum(), leaves)

    assert max(map(relative_error, gradients(), expected)) < 1e-10
    monkeypatch.delattr(memory, "allocate")
    assert max(map(relative_error, gradients(), expected)) < 1e-10

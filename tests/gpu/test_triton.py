"""The Triton kernels against the portable ones in float64: on a GPU if there is one, else in Triton's interpreter."""

import logging

import pytest
import torch

import metasplit
from metasplit.benchmark.contenders import generic_weights, timed_weights
from metasplit.meta.solver import autograd_hessian_product, gauss_newton_product, hessian_product
from metasplit.meta.update import Descent, Step, update
from metasplit.models.conv4 import Conv4, Conv4Shape, conv4_kernels
from metasplit.models.kernels.portable import PortableKernels
from metasplit.models.layout import Layout
from metasplit.models.objective import ModelObjective, Network
from metasplit.runtime import kernel_choice
from metasplit.runtime.settings import ComputeSettings
from metasplit.runtime.trial import Trial
from tests.helpers import relative_error, workload_of

pytest.importorskip("triton")
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
pytestmark = [pytest.mark.cuda] if DEVICE.type == "cuda" else []
PORTABLE = PortableKernels()
FORWARD, BACKWARD = 3e-6, 3e-5  # the backward products keep 16 bits of each factor, and the forward ones 22
CENTRED = {"model.feature_length": 300, "lam": 500, "inner.lr": 0.0016, "outer.learn_head": False}  # as by default


def on_gpu(*values):
    """A case that the interpreter would take too long over."""
    return pytest.param(*values, marks=pytest.mark.cuda)


def triton(filters=32, channels=3):
    return conv4_kernels("triton", filters, channels, torch.float32)


def here(*tensors):
    return [tensor.to(DEVICE, torch.float32 if tensor.is_floating_point() else None) for tensor in tensors]


def rounded(*shape):
    return torch.randn(shape).double()


MAPS = [(2, 3, 32, 7), (1, 2, 64, 4), on_gpu(3, 30, 32, 42), on_gpu(2, 11, 64, 21)]


@pytest.mark.parametrize(("tasks", "images", "filters", "side"), MAPS)
def test_the_convolutions(tasks, images, filters, side):
    x, grad = rounded(2, images, tasks * filters, side, side)
    weight, kernels = rounded(tasks * filters, filters, 3, 3), triton(filters)
    assert relative_error(kernels.conv(*here(x, weight)), PORTABLE.conv(x, weight)) < FORWARD
    for scale in (1e-20, 1e10):  # a tangent or a gradient can be of any size
        assert (
            relative_error(kernels.conv(*here(scale * x, weight)).double() / scale, PORTABLE.conv(x, weight)) < FORWARD
        )
    found = kernels.conv_input_grad(*here(grad, weight))
    assert relative_error(found, PORTABLE.conv_input_grad(grad, weight)) < BACKWARD
    found = kernels.conv_weight_grad(*here(x, grad), tasks)
    assert relative_error(found, PORTABLE.conv_weight_grad(x, grad, tasks)) < BACKWARD


@pytest.mark.parametrize(("tasks", "images", "filters", "side"), MAPS)
def test_pooling_and_its_adjoints_with_ties(tasks, images, filters, side):
    z, grad = rounded(2, images, tasks * filters, side, side)
    z, (shift, scale), kernels = z.round() + 1, rounded(2, tasks * filters), triton(filters)
    (pooled, choice, *moments), (own_pooled, own_choice, *own_moments) = PORTABLE.pool(z), kernels.pool(*here(z))
    spread = rounded(*pooled.shape)
    expected = [pooled, *moments, PORTABLE.unpool(spread, choice, shift, scale, z)]
    found = [own_pooled, *own_moments, kernels.unpool(*here(spread, own_choice, shift, scale, z))]
    expected += PORTABLE.unpool_adjoint(grad, choice, z)
    found += kernels.unpool_adjoint(*here(grad, own_choice, z))
    assert max(map(relative_error, found, expected)) < FORWARD


@pytest.mark.parametrize(
    ("tasks", "filters", "channels", "size", "scale"),
    [(2, 32, 3, 7, 1), (1, 64, 1, 10, 1), (1, 32, 3, 6, 0.37), on_gpu(3, 64, 3, 84, 1), on_gpu(2, 32, 1, 29, 0.37)],
)
def test_the_first_block_on_bytes_and_on_floats(tasks, filters, channels, size, scale):
    images = torch.randint(256, (tasks, 3, size, size, channels), dtype=torch.uint8) * scale
    taps, bias = rounded(tasks * filters, 9 * channels), rounded(tasks * filters)
    grad, kernels = rounded(3, tasks * filters, size // 2, size // 2), triton(filters, channels)

    def results(kernels, images, taps, bias, grad):
        x, mean, covariance = kernels.prepare(images, taps.dtype)
        y = kernels.stem(x, taps.requires_grad_(), bias.requires_grad_())
        return mean, covariance, y, *torch.autograd.grad(y, (taps, bias), grad)

    found, expected = results(kernels, *here(images, taps, bias, grad)), results(PORTABLE, images, taps, bias, grad)
    errors = list(map(relative_error, found, expected))
    assert max(errors[:3]) < (FORWARD if scale == 1 else BACKWARD)  # only bytes have exact moments
    assert max(errors[3:]) < (BACKWARD if size < 16 else 3e-3)  # among a million windows, rounding flips one


def objectives(tasks, images, filters, channels, size, way):
    models = (
        Conv4(filters, channels, size, torch.float32, triton(filters, channels)),
        Conv4(filters, channels, size, torch.float64),
    )
    layout = Layout(models[0].initial_weights(way, 0))
    pixels = torch.randint(256, (tasks, images, size, size, channels), dtype=torch.uint8)
    pixels[:, :, : size // 2] = 255  # windows that tie
    labels = torch.randint(way, (tasks, images))
    fast, exact = (
        ModelObjective(Network(models[0], layout), *here(pixels, labels)),
        ModelObjective(Network(models[1], layout), pixels, labels),
    )
    return fast, exact, layout, 0.1 * rounded(tasks, layout.size)  # half of the batch-norm scales are negative


@pytest.mark.parametrize(
    "case",
    [
        (2, 3, 32, 3, 19, 3),
        on_gpu((1, 2, 64, 1, 33, 20)),
        on_gpu((3, 18, 32, 1, 16, 128)),
        on_gpu((2, 3, 32, 3, 19, 129)),
    ],
    ids=str,
)
def test_the_network_its_gradient_and_its_curvature_products(case):
    fast, exact, layout, weights = objectives(*case)
    (own,), vector = here(weights), rounded(*weights.shape)
    (loss, gradient), (exact_loss, exact_gradient) = fast.loss_and_gradient(own), exact.loss_and_gradient(weights)
    assert relative_error(loss, exact_loss) < 1e-5
    assert (
        max(map(relative_error, layout.unflatten(gradient).values(), layout.unflatten(exact_gradient).values())) < 3e-4
    )
    assert relative_error(fast.outputs(own), exact.outputs(weights)) < 1e-5
    inductive = fast.window(0, 1).outputs(own, fast), exact.window(0, 1).outputs(weights, exact)
    assert relative_error(*inductive) < 1e-5
    for product in (hessian_product, autograd_hessian_product, gauss_newton_product)[
        : 3 if DEVICE.type == "cuda" else 1
    ]:
        assert relative_error(product(fast, own)(*here(vector)), product(exact, weights)(vector)) < 3e-4


@pytest.mark.cuda
@pytest.mark.parametrize("shape", [(32, 3, 84), (64, 3, 84), (32, 1, 28), (64, 3, 32), (32, 3, 101)], ids=str)
def test_the_start_up_check_passes_at_real_sizes(shape):
    compute = ComputeSettings(kernels="triton")
    assert "agree" in kernel_choice.verdict(compute, Conv4Shape(*shape), DEVICE)


def test_a_pass_is_repeated_unless_the_weights_are_the_same_memory_unchanged():
    from metasplit.models.kernels.triton.inspection import launches_of

    fast, _, _, weights = objectives(1, 2, 32, 3, 16, 3)
    (own,) = here(weights)

    def runs(weights):
        return bool(launches_of(lambda: fast.features(weights)))

    assert [runs(own), runs(own.detach()), runs(own.add_(1)), runs(own), runs(own.clone())] == [1, 0, 1, 0, 1]


@pytest.mark.cuda
def test_a_nan_in_any_layer_reaches_the_loss():
    fast, _, layout, weights = objectives(2, 3, 32, 3, 19, 3)
    for name in layout.shapes:
        (spoilt,) = here(weights)
        layout.unflatten(spoilt)[name][0].view(-1)[0] = torch.nan
        assert fast.loss_and_gradient(spoilt)[0].isnan().tolist() == [True, False], name


@pytest.mark.cuda
def test_a_task_gives_the_same_bits_in_any_chunk_even_past_32_bit_offsets():
    if torch.cuda.mem_get_info()[0] < 60 << 30:
        pytest.skip("needs 60 GiB of GPU memory")
    model = Conv4(32, 3, 84, torch.float32, triton())
    layout = Layout(model.initial_weights(5, 0))
    weights = 0.1 * torch.randn(32, layout.size, device=DEVICE)
    images = torch.randint(256, (32, 1200, 84, 84, 3), dtype=torch.uint8, device=DEVICE)  # 2.17e9 numbers in a map
    labels = torch.randint(5, (32, 1200), device=DEVICE)
    together = ModelObjective(Network(model, layout), images, labels).loss_and_gradient(weights)[1]
    alone = ModelObjective(Network(model, layout), images[-1:], labels[-1:]).loss_and_gradient(weights[-1:])[1]
    assert torch.equal(together[-1:], alone)


@pytest.mark.parametrize(
    ("adam", "guarded", "full_batch"), [(0, 1, 1), (0, 0, 0), (1, 0, 1), (1, 0, 0), ("carried", 0, 0)]
)
def test_the_inner_update(adam, guarded, full_batch):
    w0, gradients, losses = rounded(1, 1500).expand(2, -1), rounded(3, 2, 1500), rounded(3, 2)
    gradients[:, 1] *= 0.01
    gradients[:, 1] += 1  # so that the safeguard caps the first task's rate only

    def descend(advance, w0, gradients, losses):
        descent = Descent(w0, torch.zeros_like(w0) if adam else None)
        earlier = w0.new_tensor([0, 700]) if adam == "carried" else None
        for number in range(3):
            loss = losses[number] if full_batch else None
            descent = advance(descent, w0, loss, gradients[number], Step(number, 0.3, 0.7, guarded, earlier))
        return descent

    found, expected = descend(triton().update, *here(w0, gradients, losses)), descend(update, w0, gradients, losses)
    assert relative_error(found.weights, expected.weights) < 1e-6
    assert relative_error(found.lowest, expected.lowest) < 1e-6 if full_batch else found.lowest is None


@pytest.mark.parametrize(
    "change",
    [
        {"method": "train-val", "cg.steps": 1, "shot": 1, "data.channels": 1} | CENTRED,
        on_gpu({"method": "train-train"}),
        on_gpu({"method": "train-val", "cg.steps": 1}),
        *(on_gpu({"method": method} | CENTRED) for method in ("train-train", "train-val", "maml")),
        *(on_gpu({"method": method}) for method in ("maml", "anil", "cross-val", "reptile")),
        on_gpu({"inner.optimizer": "adam", "inner.batch": 4, "inner.lr": 1e-3, "meta_batch": 3}),
    ],
    ids=str,
)
def test_an_outer_step_is_within_a_hundredth_of_the_portable_one(tiny, change):
    settings = tiny | {"model.filters": 32, "way": 2, "shot": 2, "meta_batch": 1, "inner.batch": None} | change
    fast = workload_of(settings | {"device": DEVICE.type, "compute.kernels": "triton"})
    portable = workload_of(settings | {"compute.kernels": "portable"})
    w0 = timed_weights(portable) if "lam" in change else generic_weights(portable)
    with fast.running():
        fast.step.note_start(own := w0.to(DEVICE))
        found = fast.step.gradient(own, 0)[0]
    assert fast.hardware.kernels == "triton"
    assert relative_error(found, portable.step.gradient(w0, 0)[0]) < 0.01


def spoil(monkeypatch, name, change):
    kernels = type(triton())
    right = getattr(kernels, name)
    wrong = lambda *arguments: change(right(*arguments))  # noqa: E731
    monkeypatch.setattr(kernels, name, staticmethod(wrong) if name == "update" else wrong)


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("name", "change", "said"),
    [
        ("conv", lambda z: z.flip(0), "their traced output"),
        ("stem_gradient_parts", lambda parts: 1.01 * parts, "their gradient"),
        ("unpool_adjoint", lambda all: (all[0], all[1], 0 * all[2]), "their traced Hessian-vector product"),
        ("update", lambda descent: descent._replace(weights=descent.weights * 1.001), "their inner update"),
        ("convolve", lambda z: 1 / 0, "ZeroDivisionError"),
    ],
)
def test_with_a_wrong_kernel_auto_falls_back_and_says_so(tiny, monkeypatch, caplog, name, change, said):
    spoil(monkeypatch, name, change)
    monkeypatch.setattr(kernel_choice, "_verdict_once", kernel_choice.verdict)
    settings = tiny | {"device": "cuda", "model.filters": 32}
    results = metasplit.train(**settings).results
    assert results["kernels"] == "portable"
    assert said in results["kernels_reason"]
    assert any(said in record.getMessage() for record in caplog.records if record.levelno == logging.WARNING)
    with pytest.raises(metasplit.MetasplitError, match=said):
        metasplit.train(**settings | {"compute.kernels": "triton"})


def test_the_trial_tells_a_wrong_triton_kernel_from_a_right_one(monkeypatch):
    trial = Trial(Conv4Shape(32, 1, 16), DEVICE, tasks=1, images=2)
    spoil(monkeypatch, "update", lambda descent: descent._replace(weights=descent.weights * 1.001))
    assert "their inner update" in trial.disagreement(triton(channels=1))  # which it compares last

"""The fused blocks of Conv-4, under any head, against autograd through the portable ones."""

import pytest
import torch

from metasplit.meta.solver import hessian_product
from metasplit.models.conv4 import Conv4, conv4_kernels
from metasplit.models.kernels.native import NativeKernels
from metasplit.models.layout import Layout
from metasplit.models.objective import ModelObjective, Network
from metasplit.models.transforms import Transforms
from tests.helpers import relative_error, workload_of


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


def native_and_portable(channels, size, tasks, blurs=True):
    """An objective of each on the same images, with centred features and random weights."""
    images = torch.randint(256, (tasks, 11, size, size, channels), dtype=torch.uint8)
    kernels = conv4_kernels("native", 16, channels, torch.float64, tasks), None
    models = [Conv4(16, channels, size, torch.float64, one) for one in kernels]
    layout, form = Layout(models[0].initial_weights(3, 0)), Transforms(3.0, blurred_side=size // 16 if blurs else None)
    labels = torch.randint(3, (tasks, 11))
    objectives = [ModelObjective(Network(model, layout, form), images, labels) for model in models]
    return *objectives, 0.3 * torch.randn(tasks, layout.size, dtype=torch.float64)


SHAPES = [(1, 19, 1), (3, 35, 1), (3, 38, 2)]


@pytest.mark.parametrize("shape", [*SHAPES, (3, 35, 1, False), (1, 44, 2, False)])
def test_the_fused_hessian_products_are_autograds_and_the_gradients_differences(shape):
    native, portable, weights = native_and_portable(*shape)
    fused, plain = native.fused_hessian(weights), hessian_product(portable, weights)
    assert portable.fused_hessian(weights) is None
    for direction in torch.randn(2, *weights.shape, dtype=torch.float64):
        assert relative_error(fused(direction), plain(direction)) < 1e-10
        assert relative_error(fused.along(direction), (direction * plain(direction)).sum(1, keepdim=True)) < 1e-10
        ahead, behind = (native.gradient(weights + step * direction) for step in (1e-8, -1e-8))  # passes in between
        assert relative_error(fused(direction), (ahead - behind) / 2e-8) < 1e-5


@pytest.mark.parametrize("as_queries", [False, True])
def test_the_centred_heads_closed_form_is_autograds(as_queries):
    *objectives, weights = native_and_portable(3, 35, 2, blurs=False)
    for objective in objectives:
        objective = objective.window(4, 7).as_queries_of(objective.window(0, 4)) if as_queries else objective
        loss, gradient = objective.loss_and_gradient(weights)
        assert relative_error(loss, objective.loss(weights)) < 1e-12
        assert relative_error(gradient, objective.gradient(weights.clone().requires_grad_())) < 1e-10


@pytest.mark.parametrize("shape", SHAPES)
def test_fused_inductive_outputs_are_the_portable_ones(shape):
    *objectives, weights = native_and_portable(*shape)
    outputs = [one.window(4, 7).outputs(weights, one.window(0, 4)) for one in objectives]
    assert relative_error(*outputs) < 1e-10


@pytest.mark.parametrize("shape", SHAPES[::2])
def test_a_pass_is_repeated_only_if_the_blocks_have_changed(shape, monkeypatch):
    native, portable, weights = native_and_portable(*shape)
    passes, body = [], NativeKernels.body
    monkeypatch.setattr(NativeKernels, "body", lambda *given: passes.append(1) or body(*given))
    for place, count in ((0, 1), (-1, 1), (5, 2), (-1, 2)):  # the head comes last
        weights[-1, place] += 0.1
        assert relative_error(native.gradient(weights), portable.gradient(weights)) < 1e-10
        assert len(passes) == count * len(weights)


@pytest.mark.parametrize("method", ["train-train", "train-val"])
def test_the_shortcuts_behind_a_zero_head_and_without_a_residual_change_no_step(tiny, method, monkeypatch):
    workload, taken = workload_of(tiny | {"method": method, "precision": "float64", "inner.steps": 3}), []
    shortcuts = ModelObjective.behind_zero_head
    monkeypatch.setattr(ModelObjective, "behind_zero_head", lambda *given: taken.append(1) or shortcuts(*given))
    fast, plain = workload.step.initial_state(), workload.step.initial_state()
    workload.step.note_start(fast.w0)
    for number in range(2):
        fast, _ = workload.step(fast, number)
        plain, _ = workload.step(plain, number, diagnose=True)
    assert len(taken) == 2 * tiny["meta_batch"] and relative_error(fast.w0, plain.w0) < 1e-12

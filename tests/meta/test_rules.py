"""Each rule against finite differences of the objective that it claims to differentiate, on a small smooth network."""

from dataclasses import replace

import pytest
import torch

from metasplit.meta import Method, Task, adapt, rules
from metasplit.meta.diagnostics import diagnose_inner_loop
from metasplit.meta.settings import InnerSettings, SolverSettings
from metasplit.meta.solver import gauss_newton_product, hessian_product
from metasplit.models.base import Model
from metasplit.models.layout import Layout
from metasplit.models.objective import ModelObjective, Network
from tests.helpers import relative_error


class TanhNetwork(Model):
    def initial_weights(self, way, seed):
        return {"body": torch.randn(3, 4, dtype=torch.float64), "head": torch.randn(4, way, dtype=torch.float64)}

    def prepare(self, inputs, precise=False):
        return inputs

    def forward(self, weights, batch, statistics_from=None):
        return (batch @ weights["body"]).tanh() @ weights["head"]


LAYOUT = Layout(TanhNetwork().initial_weights(3, 0))
HEAD_ONLY = LAYOUT.mask(["head"]).double()


@pytest.fixture
def task():
    inner, outer = (
        ModelObjective(Network(TanhNetwork(), LAYOUT), torch.randn(2, 6, 3).double(), torch.arange(3).repeat(2, 2))
        for _ in range(2)
    )
    return Task(inner, outer, 3.0, InnerSettings(steps=60, lr=0.3), SolverSettings(steps=24, damping=0))


@pytest.fixture
def w0():
    return 0.5 * torch.randn(2, 24, dtype=torch.float64)


def assert_is_gradient(gradient, objective, w0, step=1e-5):
    for direction in torch.randn(3, *w0.shape, dtype=torch.float64):
        slope = (objective(w0 + step * direction) - objective(w0 - step * direction)) / (2 * step)
        torch.testing.assert_close((gradient * direction).sum(1), slope, rtol=1e-6, atol=1e-8)


@pytest.mark.parametrize("adapted", [None, HEAD_ONLY])
def test_envelope_differentiates_the_inner_minimum(task, w0, adapted):
    task = replace(task, adapted=adapted)

    def minimum(start):
        weights, _ = adapt(task, start)
        return task.inner.loss(weights) + task.lam / 2 * (weights - start).square().sum(1)

    assert_is_gradient(rules.Envelope().gradient(task, w0).gradient, minimum, w0)


@pytest.mark.parametrize("split", [True, False])
@pytest.mark.parametrize("adapted", [None, HEAD_ONLY])
def test_implicit_differentiates_the_outer_loss(task, w0, split, adapted):
    task = replace(task, outer=task.outer if split else task.inner, adapted=adapted)
    assert_is_gradient(
        rules.Implicit().gradient(task, w0).gradient, lambda start: task.outer.loss(adapt(task, start)[0]), w0
    )


@pytest.mark.parametrize("lam", [0.0, 1.0])
@pytest.mark.parametrize("adapted", [None, HEAD_ONLY])
@pytest.mark.parametrize("batch", [None, 4])
def test_unrolled_differentiates_a_few_steps_and_first_order_does_not(task, w0, lam, adapted, batch):
    task = replace(task, lam=lam, adapted=adapted, loop=InnerSettings(steps=3, lr=0.4, batch=batch, safeguard=False))
    exact, rough = rules.Unrolled().gradient(task, w0), rules.FirstOrder().gradient(task, w0)
    assert_is_gradient(exact.gradient, lambda start: task.outer.loss(adapt(task, start)[0]), w0)
    assert_is_gradient(rough.gradient, task.outer.loss, rough.weights)
    assert relative_error(rough.gradient, exact.gradient) > 0.05


def test_implicit_approaches_unrolled_as_the_inner_loop_converges(task, w0):
    gaps = []
    for steps in (2, 8, 60):
        short = replace(task, loop=InnerSettings(steps=steps, lr=0.3, safeguard=False))
        gaps.append(
            relative_error(rules.Implicit().gradient(short, w0).gradient, rules.Unrolled().gradient(short, w0).gradient)
        )
    assert gaps[0] > 5 * gaps[1] > 25 * gaps[2]
    assert gaps[2] < 1e-9


def test_reptile_points_back_along_plain_gradient_descent(task, w0):
    weights = w0
    for _ in range(3):
        weights = weights - 0.2 * torch.func.grad(lambda w: task.inner.loss(w).sum())(weights)
    task = replace(task, lam=0.0, loop=InnerSettings(steps=3, lr=0.2, safeguard=False))
    torch.testing.assert_close(rules.Reptile().gradient(task, w0).gradient, w0 - weights)


def test_damping_and_the_curvatures_match_dense_matrices(task, w0):
    hessian = torch.func.hessian(lambda w: task.inner.loss(w)[0])(w0)[0, :, 0]
    jacobian = torch.func.jacrev(task.inner.outputs)(w0)[0, :, :, 0]
    chances = task.inner.outputs(w0)[0].softmax(1)
    gauss_newton = (jacobian.mT @ (chances.diag_embed() - chances[:, :, None] * chances[:, None]) @ jacobian).mean(0)
    vector = torch.randn_like(w0)
    torch.testing.assert_close(hessian_product(task.inner, w0)(vector)[0], hessian @ vector[0])
    torch.testing.assert_close(gauss_newton_product(task.inner, w0)(vector)[0], gauss_newton @ vector[0])

    still = replace(task, loop=InnerSettings(steps=1, lr=1e-14))
    outer = task.outer.loss_and_gradient(w0)[1][0]
    for name, matrix in (("hessian", hessian), ("gauss-newton", gauss_newton)):
        outcome = rules.Implicit().gradient(replace(still, solver=SolverSettings(24, 7.0, name)), w0)
        expected = torch.linalg.solve(torch.eye(24) + matrix / 10, outer)
        torch.testing.assert_close(outcome.gradient[0], expected)
        assert float(outcome.metrics["distance_from_first_order"][0]) == pytest.approx(relative_error(expected, outer))
    torch.testing.assert_close(
        rules.Implicit().gradient(replace(still, solver=SolverSettings(0)), w0).gradient[0], outer
    )


def test_inner_adam_matches_pytorchs_on_minibatches(task, w0):
    weights = w0.clone().requires_grad_()
    optimizer = torch.optim.Adam([weights], lr=0.05, betas=(0.0, 0.999))
    for step in range(5):
        optimizer.zero_grad()
        (task.inner.window(4 * step, 4).loss(weights).sum() + 1.5 * (weights - w0).square().sum()).backward()
        optimizer.step()
    found, _ = adapt(replace(task, loop=InnerSettings(5, 0.05, "adam", 4)), w0)
    torch.testing.assert_close(found, weights.detach())


@pytest.mark.parametrize("adapted", [None, HEAD_ONLY], ids=["all", "head"])
def test_the_gradient_through_adam_is_exact_also_where_weights_have_no_gradient(task, w0, adapted):
    task = replace(task, loop=InnerSettings(3, 0.05, "adam", 4), adapted=adapted)
    assert_is_gradient(Method().gradient(task, w0).gradient, lambda w: task.outer.loss(adapt(task, w)[0]), w0, 1e-7)


def test_the_bodys_gradient_through_adam_is_exact_behind_a_zero_head(task, w0):
    task, body = replace(task, loop=InnerSettings(3, 0.05, "adam", 4)), 1 - HEAD_ONLY
    gradient = body * Method().gradient(task, body * w0).gradient
    assert_is_gradient(gradient, lambda w: task.outer.loss(adapt(task, body * w)[0]), w0, 1e-7)


def test_the_sgd_step_is_stable_for_any_penalty(task, w0):
    assert relative_error(adapt(replace(task, lam=1e6), w0)[0], w0) < 1e-5


def test_the_safeguard_tames_a_rate_that_oscillates_and_the_diagnostics_tell(task, w0):
    def figures(safeguard):
        hot = replace(task, lam=0.3, loop=InnerSettings(steps=60, lr=30.0, safeguard=safeguard))
        return diagnose_inner_loop(hot, w0, rules.Envelope().gradient(hot, w0))

    plain, guarded = figures(False), figures(True)
    assert plain["inner_rose"].sum() > 0
    assert plain["stationarity"].max() > 0.3
    assert guarded["inner_rose"].sum() == 0
    assert guarded["stationarity"].max() < 1e-3

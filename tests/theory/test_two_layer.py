"""Saunshi's formulas against small-step gradient descent on the full d × d model."""

from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose

from metasplit.errors import MetasplitError
from metasplit.theory import replearn_scale, reptile_scale, two_layer
from metasplit.theory.tuning import tune_lam

KAPPA = 0.3
R = 1.5
DIRECTION = np.array([2, -1, 2]) / 3


def layer_of(scale):
    return (scale - KAPPA) * np.outer(DIRECTION, DIRECTION) + KAPPA * np.eye(3)


def descend(layer, heads, targets, step=1e-3):
    """Descent on ½‖AᵀW − W*‖² over both layers, with one column of W for each task."""
    truth = np.outer(DIRECTION, targets)
    for _ in range(8000):
        residuals = layer.T @ heads - truth
        layer, heads = layer - step * heads @ residuals.T, heads - step * layer @ residuals
    assert np.abs(residuals).max() < 1e-5
    return layer, heads


@pytest.mark.parametrize(("a", "b", "target"), [(KAPPA, 0, R), (1.2, 0.5, -R)])
def test_flow_limit_agrees_with_descent(a, b, target):
    layer, head = descend(layer_of(a), b * DIRECTION[:, None], [target])
    scale, expected_head = two_layer.flow_limit(a, b, target)
    assert_allclose(layer, layer_of(scale), atol=2e-3)
    assert_allclose(head[:, 0], expected_head * DIRECTION, atol=2e-3)


def test_reptile_agrees_with_descent():
    targets, rate = R * np.array([1, -1, -1]), 0.4
    layer, head = KAPPA * np.eye(3), np.zeros((3, 1))
    for target in targets:
        adapted_layer, adapted_head = descend(layer, head, [target])
        layer, head = layer + rate * (adapted_layer - layer), head + rate * (adapted_head - head)
    (a,), (b,) = two_layer.run_reptile(targets[:, None], rate, KAPPA)
    assert_allclose(layer, layer_of(a), atol=2e-3)
    assert_allclose(head[:, 0], b * DIRECTION, atol=2e-3)


def test_replearn_agrees_with_descent():
    targets = R * np.array([1, -1, -1, 1, 1, 1])
    layer, heads = descend(KAPPA * np.eye(3), np.zeros((3, 6)), targets, step=5e-4)
    scale = replearn_scale(6, kappa=KAPPA, r=R)
    assert_allclose(layer, layer_of(scale), atol=2e-3)
    assert_allclose(heads, np.outer(DIRECTION, targets / scale), atol=2e-3)
    assert two_layer.integrate_replearn(targets, KAPPA) == pytest.approx(scale, rel=1e-6)


def test_fit_head_agrees_with_descent():
    rng = np.random.default_rng(0)
    x, y, layer, head = rng.standard_normal((4, 6)), rng.standard_normal(4), np.diag([2] + 5 * [KAPPA]), np.zeros(6)
    for _ in range(3000):
        head -= 0.02 * (layer @ x.T @ (x @ layer @ head - y) / 4 + 0.5 * head)
    assert_allclose(two_layer.fit_head(x[None], y[None], 2, KAPPA, 0.5)[0], layer @ head, atol=1e-10)


@pytest.mark.parametrize(("d", "n"), [(1, 4), (3, 6), (6, 3)])
def test_rank_one_risk_agrees_with_fitting_the_head(d, n):
    """The head is linear in y, so the risk is the miss without noise plus the response to each label's noise."""
    x, noise = np.random.default_rng(0).standard_normal((n, d)), 0.7
    y = np.vstack([R * x[:, 0], noise * np.eye(n)])
    misses = two_layer.fit_head(np.broadcast_to(x, (n + 1, n, d)), y, 2, KAPPA, 0.1)
    misses[0, 0] -= R
    spectrum, basis = np.linalg.eigh(x[:, 1:] @ x[:, 1:].T)
    inputs = two_layer.InputDraws((x[:, 0] @ basis)[None], spectrum[None])
    assert two_layer.head_risk(inputs, 2, KAPPA, 0.1, R, noise) == pytest.approx(np.sum(misses**2))


def test_reference_scales():
    assert two_layer.reptile_rate(1000) == pytest.approx(0.0217, abs=5e-5)
    scales = reptile_scale(1000, runs=50)
    assert scales.mean() == pytest.approx(2.457, abs=2e-3)
    assert scales.min() > two_layer.reptile_scale_bound(1000)
    assert replearn_scale(1000) == pytest.approx(5.624, abs=5e-4)


def test_reference_risks():
    inputs = two_layer.InputDraws.sample(10_000, 20, 100, np.random.default_rng(0))
    for scale, tuned, with_proof_lam in [(2.457, 0.056, 0.192), (5.624, 0.053, 0.129)]:
        risk = partial(two_layer.head_risk, inputs, scale, 0.1)
        assert risk(tune_lam(risk)) == pytest.approx(tuned, rel=0.02)
        assert risk(scale**1.5) == pytest.approx(with_proof_lam, rel=0.02)


@pytest.mark.parametrize("scale", [reptile_scale, replearn_scale])
def test_bad_input_is_refused(scale):
    with pytest.raises(MetasplitError, match="tasks=0"):
        scale(0)
    with pytest.raises(MetasplitError, match="kappa=0"):
        scale(10, kappa=0)

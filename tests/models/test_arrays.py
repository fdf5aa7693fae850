"""A user's module on arrays, for classes and for regression."""

import numpy as np
import pytest
import torch
from torch import nn

import metasplit
from metasplit import MetasplitError
from metasplit.benchmark.contenders import generic_weights
from tests.helpers import relative_error, workload_of
from tests.models.layers import Net

ENDINGS = {
    "plain": lambda y: y,
    "squeezed": lambda y: y.squeeze(-1),
    "in a mapping": lambda y: {"mean": y[:, 0], "count": torch.ones(len(y))},
    "halved": lambda y: y / 2,
}
SINE = {"data": "sine", "data.shape": [1], "method": "maml", "meta_batch": 2, "precision": "float64", "inner.steps": 2}
SHORT = {"steps": 2, "meta_batch": 2, "eval.episodes": 4, "eval.val_episodes": 2, "eval.inner_steps": 2}
MEANS = [10.0 * band for band in range(8)]
made = []


def regressor(ending="plain", rows=1):
    made.append(ending)
    body, head = nn.Sequential(nn.Linear(1, 5), nn.ReLU()), nn.Linear(5, rows)
    return Net(lambda net, x: ENDINGS[ending](net.fc(net.body(x))), body=body, fc=head)


def own(name, head="fc", **args):
    return {"model": {"_target_": f"{__name__}.{name}", "head": head, "args": args}}


def backbone():
    return regressor().body


def bands():
    return nn.Sequential(nn.Conv2d(8, 4, 3), nn.BatchNorm2d(4), nn.Tanh())


def scenes(split, rng, way, count):
    labels = np.arange(way).repeat(count)
    pixels = rng.normal(size=(way, 8, 1, 1))[labels] + rng.normal(size=(way * count, 8, 3, 4)) / 10
    return pixels + np.reshape(MEANS, (8, 1, 1)), labels


def two_lines(split, rng, way, count):
    x = rng.normal(size=(count, 1))
    return x, x * rng.normal(size=2)


@pytest.mark.parametrize(
    "model", [*(own("regressor", ending=ending) for ending in list(ENDINGS)[:3]), own("backbone", None)], ids=str
)
def test_a_regression_has_the_gradient_of_the_built_in_network(model):
    built_in, module = workload_of(SINE | {"model.args.widths": [5]}), workload_of(SINE | model)
    w0 = generic_weights(built_in)
    assert relative_error(module.step.gradient(w0, 0)[0], built_in.step.gradient(w0, 0)[0]) < 1e-10


def test_a_regression_keeps_its_own_head_where_that_fits_and_otherwise_draws_one():
    for model in (own("regressor", rows=3), own("backbone", None), own("regressor")):
        step = workload_of(SINE | model).step
        *_, matrix, bias = step.unpack(step.initial_state().w0).weights.values()
        assert matrix.shape == (1, 5) and matrix.all() and bias.all()
    torch.manual_seed(0)
    assert torch.equal(matrix, regressor().fc.weight.double())


def test_what_follows_the_head_of_a_regression_is_kept():
    models = [workload_of(SINE | own("regressor", ending=ending)).components.model for ending in ("plain", "halved")]
    weights, x = {name: one[None] for name, one in models[0].initial_weights(1, 0).items()}, torch.randn(1, 4, 1)
    plain, halved = (model.forward(weights, model.prepare(x)) for model in models)
    assert torch.equal(halved, plain / 2) and not models[1].has_features


def test_a_function_with_two_outputs_trains_and_is_found_and_scored_again():
    made.clear()
    run = metasplit.train(episodes=two_lines, **own("regressor"), **SHORT)
    assert len(made) == 4  # twice for the run, and twice for the probe of its behaviour
    assert torch.load(run.path / "best.pt", weights_only=True)["weights"]["fc.weight"].shape == (2, 5)
    assert metasplit.train(episodes=two_lines, **own("regressor"), **SHORT).path == run.path
    assert metasplit.evaluate(run, episodes=two_lines)["test"] == run.results["test"]
    with pytest.raises(MetasplitError, match="2 values for each example"):
        metasplit.train(episodes=two_lines, **own("regressor", ending="in a mapping"), **SHORT)


def test_eight_bands_reach_the_module_as_they_are_less_their_means(monkeypatch):
    seen, forward = [], nn.Conv2d.forward
    monkeypatch.setattr(nn.Conv2d, "forward", lambda layer, x: seen.append(x) or forward(layer, x))
    settings = own("bands", None) | SHORT | {"way": 3, "shot": 2, "compute.chunk": 1}
    run = metasplit.train(episodes=scenes, **settings | {"model.mean": MEANS})
    assert run.results["test"]["accuracy"] > 0.9 and seen[-1].shape[1:] == (8, 3, 4) and seen[-1].abs().max() < 6
    with pytest.raises(MetasplitError, match="3 values, and the examples have 8 channels"):
        metasplit.train(episodes=scenes, **settings | {"model.std": [1, 2, 3]})
    with pytest.raises(MetasplitError, match=r"fails on arrays of shape \(8, 3, 4\)"):
        metasplit.train(episodes=scenes, **settings | own("regressor"))

"""Methods from outside the package, with their own adaptation, settings and state."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import metasplit
from metasplit import MetaLearner, MetasplitError
from tests.helpers import relative_error, weights_of
from tests.own_meta_sgd import MetaSGD
from tests.test_docs import blocks


def rates_of(run):
    return torch.load(run.path / "last.pt", weights_only=True)["method_state"]["rates"]


def test_meta_sgd_gets_the_gradients_of_its_definition():
    module, x, y = nn.Linear(4, 3, bias=False).double(), torch.randn(1, 8, 4).double(), torch.randint(3, (1, 8))
    learner = MetaLearner(module, MetaSGD(rate=0.3))
    learner.backward(x[:, :5], y[:, :5], x[:, 5:], y[:, 5:])
    w0, rates = module.weight, torch.full_like(module.weight, 0.3, requires_grad=True)
    (slope,) = torch.autograd.grad(F.cross_entropy(x[0, :5] @ w0.T, y[0, :5]), w0, create_graph=True)
    expected = torch.autograd.grad(F.cross_entropy(x[0, 5:] @ (w0 - rates * slope).T, y[0, 5:]), [w0, rates])
    for parameter, gradient in zip(learner.parameters(), expected, strict=True):
        assert relative_error(parameter.grad.flatten(), gradient.flatten()) < 1e-12


def test_the_manuals_protonet_is_the_nearest_class_mean_with_its_gradient():
    names = {}
    exec(blocks("extending.md", "python")[0], names)
    module = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 3)).double()
    x, y = torch.randn(1, 9, 4).double(), torch.arange(9)[None] % 3
    figures = MetaLearner(module, names["ProtoNet"](scale=1.0)).backward(x[:, :6], y[:, :6], x[:, 6:], y[:, 6:])
    features = module[:2](x[0])
    loss = F.cross_entropy(-torch.cdist(features[6:], features[:6].view(2, 3, 6).mean(0)).square(), y[0, 6:])
    assert figures["loss"] == pytest.approx(loss.item())
    assert relative_error(module[0].weight.grad, torch.autograd.grad(loss, module[0].weight)[0]) < 1e-10


def test_state_is_learned_stored_and_continued_and_adapts_at_any_way(tiny):
    settings = tiny | {"method": MetaSGD, "method.args.steps": 2, "outer.schedule": "constant"}
    half = metasplit.train(**settings | {"steps": 2})
    longer, straight = metasplit.train(extend=half, steps=4), metasplit.train(**settings, out="straight")
    assert torch.equal(rates_of(longer), rates_of(straight)) and torch.equal(weights_of(longer), weights_of(straight))
    assert rates_of(straight).std() > 0
    # Its own adaptation, and so not the inner loop's rate, gives the score.
    assert metasplit.evaluate(straight, inner={"lr": 9.0})["test"] == straight.results["test"]
    assert metasplit.evaluate(straight, way=4)["way"] == 4


def test_its_settings_name_the_run_and_a_wrong_one_is_refused(tiny):
    settings = tiny | {"method": MetaSGD, "steps": 0}
    slow, fast = (metasplit.train(**settings | {"method.args.rate": rate}) for rate in (0.01, 0.2))
    assert slow.results["test"]["loss"] != fast.results["test"]["loss"]
    with pytest.raises(MetasplitError, match="rte"):
        metasplit.train(**settings | {"method.args.rte": 1})


@pytest.mark.parametrize("whole", [True, False])
def test_an_optimiser_that_leaves_the_state_out_is_warned_of_once(caplog, whole):
    module, x, y = nn.Linear(4, 3), torch.randn(2, 4, 4), torch.randint(3, (2, 4))
    learner = MetaLearner(module, MetaSGD)
    optimizer = torch.optim.SGD((learner if whole else module).parameters(), 0.1)
    for _ in range(3):
        learner.backward(x, y, x, y)
        optimizer.step()
    assert caplog.text.count("Give it learner.parameters()") == (not whole)

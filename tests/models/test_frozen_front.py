"""What comes before the first learned weight runs once a batch, and changes no gradient."""

import pytest
import torch
from torch import nn

from metasplit import MetaLearner
from metasplit.benchmark.contenders import generic_weights
from metasplit.models.bridge import bridge
from metasplit.models.bridge.calling import Caller
from metasplit.models.bridge.frozen_front import front_of
from metasplit.models.bridge.module_state import ModuleState
from tests.helpers import relative_error, workload_of
from tests.models.layers import Net, linear
from tests.models.plain_maml import flat, labels, learned, numbers, sets, snapshot

seen = []


class Counted(nn.Linear):
    def forward(self, x):
        seen.append(len(x))
        return super().forward(x)


def stored_for_later(net, x):
    hidden = net.front(x)
    return net.last(hidden) + net.front.stored


def storing(net, x):
    net.stored = net.layer(x)
    return net.stored.sin()


def in_place(net, x):
    hidden = net.front(x)
    net.relu(hidden)
    return net.last(hidden.mul_(2))


def residual(net, x):
    first = net.front(x)
    return net.last(net.other(first)) * first


def branching(net, x):
    return net.other(net.last(net.front(x))) if x[0, 0] > 5 else net.last(net.other(net.front(x)))


FORWARDS = {
    "residual": residual,
    "in place": in_place,
    "a frozen layer before and after": lambda net, x: net.other(net.last(net.other(net.front(x)))),
    "a learned layer behind a detach": lambda net, x: net.last(net.other(net.last(net.front(x)).detach())),
    "asks a weight for its type": lambda net, x: net.last(net.front(x.to(net.last.weight.dtype))),
    "another path than in the checks": branching,
}


def module_of(forward, front=None):
    frozen = {"front": front or Counted(4, 4), "other": linear()}
    parts = {name: layer.requires_grad_(False) for name, layer in frozen.items()}
    body = Net(forward, **parts, relu=nn.ReLU(inplace=True), last=linear())
    return nn.Sequential(body, nn.Tanh(), nn.Linear(4, 3)).double()


def compare(monkeypatch, module, method, x):
    """Returns how often the front ran in one call after the checks, with and without the shortcut."""
    y, before, results = labels(), snapshot(module), []
    learner = MetaLearner(module, method, inner={"steps": 3, "lr": 0.1}, cg={"steps": 2})
    for calls in (2, 1):
        for _ in range(calls):
            module.zero_grad()
            seen.clear()
            torch.manual_seed(0)
            learner.backward(*sets(x, y))
        results.append((flat(one.grad for one in learned(module)), len(seen)))
        monkeypatch.setattr(bridge, "front_fault", lambda _: "the plain way")
    (gradient, calls), (plain_gradient, plain_calls) = results
    assert relative_error(gradient, plain_gradient) < 1e-12 and snapshot(module) == before
    return calls, plain_calls


@pytest.mark.parametrize(
    ("name", "method"), [*((name, "maml") for name in FORWARDS), ("residual", "train-val"), ("residual", "train-train")]
)
def test_in_the_users_loop_the_front_runs_once_for_each_set_of_each_task(monkeypatch, name, method):
    x = numbers(4)
    x[1, 0, 0] = 6  # which the checks do not meet
    assert compare(monkeypatch, module_of(FORWARDS[name]), method, x)[0] == (2 if method == "train-train" else 4)


@pytest.mark.parametrize(
    ("forward", "front"),
    [
        (stored_for_later, lambda: Net(storing, layer=Counted(4, 4), stored=0)),
        (residual, lambda: nn.Sequential(Counted(4, 4), nn.Dropout())),
    ],
    ids=["side effect", "random"],
)
def test_a_front_that_cannot_be_skipped_runs_every_time(monkeypatch, forward, front):
    calls, plain_calls = compare(monkeypatch, module_of(forward, front()), "maml", numbers(4))
    assert calls == plain_calls


def test_inputs_keep_their_gradient_through_the_front(monkeypatch):
    calls, plain_calls = compare(monkeypatch, module_of(residual), "fomaml", x := numbers(4).requires_grad_())
    assert calls == plain_calls and x.grad.any()


def test_only_what_the_rest_needs_is_kept():
    module, x = nn.Sequential(linear(), nn.Tanh(), nn.Linear(4, 2), nn.Linear(2, 3)), torch.randn(5, 4)
    front = front_of(Caller(ModuleState(module)), nn.Module.__call__, {"3.weight": module[3].weight}, [x])
    assert list(front.calls) == ["0", "1", "2"] and torch.equal(*front.kept, module[:3](x))


def network():
    layers = nn.Conv2d(3, 2, 4, 4), nn.BatchNorm2d(2), nn.ReLU(inplace=True), nn.Flatten(), Counted(32, 4), nn.Tanh()
    return nn.Sequential(*layers, linear(), nn.Tanh(), nn.Linear(4, 2))


@pytest.mark.parametrize("compute", [{"compute.chunk": 2}, {"compute.workers": 2}], ids=str)
def test_in_a_run_each_image_passes_the_front_once(tiny, monkeypatch, compute):
    own = {"model._target_": f"{__name__}.network", "model.head": "8", "model.adapt": ["6"], "precision": "float64"}
    results = []
    for _ in range(2):
        workload = workload_of(tiny | own | compute | {"method": "train-val", "inner.batch": None, "cg.steps": 2})
        for _ in range(2):
            seen.clear()
            gradient = workload.step.gradient(generic_weights(workload), 0)[0]
        results.append((gradient, sum(seen)))
        monkeypatch.setattr(bridge, "front_fault", lambda _: "the plain way")
    (gradient, images), (plain_gradient, plain_images) = results
    assert relative_error(gradient, plain_gradient) < 1e-12 and images == 2 * 18 < plain_images


def test_a_batch_follows_new_frozen_weights(tiny):
    own = {"model._target_": f"{__name__}.network", "model.head": 8, "model.adapt": [6]}
    model, images = workload_of(tiny | own).components.model, torch.randint(256, (1, 4, 16, 16, 3))
    weights, batch = {name: one[None] for name, one in model.initial_weights(2, 0).items()}, model.prepare(images)
    before = model.features(weights, batch)
    model.load_fixed_state({"4.bias": torch.ones(4)})
    after = model.features(weights, batch)
    assert torch.equal(after, model.features(weights, model.prepare(images))) and not torch.equal(after, before)

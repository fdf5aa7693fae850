"""`inner.optimizer=adam-carried`."""

from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import metasplit
from metasplit.meta import Method, Outcome
from metasplit.meta.carried import MOMENT, STEPS
from metasplit.models.layout import Layout
from metasplit.models.plain_conv4 import plain_conv4
from metasplit.runs.checkpoint import Checkpoint
from metasplit.runs.progress import Validation
from metasplit.training.step import MetaStep
from tests.helpers import FREE, compute_of, relative_error, weights_of, workload_of

CARRIED = {"inner.optimizer": "adam-carried", "inner.lr": 0.01, "inner.batch": 4, "outer.learn_head": True}
LAM = 0.5


@pytest.fixture(scope="session")
def tiny(tiny):
    return tiny | FREE


@pytest.fixture
def last_is_best(monkeypatch):
    monkeypatch.setattr(Validation, "merit", property(lambda validation: validation.step))


def state_of(run, name="last.pt"):
    return torch.load(run.path / name, weights_only=True)["method_state"]


def pytorchs_adam(workload, w0, moment, steps, batches):
    """The weights and the second moment after `batches`, on a plain module."""
    network, weights = plain_conv4(3, 16, 3, 16).double(), w0.clone().requires_grad_()
    layout = Layout(workload.step.unpack(workload.step.initial_state().w0).weights)
    adam = torch.optim.Adam([weights], 0.01, betas=(0.0, 0.999))
    adam.state[weights] = {"step": torch.tensor(float(steps)), "exp_avg": 0 * w0, "exp_avg_sq": moment.clone()}

    def loss(images, labels):
        pixels = images.permute(0, 3, 1, 2).double() / 255
        return F.cross_entropy(torch.func.functional_call(network, layout.unflatten(weights), pixels), labels)

    for batch in batches:
        adam.zero_grad()
        (loss(*batch) + LAM / 2 * (weights - w0).square().sum()).backward()
        adam.step()
    return weights.detach(), adam.state[weights]["exp_avg_sq"], loss


@pytest.mark.parametrize("chunk", [1, 2])
def test_training_and_the_test_follow_pytorchs_adam_from_the_tasks_mean_moment(tiny, chunk):
    outer = {"outer.optimizer": "sgd", "outer.lr": 1 / LAM, "outer.clip": None, "outer.schedule": "constant"}
    exact = {"precision": "float64", "meta_batch": 3, "lam": LAM}
    workload = workload_of(tiny | CARRIED | outer | exact | compute_of(chunk))
    state = workload.step.initial_state()
    size = len(workload.step.unpack(state.w0).state[MOMENT])
    w0, moment = state.w0[:size], torch.zeros(size, dtype=torch.float64)
    for step in range(3):
        state, _ = workload.step(state, step)
        ends = [
            pytorchs_adam(workload, w0, moment, 2 * step, [(x[:4], y[:4]), (x[4:8], y[4:8])])[:2]
            for x, y in zip(*workload.step.tasks(range(3 * step, 3 * step + 3)), strict=True)
        ]
        w0, moment = (torch.stack(each).mean(0) for each in zip(*ends, strict=True))
    carried = workload.step.unpack(state.w0).state
    assert relative_error(state.w0[:size], w0) < 1e-7
    assert relative_error(carried[MOMENT], moment) < 1e-7 and carried[STEPS] == 6

    expected = []
    for x, y in zip(*workload.episodes.draw("test", 0, range(2), workload.test.shape), strict=True):
        expected.append(pytorchs_adam(workload, w0, moment, 6, [(x[:15], y[:15])] * 2)[2](x[15:], y[15:]).item())
    assert list(workload.test.score(state.w0, range(2))["loss"]) == pytest.approx(expected, 1e-6)


@pytest.mark.parametrize("outer", ["adam", "muon"])
@pytest.mark.parametrize("method", ["train-train", "train-val", "cross-val", "reptile"])
def test_the_first_step_is_plain_adams_and_the_outer_optimiser_leaves_the_moment_alone(tiny, method, outer):
    settings = tiny | CARRIED | {"method": method, "precision": "float64", "outer.optimizer": outer}
    settings |= {"outer.weight_decay": 0.5, "outer.clip": 1e-3}
    afresh, carried, unmoved = (
        workload_of(settings | change).step for change in ({"inner.optimizer": "adam"}, {}, {"outer.lr": 1e-30})
    )
    (expected, its_figures), (found, figures), (same, _) = (
        step(step.initial_state(), 0, diagnose=True) for step in (afresh, carried, unmoved)
    )
    size = len(expected.w0)
    assert relative_error(found.w0[:size], expected.w0) < 1e-9
    torch.testing.assert_close(figures, its_figures)
    assert torch.equal(found.w0[size:], same.w0[size:]) and found.w0[size:-1].sum() > 0
    assert carried.unpack(found.w0).state[STEPS] == pytest.approx(2)


def test_a_dropped_step_leaves_the_moment_as_it_was(tiny):
    step = workload_of(tiny | CARRIED).step
    state, _ = step(step.initial_state(), 0)
    diverging = workload_of(tiny | CARRIED | {"inner.lr": 1e38}).step
    after, _ = diverging(state, 1)
    assert torch.equal(after.w0, state.w0) and after.updates == 1


def test_a_resumed_run_ends_where_a_whole_one_does(tiny, monkeypatch):
    settings, call = tiny | CARRIED | {"checkpoint_every": 1}, MetaStep.__call__
    whole = metasplit.train(**settings, out="whole")
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(MetaStep, "__call__", lambda *given: call(*given) if given[2] < 2 else 1 / 0)
        metasplit.train(**settings)
    resumed = metasplit.train(**settings)
    assert resumed.results["resumed_from_step"] == 2 and torch.equal(weights_of(resumed), weights_of(whole))
    assert torch.equal(state_of(resumed)[MOMENT], state_of(whole)[MOMENT]) and state_of(resumed)[STEPS] == 8


def test_the_moment_goes_with_the_weights_to_an_export_another_way_and_init_from(tiny, cli, last_is_best):
    settings = tiny | CARRIED
    run = metasplit.train(**settings)
    cli("export", f"run={run.path}", "output=exported")
    assert MOMENT in Path("exported/README.md").read_text()
    scores = [
        metasplit.train(**settings | change, init_from=str(source)).results["test"]
        for source, change in [
            (run.path, {"steps": 0}),
            ("exported", {"steps": 0, "out": "other"}),
            (run.path, {"steps": 0, "inner.optimizer": "adam"}),
        ]
    ]
    assert scores[0] == scores[1] == run.results["test"] != scores[2]

    learned, step = Checkpoint.load(run.path / "best.pt").learned, workload_of(settings | {"way": 2}).step
    fewer = step.unpack(step.pack(learned)).state
    assert len(fewer[MOMENT]) == len(learned.state[MOMENT]) - 17 and fewer[STEPS] == 8
    assert torch.equal(fewer[MOMENT][-2:], learned.state[MOMENT][-3:-1])


@pytest.mark.parametrize(
    ("source", "now", "is_kept"),
    [
        ({}, {"method": "train-val"}, True),
        ({}, {"method": "reptile"}, True),
        ({"method.adapt": "head"}, {}, False),
        ({}, {"model.feature_length": 5}, False),
    ],
    ids=str,
)
def test_init_from_keeps_the_moment_unless_the_gradients_are_others(tiny, caplog, last_is_best, source, now, is_kept):
    first = metasplit.train(**tiny | CARRIED | source)
    state = state_of(metasplit.train(**tiny | CARRIED | now | {"steps": 0}, init_from=str(first.path)))
    assert torch.equal(state[MOMENT], is_kept * state_of(first, "best.pt")[MOMENT]) and state[STEPS] == 8 * is_kept
    assert ("moment starts afresh" in caplog.text) != is_kept


class Differentiated(Method):
    split = "holdout"


@pytest.mark.parametrize("optimizer", ["adam", "adam-carried"])
def test_the_default_gradient_trains_through_adam_from_a_zero_head(tiny, optimizer):
    method = {"name": "own", "rule": f"{__name__}.Differentiated"}
    run = metasplit.train(**tiny | {"inner.optimizer": optimizer, "inner.lr": 0.01}, method=method)
    assert run.results["skipped_steps"] == 0 and 0 < run.results["diagnostics"]["gradient_norm"] < 100


class ScaledStart(Method):
    """Runs the inner loop from a learned multiple of w0."""

    def initial_state(self, w0):
        return {"log_scale": w0.new_zeros(())}

    def gradient(self, task, w0):
        weights = self.adapt(task, w0)
        gradient = task.outer.gradient(weights)
        return Outcome(gradient, weights, state_gradients={"log_scale": (gradient * w0).sum(1)})

    def adapt(self, task, w0):
        return super().adapt(task, w0 * task.state["log_scale"].exp()[:, None])


def test_a_methods_own_state_is_learned_beside_it(tiny):
    method = {"name": "own", "rule": f"{__name__}.ScaledStart"}
    state = state_of(metasplit.train(**tiny | CARRIED, method=method))
    assert list(state) == ["log_scale", MOMENT, STEPS] and state["log_scale"] != 0 and state[STEPS] == 8


def test_a_loop_of_ones_own_refuses_it():
    with pytest.raises(metasplit.MetasplitError, match="carries nothing between tasks"):
        metasplit.MetaLearner(torch.nn.Linear(2, 2), inner={"optimizer": "adam-carried"})

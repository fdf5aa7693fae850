"""A large frozen part is written once while a run trains, and is in its checkpoints afterwards."""

import pytest
import torch
from torch import nn

import metasplit
from metasplit.runs.checkpoint import Checkpoint
from metasplit.training.step import MetaStep
from tests.helpers import weights_of


def mostly_frozen():
    return nn.Sequential(nn.Flatten(), nn.Linear(768, 32), nn.Linear(32, 4), nn.Linear(4, 2))


def test_it_is_written_once_and_a_run_resumes_from_it(tiny, monkeypatch):
    model = {"model._target_": f"{__name__}.mostly_frozen", "model.head": "3", "model.adapt": ["2"]}
    settings, usual = tiny | model | {"checkpoint_every": 1}, MetaStep.__call__
    whole = metasplit.train(**settings, out="whole")
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(MetaStep, "__call__", lambda self, state, step, _: usual(self, state, step, 1 / (3 - step) > 0))
        metasplit.train(**settings)
    (fixed,) = whole.path.parent.parent.glob("runs/*/fixed.pt")
    last = fixed.with_name("last.pt")
    assert last.stat().st_size < fixed.stat().st_size / 3
    assert "1.weight" in Checkpoint.load(last).fixed
    moved = fixed.rename("elsewhere.pt")
    with pytest.raises(metasplit.MetasplitError, match="which is missing"):
        metasplit.train(**settings)
    moved.rename(fixed)
    run = metasplit.train(**settings)
    assert run.results["resumed_from_step"] == 3 and torch.equal(weights_of(run), weights_of(whole))
    assert not fixed.exists()
    assert all("1.weight" in torch.load(run.path / name, weights_only=True)["fixed"] for name in ("best.pt", "last.pt"))


@pytest.mark.parametrize(
    ("changes", "steps"), [({}, 0), ({"method": "protonet", "outer.learn_head": True}, 4)], ids=str
)
def test_a_wholly_frozen_model_is_scored_with_any_method(tiny, changes, steps):
    model = {"model._target_": f"{__name__}.mostly_frozen", "model.head": "3", "model.adapt": []}
    results = metasplit.train(**tiny | model | changes).results
    assert (results["steps"], results["best_step"]) == (steps, 0)

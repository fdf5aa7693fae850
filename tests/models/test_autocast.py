"""`precision=bfloat16` for a module."""

import pytest
import torch
from torch import nn

import metasplit
from metasplit import MetasplitError
from metasplit.benchmark.contenders import generic_weights
from metasplit.training.optimizer import OuterState
from tests.helpers import FREE, relative_error, workload_of
from tests.models.modules import Apply

OWN = {"model._target_": f"{__name__}.network", "model.head": "6", "precision": "bfloat16"}
types = set()


def noted(x):
    types.add(x.dtype)
    return x


def only_in_its_own_type(x):
    return torch.lerp(x, torch.zeros(x.shape), 0.5)


def network(middle="noted"):
    front = nn.Conv2d(3, 4, 4, 4), Apply(globals()[middle]), nn.BatchNorm2d(4), nn.Flatten()
    return nn.Sequential(*front, nn.Linear(64, 8), nn.Tanh(), nn.Linear(8, 2))


@pytest.mark.parametrize(
    "more",
    [{"method": "train-val", "compute.chunk": 2}, {"method": "maml", "model.adapt": ["4"], "compute.workers": 2}],
    ids=str,
)
def test_the_gradient_is_near_that_of_float32_and_the_weights_stay_in_float32(tiny, more):
    plain, reduced = (workload_of(tiny | FREE | OWN | more | change) for change in ({"precision": "float32"}, {}))
    w0 = generic_weights(plain)
    expected = plain.step.gradient(w0, 0)[0]
    types.clear()
    found = reduced.step.gradient(w0, 0)[0]
    assert torch.bfloat16 in types and found.dtype == torch.float32 and 1e-5 < relative_error(found, expected) < 0.05


@pytest.mark.parametrize(("model", "narrowed"), [(OWN, True), ({}, False)], ids=["own", "conv4"])
def test_pretrainings_muon_takes_bfloat16_under_autocast_alone(tiny, model, narrowed):
    """At full rank it is near float32. Directions that a gradient lacks would be filled with rounding."""
    moved = []
    for precision in ("float32", "bfloat16"):
        workload = workload_of(tiny | FREE | model | {"precision": precision, "pretrain.optimizer": "muon"})
        step = workload.pretraining_step()
        gradient = torch.randn(step.layout.size, generator=torch.Generator().manual_seed(0))
        moved.append(step._optimizer(OuterState.start(torch.zeros_like(gradient)), gradient, 1.0)[0].w0)
    error = relative_error(*moved)
    assert 1e-4 < error < 0.05 if narrowed else error == 0


def test_a_run_is_scored_again_in_its_own_precision(tiny):
    run = metasplit.train(**tiny | OWN | {"steps": 1, "eval.episodes": 2, "eval.val_episodes": 1})
    assert run.results["precision"] == "bfloat16" and metasplit.evaluate(run)["test"] == run.results["test"]


def test_what_cannot_run_under_autocast_is_named(tiny):
    with pytest.raises(MetasplitError, match=r"'1' \(Apply\) fails under autocast.*precision=float32"):
        workload_of(tiny | OWN | {"model.args.middle": "only_in_its_own_type"})
    with pytest.raises(MetasplitError, match="model=mlp does not run in bfloat16"):
        workload_of(tiny | {"model": "mlp", "precision": "bfloat16"})

import importlib
import sys

import pytest
import torch

import metasplit
from metasplit import MetasplitError
from metasplit.benchmark.contenders import generic_weights
from metasplit.config.components import build_components
from metasplit.config.composition import compose, options
from tests.helpers import relative_error, weights_of, workload_of
from tests.models.modules import BRIEF

OWN = {"model._target_": "tests.own_code.Net", "model.head": "fc"}


@pytest.mark.parametrize("method", sorted(set(options("method")) - {"baseline"}))
def test_every_method_gives_every_layer_of_an_own_module_a_gradient(tiny, method):
    step = workload_of(
        tiny | OWN | {"method": method, "meta_batch": 1, "cv.folds": 2, "cg.steps": 1, "inner.batch": None}
    ).step
    gradient = step.unpack(step.gradient(step.initial_state().w0, 0)[0]).weights
    assert all(
        value.isfinite().all() and value.any()
        for name, value in gradient.items()
        if name.endswith(".weight") and name != "fc.weight"
    )


def test_an_own_module_is_pretrained(tiny):
    settings = tiny | OWN | BRIEF | {"method": "baseline", "pretrain.epochs": 1}
    assert not torch.equal(weights_of(metasplit.train(**settings)), workload_of(settings).step.initial_state().w0)


@pytest.mark.parametrize(("chunk", "batch_norm"), [(1, "transductive"), (2, "inductive")])
def test_the_plain_conv4_as_an_own_module_equals_the_built_in_one(tiny, chunk, batch_norm):
    settings = tiny | {"method": "train-val", "precision": "float64", "eval.batch_norm": batch_norm}
    own = {"model._target_": "metasplit.models.plain_conv4.plain_conv4", "model.head": "head", "compute.chunk": chunk}
    built_in, wrapped = workload_of(settings), workload_of(settings | own | {"model.args": {"filters": 16, "size": 16}})
    w0 = generic_weights(built_in)
    assert relative_error(wrapped.step.gradient(w0, 0)[0], built_in.step.gradient(w0, 0)[0]) < 1e-9
    assert wrapped.test.score(w0, range(3))["loss"] == pytest.approx(built_in.test.score(w0, range(3))["loss"])


def test_frozen_weights_stay_and_are_stored_and_shared_ones_learn(tiny):
    settings = (
        tiny
        | OWN
        | BRIEF
        | {"steps": 2, "method": "train-val", "model.adapt": [], "model.shared": ["neck"], "model.batch_norm": "frozen"}
    )
    run, fresh = metasplit.train(**settings), workload_of(settings).components.model
    saved = torch.load(run.path / "best.pt", weights_only=True)
    assert {name.split(".")[0] for name in saved["weights"]} == {"neck", "fc"}
    assert {"body.0.weight", "neck.2.running_mean"} <= set(saved["fixed"])
    torch.testing.assert_close(saved["fixed"], fresh.fixed_state(), rtol=0, atol=0)
    assert not torch.equal(saved["weights"]["neck.1.weight"], fresh.initial_weights(3, 0)["neck.1.weight"])
    assert metasplit.evaluate(run)["test"] == run.results["test"]


def test_resnet18_trains_its_last_block_and_head_only(tiny):
    trained = build_components(compose(tiny | {"model": "resnet18"}), trained=True).model.initial_weights(3, 0)
    assert {name.rpartition(".")[0][:8] for name in trained} == {"layer4.1", "fc"} and trained["fc.weight"].shape == (
        3,
        512,
    )


def test_editing_the_modules_source_starts_another_run_once_it_is_loaded(tiny, tmp_path, caplog):
    source = "from torch import nn\ndef net():\n    return nn.Sequential(nn.Flatten(), nn.Linear(768, 2))\n"
    (tmp_path / "edited_net.py").write_text(source)
    settings = tiny | BRIEF | {"model._target_": "edited_net.net", "model.head": "1", "steps": 0}
    first = metasplit.train(**settings)
    (tmp_path / "edited_net.py").write_text(source.replace("nn.Flatten()", "nn.Flatten(1)"))
    assert metasplit.train(**settings).path == first.path and "edited after it was imported" in caplog.text
    importlib.reload(sys.modules["edited_net"])
    assert metasplit.train(**settings).path != first.path
    metasplit.evaluate(first)
    assert "has changed since" in caplog.text


def test_attention_is_differentiated_twice(tiny):
    own = {"model._target_": "tests.own_code.Attention", "method": "train-val", "compute.chunk": 2, "meta_batch": 2}
    assert metasplit.train(**tiny | OWN | BRIEF | own).results["diagnostics"]["distance_from_first_order"] > 0


def test_inductive_queries_stay_independent_under_functional_batch_norm(tiny):
    workload = workload_of(tiny | OWN | {"model._target_": "tests.own_code.FunctionalNorm", "precision": "float64"})
    examples, weights = (
        workload.components.meta_model(3).objective(*workload.step.tasks([0])),
        generic_weights(workload)[None],
    )
    together, alone = (examples.window(9, count).outputs(weights, examples.window(0, 9)) for count in (5, 1))
    torch.testing.assert_close(together[:, :1], alone)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model._target_": "nowhere.Net"}, "model._target_=nowhere.Net cannot be imported"),
        ({"model.head": "head"}, "model.head=head.*neck.1, fc"),
        ({"model.head": "neck.1"}, "model.head|fails on pictures"),
        ({"model.adapt": ["layer4"]}, "model.adapt has 'layer4'"),
        ({"model.args": {"depth": 2}}, "model.args"),
        ({"model._target_": "tests.own_code.FunctionalNorm", "model.args.softmax": True}, "drop any softmax"),
        ({"data.size": 20}, "data.size"),
        ({"model.shared": ["neck"], "method": "reptile"}, "no gradient to weights that do not adapt"),
    ],
)
def test_mistakes_name_their_key(tiny, change, message):
    with pytest.raises(MetasplitError, match=message):
        metasplit.train(**tiny | OWN | change)

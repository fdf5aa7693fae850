"""Modules as people write them either compute what the plain one does, or are refused by name."""

import functools

import pytest
import torch

import metasplit
from metasplit import MetasplitError
from metasplit.benchmark.contenders import generic_weights
from metasplit.config.components import build_components
from metasplit.config.composition import compose
from metasplit.training import trainer
from tests.helpers import relative_error, workload_of
from tests.models.modules import BRIEF, OUTPUTS, Net

pytestmark = pytest.mark.filterwarnings("ignore:.*weight_norm. is deprecated")
SAME = [{"outputs": name} for name in list(OUTPUTS)[1:-2]]
SAME += [{"norm": name} for name in ("inherits", "functional", "always training", "hooked", "own function")]
SAME += [{"quirk": "checkpoint"}]
PLAIN = {}  # the results of the plain module, by the other settings


def settings_of(tiny, arguments, **more):
    own = {"model._target_": "tests.models.modules.Net", "model.head": "fc", "model.args": arguments}
    return (
        tiny
        | own
        | BRIEF
        | {"meta_batch": 2, "precision": "float64", "eval.batch_norm": "inductive", "outer.learn_head": True}
        | more
    )


def gradient_and_loss(settings):
    workload = workload_of(settings)
    w0 = generic_weights(workload)
    return workload.step.gradient(w0, 0)[0], workload.test.score(w0, range(2))["loss"]


def assert_same(tiny, arguments, **more):
    if repr(more) not in PLAIN:
        PLAIN[repr(more)] = gradient_and_loss(settings_of(tiny, {}, **more))
    found, expected = gradient_and_loss(settings_of(tiny, arguments, **more)), PLAIN[repr(more)]
    assert relative_error(found[0], expected[0]) < 1e-9
    assert found[1] == pytest.approx(expected[1], rel=1e-9)


@pytest.mark.parametrize(
    ("arguments", "method", "chunk"),
    [*((one, "maml", 2) for one in SAME), *((one, "anil", 1) for one in SAME[::3])],
    ids=str,
)
def test_each_way_to_write_it_has_the_plain_gradient_and_loss(tiny, arguments, method, chunk):
    assert_same(tiny, arguments, method=method, **{"compute.chunk": chunk})


@pytest.mark.parametrize("arguments", SAME, ids=str)
def test_an_adapted_module_gives_the_plain_logits_for_one_image(tiny, arguments):
    images, results = torch.rand(7, 3, 16, 16, dtype=torch.float64), []
    for each in (arguments, {}):
        model = build_components(compose(settings_of(tiny, each)), trained=True).model
        weights = model.initial_weights(3, 0) | {"fc.weight": torch.eye(3, 6, dtype=torch.float64)}
        results.append(model.as_module(weights, images[:6])(images[6:]))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("norm", ["once", "outside the graph"])
def test_a_layer_without_a_true_second_derivative_serves_only_first_order_methods(tiny, norm):
    for method in ("train-train", "fomaml", "anil"):
        assert_same(tiny, {"norm": norm}, method=method)
    for method in ("train-val", "maml"):
        with pytest.raises(MetasplitError, match=r"'norm.1' \(Apply\) cannot be differentiated twice"):
            gradient_and_loss(settings_of(tiny, {"norm": norm}, method=method))


def test_a_frozen_layer_needs_no_second_derivative(tiny):
    assert_same(tiny, {"norm": "once"}, method="maml", **{"model.adapt": []})


@pytest.mark.parametrize(
    ("arguments", "weight"), [({"quirk": "weight norm"}, "conv.weight_g"), ({"head": "scaled"}, "fc.scale")]
)
def test_computed_weights_and_a_heads_scale_are_learned(tiny, arguments, weight):
    settings = settings_of(tiny, arguments, method="maml", steps=2)
    start = workload_of(settings).components.model.initial_weights(3, 0)[weight]
    end = torch.load(metasplit.train(**settings).path / "last.pt", weights_only=True)["weights"][weight]
    assert start.all() and 0 < relative_error(end, start) < 0.1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"outputs": "ambiguous"}, r"outputs \[0\] and \[1\] could each be the logits"),
        ({"outputs": "features only"}, "does not return the logits"),
        ({"norm": "by hand"}, "ByHand never calls F.batch_norm.*model.batch_norm=frozen"),
        ({"norm": "numpy"}, r"'norm.1' \(Apply\) cannot be differentiated"),
        ({"quirk": "lock"}, r"'conv' \(Conv2d\) cannot be copied, because of its 'guard'"),
        ({"quirk": "lambda"}, "'conv.weight' through a lambda"),
        *[({"head": name}, "'fc' normalises") for name in ("cosine", "divided", "weight norm", "parametrised")],
    ],
    ids=str,
)
def test_what_cannot_train_is_named(tiny, arguments, message):
    with pytest.raises(MetasplitError, match=message):
        metasplit.train(**settings_of(tiny, arguments))


@pytest.mark.parametrize("arguments", [{"head": "cosine"}, {"quirk": "lambda"}], ids=str)
def test_what_the_first_release_trained_is_still_scored(tiny, arguments, monkeypatch):
    with monkeypatch.context() as first_release:
        first_release.setattr(trainer, "build_components", functools.partial(trainer.build_components, trained=True))
        run = metasplit.train(**settings_of(tiny, arguments, method="train-train", steps=0))
    assert metasplit.evaluate(run, output="again.json")["test"]["loss"] == pytest.approx(run.results["test"]["loss"])


def parallel_net():
    return torch.nn.DataParallel(Net())


def test_data_parallel_is_refused_with_its_remedy(tiny):
    own = {"model._target_": f"{__name__}.parallel_net", "model.head": "module.fc"}
    with pytest.raises(MetasplitError, match=r"nn\.DataParallel.*Give its \.module"):
        metasplit.train(**tiny | own)

"""The default settings, and those that follow from others."""

import logging
from dataclasses import asdict, replace
from types import SimpleNamespace

import pytest
import torch

import metasplit
from metasplit.config.automatic import MOST_STEPS, within_most_epochs
from metasplit.config.checks import inner_rate_warnings
from metasplit.config.components import algorithm_of
from metasplit.config.composition import compose
from metasplit.schema import flatten
from metasplit.training import forecast
from tests.composing import settings_of

REAL = "mini-imagenet", "tiered-imagenet", "cifar-fs", "omniglot", "folder"
PENALISED = "train-train", "train-val", "train-train-implicit", "cross-val"


def differing(first, second):
    first, second = flatten(asdict(first)), flatten(asdict(second))
    return {key for key in first if first[key] != second[key]}


@pytest.mark.parametrize("data", [*REAL, "glyphs"])
def test_the_penalised_methods_differ_in_the_method_alone(data):
    first, *others = (compose({"data": data, "method": method}) for method in PENALISED)
    assert all(key.startswith("method.") for other in others for key in differing(first, other))
    assert first == compose({"data": data, "recipe": "short" if data == "glyphs" else "paper"})
    assert first == settings_of(f"data={data}")


@pytest.mark.parametrize("data", REAL)
def test_short_is_paper_on_a_small_budget(data):
    paper, short = (compose({"data": data, "recipe": recipe, "train_way": 5}) for recipe in ("paper", "short"))
    assert differing(paper, short) <= {"steps", "eval.every", "eval.val_episodes"}
    assert short.steps * short.meta_batch <= forecast.SHORT_TASKS


def test_a_small_penalty_gets_more_steps_and_a_typed_number_stays():
    small, usual, large, tiny = (compose({"data": "cifar-fs", "lam": lam}) for lam in (50, 500, 5000, 1e-9))
    assert (usual.inner.lr, usual.inner.steps, usual.cg.steps, usual.eval.inner_steps) == (0.0016, 3, 2, 10)
    assert tiny.inner.steps == MOST_STEPS > small.inner.steps > usual.inner.steps >= large.inner.steps
    assert small.cg.steps > usual.cg.steps >= large.cg.steps
    typed = settings_of("data=cifar-fs", "lam=50", "inner.steps=2")
    assert (typed.inner.steps, typed.cg.steps) == (2, small.cg.steps)


@pytest.mark.parametrize("method", ["maml", "fomaml", "anil", "reptile"])
@pytest.mark.parametrize("data", REAL)
def test_the_methods_that_descend_without_a_penalty_have_the_same_features_and_rate(data, method):
    own, penalised = (compose({"data": data, "method": one}) for one in (method, "train-val"))
    assert (own.model, own.inner.lr, own.lam) == (penalised.model, penalised.inner.lr, 0)
    assert (own.eval.inner_way, penalised.eval.inner_way) == (own.train_shape[0], None)


@pytest.mark.parametrize("length", [None, 1, 10])
@pytest.mark.parametrize("data", REAL)
def test_short_or_free_features_get_the_data_sets_own_rate_in_training_and_in_tests(data, length):
    named = {"data": data, "method": "fomaml"}
    algorithm = algorithm_of(compose(named | {"model.feature_length": length}))
    assert algorithm.loop.lr == algorithm.test_loop_at(5).lr == compose(named | {"tuned": None}).inner.lr


def test_without_a_penalty_the_automatic_rate_has_a_limit():
    named = {"data": "cifar-fs", "tuned": None, "model.feature_length": 1, "inner.lr": "auto"}
    assert [compose(named | {"method": method}).inner.lr for method in ("maml", "train-val")] == [0.1, 144]


def test_a_task_of_fewer_classes_adapts_at_a_lower_rate(tiny):
    named = tiny | {"method": "fomaml", "steps": 0, "train_way": 4, "way": 2}
    scaled = metasplit.train(**named).results
    rate, fixed = scaled["identity"]["inner.lr"], named | {"eval.inner_way": None}
    by_hand, too_high = (metasplit.train(**fixed | {"inner.lr": one}).results for one in (rate / 2, rate))
    assert scaled["test"] == by_hand["test"] != too_high["test"]


@pytest.mark.parametrize(
    ("change", "warns"),
    [
        ({}, False),
        ({"inner.lr": 0.01}, True),
        ({"inner.lr": 0.01, "model.feature_length": None}, False),
        ({"inner.lr": 0.01, "inner.optimizer": "adam"}, False),
    ],
)
def test_a_rate_for_free_features_is_named_on_long_ones(tiny, caplog, change, warns):
    results = metasplit.train(**tiny | {"method": "reptile", "steps": 0} | change).results
    assert ("inner.lr=0.01 overshoots" in caplog.text, "overshoots" in caplog.text) == (warns, warns)
    assert ("overshoots" in str(results["warnings"])) == warns


@pytest.mark.parametrize(
    ("change", "warns"),
    [({}, False), ({"eval.inner_way": None}, True), ({"method": "train-val"}, False)],
)
def test_a_rate_that_overshoots_in_tests_alone_is_named(change, warns):
    settings = compose({"data": "cifar-fs", "method": "maml"} | change)
    assert bool(inner_rate_warnings(settings, algorithm_of(settings), 5)) == warns


def test_a_rate_that_overshoots_in_validation_alone_is_named(tiny):
    named = tiny | {"method": "fomaml", "steps": 0, "way": 4, "train_way": 4, "eval.inner_way": None}
    named["inner.lr"] = 2 * compose(named).inner.lr
    assert "overshoots" not in str(metasplit.train(**named).results["warnings"])
    assert "where 2-way tasks suit" in str(metasplit.train(**named | {"eval.val_way": 2}).results["warnings"])


def test_a_rate_that_overshoots_is_named_when_a_run_is_used_again(tiny, caplog):
    run, rate = metasplit.train(**tiny | {"method": "fomaml", "steps": 0}), {"inner.lr": 0.01}
    assert "overshoots" in str(metasplit.evaluate(run.path, **rate)["warnings"])
    caplog.clear()
    run.adapt(torch.rand(2, 3, 16, 16), torch.arange(2), **rate)
    assert "inner.lr=0.01 overshoots" in caplog.text


@pytest.mark.parametrize(("images", "steps", "every"), [(60, 100, 25), (2400, 1000, 250), (10**6, 4000, 1000)])
def test_a_folder_gets_steps_by_its_size(images, steps, every):
    settings = compose({"data": "folder"})
    wanted = replace(settings, most_epochs=None, steps=steps, eval=replace(settings.eval, every=every))
    assert within_most_epochs(settings, SimpleNamespace(training_images=lambda: images)) == wanted


def test_a_folders_budget_gives_way_to_typed_steps(tiny):
    small = tiny | {"model.filters": 2, "shot": 1, "meta_batch": 8, "compute.chunk": 8}
    assert compose(small | {"steps": 5000}).most_epochs is None
    assert metasplit.train(**small | {"steps": "up-to-3"}).results["steps"] == 3
    del small["steps"]
    assert metasplit.train(**small).results["steps"] == 100


@pytest.mark.parametrize(("seconds", "said"), [(0.001, None), (2.0, "about 2.8 hours")])
def test_a_long_run_says_so_before_it_validates(tiny, monkeypatch, caplog, seconds, said):
    class Validating(Exception):
        pass

    def stop(*_):
        raise Validating

    monkeypatch.setattr(forecast, "_seconds", lambda work: work() and seconds)
    monkeypatch.setattr("metasplit.scoring.evaluation.Scorer.__call__", stop)
    with caplog.at_level(logging.INFO, "metasplit"), pytest.raises(Validating):
        metasplit.train(**tiny | {"steps": 5000, "compute.workers": 1})  # with 6 validations of 4 episodes, and 8 tests
    assert (said in caplog.text and "recipe=short" in caplog.text) if said else "will take" not in caplog.text


def test_a_long_pretraining_says_so_and_learns_the_same(tiny, monkeypatch, caplog, tmp_path):
    pretrain = {"steps": 0, "pretrain.epochs": 1, "pretrain.batch": 12, "pretrain.optimizer": "muon"}  # 4 steps
    unannounced = metasplit.train(**tiny | pretrain)
    monkeypatch.setattr(forecast, "FEWEST_STEPS", 4)
    monkeypatch.setattr(forecast, "_seconds", lambda work: work() and 300)
    with caplog.at_level(logging.INFO, "metasplit"):
        announced = metasplit.train(**tiny | pretrain | {"out": tmp_path / "announced"})
    assert "pre-training will take about 20 minutes" in caplog.text
    assert announced.results["test"] == unannounced.results["test"]

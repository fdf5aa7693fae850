"""Python's keywords and the command line come to the same settings."""

import shlex

import hydra
import pytest
from hydra.core.config_store import ConfigStore

import metasplit
from metasplit.commands.hydra_arguments import quote_paths, with_implied_choices
from metasplit.config.composition import compose
from metasplit.runs.card import command_of
from tests.composing import settings_of
from tests.helpers import arguments, results_in

QUICK = {"data": "linear", "steps": 1, "meta_batch": 2, "eval.episodes": 2, "eval.val_episodes": 2, "inner.steps": 2}


@pytest.mark.parametrize(
    "given",
    [
        {"data": "cifar-fs", "encoder": "dinov2", "method": "train-val"},
        {"data": "folder", "encoder": "hf-hub:timm/resnet18.a1_in1k", "model": "mlp"},
        {"data": "folder", "encoder.name": "resnet18.a1_in1k", "encoder.size": 96},
        {"data": "cifar-fs", "encoder": None, "method.name": "mine", "method.rule": "metasplit.meta.Method"},
    ],
    ids=str,
)
def test_both_ways_agree(given):
    composed = compose(given)
    assert settings_of(*quote_paths(with_implied_choices(arguments(given)))) == composed
    assert (composed.inner.optimizer == "ridge") == bool(composed.encoder.name)
    assert composed.lam < 1


@pytest.mark.parametrize("file", [{"method": "train-val"}, {}], ids=str)
def test_an_own_rule_gets_a_methods_settings_only_if_it_names_it_and_its_card_says_so(file):
    given = {"data": "cifar-fs", "method.name": "mine", "method.rule": "metasplit.meta.Method"} | file
    composed = compose(given)
    assert (composed.lam, composed.method.split) == ((500, "holdout") if file else (0.1, "whole"))
    for words in (arguments(given), shlex.split(command_of(composed))[2:]):
        words = [word for word in words if not word.startswith("data.root")]
        assert settings_of(*quote_paths(with_implied_choices(words))) == composed


def test_an_experiment_gives_the_runs_that_its_keywords_leave_open():
    runs = metasplit.train(experiment="matched", **QUICK)
    assert [run.results["method"] for run in runs] == ["train-train", "train-train-implicit", "train-val"]
    assert metasplit.train(experiment="matched", method="train-val", **QUICK) == runs[2]


def test_train_works_inside_a_hydra_application_and_leaves_it_alone(tmp_path, monkeypatch):
    monkeypatch.setattr(ConfigStore.instance(), "repo", {"hydra": ConfigStore.instance().repo["hydra"]})
    ConfigStore.instance().store("schema", {"theirs": 1})
    with hydra.initialize_config_dir(str(tmp_path), version_base="1.3"):
        metasplit.train(**QUICK, method="cross-val", recipe="fast")
        assert hydra.compose("schema") == {"theirs": 1}
    assert len(results_in("runs")) == 1


class Means(metasplit.meta.Method):
    split = "holdout"

    def adapt(self, task, w0):
        return task.inner.with_head(w0, task.inner.features(w0)[:, : task.inner.classes])


def first_order(task, w0):
    weights, _ = metasplit.meta.adapt(task, w0)
    return metasplit.meta.Outcome(task.outer.gradient(weights), weights)


def test_settings_that_a_users_method_never_reads_name_nothing(tiny):
    settings = tiny | {"steps": 1, "eval.episodes": 2}
    run = metasplit.train(**settings, method=Means)
    assert "lam" not in run.path.name and run.results["lam"] is None
    assert not {"lam", "inner.lr", "cg.steps", "eval.inner_steps"} & run.results["identity"].keys()
    assert metasplit.train(**settings | {"lam": 3, "inner.lr": 0.5, "cg.steps": 7}, method=Means) == run
    identity = metasplit.train(**settings, method=first_order).results["identity"]
    assert {"lam", "inner.lr"} <= identity.keys() and "cg.steps" not in identity

"""The models for arrays, and the shortcut for a projection under the ridge head."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import metasplit
from metasplit.benchmark.contenders import generic_weights
from metasplit.benchmark.vectors import BatchedLoop
from metasplit.benchmark.workload import Workload
from metasplit.config.components import build_components
from metasplit.config.composition import compose
from metasplit.data.sampled_episodes import SampledEpisodes
from metasplit.models.meta_model import MetaModel
from tests.helpers import relative_error, workload_of


def clusters(split, rng, way, count):
    return (3 + rng.normal(size=(way, 1, 7)) + rng.normal(size=(way, count, 7))).reshape(-1, 7), np.arange(way).repeat(
        count
    )


def planes(split, rng, way, count):
    x = rng.normal(size=(count, 7))
    return x, x @ rng.normal(size=(7, 2))


def workload_on(function, **changes):
    episodes = SampledEpisodes(function)
    settings = compose(
        {"data": "arrays", "way": 3, "shot": 3, "train_queries": 3, "meta_batch": 3, "precision": "float64"} | changes
    )
    workload = Workload(build_components(replace(settings, data=episodes.data_settings())), episodes)
    learned = workload.step.unpack(workload.step.initial_state().w0)
    for name, value in learned.weights.items():
        value.zero_() if name.startswith("head") else value.add_(0.3 * torch.randn_like(value))
    w0 = workload.step.pack(learned)
    workload.step.note_start(w0)
    return workload, w0


@pytest.mark.parametrize("function", [clusters, planes])
@pytest.mark.parametrize("method", ["train-train", "train-val", "train-train-implicit", "cross-val"])
def test_the_projections_shortcut_is_autograds_gradient(function, method, monkeypatch):
    workload, w0 = workload_on(function, method=method, **{"model.feature_length": 2, "cv.folds": 3})
    assert workload.step._meta_model.fused_gradient(w0, *workload.step.tasks([0])) is not None
    found, _ = workload.step.gradient(w0, 0)
    monkeypatch.setattr(MetaModel, "fused_gradient", lambda *_: None)
    assert relative_error(found, workload.step.gradient(w0, 0)[0]) < 1e-10


def test_it_is_the_gradient_of_the_hand_written_loop():
    workload, w0 = workload_on(clusters, method="train-val")
    x = workload.step.tasks(range(3)).inputs
    loop = BatchedLoop(x, workload.settings, workload.components.algorithm.n1)
    loop.projection.data = workload.step.unpack(w0).weights["projection.weight"].clone()
    loop.loss(x).backward()
    found = workload.step.unpack(workload.step.gradient(w0, 0)[0]).weights["projection.weight"]
    assert relative_error(found, loop.projection.grad) < 1e-10


def test_a_head_that_is_not_zero_takes_no_shortcut(monkeypatch):
    workload, w0 = workload_on(clusters)
    taken, other = [], w0 + 1
    monkeypatch.setattr(MetaModel, "fused_gradient", lambda _, parameters, *batch: taken.append(parameters is w0))
    workload.step.gradient(w0, 0)
    workload.step.gradient(other, 0)
    workload.step.note_start(other)
    workload.step.gradient(other, 0)
    assert taken and all(taken)


@pytest.mark.parametrize(("function", "model"), [(planes, "mlp"), (clusters, "mlp"), (clusters, "projection")])
def test_mamls_gradient_is_that_of_finite_differences(function, model):
    workload, w0 = workload_on(function, method="maml", model=model, **{"inner.lr": 0.01, "outer.learn_head": True})
    direction = torch.randn_like(w0)
    above, below = (workload.step.gradient(w0 + shift * direction, 0, True)[1]["loss"] for shift in (1e-7, -1e-7))
    assert float(workload.step.gradient(w0, 0)[0] @ direction) == pytest.approx(float(above - below) / 2e-7, rel=1e-5)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model": "projection"}, "takes vectors, and this data has pictures"),
        ({"data": "sine", "model": "conv4"}, "takes pictures"),
        ({"data": "sine", "model.args.width": 3}, "Did you mean model.args.widths"),
        ({"data": "sine", "model.head": "fc"}, "does not take model.head"),
        ({"data": "sine", "method": "protonet"}, "needs classes"),
        ({"data": "sine", "method": "r2d2"}, "needs classes"),
    ],
)
def test_a_model_or_method_that_does_not_suit_the_data_is_refused(tiny, settings, message):
    with pytest.raises(metasplit.MetasplitError, match=message):
        metasplit.train(**({} if "data" in settings else tiny) | settings)


@pytest.mark.parametrize("method", ["train-val", "anil", "protonet", "r2d2"])
def test_scoring_on_features_that_are_computed_once_gives_the_plain_scores(tiny, method):
    ridge = {"inner.optimizer": "ridge"} if method == "train-val" else {}
    workload = workload_of(tiny | ridge | {"method": method, "model": "mlp", "precision": "float64", "way": 2})
    w0 = generic_weights(workload)
    plain, calls = workload.test.score(w0, range(8)), []
    features = workload.components.model.features
    workload.components.model.features = lambda *given: calls.append(given[1].shape[1]) or features(*given)
    assert workload.test(workload.step.unpack(w0)).episodes["loss"] == pytest.approx(plain["loss"], abs=1e-10)
    assert sum(calls) == workload.episodes.describe()["images"]["test"]

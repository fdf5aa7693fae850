"""One adaptation gives the inductive and the transductive score."""

import json

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import metasplit
from metasplit.config.composition import compose
from metasplit.data.episodes import Shape
from metasplit.data.open_episodes import open_episodes
from metasplit.models.meta_model import MetaModel
from tests.helpers import arguments, results_in, weights_of


@pytest.fixture
def settings(tiny):
    return tiny | {"shot": 2, "precision": "float64"}  # the smallest class has 8 images, so there are 6 queries


def test_both_scores_are_those_of_separate_scorings(settings, monkeypatch):
    run, adaptations, adapt = metasplit.train(**settings), [], MetaModel.adapt
    monkeypatch.setattr(MetaModel, "adapt", lambda *given: adaptations.append(1) or adapt(*given))
    again = metasplit.evaluate(run)
    assert len(adaptations) == settings["eval.episodes"]
    alone = metasplit.evaluate(run, eval={"batch_norm": "transductive"})
    assert run.results["batch_norm"] == "inductive"
    assert run.results["test_transductive"] == again["test_transductive"] == alone["test"] == alone["test_transductive"]
    assert run.results["test"] == again["test"] != alone["test"]


def test_the_inductive_score_is_that_of_the_adapted_module_on_every_query_that_the_data_has(settings):
    run = metasplit.train(**settings)
    stored = json.loads((run.path / "episodes.json").read_text())["test"]
    images, labels = open_episodes(compose(settings).data).draw("test", 0, [3], Shape(3, 8))
    images, labels = images[0].permute(0, 3, 1, 2).double() / 255, labels[0]
    outputs = run.adapt(images[:6], labels[:6])(images[6:]).detach()
    assert stored["loss"][3] == pytest.approx(float(torch.nn.functional.cross_entropy(outputs, labels[6:])), abs=1e-8)


def test_the_command_and_tensorboard_show_both(settings, cli):
    printed = cli("train", *arguments(settings))
    ((name, results),) = results_in("runs").items()
    board = EventAccumulator(f"runs/{name}").Reload()
    for key, protocol in (("test", "inductive"), ("test_transductive", "transductive")):
        (line,) = (line for line in printed.splitlines() if line.startswith("test:") and f"({protocol}," in line)
        assert f"{100 * results[key]['accuracy']:.2f}%" in line
        assert board.Scalars(f"{key}/accuracy")[0].value == pytest.approx(results[key]["accuracy"])
    assert [point.step for point in board.Scalars("val/accuracy")] == [0, 4]


def test_without_batch_statistics_there_is_one_score():
    results = metasplit.train(data="linear", steps=1, eval={"episodes": 2, "val_episodes": 2}).results
    assert results["test"] and results["test_transductive"] is None


def test_another_test_way_takes_the_weights_and_does_not_train_again(settings):
    shared = settings | {"train_way": 5, "eval.val_way": 3}
    first, wider = metasplit.train(**settings, train_way=5), metasplit.train(**shared | {"way": 4})
    assert (wider.results["way"], wider.results["resumed_from_step"]) == (4, 4)
    assert torch.equal(weights_of(wider), weights_of(metasplit.train(**shared | {"way": 4, "out": "afresh"})))
    assert wider.results["val"] == first.results["val"]
    assert metasplit.train(**settings | {"train_way": 5, "way": 4}).results["resumed_from_step"] == 0


def test_the_results_say_how_far_the_backbone_and_the_head_move(settings):
    whole = metasplit.train(**settings).results["diagnostics"]
    head = metasplit.train(**settings, method={"name": "train-train", "adapt": "head"}).results["diagnostics"]
    assert head["backbone_moved"] == 0 < whole["backbone_moved"] and min(head["head_moved"], whole["head_moved"]) > 0

"""`episodes=`, and the sine waves that are written against it."""

import numpy as np
import pytest
import torch

import metasplit
from metasplit import MetasplitError
from metasplit.data.episodes import Shape
from metasplit.data.sampled_episodes import SampledEpisodes
from metasplit.data.sine import sine_waves

QUICK = {"steps": 2, "meta_batch": 2, "eval.episodes": 4, "eval.val_episodes": 2}


def named(split, rng, way, count):
    """Sorted by class, as people write it. The first number of an example is its class."""
    inputs = np.stack([np.arange(way).repeat(count), rng.normal(size=way * count)], axis=1)
    return inputs, [f"class {int(number)}" for number in inputs[:, 0]]


def test_classes_come_in_rounds_under_fresh_labels():
    inputs, labels = SampledEpisodes(named).draw("train", 0, range(8), Shape(3, 4))
    classes = inputs[..., 0].view(8, 4, 3)
    assert (labels == torch.arange(3).repeat(4)).all() and (classes == classes[:, :1]).all()
    assert (classes.sort().values == torch.arange(3)).all() and len(classes[:, 0].unique(dim=0)) > 1


def test_sorted_regression_examples_are_shuffled_with_their_targets():
    episodes = SampledEpisodes(lambda split, rng, way, count: (np.arange(count), 2.0 * np.arange(count)))
    x, y = episodes.draw("test", 0, [0], Shape(1, 30))
    assert torch.equal(y, 2 * x.double()) and x[0, :10].max() > 10


def test_the_global_generators_are_seeded_for_each_task_and_put_back():
    episodes = SampledEpisodes(lambda split, rng, way, count: (torch.rand(count, 2), np.random.rand(count)))
    state = torch.get_rng_state()
    first, again, other = (episodes.draw(split, 0, [3], Shape(1, 5)).inputs for split in ("val", "val", "test"))
    assert torch.equal(first, again) and not torch.equal(first, other) and torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(("function", "score"), [(named, "accuracy"), (sine_waves, "loss")])
def test_a_run_on_own_episodes_is_found_again_rescored_and_reported(function, score):
    run = metasplit.train(episodes=function, method="train-val", **QUICK)
    assert (run.results["test"]["accuracy"] is None) == (score == "loss")
    assert metasplit.train(episodes=function, method="train-val", **QUICK) == run
    assert metasplit.evaluate(run, episodes=function)["test"] == pytest.approx(run.results["test"])
    assert metasplit.train(episodes=function, extend=run, steps=3).results["resumed_from_step"] == 2
    assert "train-val" in str(metasplit.report("runs"))
    with pytest.raises(MetasplitError, match="same `episodes`"):
        metasplit.evaluate(run)


def test_other_tasks_make_another_run():
    runs = [
        metasplit.train(episodes=lambda split, rng, way, count: (rng.random(count), rng.random(count) * scale), **QUICK)  # noqa: B023
        for scale in (1, 2)
    ]
    assert runs[0] != runs[1]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        ([1, 2], "Give a function"),
        (lambda rng: None, "TypeError"),
        (lambda split, rng, way, count: (np.ones((3, 2)), np.ones(3)), "way × count"),
        (lambda split, rng, way, count: (np.full(count, np.nan), np.ones(count)), "not finite"),
        (lambda split, rng, way, count: (np.ones(way * count), np.zeros(way * count, int)), "1 classes"),
        (lambda split, rng, way, count: (rng.random(way * count), np.arange(way).repeat(count) * 1.0), "as integers"),
        (lambda split, rng, way, count: (np.random.default_rng().random(count), np.ones(count)), "two different tasks"),
        (lambda split, rng, way, count: (np.ones((count, len(split))), np.ones(count)), "unlike its first task"),
    ],
)
def test_bad_episodes_are_refused(function, message):
    with pytest.raises(MetasplitError, match=message):
        metasplit.train(episodes=function, **QUICK)


def test_maml_learns_the_sine_waves():
    history = metasplit.train(data="sine", method="maml", steps=150, **{"eval.test": False}).results["val_history"]
    assert history[-1]["loss"] < 0.7 * history[0]["loss"]

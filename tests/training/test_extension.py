"""Long runs: going on from a run's end, and scoring its weights again without training."""

import shutil
from pathlib import Path

import pytest
import torch

import metasplit
from metasplit import MetasplitError
from metasplit.runs.progress import Validation
from metasplit.training.step import MetaStep
from tests.helpers import arguments, contents, make_pictures, results_in, weights_of, write_split_folders

CONSTANT = {"method": "train-val", "outer.schedule": "constant", "outer.lr": 0.1}


def assert_same_end(run, other):
    for key in ("val", "test", "val_history", "best_step", "diagnostics"):
        assert run.results[key] == other.results[key], key
    assert all(torch.equal(weights_of(run, file), weights_of(other, file)) for file in ("last.pt", "best.pt"))


@pytest.mark.parametrize("every", [1, 4, 500])
def test_ten_steps_extended_to_twenty_end_as_twenty_do(tiny, every):
    settings = tiny | CONSTANT | {"eval.every": every}
    first = metasplit.train(**settings | {"steps": 10})
    before = contents(first.path)
    longer = metasplit.train(extend=first, steps=20)
    straight = metasplit.train(**settings | {"steps": 20}, out="straight")
    assert (longer.results["resumed_from_step"], longer.path.name) == (10, straight.path.name)
    assert_same_end(longer, straight)
    assert contents(first.path) == before


def test_the_best_checkpoint_comes_back_when_the_closing_validation_had_beaten_it(tiny, monkeypatch):
    monkeypatch.setattr(Validation, "merit", property(lambda validation: {0: 0, 2: 1, 3: 2, 4: 0}[validation.step]))
    settings = tiny | CONSTANT | {"eval.every": 2}
    first = metasplit.train(**settings | {"steps": 3})
    longer = metasplit.train(extend=first, steps=4)
    assert (first.results["best_step"], longer.results["best_step"]) == (3, 2)
    assert_same_end(longer, metasplit.train(**settings, out="straight"))


def test_a_decayed_run_that_is_extended_is_not_taken_for_a_straight_one(tiny):
    first = metasplit.train(**tiny)
    longer, straight = metasplit.train(extend=first, steps=8), metasplit.train(**tiny | {"steps": 8})
    assert longer.results["identity"]["extended_from"] == "step 4 of 4"
    assert straight.results["resumed_from_step"] == 0
    assert not torch.equal(weights_of(longer), weights_of(straight))
    assert metasplit.train(extend=first, steps=8).path == longer.path


def test_the_command_takes_the_runs_settings_and_not_the_defaults(tiny, cli):
    cli("train", *arguments(tiny | CONSTANT), "out=my runs")
    (first,) = Path("my runs").iterdir()
    cli("train", f"extend={first}", "steps=6", "eval.episodes=5")
    _, longer = results_in("my runs").values()
    assert (longer["method"], longer["resumed_from_step"], longer["test"]["episodes"]) == ("train-val", 4, 5)
    for typed, message in [
        ("", "needs steps="),
        ("steps=4", "has made 4"),
        ("steps=9 lam=0.5", "has lam=500"),  # 0.5 is the schema's default
        ("steps=9 method=maml", "has method.name=train-val"),
        ("steps=9 recipe=short", "Drop recipe="),
        (f"steps=9 init_from={first.name}", "init_from"),
    ]:
        assert message in cli("train", f"extend={first}", *typed.split(), fails=True)


def test_extend_follows_moved_data_and_refuses_other_data(tiny):
    first = metasplit.train(**tiny)
    moved, other = shutil.copytree(tiny["data.root"], "moved"), write_split_folders(Path("other"), make_pictures(1))
    assert metasplit.train(extend=first, steps=5, data={"root": moved}).results["resumed_from_step"] == 4
    with pytest.raises(MetasplitError, match=r"data\.fingerprint has changed"):
        metasplit.train(extend=first, steps=5, data={"root": other})


@pytest.mark.parametrize("first", [{"eval.test": False}, {"eval.episodes": 3}])
def test_another_test_scores_the_existing_weights_into_a_new_folder(tiny, monkeypatch, first):
    fresh, earlier = metasplit.train(**tiny, out="fresh"), metasplit.train(**tiny | first)
    before = contents(earlier.path)
    monkeypatch.setattr(MetaStep, "__call__", lambda *_: pytest.fail("it trained"))
    run = metasplit.train(**tiny)
    assert run.path.name == fresh.path.name != earlier.path.name
    assert_same_end(run, fresh)
    assert contents(earlier.path) == before


def test_another_validation_trains_again(tiny):
    metasplit.train(**tiny)
    assert metasplit.train(**tiny | {"eval.val_episodes": 3}).results["resumed_from_step"] == 0


def test_the_diagnostics_are_those_of_the_best_checkpoint(tiny, monkeypatch):
    monkeypatch.setattr(Validation, "merit", property(lambda validation: validation.step == 5))
    settings = tiny | CONSTANT | {"eval.every": 1, "outer.lr": 0.3}
    run = metasplit.train(**settings | {"steps": 8})
    best = run.results["best_step"]
    assert run.results["diagnostics_step"] == best == 5
    assert run.results["diagnostics"] == metasplit.train(**settings | {"steps": best}).results["diagnostics"]

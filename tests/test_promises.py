"""What releases have promised. Add to these lists and folders; never change what is in them.

Both folders come from generated pictures. The first release wrote `stored/format1`: a store, a finished run, and the
same run stopped after its first checkpoint. Its `runs.json` has the float64 losses of more runs on that store. The
second wrote `stored/second`: a store, runs of two steps, their pre-trainings, an export, and in `longer.pt` the weights
after four steps.
"""

import importlib
import json
import logging
import shutil
import sys
from pathlib import Path

import pytest
import torch

import metasplit
from metasplit.config.settings import Settings
from metasplit.runs.progress import Validation
from metasplit.schema import keys
from tests.helpers import FREE, contents, save, write_split_folders

FIRST, SECOND = (Path(__file__).parent / "stored" / name for name in ("format1", "second"))
SETTINGS = FREE | json.loads((FIRST / "settings.json").read_text())
HERE = {"data.root": "store", "data.cache": "cache"}


@pytest.fixture
def stored():
    shutil.copytree(FIRST, ".", dirs_exist_ok=True)
    return metasplit.load_run(*Path("finished").iterdir())


@pytest.fixture
def second():
    shutil.copytree(SECOND, ".", dirs_exist_ok=True)


def test_public_names_and_keys_remain():
    promised = json.loads((FIRST / "interface.json").read_text())
    assert set(promised.pop("keys")) <= set(keys(Settings))
    for module, names in promised.items():
        assert all(hasattr(importlib.import_module(module), name) for name in names), module


def test_a_stored_run_is_scored_reported_and_predicts(stored, cli, pictures):
    assert metasplit.evaluate(stored, **HERE, device="cpu")["test"] == pytest.approx(stored.results["test"])
    assert f"{100 * stored.results['test']['accuracy']:.2f}" in cli("report", "runs=finished", "formats=[]")
    for name, images in pictures["test"].items():
        save(Path("support", name, "0.png"), images[0])
    assert len(metasplit.predict(stored, "support", "support")) == 4


def test_its_command_finds_or_resumes_a_stored_run_and_leaves_a_finished_one_alone(stored):
    before = contents(stored.path)
    assert metasplit.train(**SETTINGS, out="finished") == stored
    results = metasplit.train(**SETTINGS, out="stopped").results
    assert results["resumed_from_step"] == 2 and results["test"] == pytest.approx(stored.results["test"])
    assert metasplit.train(extend=stored, steps=6, **HERE).results["resumed_from_step"] == 4
    assert contents(stored.path) == before


@pytest.mark.parametrize("run", json.loads((FIRST / "runs.json").read_text()), ids=lambda run: run["folder"])
def test_released_settings_give_the_released_losses(stored, run, monkeypatch):
    monkeypatch.setattr(Validation, "merit", property(lambda validation: validation.step))  # step 0 was no candidate
    sys.modules.pop("released_code", None)  # an earlier test had its own copy
    one_pass = {"inner.batch": "one-pass"} if run["folder"].startswith("train-train_") else {}
    unchanged = {"tuned": True} if run["folder"].startswith("anil") else {}
    again = metasplit.train(**FREE | one_pass | unchanged | run["settings"])  # with the keys of CHANGELOG.md
    losses = [again.results[split]["loss"] for split in ("val", "test")]
    assert losses == pytest.approx([run["val_loss"], run["test_loss"]], abs=1e-9)


@pytest.mark.parametrize("name", sorted(path.name for path in (SECOND / "finished").iterdir()))
def test_a_released_run_gives_its_scores_and_extends_to_that_releases_longer_run(second, name):
    run = metasplit.load_run(Path("finished", name))
    assert metasplit.evaluate(run, **HERE)["test"] == pytest.approx(run.results["test"], abs=1e-9)
    if name != "baseline":  # which has no episodes
        last = torch.load(metasplit.train(extend=run, steps=4, **HERE).path / "last.pt", weights_only=True)
        expected = torch.load("longer.pt", weights_only=True)[name]
        torch.testing.assert_close(last["weights"] | last["method_state"], expected, rtol=0, atol=1e-6)


def test_a_released_export_gives_its_scores(second):
    export = metasplit.load_run("export")
    assert metasplit.evaluate(export, **HERE)["test"] == pytest.approx(export.results["test"], abs=1e-9)


def test_a_released_pretraining_is_found(second, caplog):
    settings = json.loads(Path("finished/baseline/run.json").read_text())["settings"]
    with caplog.at_level(logging.INFO, "metasplit"):
        again = metasplit.train(**settings | HERE | {"out": ".", "eval.test_queries": 1})
    assert "Taking the pre-trained weights" in caplog.text
    assert again.results["test"] == pytest.approx(metasplit.load_run("finished/baseline").results["test"], abs=1e-9)


def test_a_released_run_that_scored_copies_keeps_them(tiny, pictures):
    doubled = pictures | {"test": {name: images.repeat(2, 0) for name, images in pictures["test"].items()}}
    data = {"data": "cifar-fs", "data.root": write_split_folders(Path("root"), doubled), "data.legacy": True}
    run = metasplit.train(**tiny | FREE | data)
    for name in ("best.pt", "last.pt"):  # into the form of that release
        stored = torch.load(run.path / name, weights_only=True)
        del stored["settings"]["data"]["legacy"]
        torch.save(stored, run.path / name)
    earlier = {key: value for key, value in run.results.items() if key not in ("left_out_classes", "possible_leaks")}
    (run.path / "results.json").write_text(json.dumps(earlier))
    assert metasplit.evaluate(run)["test"] == run.results["test"]
    assert metasplit.train(extend=run, steps=5).results["possible_leaks"]

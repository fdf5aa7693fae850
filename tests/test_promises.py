"""What releases have promised. Add to these lists and folders; never change what is in them.

`stored/format1` was written by the first release, from generated pictures: a store, a finished run, and the same run
stopped after its first checkpoint. `runs.json` has the folders and float64 losses of more runs on that store.
"""

import importlib
import json
import shutil
import sys
from pathlib import Path

import pytest

import metasplit
from metasplit.config.settings import Settings
from metasplit.runs.progress import Validation
from metasplit.schema import keys
from tests.helpers import FREE, contents, save

STORED = Path(__file__).parent / "stored" / "format1"
SETTINGS = FREE | json.loads((STORED / "settings.json").read_text())


@pytest.fixture
def stored():
    shutil.copytree(STORED, ".", dirs_exist_ok=True)
    return metasplit.load_run(*Path("finished").iterdir())


def test_public_names_and_keys_remain():
    promised = json.loads((STORED / "interface.json").read_text())
    assert set(promised.pop("keys")) <= set(keys(Settings))
    for module, names in promised.items():
        assert all(hasattr(importlib.import_module(module), name) for name in names), module


def test_a_stored_run_is_found_scored_and_reported(stored, cli):
    assert metasplit.train(**SETTINGS, out="finished").path == stored.path
    again = metasplit.evaluate(stored, data={"root": "store", "cache": "cache"}, device="cpu")
    assert again["test"] == pytest.approx(stored.results["test"])
    assert f"{100 * stored.results['test']['accuracy']:.2f}" in cli("report", "runs=finished")


def test_a_stored_run_predicts(stored, pictures):
    for name, images in pictures["test"].items():
        save(Path("support", name, "0.png"), images[0])
    assert len(metasplit.predict(stored, "support", "support")) == 4


def test_a_stored_checkpoint_resumes_to_the_stored_result(stored):
    results = metasplit.train(**SETTINGS, out="stopped").results
    assert results["resumed_from_step"] == 2
    assert results["test"] == pytest.approx(stored.results["test"])


@pytest.mark.parametrize("run", json.loads((STORED / "runs.json").read_text()), ids=lambda run: run["folder"])
def test_released_settings_give_the_released_folder_and_losses(stored, run, monkeypatch):
    monkeypatch.setattr(Validation, "merit", property(lambda validation: validation.step))  # step 0 was no candidate
    sys.modules.pop("released_code", None)  # an earlier test had its own copy
    one_pass = {"inner.batch": "one-pass"} if run["folder"].startswith("train-train_") else {}
    unchanged = {"tuned": True} if run["folder"].startswith("anil") else {}
    again = metasplit.train(**FREE | one_pass | unchanged | run["settings"])  # with the keys of CHANGELOG.md
    is_own_code = "released_code" in str(run["settings"])  # those runs have no probe, so they are made again
    assert again.path.name.startswith(run["folder"][:-10]) and (again.path.name != run["folder"]) == is_own_code
    losses = [again.results[split]["loss"] for split in ("val", "test")]
    assert losses == pytest.approx([run["val_loss"], run["test_loss"]], abs=1e-9)


def test_a_stored_run_is_left_alone_when_it_is_found_rescored_or_extended(stored):
    before = contents(stored.path)
    metasplit.train(**SETTINGS, out="finished")
    other_test = metasplit.train(**SETTINGS | {"eval.episodes": 6}, out="finished")
    longer = metasplit.train(extend=stored, steps=6, **{"data.root": "store", "data.cache": "cache"})
    assert (other_test.results["resumed_from_step"], longer.results["resumed_from_step"]) == (4, 4)
    assert contents(stored.path) == before

"""What releases have promised. Add to these lists and folders; never change what is in them.

`stored/format1` was written by the first release, from generated pictures: a store, a finished run, and the same run
stopped after its first checkpoint.
"""

import importlib
import json
import shutil
from pathlib import Path

import pytest

import metasplit
from metasplit.config.settings import Settings
from metasplit.schema import keys
from tests.helpers import save

STORED = Path(__file__).parent / "stored" / "format1"
SETTINGS = json.loads((STORED / "settings.json").read_text())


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

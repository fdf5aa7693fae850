"""The code on a card computes what metasplit does."""

import re
from pathlib import Path

import pytest
import torch
from torch import nn

import metasplit
from metasplit.runs.shipped import SHIPPED, shipped_names
from tests.helpers import FREE, relative_error

LABELS = torch.tensor([0, 1, 1, 2, 2, 3, 0, 3])  # not as many classes as in training
RIDGE = {
    "inner.optimizer": "ridge",
    "lam": 0.3,
    "data.size": 48,
    "steps": 0,
    "eval.test": False,
    "eval.val_episodes": 1,
}
PARTS = {"model.feature_length": 2, "model.feature_blur": True, "model.prior_images": 4}


@pytest.fixture(scope="session")
def tiny(tiny):
    return tiny | FREE


def check_card(folder, size, monkeypatch):
    """Returns whether it has a classifier."""
    folder = Path(folder).resolve()
    names, (code,) = {}, re.findall(r"```python\n(.*?)```", (folder / "README.md").read_text(encoding="utf-8"), re.S)
    with monkeypatch.context() as patch:
        patch.chdir(folder)
        exec(code, names)
    coarse = torch.rand(11, 3, 6, 6, generator=torch.Generator().manual_seed(0))
    support, queries = nn.functional.interpolate(coarse, size).split([8, 3])
    module, read = metasplit.load_run(folder).adapt(support, LABELS, **{"inner.lr": 1e-30}), []
    head = [layer for layer in module.modules() if isinstance(layer, nn.Linear)][-1]
    head.register_forward_pre_hook(lambda _, inputs: read.append(inputs[0]))
    expected = module(queries)
    assert relative_error(names["features"](support, queries)[1], read[0]) < 1e-4
    if "classify" in names:
        assert relative_error(names["classify"](support, LABELS, queries), expected.double()) < 1e-3
    return "classify" in names


@pytest.mark.parametrize("name", shipped_names())
def test_for_the_shipped_weights(name, monkeypatch):
    assert check_card(SHIPPED / name, 84, monkeypatch) == (name == "mini-fast")


@pytest.mark.parametrize(
    ("settings", "classifies"),
    [
        ({"model.feature_blur": True, "model.prior_images": 4}, True),
        (PARTS | {"method": "train-val"}, True),
        ({"outer.learn_head": True, "model.feature_length": 2}, False),
    ],
    ids=str,
)
def test_for_each_part_of_the_head(tiny, cli, monkeypatch, settings, classifies):
    run = metasplit.train(**tiny | RIDGE | settings)
    cli("export", f"run={run.path}", "output=kept")
    assert check_card("kept", 48, monkeypatch) == classifies

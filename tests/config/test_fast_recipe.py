from pathlib import Path

import pytest

import metasplit
from metasplit.errors import MetasplitError
from tests.helpers import arguments


def test_it_serves_all_kinds_of_method_from_one_pretraining(tiny):
    small = tiny | {"recipe": "fast", "pretrain.epochs": 2, "shot": 1, "steps": 1}
    for method in ("train-train", "cross-val", "baseline", "maml", "protonet"):
        own = {key: value for key, value in small.items() if (key, method) != ("steps", "baseline")}
        assert metasplit.train(**own, method=method).results["val_history"][0]["step"] == 0
    assert len(list(Path("runs/pretraining").iterdir())) == 1


def test_a_short_run_says_so_and_a_pretrained_one_does_not(tiny, cli):
    assert "use recipe=fast" in cli("train", *arguments(tiny))
    assert "is short" not in cli("train", "recipe=fast", "pretrain.epochs=1", *arguments(tiny))


def test_a_list_of_runs_is_refused_in_words():
    with pytest.raises(MetasplitError, match="give their folder"):
        metasplit.evaluate(["a", "b"])

"""What `init_from` says of the weights that it takes, and what is said of those made from them."""

import json
from pathlib import Path

import pytest

import metasplit
from metasplit.errors import MetasplitError
from metasplit.models.pretrained import SEEN_IMAGENET
from metasplit.runs.lineage import OTHER_DATA
from metasplit.runs.results import KEPT_THE_START
from metasplit.scoring import rescoring
from tests.helpers import make_pictures, write_split_folders


@pytest.fixture
def elsewhere():
    return {"data.root": str(write_split_folders(Path("other"), make_pictures(1)).resolve())}


def test_a_leak_follows_the_weights_through_init_from_extend_export_and_evaluate(tiny, cli, elsewhere):
    first = metasplit.train(**tiny)
    (first.path / "results.json").write_text(json.dumps(first.results | {"warnings": [SEEN_IMAGENET, "of training"]}))
    second = metasplit.train(**tiny | elsewhere, init_from=first)
    cli("export", f"run={second.path}", "output=exported")
    third = metasplit.train(**tiny | elsewhere, init_from="exported")
    longer = metasplit.train(extend=third, steps=5)
    for scored in (second.results, third.results, longer.results, metasplit.evaluate(longer, shot=2)):
        assert scored["warnings"][:2] == [SEEN_IMAGENET, OTHER_DATA] and "of training" not in scored["warnings"]
        assert scored["warnings"].count(OTHER_DATA) == 1


def test_a_card_marks_the_scores_that_evaluate_warned_of(tiny, cli, pictures):
    run = metasplit.train(**tiny)
    leaky = write_split_folders(Path("leaky"), pictures | {"test": {f"{n}b": x for n, x in pictures["train"].items()}})
    assert metasplit.evaluate(run, shot=2)["warnings"] == []
    metasplit.evaluate(run, data={"name": "folder", "root": leaky})
    cli("export", f"run={run.path}", "output=exported")
    page = Path("exported/README.md").read_text(encoding="utf-8")
    (marked,) = (line for line in page.splitlines() if "**warning" in line)
    assert "data.fingerprint" in marked and "**warning 1** **warning 2**" in marked
    assert "Warning 1: 44 images are in more than one split" in page and f"Warning 2: {rescoring.OTHER_DATA}" in page


def test_another_network_is_refused_with_the_keys_that_would_fit(tiny):
    first = metasplit.train(**tiny | {"steps": 0})
    with pytest.raises(MetasplitError, match=r"another network\. Set model\.filters=16 data\.size=16\.$"):
        metasplit.train(**tiny | {"model.filters": 4, "data.size": 32}, init_from=first)


def test_the_settings_that_do_not_come_along_are_named(tiny, caplog):
    own = {"model.feature_length": 3, "lam": 2, "steps": 0}
    first = metasplit.train(**tiny | own)
    metasplit.train(**tiny | own, init_from=first)
    assert "init_from" not in caplog.text
    metasplit.train(**tiny | {"steps": 0, "pretrain.epochs": 1, "pretrain.batch": 32}, init_from=first)
    assert (
        "trained with model.feature_length=3.0 lam=2.0 inner.lr=2.4. Give" in caplog.text
        and "pretrain.epochs=0" in caplog.text
    )


def test_the_start_is_kept_if_training_only_makes_it_worse(tiny):
    settings = tiny | {"eval.val_episodes": 30}
    trained = metasplit.train(**settings | {"steps": 10}, init_from=metasplit.train(**settings | {"steps": 0}))
    ruined = metasplit.train(**settings | {"steps": 1, "outer.lr": 3}, init_from=trained)
    assert (trained.results["best_step"], ruined.results["best_step"]) == (10, 0)
    assert ruined.results["test"] == trained.results["test"]


def test_pretrained_weights_that_no_episode_improved_are_called_so(tiny, cli):
    settings = tiny | {"pretrain.epochs": 20, "pretrain.batch": 32, "steps": 1, "outer.lr": 3, "eval.val_episodes": 30}
    assert KEPT_THE_START in cli("train", *(f"{key}={value}" for key, value in settings.items()))
    cli("export", f"run={metasplit.train(**settings).path}", "output=exported")
    page = Path("exported/README.md").read_text(encoding="utf-8")
    assert "Pre-trained weights from" in page and KEPT_THE_START in page
    assert KEPT_THE_START not in cli("train", *(f"{key}={value}" for key, value in (tiny | {"steps": 0}).items()))

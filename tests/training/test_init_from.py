"""What `init_from` says of the weights that it takes, and what is said of those made from them."""

import json
from pathlib import Path

import pytest

import metasplit
from metasplit.errors import MetasplitError
from metasplit.runs.results import KEPT_THE_START
from tests.helpers import possible_leaks, write_split_folders
from tests.runs.test_seen_classes import without_its_record

SEEN_IMAGENET, OTHER_DATA = "seen ImageNet", "trained on other data or other splits"  # as earlier releases warned


def test_the_warnings_of_a_run_without_a_record_follow_its_weights_into_the_card(tiny, cli):
    first = without_its_record(metasplit.train(**tiny))
    warnings = [SEEN_IMAGENET, f"init_from was {OTHER_DATA}", "of training"]
    (first.path / "results.json").write_text(
        json.dumps(
            {key: value for key, value in first.results.items() if key != "possible_leaks"} | {"warnings": warnings}
        )
    )
    second = metasplit.train(**tiny, init_from=first)
    cli("export", f"run={second.path}", "output=exported")
    third = metasplit.train(**tiny, init_from="exported")
    longer = metasplit.train(extend=third, steps=5)
    for scored in (second.results, third.results, longer.results, metasplit.evaluate(longer, shot=2)):
        assert len(possible_leaks(scored)) == 2 and "of training" not in scored["warnings"]
    assert OTHER_DATA in Path("exported/README.md").read_text(encoding="utf-8")


def test_a_card_marks_the_scores_that_evaluate_warned_of(tiny, cli, pictures):
    run = metasplit.train(**tiny)
    leaky = write_split_folders(
        Path("leaky"), pictures | {"test": pictures["test"] | {"copy": pictures["train"]["n00000001"]}}
    )
    assert metasplit.evaluate(run, shot=2)["warnings"] == []
    metasplit.evaluate(run, data={"name": "folder", "root": leaky})
    cli("export", f"run={run.path}", "output=exported")
    page = Path("exported/README.md").read_text(encoding="utf-8")
    marked = [line for line in page.splitlines() if "**warning" in line]
    assert len(marked) == 2  # the inductive score and the transductive one
    assert all("data.fingerprint" in line and "**warning 1** **warning 2**" in line for line in marked)
    assert "Warning 1: 8 images are in more than one split" in page and "Warning 2: These weights have seen 1" in page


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

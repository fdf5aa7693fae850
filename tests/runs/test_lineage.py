from pathlib import Path

import pytest
import torch
from torch import nn

import metasplit
from tests.helpers import possible_leaks, write_split_folders

IMAGENET = "The model's pretrained weights have probably seen ImageNet, which holds miniImageNet's test classes."
OF_A_RUN = "init_from was trained on other data or other splits, which may hold these test classes."
OF_AN_EVALUATION = "This run was trained on other data or other splits, which may hold some of these classes."


@pytest.mark.parametrize(
    ("warnings", "words"),
    [
        ([], []),
        (["The inner loop sees only 3 of its 30 examples."], []),
        ([IMAGENET], ["ImageNet"]),
        ([OF_A_RUN, OF_AN_EVALUATION], ["not recorded"]),
        ([OF_AN_EVALUATION, IMAGENET], ["ImageNet", "not recorded"]),
    ],
)
def test_the_warnings_of_earlier_releases_give_each_reason_once(warnings, words):
    assert all(word in reason for word, reason in zip(words, possible_leaks({"warnings": warnings}), strict=True))


def test_an_older_run_on_pretrained_weights_is_marked_though_it_stored_no_warning():
    identity = {"data.name": "folder", "model.name": "timm", "model.args.model_name": "resnet18.a1_in1k"}
    assert possible_leaks({"identity": identity, "warnings": []}) == ["weights pretrained on ImageNet"]
    assert possible_leaks({"identity": identity | {"model.args.model_name": "resnet18"}, "warnings": []}) == []


def drawn():
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.MaxPool2d(7))


def seeded():
    torch.manual_seed(0)
    return drawn()


def loaded():
    module = drawn()
    module.load_state_dict(torch.load("body.pt"))
    return module


@pytest.mark.parametrize(("factory", "marks"), [("drawn", 0), ("seeded", 0), ("loaded", 1)])
def test_weights_that_a_module_loads_by_itself_are_marked(tiny, factory, marks):
    torch.save(drawn().state_dict(), "body.pt")
    run = metasplit.train(**tiny | {"model._target_": f"{__name__}.{factory}", "steps": 0, "eval.episodes": 2})
    assert len(possible_leaks(run.results)) == len(possible_leaks(metasplit.evaluate(run))) == marks


def score_shipped(pictures, data, names):
    test = dict(zip(names, pictures["test"].values(), strict=True))
    root = write_split_folders(Path("root"), pictures | {"test": test})
    quick = {"way": 2, "shot": 1, "eval": {"episodes": 1, "test_queries": 1, "inner_steps": 1}}
    return metasplit.evaluate("shipped:mini-train-val", data={"name": data, "root": str(root)}, **quick)


def test_a_wordnet_id_is_recognised_within_a_longer_name(pictures):
    scored = score_shipped(
        pictures, "folder", ["n02091831-Saluki", "n01532829_house_finch", "n02085620-Chihuahua", "cod"]
    )
    assert scored["left_out_classes"] == {"test": ["n01532829_house_finch", "n02091831-Saluki"]}


@pytest.mark.parametrize(("first", "marks"), [("house finch", 1), ("n01532829", 0)])
def test_tiered_imagenet_is_marked_where_its_names_cannot_be_compared(pictures, first, marks):
    scored = score_shipped(pictures, "tiered-imagenet", [first, "cod", "eel", "gar"])
    assert (len(possible_leaks(scored)), len(scored["left_out_classes"])) == (marks, 1 - marks)

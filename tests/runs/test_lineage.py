import pytest

from metasplit.runs.lineage import possible_leaks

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

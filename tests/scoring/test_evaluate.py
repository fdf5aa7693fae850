import json
from pathlib import Path

import pytest
import torch
from torch import nn

import metasplit
from metasplit import MetasplitError
from metasplit.training.step import MetaStep
from tests.helpers import confidences_like, make_pictures, write_classes, write_split_folders


@pytest.fixture
def other_data():
    pictures = make_pictures(1, classes=(3, 2, 3), size=20)
    named = {split: {f"n1{name[2:]}": x for name, x in classes.items()} for split, classes in pictures.items()}
    return write_split_folders(Path("other"), named)


@pytest.fixture
def unfinished(tiny, monkeypatch):
    step = MetaStep.__call__

    def stop_at_three(self, state, number, diagnose):
        if number == 3:
            raise KeyboardInterrupt
        return step(self, state, number, diagnose)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(MetaStep, "__call__", stop_at_three)
        metasplit.train(**tiny | {"eval.every": 2})
    return next(Path("runs").iterdir())


def test_a_folder_of_runs_is_scored_at_each_way_and_shot_and_reported(tiny, cli):
    runs = [metasplit.train(**tiny, seed=seed) for seed in (0, 1)]
    assert cli("evaluate", "run=runs", "shot=1,5", "way=2,3").count("test: accuracy") == 16
    files = [json.loads(path.read_text()) for path in (runs[1].path / "evaluations").iterdir()]
    scores = {(file["way"], file["shot"]): file["test"] for file in files}
    assert scores.keys() == {(2, 1), (2, 5), (3, 1), (3, 5)} and scores[3, 5] == runs[1].results["test"]
    mean = sum(metasplit.evaluate(run, way=2, shot=1)["test"]["accuracy"] for run in runs) / 2
    assert f"{100 * mean:.2f}" in str(metasplit.report()).split("Scores from evaluate")[1].splitlines()[3]


def test_output_takes_the_scores_and_the_run_gets_none(tiny, cli):
    run = metasplit.train(**tiny)
    cli("evaluate", f"run={run.path}", "output=one.json")
    cli("evaluate", f"run={run.path}", "shot=1,5", "output=new/two.json")
    assert json.loads(Path("one.json").read_text())["test"] == run.results["test"]
    assert [one["shot"] for one in json.loads(Path("new/two.json").read_text())["evaluations"]] == [1, 5]
    assert not (run.path / "evaluations").exists()
    assert "not one that a run" in cli("evaluate", f"run={run.path}", f"output={run.path}/results.json", fails=True)


def test_another_data_set_is_scored_on_its_test_classes_or_on_all(tiny, other_data):
    run = metasplit.train(**tiny)
    there = metasplit.evaluate(run, data={"name": "cifar-fs", "root": other_data, "cache": "cache"})
    assert (there["data"], there["trained_on"]) == ("cifar-fs", "folder") and there["warnings"] == []
    own = metasplit.train(**tiny | {"data.root": other_data, "eval.val_way": 2, "init_from": run, "steps": 0})
    assert there["test"]["loss"] == own.results["test"]["loss"]
    assert metasplit.evaluate(run, split="all", way=8, data={"name": "folder", "root": other_data})["way"] == 8
    with pytest.raises(MetasplitError, match="classes that this run was trained on"):
        metasplit.evaluate(run, split="all")
    assert "cifar-fs (other data" in str(metasplit.report())


@pytest.mark.parametrize("mistake", [[], ["data=folder", "way=4"], ["data=folder", "shot=1,99"]], ids=str)
def test_a_refused_evaluate_leaves_nothing_behind(tiny, cli, other_data, mistake):
    run = metasplit.train(**tiny)
    before = set(Path().rglob("*"))
    cli("evaluate", f"run={run.path}", f"data.root={other_data}", "data.cache=new/cache", *mistake, fails=True)
    assert set(Path().rglob("*")) == before


def test_one_damaged_run_stops_no_other(tiny, cli):
    damaged, whole = (metasplit.train(**tiny, seed=seed) for seed in (0, 1))
    (damaged.path / "best.pt").write_bytes(b"")
    assert "1 of 2 runs were not scored" in cli("evaluate", "run=runs", fails=True)
    assert len(list((whole.path / "evaluations").iterdir())) == 1


def test_an_unfinished_run_is_scored_and_predicts_and_says_what_it_is(tiny, cli, unfinished, caplog):
    examples = Path(tiny["data.root"], "test")
    assert metasplit.predict(unfinished, examples, examples / "n00000010")
    assert "is unfinished. These are its weights from step 2 of 4" in caplog.text
    assert "unfinished, step 2" in cli("evaluate", f"run={unfinished}")
    metasplit.train(**tiny | {"eval.every": 2})
    assert "Scores from evaluate" not in str(metasplit.report())  # they may be of other weights than its final ones


@pytest.mark.parametrize(
    "model", [{}, {"model": {"_target_": "tests.own_code.Net", "head": "fc"}}], ids=["conv4", "own"]
)
def test_run_adapt_gives_a_plain_inductive_module_that_labels_as_predict_does(tiny, pictures, model):
    settings = {key: value for key, value in tiny.items() if not (model and key == "model.filters")}
    run = metasplit.train(**settings | model)
    support = {name: images[: 2 + index % 2] for index, (name, images) in enumerate(pictures["test"].items())}
    queries = {name: images[3:6] for name, images in pictures["test"].items()}
    write_classes(Path("support"), support)
    write_classes(Path("query"), queries)
    known, new = (
        torch.cat([torch.from_numpy(images) for images in part.values()]).permute(0, 3, 1, 2) / 255
        for part in (support, queries)
    )
    classifier = metasplit.load_run(run.path).adapt(known, [name for name in support for _ in support[name]])
    assert isinstance(classifier, nn.Module)
    predictions = metasplit.predict(run, "support", "query")
    confidences, numbers = confidences_like(predictions[0].confidence, classifier(new)), classifier(new).argmax(1)
    assert [classifier.classes[number] for number in numbers] == [one.label for one in predictions]
    assert confidences == pytest.approx([one.confidence for one in predictions], abs=1e-3)
    torch.testing.assert_close(classifier(new[:1]), classifier(new)[:1])
    with pytest.raises(MetasplitError, match="floats from 0 to 1"):
        run.adapt(255 * known, [0, 1] * 5)
    for images in ([], ["0.png", "1.png"], [known[0], known[1, :, :8]]):
        with pytest.raises(MetasplitError, match="must be one tensor"):
            run.adapt(images, [0, 1])

"""Weights are never validated or tested on classes that they have seen."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import metasplit
from metasplit import MetasplitError
from metasplit.data.checksums import image_digest
from metasplit.data.episodes import DataClass
from metasplit.runs.folder import RunFolder
from metasplit.runs.seen_classes import among, recorded
from metasplit.runs.shipped import shipped_names
from tests.helpers import make_pictures, possible_leaks, write_split_folders

PRETRAINED = {"steps": 0, "pretrain.epochs": 1, "pretrain.batch": 32}


def renamed(classes, prefix):
    return {f"{prefix}{'abcdefgh'[index]}": images for index, images in enumerate(classes.values())}


def new_pictures(seed=1):
    return {split: renamed(classes, f"{split} kind ") for split, classes in make_pictures(seed).items()}


def data_with(name="other", **added):
    """New classes in every split, and these beside them."""
    splits = {split: classes | added.get(split, {}) for split, classes in new_pictures().items()}
    return {"data.root": str(write_split_folders(Path(name), splits).resolve()), "data.cache": "cache"}


def on(data):
    return {"data": {"name": "folder", "root": data["data.root"], "cache": data["data.cache"]}}


def some(classes, count=2):
    return dict(list(classes.items())[:count])


def without_its_record(run):
    for path in run.path.glob("*.pt"):
        torch.save({key: value for key, value in torch.load(path).items() if key != "seen"}, path)
    return run


def data_class(name, numbers, is_named=True):
    return DataClass(name, is_named, lambda: [image_digest(b"%d" % number) for number in numbers], list)


@pytest.mark.parametrize(
    ("name", "numbers", "is_seen"),
    [
        ("Blue_Heron", range(9000, 9600), True),
        ("all of it", range(600), True),
        ("six of it", range(300, 306), True),
        ("a fifth of it", [*range(120), *range(9000, 9480)], True),
        ("a small class within a large one", [*range(600, 608), *range(9000, 9600)], True),
        ("a few of many classes", range(1000, 5000, 100), True),
        ("stray copies", [*range(6), *range(9000, 9594)], False),
        ("one stray copy", [600, *range(9000, 9007)], False),
        ("one picture many times", [0] * 100 + list(range(9000, 9100)), False),
        ("new", range(9000, 9600), False),
    ],
)
def test_a_class_is_known_by_its_name_or_by_a_share_of_pictures(name, numbers, is_seen):
    classes = [data_class("blue heron", range(600)), data_class("small", range(600, 608))]
    classes += [data_class(f"other {start}", range(start, start + 100)) for start in range(1000, 5000, 100)]
    assert among(recorded(classes, "here"), [data_class(name, numbers)], "there") == [name] * is_seen


def test_a_number_names_a_class_only_in_its_own_data_set():
    seen, other = recorded([data_class("7", range(8), False)], "here"), [data_class("7", range(8, 16), False)]
    assert (among(seen, other, "here"), among(seen, other, "there")) == (["7"], [])


@pytest.mark.parametrize("training", [{}, PRETRAINED], ids=["episodes", "pre-training"])
@pytest.mark.parametrize("known_by", ["name", "pictures"])
def test_seen_classes_are_left_out_and_no_episode_holds_them(tiny, pictures, caplog, training, known_by):
    first = metasplit.train(**tiny | training)
    seen = renamed(pictures["train"], "copy ") if known_by == "pictures" else make_pictures(2)["train"]
    in_val, in_test = some(seen), dict(list(seen.items())[2:])
    data = data_with(val=in_val, test=in_test)
    results = metasplit.train(**tiny | data | {"steps": 0}, init_from=first).results
    assert results["left_out_classes"] == {"val": list(in_val), "test": list(in_test)}
    assert results["data_details"]["classes"] == {"train": 5, "val": 4, "test": 4}
    assert f"have seen 3 of the test split's classes: {', '.join(in_test)}. Those are left out." in caplog.text
    scored = metasplit.evaluate(first, **on(data))
    assert scored["left_out_classes"] == {"test": list(in_test)} and possible_leaks(scored) == []
    assert scored["test"] == results["test"]

    # Where they keep their names and sizes, what the left-out classes show cannot move the score.
    if known_by == "name":
        blank = {name: np.zeros_like(images) + index for index, (name, images) in enumerate(in_test.items())}
        again = metasplit.evaluate(first, **on(data_with("blank", val=in_val, test=blank)))
        assert again["test"]["loss"] == scored["test"]["loss"]


def test_the_record_follows_init_from_extend_and_export(tiny, pictures, cli):
    first = metasplit.train(**tiny)
    second = metasplit.train(**tiny | data_with(), init_from=first)
    cli("export", f"run={metasplit.train(extend=second, steps=5).path}", "output=exported")
    third = metasplit.train(**tiny | data_with() | {"steps": 0}, init_from="exported")
    assert third.results["left_out_classes"] == {} and not any("seen" in one for one in third.results["warnings"])
    shutil.rmtree(first.path)
    mixed = on(data_with("mixed", test=some(pictures["train"])))
    for run in ("exported", third):
        assert metasplit.evaluate(run, **mixed)["left_out_classes"] == {"test": list(some(pictures["train"]))}
    assert not any(name in Path("exported/seen_classes.json").read_text() for name in pictures["train"])

    Path("exported/seen_classes.json").write_text('{"format_version": 1, "trained": [{}]}')
    with pytest.raises(MetasplitError, match=r"seen_classes\.json is damaged"):
        metasplit.evaluate("exported", **mixed)


def test_a_class_that_chose_the_checkpoint_may_validate_but_not_test(tiny, pictures):
    run, chose = metasplit.train(**tiny), some(pictures["val"])
    assert metasplit.evaluate(run, split="val")["left_out_classes"] == {}
    assert metasplit.evaluate(run, **on(data_with(test=chose)))["left_out_classes"] == {"test": list(chose)}
    everything = metasplit.evaluate(run, split="all", **on(data_with("all", train=chose, val=pictures["train"])))
    assert everything["left_out_classes"] == {"all": [*chose, *pictures["train"]]}
    unchosen = metasplit.train(**tiny | PRETRAINED)
    assert metasplit.evaluate(unchosen, **on(data_with("again", test=chose)))["left_out_classes"] == {}


def test_weights_that_trained_on_nothing_are_scored_on_every_class(tiny):
    untrained = metasplit.train(**tiny | {"steps": 0})
    for run in (untrained, metasplit.train(**tiny | {"steps": 0}, init_from=untrained), without_its_record(untrained)):
        scored = metasplit.evaluate(run, split="all", way=13)
        assert (scored["left_out_classes"], scored["warnings"]) == ({}, [])


def test_too_few_new_classes_stop_it_and_leave_nothing(tiny, pictures):
    run = metasplit.train(**tiny)
    splits = new_pictures() | {"test": some(pictures["train"]) | some(new_pictures()["test"])}
    data = {"data.root": str(write_split_folders(Path("other"), splits)), "data.cache": "cache"}
    with pytest.raises(MetasplitError, match=r"That leaves 2, and an episode needs 3\. So set way=2, or add classes"):
        metasplit.evaluate(run, **on(data))
    assert not Path("cache").exists() and not (run.path / "evaluations").exists()
    with pytest.raises(MetasplitError, match="That leaves 2"):
        metasplit.train(**tiny | data, init_from=run, out="new")
    assert not Path("new").exists()
    untested = metasplit.train(**tiny | data | {"eval.test": False}, init_from=run)
    assert metasplit.evaluate(untested, way=2)["left_out_classes"] == {"test": list(some(pictures["train"]))}


def test_a_copy_of_a_training_class_in_a_runs_own_test_is_left_out(tiny):
    data = data_with(test={"copy": new_pictures()["train"]["train kind a"]})
    assert metasplit.train(**tiny | data).results["left_out_classes"] == {"test": ["copy"]}


def test_pictures_are_known_at_another_size(tiny, pictures):
    first, copies = metasplit.train(**tiny), renamed(some(pictures["train"]), "copy ")
    second = metasplit.train(**tiny | data_with(test=copies) | {"data.size": 20, "steps": 0}, init_from=first)
    assert second.results["left_out_classes"] == {"test": list(copies)}


def test_glyphs_of_another_seed_are_new(tiny, monkeypatch):
    monkeypatch.setattr("metasplit.data.glyphs.CLASSES", {"train": 5, "val": 5, "test": 5})
    run = metasplit.train(**tiny | {"data": "glyphs", "data.root": None, "data.cache": "cache", "data.channels": 3})
    scored = metasplit.evaluate(run, split="all", data={"name": "glyphs", "seed": 1})
    assert scored["left_out_classes"] == {} and possible_leaks(scored) == []


def test_a_run_without_a_record_is_known_by_its_store_and_otherwise_marked(tiny, pictures):
    own = {"data.root": str(write_split_folders(Path("own"), pictures)), "data.cache": "cache"}
    run = without_its_record(metasplit.train(**tiny | own))
    moved = next(iter(pictures["train"]))
    shutil.move(f"own/train/{moved}", "own/test")
    for _ in range(2):  # the first replaces the store
        scored = metasplit.evaluate(run, **on(own))
        assert scored["left_out_classes"] == {"test": [moved]} and possible_leaks(scored) == []

    shutil.rmtree("cache")
    with pytest.raises(MetasplitError, match=r"Set data\.root to that data\.$"):
        metasplit.evaluate(run)
    with pytest.raises(MetasplitError, match=r"Restore that, or train afresh\.$"):
        metasplit.train(extend=run, steps=5)
    second = metasplit.train(**tiny | own, init_from=run)
    for record in (metasplit.evaluate(run, **on(own)), second.results, metasplit.evaluate(second, shot=2)):
        assert possible_leaks(record) == ["weights trained on classes that were not recorded"]

    same = {"data": {"root": tiny["data.root"], "cache": "another"}}
    assert possible_leaks(metasplit.evaluate(run, **same)) == []
    with pytest.raises(MetasplitError, match="classes that this run was trained on"):
        metasplit.evaluate(run, split="all", **same)


@pytest.mark.parametrize(("args", "reason"), [({"pretrained": True}, "ImageNet"), ({"path": "a.pth"}, "from a file")])
def test_weights_from_elsewhere_mark_every_score_that_is_made_of_them(tiny, cli, args, reason):
    model = {"model._target_": f"{__name__}.backbone", "steps": 1}
    first = metasplit.train(**tiny | model, **{f"model.args.{key}": value for key, value in args.items()})
    cli("export", f"run={first.path}", "output=exported")
    second = metasplit.train(**tiny | model, init_from="exported")
    for record in (first.results, second.results, metasplit.evaluate(metasplit.train(extend=second, steps=2))):
        (found,) = possible_leaks(record)
        assert reason in found
    assert possible_leaks(metasplit.train(**tiny | model).results) == []


def backbone(pretrained=False, path=None):
    return torch.nn.Sequential(torch.nn.Conv2d(3, 2, 4, stride=4), torch.nn.Flatten())


@pytest.mark.parametrize("name", shipped_names())
def test_shipped_weights_know_miniimagenets_classes(name):
    seen = RunFolder(f"shipped:{name}").load_best("run").seen
    assert (len(seen.trained), len(seen.validated), seen.unrecorded, seen.outside) == (64, 16, (), ())
    finch, lion = (data_class(wnid, range(8)) for wnid in ("n01532829", "n02129165"))  # of train and of test
    assert among(seen.trained + seen.validated, [finch, lion], "anywhere") == [finch.name]


def test_a_shipped_model_is_scored_on_new_classes_alone(pictures):
    splits = pictures | {"test": some(pictures["test"]) | {"n01532829": new_pictures()["test"]["test kind a"]}}
    data = {"name": "folder", "root": write_split_folders(Path("own"), splits)}
    scored = metasplit.evaluate("shipped:mini-fast", data=data, way=2, shot=1, eval={"episodes": 1})
    assert scored["left_out_classes"] == {"test": ["n01532829"]} and possible_leaks(scored) == []


def test_another_copy_of_its_benchmark_is_not_scored_on_every_class(pictures):
    numbered = {split: {name[-2:]: x for name, x in classes.items()} for split, classes in pictures.items()}
    root = write_split_folders(Path("copy"), numbered)
    with pytest.raises(MetasplitError, match="classes that this run was trained on"):
        metasplit.evaluate("shipped:mini-fast", split="all", data={"root": root}, eval={"episodes": 1})


def test_evaluate_loses_no_file_at_its_output(tiny):
    run, output = metasplit.train(**tiny | {"steps": 0}), Path("scores", "mine.json")
    output.parent.mkdir()
    output.write_text('{"mine": 1}')
    for shot in (1, 2):
        metasplit.evaluate(run, output=output, shot=shot)
    assert json.loads(output.read_text())["shot"] == 2 and len(list(output.parent.iterdir())) == 2
    output.write_text(edited := output.read_text().replace("{", '{"remark": "good",', 1))
    metasplit.evaluate(run, output=output)
    assert {'{"mine": 1}', edited} < {path.read_text() for path in output.parent.iterdir()}

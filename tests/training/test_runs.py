import json
import os
import shutil
import signal

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.hparams.plugin_data_pb2 import HParamsPluginData

import metasplit
from metasplit import MetasplitError
from metasplit.meta import rules
from metasplit.runs.checkpoint import Checkpoint
from metasplit.runs.folder import RunFolder
from metasplit.scoring.evaluation import Scorer
from metasplit.training.step import MetaStep
from tests.helpers import FREE, make_pictures, weights_of, workload_of, write_split_folders

LONGER = {"method": "train-val", "steps": 9, "checkpoint_every": 2, "eval.every": 3, "log_every": 1}
UNTIMED = ("val", "test", "val_history", "diagnostics", "best_step")


class Killed(BaseException):
    pass


def before_call(monkeypatch, owner, name, number, action):
    original, calls = getattr(owner, name), iter(range(10**6))

    def wrapper(*arguments, **keywords):
        if next(calls) == number:
            action()
        return original(*arguments, **keywords)

    monkeypatch.setattr(owner, name, wrapper)


def die():
    raise Killed


def events_of(run):
    return EventAccumulator(str(run.path)).Reload()


def test_results_hold_the_promised_fields_and_follow_from_the_episodes(tiny):
    run = metasplit.train(**tiny | LONGER)
    results = run.results
    promised = {"format_version": 1, "method": "train-val", "data": "folder", "way": 3, "shot": 5, "n1": 9, "n2": 9}
    assert results.items() >= (promised | {"seed": 0, "steps": 9, "resumed_from_step": 0}).items()
    accuracies = np.array(json.loads((run.path / "episodes.json").read_text())["test"]["accuracy"])
    assert results["test"]["accuracy"] == pytest.approx(accuracies.mean())
    assert results["test"]["ci95"] == pytest.approx(1.96 * accuracies.std(ddof=1) / 8**0.5)
    assert [entry["step"] for entry in results["val_history"]] == [0, 3, 6, 9]
    assert results["diagnostics"]["distance_from_first_order"] > 0


def test_the_best_checkpoint_is_chosen_on_validation_and_is_the_one_tested(tiny, monkeypatch):
    take = MetaStep.__call__

    def forgetting_at_the_end(self, state, step, diagnose):
        state, figures = take(self, state, step, diagnose)
        return state._replace(w0=state.w0 * (step < 8)), figures

    monkeypatch.setattr(MetaStep, "__call__", forgetting_at_the_end)
    run = metasplit.train(**tiny | LONGER | {"eval.every": 1})
    best = max(run.results["val_history"], key=lambda entry: (entry["accuracy"], -entry["loss"]))
    assert run.results["best_step"] == best["step"] < 9
    assert not torch.equal(weights_of(run, "best.pt"), weights_of(run))
    assert metasplit.evaluate(run)["test"] == run.results["test"]
    assert metasplit.evaluate(run, split="val")["val"]["loss"] == best["loss"]


@pytest.fixture(scope="module")
def whole(tiny, tmp_path_factory):
    return metasplit.train(**tiny | LONGER, out=tmp_path_factory.mktemp("whole"))


@pytest.mark.parametrize(
    ("owner", "name", "number", "resumed"),
    [
        (MetaStep, "__call__", 1, 0),
        (MetaStep, "__call__", 5, 4),
        (Scorer, "score", 2, 4),  # in the third validation
        (Scorer, "score", 4, 9),  # in the test
        (Checkpoint, "save", 4, 2),  # between best.pt and last.pt
        (RunFolder, "write", 2, 9),  # just before results.json
    ],
)
def test_a_killed_run_ends_exactly_like_an_uninterrupted_one(tiny, whole, monkeypatch, owner, name, number, resumed):
    with monkeypatch.context() as patch, pytest.raises(Killed):
        before_call(patch, owner, name, number, die)
        metasplit.train(**tiny | LONGER)
    run = metasplit.train(**tiny | LONGER)
    assert run.results["resumed_from_step"] == resumed
    assert [run.results[key] for key in UNTIMED] == [whole.results[key] for key in UNTIMED]
    assert all(torch.equal(weights_of(run, file), weights_of(whole, file)) for file in ("last.pt", "best.pt"))
    for tag in ("train/loss", "val/accuracy", "test/accuracy"):
        found, expected = ([(e.step, e.value) for e in events_of(r).Scalars(tag)] for r in (run, whole))
        assert found == expected


@pytest.mark.parametrize(("number", "raised"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)])
def test_a_signal_saves_the_current_step_and_stops(tiny, monkeypatch, number, raised):
    settings = tiny | {"steps": 9}
    with monkeypatch.context() as patch, pytest.raises(raised):
        before_call(patch, MetaStep, "__call__", 4, lambda: os.kill(os.getpid(), number))
        metasplit.train(**settings)
    assert metasplit.train(**settings).results["resumed_from_step"] == 5


def test_a_failed_write_keeps_the_earlier_checkpoint(tiny, monkeypatch):
    def full():
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(MetasplitError, match=r"last\.pt: No space"):
        workload_of(tiny)
        before_call(patch, os, "fsync", 5, full)
        metasplit.train(**tiny, checkpoint_every=1)
    assert metasplit.train(**tiny).results["resumed_from_step"] == 1


def test_the_folder_follows_what_matters_and_nothing_else(tiny, tmp_path):
    def name(**changes):
        return metasplit.train(**tiny | {"steps": 1} | changes).path.name

    base, moved = name(), shutil.copytree(tiny["data.root"], tmp_path / "moved")
    assert "=" not in base and "," not in base
    assert {
        name(split_ratio=0.17, cg={"steps": 7}, log_every=3, out="x"),
        name(**{"data.root": moved}),
        name(train_way=3),
    } == {base}
    assert name(method="train-val", split_ratio=0.45) == name(method="train-val", split_ratio=0.5)
    changes = [{"seed": 1}, {"lam": 0.7}, {"way": 2}, {"eval.seed": 1}, {"inner.lr": 0.07}, {"data.augment": False}]
    assert len({base, *(name(**change) for change in changes)}) == 7


def test_a_finished_run_is_not_touched_again(tiny):
    path = metasplit.train(**tiny).path
    before = {file: file.stat().st_mtime_ns for file in path.glob("[!.]*")}
    metasplit.train(**tiny)
    other = metasplit.evaluate(path, way=4, shot=1, eval={"episodes": 5, "batch_norm": "inductive"})
    assert (other["way"], other["test"]["episodes"]) == (4, 5)
    assert json.loads((path / "evaluations" / os.path.basename(other["path"])).read_text())["test"] == other["test"]
    assert {file: file.stat().st_mtime_ns for file in before} == before


def test_changing_the_test_images_changes_no_weight(tiny, pictures, tmp_path):
    root = write_split_folders(tmp_path / "other", pictures | {"test": make_pictures(1, (5, 4, 6))["test"]})
    first, second = metasplit.train(**tiny | LONGER), metasplit.train(**tiny | LONGER | {"data.root": root})
    assert all(torch.equal(weights_of(first, file), weights_of(second, file)) for file in ("last.pt", "best.pt"))
    assert first.results["test"]["loss"] != second.results["test"]["loss"]
    with pytest.raises(MetasplitError, match="is not what"):
        metasplit.evaluate(first, data={"root": root})


@pytest.mark.parametrize("method", ["train-train", "train-val"])
def test_images_labelled_at_random_score_chance_and_real_classes_do_not(tiny, tmp_path, method):
    pictures = make_pictures(classes=(8, 4, 40), signal=0.5)
    mixed = {}
    for split, classes in pictures.items():
        shuffled = np.random.default_rng(0).permutation(np.concatenate(list(classes.values())))
        mixed[split] = dict(zip(classes, np.array_split(shuffled, len(classes)), strict=True))
    settings = tiny | {"method": method, "steps": 6, "eval.episodes": 100, "inner.lr": 0.1}
    real, random = (
        metasplit.train(**settings | {"data.root": write_split_folders(tmp_path / name, data)}).results["test"][
            "accuracy"
        ]
        for name, data in (("real", pictures), ("mixed", mixed))
    )
    assert real > 0.7
    assert random == pytest.approx(1 / 3, abs=0.07)


def test_init_from_starts_at_the_best_weights_of_another_run(tiny):
    first = metasplit.train(**tiny)
    assert metasplit.train(**tiny | {"steps": 0, "init_from": first}).results["test"] == first.results["test"]


def test_a_non_finite_gradient_is_skipped_and_reported(tiny, monkeypatch):
    calls = iter(range(100))

    def sometimes_nan(task, w0):
        outcome = rules.Envelope().gradient(task, w0)
        return outcome if next(calls) != 3 else rules.Outcome(outcome.gradient * torch.nan, outcome.weights)

    monkeypatch.setitem(rules.RULES, "envelope", sometimes_nan)
    run = metasplit.train(**tiny)
    assert run.results["skipped_steps"] == 1
    assert "not finite" in " ".join(run.results["warnings"])
    assert weights_of(run).isfinite().all()


def test_a_diverging_inner_loop_names_the_key_to_lower(tiny):
    wild = {"data": "linear", "steps": 20, "inner.safeguard": False, "eval.episodes": 4, "eval.val_episodes": 4}
    with pytest.raises(MetasplitError, match=r"Lower inner\.lr"):
        metasplit.train(**wild | {"inner.lr": 1e4, "lam": 1e-4})
    results = metasplit.train(**tiny | {"inner.lr": 300.0, "inner.safeguard": False}).results
    assert "Lower inner.lr" in results["warnings"][-1]


@pytest.mark.parametrize(
    ("method", "inner_steps", "warns"),
    [("train-train", 1, True), ("train-val", 1, True), ("train-val", 200, False), ("fomaml", 1, False)],
)
def test_a_rule_that_assumes_a_minimum_warns_when_the_inner_loop_ends_far_from_one(method, inner_steps, warns):
    settings = {"data": "linear", "steps": 4, "eval.episodes": 4, "eval.val_episodes": 4, "inner.lr": 0.02}
    results = metasplit.train(method=method, **settings | {"inner.steps": inner_steps}).results
    assert results["diagnostics"]["inner_rose"] == 0
    assert (results["diagnostics"]["stationarity"] > 0.75) == (inner_steps == 1)
    assert any("far from a minimum" in warning for warning in results["warnings"]) == warns


def test_tensorboard_has_curves_a_picture_and_one_schema(tiny):
    schemas = []
    for method in ("train-train", "train-val"):
        events = events_of(metasplit.train(**tiny, method=method))
        start = HParamsPluginData.FromString(events.PluginTagToContent("hparams")["_hparams_/session_start_info"])
        schemas.append({key: value.WhichOneof("kind") for key, value in start.session_start_info.hparams.items()})
        assert events.Tags()["images"] == ["episode"]
    assert schemas[0] == schemas[1] and "n1" in schemas[0]
    expected = {f"train/{name}" for name in ("loss", "accuracy", "gradient_norm", "outer_rate", "tasks_per_second")}
    expected |= {f"diagnostics/{name}" for name in ("stationarity", "inner_rose", "solver_residual", "solver_fallback")}
    assert expected <= set(events.Tags()["scalars"])


def test_a_method_from_outside_the_package(tiny):
    plain = FREE | {"outer.optimizer": "sgd", "outer.clip": None, "precision": "float64"}
    own = metasplit.train(
        **tiny | plain | {"outer.lr": 0.2}, method={"name": "halved", "rule": "tests.own_code.halved_envelope"}
    )
    torch.testing.assert_close(weights_of(own), weights_of(metasplit.train(**tiny | plain | {"outer.lr": 0.1})))
    assert own.results["method"] == "halved" and own.results["diagnostics"]["moved"] > 0


def test_damaged_and_future_files_are_named(tiny):
    run = metasplit.train(**tiny)
    (run.path / "results.json").write_text(json.dumps(run.results | {"format_version": 99}))
    with pytest.raises(MetasplitError, match="format version 99"):
        _ = run.results
    (run.path / "best.pt").write_bytes((run.path / "best.pt").read_bytes()[:999])
    with pytest.raises(MetasplitError, match=r"best\.pt is damaged"):
        metasplit.load_run(run.path)


def test_copied_images_are_warned_of(tiny, pictures, tmp_path):
    clean, stray = metasplit.train(**tiny), pictures["train"]["n00000001"][:1].repeat(2, 0)
    copied = {name: np.concatenate([images, stray]) for name, images in pictures["test"].items()}
    root = write_split_folders(tmp_path / "leaky", pictures | {"test": copied})
    warnings = metasplit.train(**tiny | {"data.root": root}).results["warnings"]
    assert [warning.split(",")[0].split(".")[0] for warning in warnings[:2]] == [
        "1 images are in more than one split",
        "4 images of val and test repeat another of their class",
    ]
    assert not any("images" in warning for warning in clean.results["warnings"])


def test_settings_that_would_learn_nothing_are_refused(tiny):
    with pytest.raises(MetasplitError, match="Nothing would be learned"):
        metasplit.train(**tiny | {"inner.steps": 1})


def test_a_validation_score_carries_its_own_way(tiny):
    run = metasplit.train(**tiny | {"eval.val_way": 2, "steps": 0})
    own, wider = metasplit.evaluate(run, split="val"), metasplit.evaluate(run, split="val", way=4)
    assert (own["way"], wider["way"]) == (2, 4)
    assert own["val"]["loss"] == run.results["val"]["loss"] < wider["val"]["loss"]

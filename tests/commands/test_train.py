import json
import shutil
from pathlib import Path

import pytest
import torch
import yaml

from metasplit.config.composition import CONFIGS, compose
from tests.helpers import arguments, results_in, scores_in


def options(group):
    return sorted(path.stem for path in (CONFIGS / group).glob("*.yaml"))


def test_the_default_command_says_starter_set_and_ends_with_what_to_do_next(cli):
    lines = cli("train", "steps=2", "eval.episodes=3", "eval.val_episodes=2").splitlines()
    ((name, results),) = results_in("runs").items()
    kept = results["best_step"] == 0
    assert "starter set" in lines[-7 - kept] and "recipe=fast" in lines[-6 - kept]
    assert lines[-4].startswith(f"test: accuracy {100 * results['test']['accuracy']:.2f}% ± ")
    assert lines[-2:] == [f"run:  runs/{name}", "view: tensorboard --logdir runs"]
    assert {path.name for path in Path().iterdir()} == {"data", "runs"}


def test_a_sweep_equals_its_jobs_alone_and_skips_finished_ones(cli, tiny):
    printed = cli("train", "-m", *arguments(tiny), "method=train-train,train-val", "split_ratio=0.17,0.5,0.83")
    assert printed.count("already done") == 2
    assert sorted((r["n1"], r["n2"]) for r in results_in("runs").values()) == [(3, 15), (9, 9), (15, 3), (18, 18)]
    cli("train", *arguments(tiny), "method=train-val", "split_ratio=0.83", "out=alone")
    assert scores_in("alone").items() < scores_in("runs").items()


def test_all_methods_run_in_one_sweep(cli, tiny):
    cli(
        "train",
        "-m",
        *arguments(tiny | {"steps": 1, "eval.episodes": 2, "eval.val_episodes": 1, "shot": 1}),
        "method=" + ",".join(options("method")),
    )
    assert sorted(results["method"] for results in results_in("runs").values()) == options("method")


def test_a_failed_job_logs_its_cause_and_the_others_run(cli, tiny):
    assert "runs/failed" in cli(
        "train", "-m", *arguments(tiny), "method=train-val", "split_ratio=0.01,0.5,0.99", fails=True
    )
    assert len(results_in("runs")) == 1
    assert ["These work" in log.read_text() for log in Path("runs/failed").iterdir()] == [True, True]
    assert cli("report").count("failed job") == 2


def test_a_job_that_fails_in_training_is_reported_once_and_hides_no_other(cli, tiny):
    maml = arguments(tiny | {"method": "maml"})
    cli("train", "-m", *maml, "inner.lr=0.01,1e38", fails=True)
    (failure,) = [line for line in cli("report").splitlines() if line.startswith("failed")]
    assert "inner.lr=1e+38" in failure and "diverged" in failure
    cli("train", *maml, "inner.lr=1e38", "seed=1", fails=True)
    assert any(line.startswith("failed: ") and "seed1" in line for line in cli("report").splitlines())


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ("lamda=1", "no setting lamda. Did you mean lam?"),
        ("+inner.stps=1", "Did you mean inner.steps?"),
        ("method=trainval", "Choose from anil"),
        ("lam=0", "lam must be above 0"),
        ("lam=nan", "lam must be a finite number"),
        ("steps=-1", "steps must be at least 0"),
        ("way=2.5", "way must be a whole number"),
        ("seed=0,1", "Add -m"),
        ("inner=3", "inner"),
        ("eval.batch_norm=running", "transductive or inductive"),
        ("method=train-val split_ratio=0.99", "split_ratio=0.99 leaves one side"),
        ("way=5", "way=5, but the val split has only 4 classes"),
        ("way=5 eval.val_way=4", "way=5, but the test split has only 4 classes"),
        ("train_way=6", "train_way=6"),
        ("shot=8", "shot + 1 needs 9 examples of each class, but the train class 'n00000001' has only 8"),
        ("eval.queries=4", "eval.queries"),
        ("data.root=nowhere", "data.root=nowhere does not exist"),
        ("data=glyphs", "would ignore data.root"),
        ("data.size=8", "data.size=8"),
        (f"device=cuda:{torch.cuda.device_count()}", "device=cuda"),
        ("init_from=nowhere", "init_from=nowhere"),
        ("out=ROOT/runs", "never written to"),
        ("-m out=ROOT/runs", "never written to"),
        ("data.cache=ROOT/cache", "never written to"),
        ("lam", "key=value"),
    ],
)
def test_a_mistake_is_named_before_the_first_step(cli, tiny, mistake, message):
    extra = mistake.replace("ROOT", tiny["data.root"]).split()
    rest = {key: value for key, value in tiny.items() if key not in [word.partition("=")[0] for word in extra]}
    assert message in cli("train", *extra, *arguments(rest), fails=True)
    assert not Path("runs").exists()
    assert len(list(Path(tiny["data.root"]).iterdir())) == 3


def test_any_path_can_be_typed(cli, tiny):
    root = shutil.copytree(tiny["data.root"], "my données (1), it's a=b")
    cli("train", *arguments(tiny | {"data.root": root, "out": "2024"}))
    (run,) = Path("2024").iterdir()
    printed = cli("evaluate", f"run={run}", f"data.root={root}", "eval.episodes=8")
    assert (
        json.loads(Path(printed.split("file: ")[1].strip()).read_text())["test"] == results_in("2024")[run.name]["test"]
    )
    assert "steps is fixed" in cli("evaluate", f"run={run}", "steps=9", fails=True)
    assert f"such as {run}" in cli("train", *arguments(tiny), "init_from=2024", fails=True)


@pytest.mark.parametrize("command", ["train", "evaluate", "predict", "prepare_data", "report", "simulate", "benchmark"])
def test_help(cli, capsys, command):
    with pytest.raises(SystemExit) as stop:
        cli(command, "--help")
    assert not stop.value.code
    assert f"usage: metasplit {command}" in capsys.readouterr().out


def test_tuned_null_leaves_out_what_a_recipe_sets_for_single_methods(cli):
    def inner(*typed):
        return yaml.safe_load(cli("train", "--cfg", "job", *typed))["inner"]

    assert inner("data=cifar-fs")["lr"] == inner("data=cifar-fs", "recipe=short")["lr"] == "auto"
    assert inner("data=cifar-fs", "tuned=null")["lr"] == compose({"data": "cifar-fs", "tuned": None}).inner.lr == 0.1

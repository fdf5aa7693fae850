import shlex
from pathlib import Path

import hydra
import numpy as np
import pytest

import metasplit
from metasplit.commands import train
from metasplit.config.composition import CONFIGS, compose
from tests.composing import settings_of
from tests.helpers import make_pictures, results_in, write_split_folders

# What each is narrowed to, since Hydra takes most of a second for each job, and the runs that are left.
NARROWED = {
    "table1": ("method=train-train column=glob(mini*1s)", 2),
    "table2": ("column=tiered-5w5s split_ratio=0.17", 1),
    "matched": ("", 3),
    "tuned": ("method=train-val", 1),
    "zhou": ("", 1),
    "minibatch": ("", 2),
    "lam": ("lam=100 method=train-val", 1),
    "few-tasks": ("train_tasks=16,null method=train-train", 2),
    "search": ("hydra.sweeper.n_trials=2", 2),
    "ridge": ("arm=glob(*implicit*)", 2),
    "ridge-mini": ("arm=train-val-1shot", 1),
    "ridge-splits": ("split_ratio=0.83", 1),
    "ridge-lam": ("lam=0.3 arm=train-val-5shot", 1),
    "ridge-few-tasks": ("arm=train-train-5shot train_tasks=64", 1),
    "ridge-pretrained": ("arm=train-val-5shot pretrain.most_images=128", 2),
    "baselines": ("train_queries=5", 2),
    "paper-cifar": ("method=train-val", 1),
    "frozen-features": ("data=arrays data.root=vectors.npz lam=0.1 shot=1 method=baseline,train-val", 2),
}


@pytest.fixture(scope="module")
def quick(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wide")
    pictures = make_pictures(classes=(20, 16, 20))
    doubled = {
        split: {name: images.repeat(2, 0) for name, images in classes.items()} for split, classes in pictures.items()
    }
    paths = f"data.root={write_split_folders(folder / 'root', doubled)}", f"data.cache={folder / 'cache'}"
    return (
        *paths,
        "data.size=16",
        "model.filters=16",
        "steps=2",
        "meta_batch=1",
        "eval.episodes=2",
        "eval.val_episodes=1",
        "eval.val_batches=1",
        "eval.test_queries=1",
        "eval.inner_steps=1",
    )


@pytest.mark.parametrize("name", sorted(path.stem for path in (CONFIGS / "experiment").glob("*.yaml")))
def test_every_experiment_runs_for_two_steps(cli, quick, name):
    narrowed, count = NARROWED[name]
    np.savez("vectors.npz", features=np.random.default_rng(0).normal(size=(360, 4)), labels=np.arange(60).repeat(6))
    cli("train", f"experiment={name}", *quick["data.root" in narrowed :], *narrowed.split())
    runs = list(results_in("runs").values())
    assert len(runs) == count
    assert all((run["test"] is None) == (name in ("search", "ridge-lam")) for run in runs)
    assert all((run["identity"]["inner.optimizer"] == "ridge") == name.startswith(("ridge", "frozen")) for run in runs)
    if name == "table1":
        assert len({(run["data"], run["way"], run["shot"]) for run in runs}) == 2
        assert sum(run["resumed_from_step"] == 0 for run in runs) == 1  # two columns share their training
    if name == "matched":
        assert (
            len(
                {
                    repr([v for k, v in run["identity"].items() if k.startswith(("inner", "outer", "lam"))])
                    for run in runs
                }
            )
            == 1
        )
    if name in ("few-tasks", "search"):
        # Every pool outlasts two tasks.
        assert not any(chart.startswith("task_pool") for chart in metasplit.report().charts)


def test_a_sweep_takes_a_glob_of_options(cli, quick):
    cli("train", "-m", "method=glob(train-train*)", "data=folder", *quick)
    assert sorted(run["method"] for run in results_in("runs").values()) == ["train-train", "train-train-implicit"]


def test_an_experiment_can_be_narrowed_and_swept_over_seeds(cli, quick):
    cli("train", "experiment=table1", "column=tiered-10w1s", "method=train-val", "seed=0,1", *quick)
    assert [(run["data"], run["way"], run["seed"]) for run in results_in("runs").values()] == [
        ("tiered-imagenet", 10, 0),
        ("tiered-imagenet", 10, 1),
    ]


@pytest.mark.parametrize("name", ["matched", "lam", "few-tasks"])
@pytest.mark.parametrize("data", ["mini-imagenet", "tiered-imagenet", "cifar-fs", "omniglot", "folder"])
def test_the_matched_arms_differ_in_the_method_alone(name, data):
    train.register()
    with hydra.initialize_config_dir(str(CONFIGS), version_base="1.3"):
        first, *others = (
            dict(hydra.compose("config", [f"experiment={name}", f"data={data}", f"method={arm}"]), method=None)
            for arm in ("train-train", "train-train-implicit", "train-val")
        )
    assert others == [first, first]


@pytest.mark.parametrize("column", ["mini-5w5s", "tiered-10w1s"])
def test_the_tables_take_the_papers_recipe_with_the_same_tasks_for_both_methods(column):
    whole, split, second_table = (
        settings_of(f"experiment={name}", f"column={column}", f"method={arm}")
        for name, arm in (("table1", "train-train"), ("table1", "train-val"), ("table2", "train-val"))
    )
    task = {"data": whole.data.name, "way": whole.way, "shot": whole.shot, "recipe": "paper"}
    task["eval.val_way"] = None if whole.way == 5 else 5
    assert whole == compose(task | {"method": "train-train"})
    assert split == second_table == compose(task | {"method": "train-val"})
    assert whole.train_shape == split.train_shape == (20, whole.shot + 1)
    assert (whole.steps, whole.meta_batch, whole.inner.batch) == (split.steps, split.meta_batch, None)


@pytest.mark.parametrize(
    "listed", ["seed=interval(0,9)", "++eval.seed=range(3)", "shot=1,5", "method=train-train,train-val"]
)
def test_a_search_does_not_tune_the_seed_the_method_or_the_task(cli, quick, listed):
    assert "once for each" in cli("train", "experiment=search", listed, *quick, fails=True)


@pytest.mark.parametrize("stored", [False, True])
def test_a_search_in_ones_own_file_does_not_tune_the_seed_or_the_task(cli, quick, stored):
    def search(key, values, **expected):
        space = f"hydra: {{sweeper: {{params: {{{key}: '{values}'}}}}}}" * stored
        Path("own/experiment").mkdir(parents=True, exist_ok=True)
        Path("own/experiment/mine.yaml").write_text(f"# @package _global_\ndefaults: [search]\n{space}\n")
        typed = [f"{key}={values}"] * (not stored) + ["hydra.sweeper.n_trials=1"]
        return cli("train", "--config-dir", "own", "experiment=mine", *quick, *typed, **expected)

    assert "once for each shot" in search("shot", "1,2", fails=True)
    search("seed", "0,1")
    assert sorted(run["seed"] for run in results_in("runs").values()) == [0, 1]


def test_a_search_counts_the_mean_of_its_seeds_and_writes_a_winner_that_trains(cli, quick):
    chosen = "method=train-val", "shot=1", "way=3", "hydra.sweeper.n_trials=3", "seed=0,1"
    printed = cli("train", "experiment=search", *chosen, *quick)
    trials = {}
    for run in results_in("runs").values():
        trials.setdefault(run["lam"], {})[run["seed"]] = run["val"]["accuracy"]
    assert [sorted(scores) for scores in trials.values()] == [[0, 1]] * 3
    best = max(sum(scores.values()) / 2 for scores in trials.values())
    assert f"The best of 3 trials scored {best:.4f}" in printed
    cli(*shlex.split(printed.splitlines()[-1])[1:])
    tested = [run for run in results_in("runs").values() if run["test"]]
    assert {sum(trials[run["lam"]].values()) / 2 for run in tested} == {best}
    assert sorted((run["seed"], run["resumed_from_step"]) for run in tested) == [(0, 2), (1, 2), (2, 0)]


def test_report_writes_a_grids_winner_as_a_config_that_names_the_same_run(cli, tiny):
    own = {"name": "my λ", "rule": "tests.own_meta_sgd.MetaSGD"}
    runs = [metasplit.train(**tiny, method=own | {"args": {"rate": rate}}, train_shot=3) for rate in (1e-05, 1 / 3)]
    metasplit.report().write("report", formats=[])
    (config,) = Path("report/experiment").iterdir()
    printed = cli("train", "--config-dir", "report", f"experiment={config.stem}")
    assert "already done" in printed
    assert str(max(runs, key=lambda run: run.results["val"]["accuracy"]).path) in printed
    metasplit.report(by=["method.args.rate"]).write("report", formats=[])
    assert not config.exists()  # this report chose nothing

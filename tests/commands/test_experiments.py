from pathlib import Path

import hydra
import pytest

from metasplit.commands import train
from metasplit.config.composition import CONFIGS
from tests.helpers import make_pictures, results_in, write_split_folders

RUNS = {
    "table1": 16,
    "table2": 6,
    "matched": 5,
    "tuned": 3,
    "zhou": 1,
    "minibatch": 2,
    "lam": 15,
    "few-tasks": 15,
    "search": 2,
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
    )


@pytest.mark.parametrize("name", sorted(path.stem for path in (CONFIGS / "experiment").glob("*.yaml")))
def test_every_experiment_runs_for_two_steps(cli, quick, name):
    cli("train", f"experiment={name}", *quick, *["hydra.sweeper.n_trials=2"] * (name == "search"))
    runs = list(results_in("runs").values())
    assert len(runs) == RUNS[name]
    assert all((run["test"] is None) == (name == "search") for run in runs)
    if name == "table1":
        assert len({(run["data"], run["way"], run["shot"]) for run in runs}) == 8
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
        cli("report")
        assert not Path("runs/report/table1_train_tasks.png").exists()  # every pool outlasts two tasks


def test_an_experiment_can_be_narrowed_and_swept_over_seeds(cli, quick):
    cli("train", "experiment=table1", "column=tiered-10w1s", "method=train-val", "seed=0,1", *quick)
    assert [(run["data"], run["way"], run["seed"]) for run in results_in("runs").values()] == [
        ("tiered-imagenet", 10, 0),
        ("tiered-imagenet", 10, 1),
    ]


@pytest.mark.parametrize("name", ["table1", "matched", "lam", "few-tasks"])
@pytest.mark.parametrize("data", ["mini-imagenet", "tiered-imagenet", "cifar-fs", "omniglot", "folder"])
def test_the_matched_arms_differ_in_the_method_alone(name, data):
    train.register()
    with hydra.initialize_config_dir(str(CONFIGS), version_base="1.3"):
        first, *others = (
            dict(hydra.compose("config", [f"experiment={name}", f"data={data}", f"method={arm}"]), method=None)
            for arm in ("train-train", "train-train-implicit", "train-val")
        )
    assert others == [first, first]


@pytest.mark.parametrize("listed", ["seed=0,1", "++seed=range(3)", "shot=1,5", "method=train-train,train-val"])
def test_a_search_does_not_tune_the_seed_the_method_or_the_task(cli, quick, listed):
    assert "once for each" in cli("train", "experiment=search", listed, *quick, fails=True)

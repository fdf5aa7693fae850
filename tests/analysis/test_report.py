import csv
import itertools
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import metasplit
from metasplit.analysis.plots import LEGEND_COLUMNS, legend

NOISE = np.tile([-0.01, 0.01], 4)


@pytest.fixture
def fake(tiny):
    """Writes a run with a real run's files and the given scores and settings."""
    template, numbers = metasplit.train(**tiny, method="train-val", out="template").results, itertools.count()

    def write(val, test, results=None, **settings):
        folder = Path("runs", str(next(numbers)))
        folder.mkdir(parents=True)
        scores = {
            split: template[split] | {"accuracy": mean, "episodes": 8} for split, mean in (("val", val), ("test", test))
        }
        identity = template["identity"] | {key.replace("__", "."): value for key, value in settings.items()}
        episodes = {"val": {"accuracy": list(val + NOISE)}, "test": {"accuracy": list(test + NOISE * (1 + test))}}
        (folder / "results.json").write_text(json.dumps(template | scores | {"identity": identity} | (results or {})))
        (folder / "episodes.json").write_text(json.dumps({"format_version": 1, **episodes}))
        return folder

    return write


def records(name="report.csv"):
    with Path("runs/report", name).open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def test_validation_chooses_and_the_best_test_score_is_never_shown(fake, cli):
    fake(0.6, 0.5, lam=0.1)
    fake(0.4, 0.9, lam=1.0)
    assert "90.00" not in cli("report")
    (row,) = records()
    assert (row["lam"], row["trials"], float(row["test"])) == ("0.1", "2", pytest.approx(50))
    assert Path("runs/report/table1_lam.png").is_file()
    assert "90.00" in cli("report", "by=lam")


def test_differences_are_paired_and_one_seed_gets_no_verdict(fake, cli):
    fake(0.5, 0.60, method__name="=a_b")
    fake(0.5, 0.50)
    assert "none from one seed" in cli("report")
    for seed, base in ((1, 0.2), (2, 0.8)):
        fake(0.5, base + 0.1 + seed / 100, seed=seed, method__name="=a_b")
        copied = fake(0.5, base, seed=seed)
    shutil.copytree(copied, "runs/copy")
    cli("report")
    (row,) = records("differences.csv")
    assert (row["first"], row["seeds"], row["verdict"]) == ("'=a_b 9/9", "3", "first is better")
    assert (float(row["mean"]), float(row["over_seeds"])) == pytest.approx((11, 4.3027 / 3**0.5), rel=1e-4)
    assert all(r"=a\_b" in Path("runs/report", name).read_text() for name in ("report.md", "report.tex"))


@pytest.mark.parametrize(
    "change",
    [
        {"data__fingerprint": "other"},
        {"eval__batch_norm": "inductive"},
        {"steps": 9},
        {"model__filters": 64},
        {"model__args__depth": 3},
    ],
)
def test_unlike_runs_are_neither_pooled_nor_compared(fake, cli, change):
    fake(0.5, 0.5)
    fake(0.6, 0.7, seed=1, **change)
    fake(0.6, 0.7, method__name="other", **change)
    cli("report")
    assert [row["seeds"] for row in records()] == ["1", "1", "1"]
    assert records("differences.csv") == []


def test_failed_unfinished_unreadable_and_missing_runs_are_listed(fake, cli):
    fake(0.5, 0.5)
    fake(0.5, 0.5, seed=1, n1=3, n2=15)
    fake(0.5, 0.5, shot=1, method__name="other")
    for name, file in (("broken", "error.txt"), ("slow", "run.json"), ("cut", "results.json")):
        Path("runs", name).mkdir()
        Path("runs", name, file).write_text("out of luck")
    printed = cli("report")
    for line in (
        "failed: broken: out of luck",
        "unfinished: slow",
        "unreadable: Cannot read runs/cut",
        "missing: seed=1 of train-val 9/9",
        "missing: other in",
    ):
        assert line in printed
    assert Path("runs/report/table1_split_ratio.png").is_file()


@pytest.mark.parametrize(("standard", "expected"), [(True, "63.56 ± 0.95"), (False, "")])
def test_published_figures_stand_apart_and_only_beside_the_standard_protocol(fake, cli, standard, expected):
    task = {"data__name": "mini-imagenet", "way": 5, "train_way": 5, "n1": 15, "n2": 15, "model__filters": 32}
    fake(0.5, 0.5, {"data_details": {"standard": standard}}, **task)
    cli("report")
    assert records()[0]["published"] == expected


def test_without_classes_the_lowest_validation_loss_wins(cli):
    runs = [
        metasplit.train(data="linear", steps=2, lam=lam, eval={"episodes": 8, "val_episodes": 8}) for lam in (0.1, 10)
    ]
    cli("report")
    assert float(records()[0]["val"]) == pytest.approx(min(run.results["val"]["loss"] for run in runs))


def test_rows_say_what_sets_them_apart(fake, cli):
    fake(0.5, 0.5)
    fake(0.5, 0.5, method__adapt="head")
    fake(0.5, 0.5, steps=0, init_from="abc")
    printed = cli("report")
    assert "train-val 9/9 method.adapt=head" in printed and "untrained" not in printed


def test_diagnostics_are_means_over_the_chosen_seeds(fake, cli):
    for seed, lam, val, stationarity in ((0, 0.1, 0.6, 0.2), (1, 0.1, 0.6, 0.6), (0, 1.0, 0.4, 9.0)):
        diagnostics = {"stationarity": stationarity, "distance_from_first_order": None}
        fake(val, 0.5, {"diagnostics": diagnostics}, seed=seed, lam=lam)
    assert " 0.40 " in cli("report")
    (row,) = records()
    assert (float(row["stationarity"]), row["distance_from_first_order"]) == (pytest.approx(0.4), "")


def test_a_legend_gives_every_difference_and_fits_the_figure():
    base = {"method.name": "a", "method.split": "whole", "n1": 6, "n2": 6, "steps": 5, "lam": 0.1, "inner.batch": None}
    assert legend([base, base | {"lam": 2.0}], ()) == ("", ["a lam=0.1", "a lam=2"])
    assert legend([base, base | {"method.name": "b"}, base | {"inner.batch": 10}], ()) == (
        "unless shown: inner.batch=null",
        ["a", "b", "a inner.batch=10"],
    )
    recipe = {f"outer.key{index}": index for index in range(20)}
    label = legend([base | dict.fromkeys(recipe), base | recipe], ())[1][1]
    assert label.split()[1:] == [f"{key}={value}" for key, value in recipe.items()]
    assert max(map(len, label.splitlines())) <= LEGEND_COLUMNS

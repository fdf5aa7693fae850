import itertools
import shutil
from pathlib import Path

import pytest

import metasplit
from metasplit.analysis.curves import AXES
from tests.analysis.conftest import records


def test_validation_chooses_and_the_best_test_score_is_never_shown(fake, report):
    fake(0.6, 0.5, lam=0.1)
    fake(0.4, 0.9, lam=1.0)
    assert "90.00" not in report()
    (row,) = records()
    assert (row["lam"], row["trials"], float(row["test"])) == ("0.1", "2", pytest.approx(50))
    assert "table1_lam" in metasplit.report().charts
    assert "90.00" in report("by=lam")


def test_differences_are_paired_and_one_seed_gets_no_verdict(fake, report):
    fake(0.5, 0.60, method__name="=a_b")
    fake(0.5, 0.50)
    assert "none from one seed" in report()
    for seed, base in ((1, 0.2), (2, 0.8)):
        fake(0.5, base + 0.1 + seed / 100, seed=seed, method__name="=a_b")
        copied = fake(0.5, base, seed=seed)
    shutil.copytree(copied, "runs/copy")
    report()
    (row,) = records("differences.csv")
    assert (row["first"], row["seeds"], row["verdict"]) == ("'=a_b 9/9", "3", "first is better")
    assert (float(row["mean"]), float(row["over_seeds"])) == pytest.approx((11, 4.3027 / 3**0.5), rel=1e-4)
    assert f"+11.00 ± {float(row['over_both']):.2f}" in report()
    assert all(r"=a\_b" in Path("runs/report", name).read_text() for name in ("report.md", "report.tex"))


@pytest.mark.parametrize(
    "change",
    [
        {"data__fingerprint": "other"},
        {"results": {"batch_norm": "inductive"}},
        {"steps": 9},
        {"model__filters": 64},
        {"model__args__depth": 3},
    ],
)
def test_unlike_runs_are_neither_pooled_nor_compared(fake, report, change):
    fake(0.5, 0.5)
    fake(0.6, 0.7, seed=1, **change)
    fake(0.6, 0.7, method__name="other", **change)
    report()
    assert [row["seeds"] for row in records()] == ["1", "1", "1"]
    assert records("differences.csv") == []


def test_failed_unfinished_unreadable_and_missing_runs_are_listed(fake, report):
    fake(0.5, 0.5)
    fake(0.5, 0.5, seed=1, n1=3, n2=15)
    fake(0.5, 0.5, shot=1, method__name="other")
    for name, file in (("broken", "error.txt"), ("slow", "run.json"), ("cut", "results.json")):
        Path("runs", name).mkdir()
        Path("runs", name, file).write_text("out of luck")
    printed = report()
    for line in (
        "failed: broken: out of luck",
        "unfinished: slow",
        "unreadable: Cannot read runs/cut",
        "missing: seed=1 of train-val 9/9",
        "missing: other in",
    ):
        assert line in printed and line in Path("runs/report/report.tex").read_text()
    assert "table1_split_ratio" in metasplit.report().charts


@pytest.mark.parametrize(
    ("standard", "change", "expected"),
    [
        (True, {}, "63.56 ± 0.95"),
        (False, {}, ""),
        (True, {"train_tasks": 16}, ""),
        (True, {"data__augment": True}, "63.56 ± 0.95 (ours adds data.augment)"),
        (True, {"init_from": "abc"}, ""),
        (True, {"model__feature_length": 300.0}, "63.56 ± 0.95 (ours adds model.feature_length)"),
        (True, {"model__feature_blur": True}, ""),
        (True, {"model__prior_images": 10}, ""),
    ],
)
def test_published_figures_stand_apart_and_only_beside_the_standard_protocol(fake, report, standard, change, expected):
    task = {"data__name": "mini-imagenet", "way": 5, "train_way": 5, "n1": 15, "n2": 15, "model__filters": 32}
    fake(0.5, 0.5, {"data_details": {"standard": standard}}, **task, **change)
    report()
    assert records()[0]["published"] == expected


def test_without_classes_the_lowest_validation_loss_wins(report):
    runs = [
        metasplit.train(data="linear", steps=2, lam=lam, eval={"episodes": 8, "val_episodes": 8}) for lam in (0.1, 10)
    ]
    report()
    assert float(records()[0]["val"]) == pytest.approx(min(run.results["val"]["loss"] for run in runs))


def test_rows_say_what_sets_them_apart(fake, report):
    fake(0.5, 0.5)
    fake(0.5, 0.5, method__adapt="head")
    fake(0.5, 0.5, steps=0, init_from="abc")
    printed = report()
    assert "train-val 9/9 method.adapt=head" in printed and "untrained" not in printed


def test_diagnostics_are_means_over_the_chosen_seeds(fake, report):
    for seed, lam, val, stationarity in ((0, 0.1, 0.6, 0.2), (1, 0.1, 0.6, 0.6), (0, 1.0, 0.4, 9.0)):
        diagnostics = {"stationarity": stationarity, "distance_from_first_order": None}
        fake(val, 0.5, {"diagnostics": diagnostics}, seed=seed, lam=lam)
    assert " 0.40 " in report()
    (row,) = records()
    assert (float(row["stationarity"]), row["distance_from_first_order"]) == (pytest.approx(0.4), "")


@pytest.mark.parametrize("late_val", [0.1, 0.9])
def test_a_trial_with_fewer_seeds_does_not_change_the_choice(fake, report, late_val):
    for seed, (steady, lucky) in enumerate([(0.6, 0.4), (0.6, 0.4), (0.6, 0.7)]):
        fake(steady, 0.5, seed=seed, lam=1.0)
        fake(lucky, 0.5, seed=seed, lam=2.0)
    fake(late_val, 0.5, seed=2, lam=3.0)
    assert "2 of 3 trials had enough seeds to compete, on seed=0,1,2" in report()
    assert records()[0]["lam"] == "1.0"


def test_an_extra_seed_does_not_displace_a_better_trial(fake, report):
    for seed in range(3):
        fake(0.5, 0.5, seed=seed, lam=1.0)
        fake(0.4, 0.5, seed=seed, lam=2.0)
    fake(0.95, 0.5, seed=3, lam=2.0)
    assert "2 of 2 trials had enough seeds to compete, on seed=0,1,2" in report()
    assert records()[0]["lam"] == "1.0"


def test_a_search_does_not_hide_the_test_score_of_its_winner(fake, report):
    fake(0.6, 0.5, {"test": None}, lam=0.12345678)
    fake(0.6, 0.5, lam=0.123457)
    assert "not scored" not in report()
    fake(0.7, 0.5, {"test": None}, lam=2.0)
    assert "validation chose a trial without a test score" in report()


def test_equal_numbers_of_tasks_are_compared_and_other_rows_are_named(fake, report):
    fake(0.5, 0.6, steps=4, meta_batch=5, method__name="recipe")
    fake(0.5, 0.5, steps=5, meta_batch=4, eval__val_episodes=9)
    fake(0.5, 0.5, steps=5, meta_batch=5, method__name="longer")
    (line,) = (line for line in report().splitlines() if line.startswith("not compared"))
    assert line.startswith("not compared: longer")
    (row,) = records("differences.csv")
    assert float(row["mean"]) == pytest.approx(10)


def test_linear_tasks_of_another_size_are_in_another_table():
    methods = "train-train", "train-val", "cross-val"
    for n, method in itertools.product((10, 21), methods):
        metasplit.train(data="linear", method=method, steps=1, eval={"episodes": 2, "val_episodes": 2}, **{"data.n": n})
    sizes = [[row.fixed["data.n"] for row in group.rows] for group in metasplit.report().studies[0].groups]
    assert sorted(sizes) == [[10] * 3, [21] * 3]


def test_linked_runs_are_read_and_a_loop_of_links_ends(fake, report):
    fake(0.5, 0.5)
    linked = fake(0.5, 0.5, seed=1)
    linked.symlink_to(linked.rename("elsewhere").resolve())
    Path("runs/loop").symlink_to(Path("runs").resolve())
    report()
    assert records()[0]["seeds"] == "2"


@pytest.mark.parametrize(("pool", "distinct"), [(16, 16), (1024, 24), (None, 24)])
def test_a_pool_counts_only_the_tasks_that_were_seen(pool, distinct):
    assert AXES["train_tasks"].value({"train_tasks": pool, "steps": 6, "meta_batch": 4}) == distinct


def test_pools_of_tasks_are_plotted(fake):
    for pool in (2, 4, None):
        fake(0.5, 0.5, train_tasks=pool)
    assert [list(points) for points in metasplit.report().charts["table1_train_tasks"].curves.values()] == [[2, 4, 8]]


def test_the_split_ratios_are_drawn_beside_no_split_at_the_same_budget(fake):
    whole = {"method__name": "train-train", "method__split": "whole"}
    fake(0.5, 0.5)
    fake(0.5, 0.5, n1=3, n2=15)
    fake(0.5, 0.6, **whole)
    fake(0.5, 0.9, steps=99, **whole)
    fake(0.5, 0.3, steps=0)
    levels = [
        {str(name): round(cell.mean) for name, cell in metasplit.report().charts[chart].levels.items()}
        for chart in ("table1_split_ratio", "table1_tasks_seen")
    ]
    assert levels[0] == {"untrained": 30, "train-train": 60} and list(levels[1].values()) == [50]

"""Which runs share a row, which trial stands for it, and what it is called."""

import itertools
import re
import shutil
from pathlib import Path

import pytest

import metasplit
from metasplit.analysis.comparisons import Comparison
from metasplit.analysis.names import word
from metasplit.config.settings import Settings
from metasplit.errors import MetasplitError
from metasplit.intervals import Estimate
from metasplit.schema import roles
from tests.analysis.conftest import ABSENT, METHODS, lines, records

UNREAD = dict.fromkeys(("lam", "inner__steps", "inner__lr", "inner__batch", "inner__safeguard", "cg__steps"), ABSENT)


def summary(*keys, **keywords):
    return [tuple(record.get(key) for key in keys) for record in metasplit.report(**keywords).records()]


def test_validation_chooses_and_the_best_test_score_is_never_shown(fake, report):
    for seed, lam, val, test, stationarity in ((0, 0.1, 0.6, 0.5, 0.2), (1, 0.1, 0.6, 0.5, 0.6), (0, 1.0, 0.4, 0.9, 9)):
        fake(val, test, {"diagnostics": {"stationarity": stationarity}}, seed=seed, lam=lam)
    assert "90.00" not in report()
    (row,) = records()
    assert (row["lam"], row["trials"], row["effective_rank"]) == ("0.1", "2", "")
    assert (float(row["test"]), float(row["stationarity"])) == pytest.approx((50, 0.4))
    assert "90.00" in report("by=lam")


@pytest.mark.parametrize(("seed", "lam", "val"), [(2, 3.0, 0.1), (2, 3.0, 0.9), (3, 2.0, 0.99)])
def test_a_trial_or_a_seed_that_the_others_lack_does_not_change_the_choice(fake, seed, lam, val):
    for number, (steady, lucky) in enumerate([(0.6, 0.4), (0.6, 0.4), (0.6, 0.7)]):
        fake(steady, 0.5, seed=number, lam=1.0)
        fake(lucky, 0.5, seed=number, lam=2.0)
    fake(val, 0.5, seed=seed, lam=lam)
    made = metasplit.report()
    assert made.records()[0]["lam"] == 1 and any(note.startswith("uneven seeds") for note in made.problems)


def test_a_search_does_not_hide_the_test_score_of_its_best_trial(fake):
    fake(0.6, 0.5, {"test": None}, lam=0.12345678)
    fake(0.6, 0.5, lam=0.123457)
    assert summary("test") == [(pytest.approx(50),)]
    fake(0.7, 0.5, {"test": None}, lam=2.0)
    assert summary("test") == [(None,)] and metasplit.report().problems[0].startswith("not scored")


@pytest.mark.parametrize(
    "change",
    [
        {"data__fingerprint": "other"},
        {"results": {"batch_norm": "inductive"}},
        {"eval__test_queries": 5},
        {"left_out__test": "abc"},
        {"steps": 9},
        {"model__filters": 64},
        {"encoder__name": "resnet18"},
    ],
    ids=str,
)
def test_unlike_runs_are_neither_pooled_nor_compared(fake, change):
    fake(0.5, 0.5)
    fake(0.6, 0.7, seed=1, **change)
    fake(0.6, 0.7, method__name="other", **change)
    made = metasplit.report()
    assert [record["seeds"] for record in made.records()] == [1, 1, 1] and not made.csv["differences"]


def test_failed_unfinished_unreadable_missing_and_repeated_runs_are_listed(fake, report):
    shutil.copytree(fake(0.5, 0.5, {"left_out_classes": {"val": [], "test": ["cat", "dog"]}}), "runs/copy")
    linked = fake(0.5, 0.5, seed=1, n1=3, n2=15)
    linked.symlink_to(linked.rename("elsewhere").resolve())
    Path("runs/loop").symlink_to(Path("runs").resolve())
    fake(0.5, 0.5, shot=1, method__name="other")
    for name, file in (("broken", "error.txt"), ("slow", "run.json"), ("cut", "results.json")):
        Path("runs", name).mkdir()
        Path("runs", name, file).write_text("out of luck")
    printed, latex = report(), Path("runs/report/report.tex").read_text()
    assert [row["seeds"] for row in records()] == ["1"] * 3
    wanted = "failed: broken: out of luck", "unfinished: slow", "unreadable: Cannot read runs/cut", "missing: other"
    for line in (*wanted, "missing: seed=1 of train-val", "duplicate: runs/", "(cat, dog)"):
        assert line in printed and line in latex


def test_rows_name_their_model_and_what_else_sets_them_apart(fake):
    fake(0.5, 0.5)
    fake(0.5, 0.5, inner__optimizer="ridge")
    fake(0.5, 0.5, model__name="projection", encoder__name="vit_small_patch14_dinov2.lvd142m")
    fake(0.5, 0.5, model__name="timm", model__args__model_name="resnet18")
    fake(0.5, 0.5, steps=0)
    assert {line[0] for line in lines("scores1")[1:]} == {
        *("train-val, conv4", "train-val, conv4, ridge head", "untrained, conv4"),
        *("train-val, dinov2+projection", "train-val, resnet18"),
    }


def test_no_key_reaches_a_name_or_a_caption(both):
    assert not [key for key in roles(Settings) if re.search("[._]", word(key))]
    both()
    both(model__source="0123456789abcdef", init_from="fedcba9876543210", eval__val_batches=2, train_queries=2)
    both(shot=1, outer__lr=0.5, cg__steps=9, method__args__my_rate=2)
    made = metasplit.report()
    grids = [*made.grids.values(), *made.charts.values()]
    text = str([table.title for table in made.tables()] + [[*grid.cells, grid.caption()] for grid in grids])
    assert "outer rate" in text and not re.findall(r"[a-z][._][a-z]|=|\bn[12]\b|\blam\b|[0-9a-f]{10}", text)


def test_a_row_or_any_part_of_its_name_can_be_renamed(both, report):
    both()
    report("names.train-val=iMAML: 1.0", "names.conv4=4", "names.train-train, conv4=no", "names.folder=My birds")
    assert [row["name"] for row in records()] == ["no", "iMAML: 1.0, 4"]
    assert "My birds" in Path("runs/report/scores1.tex").read_text()
    assert lines("differences1", names={"train-val": "iMAML"})[1][0] == "iMAML - train-train (conv4)"
    assert lines("differences1", names={"train-val": "A"}, reference="A")[1][1].startswith("-4.00")


@pytest.mark.parametrize(
    ("argument", "said"),
    [
        ("names.trainval=A", "train-val, conv4"),
        ("names.train-val=train-train", "different names"),
        ("names={train-val:A}", "names.train-val=iMAML"),
        ("reference=maml", "train-val, conv4"),
        ("studies=[absent]", "no subfolder"),
        ("by=lamda", "not a setting"),
    ],
)
def test_a_name_that_fits_nothing_stops_the_report(fake, report, argument, said):
    for method in METHODS.values():
        fake(0.5, 0.5, **method)
    assert said in report(argument, fails=True) and not Path("runs/report").exists()


def test_studies_are_declared_and_pooled_trials_are_never_silent(both, report):
    both("a/five")
    both("b", shift=0.2, lam=9.0)
    both("", shot=1)
    pooled = metasplit.report()
    assert [record["trials"] for record in pooled.records() if record["shot"] == 5] == [2, 2]
    assert all("pooled" in pooled.grids[name].table().title for name in ("scores1", "differences1", "split_effect"))
    assert sum(note.startswith("pooled") and "runs/a/five, runs/b" in note for note in pooled.problems) == 2
    apart = metasplit.report(studies=True)
    assert [apart.grids[f"{study}scores1"].table().rows[0][1][:5] for study in ("a/", "b/", "")] == [
        *("50.00", "70.00", "50.00")
    ]
    assert "pooled" not in str(apart)
    report("studies=[a/five]")
    assert {row["study"] for row in records()} == {"a/five", ""} and Path("runs/report/a/five/scores1.tex").is_file()
    Path("runs/report/mine.tex").touch()
    report("studies=false")
    assert not Path("runs/report/a/five/scores1.tex").exists() and Path("runs/report/mine.tex").exists()


def test_seeds_in_several_folders_are_one_row(fake):
    for seed in range(2):
        fake(0.5, 0.5, study=str(seed), seed=seed)
    made = metasplit.report()
    assert made.records()[0]["seeds"] == 2 and not made.problems


def test_a_method_is_not_reported_with_settings_that_it_never_reads(fake):
    fake(0.5, 0.5)
    for rate in (0.1, 0.2):
        fake(rate, 0.5, method__name="mine", method__args__rate=rate, **UNREAD)
    made = metasplit.report()
    assert not {"lam", "inner.optimizer", "inner.lr"} & made.records()[0].keys() and len(made.csv["differences"]) == 1
    assert "Also differing" not in made.grids["scores1"].caption()


def test_runs_of_an_earlier_release_are_seeds_or_duplicates_of_todays(fake):
    own, probes = {"method__name": "mine", "method__rule": "my.Rule"}, {"probes": {"method": {"precision": "float64"}}}
    later = dict.fromkeys(("train_queries", "outer__weight_decay", "eval__test_queries", "model__feature_blur"), ABSENT)
    for seed in (0, 1):
        fake(0.5, 0.4, seed=seed, **later)
        fake(0.5, 0.4, seed=seed, method__source="whole file", **own | later)
    for seed in (1, 2):
        fake(0.5, 0.7, seed=seed)
        fake(0.5, 0.7, probes, seed=seed, method__source="its class", method__behaviour="a", **own | UNREAD)
    made = metasplit.report()
    assert summary("method.name", "seeds", "trials") == [("mine", 3, 1), ("train-val", 3, 1)]
    assert made.records()[0]["test"] == pytest.approx(60) and sum("duplicate" in note for note in made.problems) == 2
    assert made.grids["scores1"].caption()["Code not compared between releases"] == "mine, conv4"
    fake(0.5, 0.7, probes, seed=3, method__source="edited", method__behaviour="a", **own | UNREAD)
    assert sorted(seeds for name, seeds in summary("method.name", "seeds") if name == "mine") == [1, 2, 2]


def test_seeds_that_were_scored_on_other_episodes_stop_the_report(fake, template):
    fake(0.5, 0.5)
    (fake(0.5, 0.5, {"test": template["test"] | {"fingerprint": "other"}}, seed=1) / "episodes.json").unlink()
    with pytest.raises(MetasplitError, match="different episodes"):
        metasplit.report()


def test_a_regression_prefers_the_lower_loss_and_keeps_other_task_sizes_apart(report):
    quick = {
        "steps": 1,
        "meta_batch": 2,
        "inner.steps": 2,
        "eval": {"episodes": 4, "val_episodes": 4, "inner_steps": 2},
    }
    sine = {
        (method, seed): metasplit.train(data="sine", method=method, seed=seed, **quick).results["test"]["loss"]
        for method, seed in itertools.product(METHODS, range(2))
    }
    linear = [metasplit.train(data="linear", lam=lam, **quick).results["val"]["loss"] for lam in (0.1, 10)]
    metasplit.train(data="linear", **quick | {"data.n": 10})
    for run in Path("runs").glob("*sine*"):
        metasplit.evaluate(run, shot=5)
    report()
    made = metasplit.report()
    assert {r["data.n"]: r["val"] for r in made.records() if r["trials"] == 2} == {20: pytest.approx(min(linear))}
    assert sorted(r["data.n"] for r in made.records() if "data.n" in r) == [10, 20]
    gap = sum(sine["train-val", seed] - sine["train-train", seed] for seed in range(2)) / 2
    ((point, cell),) = made.grids["split_effect"].cells.items()
    assert point == ("10-shot", 2) and cell.mean == pytest.approx(gap, rel=1e-3, abs=1e-6)
    assert float(records("differences.csv")[0]["mean"]) == cell.mean
    assert made.grids["evaluation_differences1"].columns == ["5-shot", "10-shot"]
    assert {"learning_curves_sine_10-shot", "learning_curves_linear_10-examples"} < set(made.charts)
    (one,) = (one for one in made.rows if one.fixed["data.name"] == "sine" and one.has_split)
    better = Comparison(one, one, "test", Estimate(-1.0, 0.1, 0.1, 0.1), 2)
    assert better.verdict == "first is better"

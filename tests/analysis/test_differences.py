"""The paired differences, and what stands beside a figure."""

import itertools
from pathlib import Path

import numpy as np
import pytest

import metasplit
from metasplit.analysis.plots import draw
from metasplit.runs.leaks import Leak
from tests.analysis.conftest import METHODS, add_evaluation, edit, lines, records

MINI = {"data__name": "mini-imagenet", "way": 5, "train_way": 20, "model__filters": 32, "eval__test_queries": 15}
ON_MINI = {
    "train-val": MINI | {"n1": 60, "n2": 60},
    "train-train": MINI | METHODS["train-train"] | {"method__rule": "envelope", "n1": 120, "n2": 120},
}
STANDARD = {"data_details": {"standard": True}}


def means(grid):
    return {place: round(cell.mean, 2) for place, cell in grid.cells.items()}


@pytest.mark.parametrize("bare", [False, True])
def test_methods_by_shot_and_their_paired_differences_over_seeds(both, bare):
    both(shot=5)
    both(shot=1, shift=-0.2, lam=7.0)
    for path in Path("runs").glob("*/episodes.json") if bare else []:
        path.unlink()
    made = metasplit.report()
    # t(2) = 4.303, and the seeds' deviations are 10, 11 and 1.
    scores = made.grids["scores1"].table()
    assert scores.header == ["method", "3-way 1-shot", "3-way 5-shot"]
    episodes = (1.96 if bare else 2.3646) / 7**0.5  # a run's own interval, or t(7)
    assert scores.rows == [
        [
            name,
            *(f"{mean:.2f} ± {np.hypot(4.30265 * seeds / 3**0.5, episodes * (1 + mean / 100)):.2f}" for mean in means),
        ]
        for name, seeds, means in [("train-train, conv4", 10, (30, 50)), ("train-val, conv4", 11, (34, 54))]
    ]
    assert made.grids["differences1"].table().rows == [["train-val - train-train (conv4)", *["+4.00 ± 2.48†"] * 2]]
    assert ("no episodes.json" in str(made)) == bare
    assert made.csv["differences"][0]["verdict"] == "first is better" + " on these episodes" * bare


@pytest.mark.parametrize("bare", [False, True])
def test_seeds_that_agree_leave_a_score_the_interval_over_its_episodes(fake, bare):
    for seed in range(3):
        folder = fake(0.5, 0.5, seed=seed)
        if bare:
            (folder / "episodes.json").unlink()
    made, wanted = metasplit.report(), (1.96 if bare else 2.3646) * 1.5 / 7**0.5
    (row,), table = made.records(), made.grids["scores1"].table()
    assert (row["test_ci95"], row["test_ci95_seeds"]) == pytest.approx((wanted, 0), abs=1e-3)
    assert table.rows[0][1] == f"50.00 ± {wanted:.2f}" and "3 seeds and episodes together" in table.text()


def test_a_difference_has_the_interval_that_judges_it_and_one_seed_gets_no_verdict(fake):
    """The seeds agree exactly, and the episodes do not."""
    gaps = 0.04 + np.tile([-0.1, 0.1], 4)
    wanted = 2.3646 * 100 * gaps.std(ddof=1) / 8**0.5  # t(7)
    for seed, verdict in enumerate(["none from one seed", "within the interval"]):
        for name, method in METHODS.items():
            scores = 0.5 + gaps * (name == "train-val")
            edit(fake(0.5, scores.mean(), seed=seed, **method) / "episodes.json", test={"accuracy": list(scores)})
        made = metasplit.report()
        (row,) = made.csv["differences"]
        assert (row["ci95"], row["verdict"]) == (pytest.approx(wanted, 1e-4), verdict)
        assert {made.grids[name].table().rows[0][1] for name in ("differences1", "split_effect")} == {
            f"+4.00 ± {wanted:.2f}"
        }


def test_rows_are_compared_at_equal_budgets_and_along_pre_training(fake):
    fake(0.5, 0.6, steps=4, meta_batch=5, method__name="other")
    fake(0.5, 0.5, steps=5, meta_batch=4, eval__val_episodes=9)
    fake(0.5, 0.8, steps=5, meta_batch=4, pretrain__epochs=1.0, pretrain__lr=0.1)
    fake(0.5, 0.5, steps=5, meta_batch=5, method__name="longer")
    made = metasplit.report()
    assert sorted(means(made.grids["differences1"]).values()) == [10, 30]
    assert [note.split()[2] for note in made.problems if note.startswith("not compared")] == ["longer,"]


def test_among_many_rows_each_meets_only_the_best_on_validation(fake):
    for number in range(17):
        fake(0.5 + number / 100, 0.9 - number / 100, method__name=f"m{number:02}")
    made = metasplit.report()
    assert [row["second"] for row in made.csv["differences"]] == ["m16, conv4"] * 16
    assert made.charts["learning_curves_folder_3-way-5-shot"].rows[::9] == ["m16, conv4", "m07, conv4"]


def test_a_reference_that_saw_no_tasks_meets_every_row_and_the_split_is_plotted_against_the_budget(both, fake, report):
    for (data, sign), shot in itertools.product({"aaaaaa0": 1, "bbbbbb0": -1}.items(), (1, 5)):
        where = {"data__fingerprint": data, "shot": shot, "train_shot": shot}
        for steps in (10, 100):
            both(lead=sign * shot * steps / 100, steps=steps, eval__every=steps // 5, **where)
        for seed in range(3):
            fake(
                0.3,
                0.3 + 0.1 * seed,
                seed=seed,
                steps=0,
                **METHODS["train-train"] | where | {"method__name": "baseline"},
            )
    made = metasplit.report(reference="baseline", names={"folder aaaaaa": "A", "folder bbbbbb": "B"})
    assert [list(line) for line in made.grids["differences1"].table().rows][::3] == [
        ["train-train, 20 tasks - baseline (conv4)", "+10.00 ± 0.09†", "+10.00 ± 0.09†"],
        ["train-val, 200 tasks - baseline (conv4)", "+11.00 ± 2.49†", "+15.00 ± 2.49†"],
    ]
    assert means(made.grids["split_effect"]) == {
        (f"{name}, 3-way {shot}-shot", tasks): sign * shot * tasks / 200
        for (name, sign), shot, tasks in itertools.product({"A": 1, "B": -1}.items(), (1, 5), (20, 200))
    }
    assert all(cell.spread == pytest.approx(2.48, abs=0.01) for cell in made.grids["split_effect"].cells.values())
    report("reference=train-train")  # one at each budget
    assert sorted({(row["first"], row["second"]) for row in records("differences.csv")}) == [
        (f"train-val, conv4, {tasks} tasks", f"train-train, conv4, {tasks} tasks") for tasks in (20, 200)
    ]


@pytest.mark.parametrize(
    ("other", "said"),
    [
        ({"lam": 9.0}, "λ"),
        ({"model__feature_length": 100.0}, "feature length"),
        ({"model__feature_length": None}, None),
        ({"method__adapt": "head"}, None),
        ({"inner__optimizer": "ridge"}, None),
    ],
    ids=str,
)
def test_the_splits_effect_needs_methods_that_differ_only_in_their_tuning(fake, other, said):
    fake(0.5, 0.5, model__feature_length=30.0)
    fake(0.5, 0.5, **METHODS["train-train"] | {"model__feature_length": 30.0} | other)
    effect = metasplit.report().grids.get("split_effect")
    assert (effect and effect.caption()["Also differing"]) == said


def test_the_splits_effect_over_training_is_paired_by_seed(both):
    both()
    cells = metasplit.report().charts["split_effect_over_training"].cells.values()
    assert [(cell.mean, cell.spread) for cell in cells] == [
        pytest.approx(pair, abs=0.01) for pair in ((2, 1.24), (4, 2.48))
    ]


def test_validation_scores_are_named_by_their_own_way(both):
    both(way=20, eval__val_way=5, shot=1)
    both(way=20, eval__val_way=5, shot=5)
    both(way=5, shot=5)
    made = metasplit.report()
    assert made.charts["split_effect_over_training"].rows == ["5-way 5-shot", "5-way 1-shot"]
    assert "way" not in made.charts["split_effect_over_training"].caption().get("Also differing", "")
    assert made.grids["split_effect"].rows == ["5-way 5-shot", "20-way 1-shot", "20-way 5-shot"]
    assert made.grids["split_effect"].rows == made.grids["scores1"].columns
    caption = made.charts["learning_curves_folder_20-way-1-shot"].caption()
    assert (caption["Task"], caption["Test task"]) == ("5-way 1-shot", "20-way 1-shot")
    titles = [table.title for table in made.details if table.title.startswith("Scores in detail")]
    assert [title.partition("Task: ")[2] for title in titles] == [
        "5-way 5-shot.",
        "20-way 1-shot. Validation task: 5-way 1-shot.",
        "20-way 5-shot. Validation task: 5-way 5-shot.",
    ]


def test_a_caption_promises_no_interval_that_one_seeds_history_lacks(fake, both):
    for method in METHODS.values():
        fake(0.5, 0.5, shot=1, **method)
    assert metasplit.report().charts["split_effect_over_training"].caption()["Interval"] == "none, from one seed"
    both(shot=5)
    assert metasplit.report().charts["split_effect_over_training"].caption()["Interval"] == "95% over 3 seeds"


def test_differences_at_one_budget_stand_together(both):
    both(shot=1)
    both(shot=5)
    (axes,) = draw(metasplit.report().grids["split_effect"]).axes
    first, second = (line[0].get_xdata()[0] for line in axes.containers)
    assert 0 < (second - first) / np.ptp(axes.get_xlim()) < 0.1


def test_a_caption_lists_what_short_names_hide(both, fake):
    both(shot=5, train_shot=5)
    both(shot=1, train_shot=1)
    assert list(metasplit.report().grids["scores1"].caption())[-2:] == ["Queries a class", "Interval"]
    both(shot=2, train_shot=2, steps=40)
    fake(0.1, 0.1, lam=9.0)
    fake(0.5, 0.5, {"best_step": 0}, method__name="other", model__filters=64)
    grid = metasplit.report().grids["scores1"]
    differing, trials, kept, _ = list(grid.caption().values())[-4:]
    assert differing == "filters, steps" and trials.startswith("2 for train-val") and kept.startswith("other")
    assert ["other, conv4", "", "", "50.00 ± 1.34 (1)"] in grid.table().rows


def test_a_possible_leak_of_one_seed_marks_every_table(fake, report):
    for settings, seed in itertools.product([{}, {"n1": 3, "n2": 15}, METHODS["train-train"]], range(2)):
        leaks = [Leak.IMAGENET] * (seed == 1 and "method__name" not in settings)
        add_evaluation(fake(0.5, 0.5, {"possible_leaks": leaks}, "", 0.6, seed=seed, **settings), 2, 0.7, 0.8)
    report()
    made = metasplit.report()
    assert {"split_effect_transductive", "evaluation_differences2"} < set(made.grids)
    assert all(Leak.IMAGENET in str(chart.caption()) for chart in made.charts.values())
    for table in made.tables():
        assert Leak.IMAGENET in table.title
        assert all(("‡" in str(line)) != line[0].startswith("train-train") for line in table.rows)
    for path in Path("runs/report").glob("*.csv"):
        marked = [(bool(row["possible_leaks"]), row.get("method")) for row in records(path.name)]
        assert marked and all(is_marked == (method != "train-train") for is_marked, method in marked)


def test_scores_on_other_data_are_paired_and_only_they_carry_its_leaks(fake):
    for (name, method), seed in itertools.product(METHODS.items(), range(2)):
        folder, lead = fake(0.5, 0.5, transductive=0.6, seed=seed, **method), 0.03 * (name == "train-val")
        other = {"data": "omniglot", "possible_leaks": [Leak.OTHER_DATA]}
        add_evaluation(folder, 5, 0.7 + lead, 0.8 - lead, {"data.fingerprint": "0123456789"}, **other)
    made = metasplit.report()
    for number, difference in ((1, "+3.00"), (2, "-3.00")):
        table = made.grids[f"evaluation_differences{number}"].table()
        assert "omniglot" in table.title and [line[1:] for line in table.rows] == [[f"{difference} ± 0.00†‡"]]
    assert "‡" not in made.grids["scores1"].table().text()
    assert {"data", "way", "shot"} < set(made.details[-1].header)


def test_each_batch_norm_has_its_own_tables_and_its_own_published_figures(fake):
    for (name, method), seed in itertools.product(ON_MINI.items(), range(2)):
        lead = 0.02 * (name == "train-val")
        folder = fake(0.5, 0.4 + lead, STANDARD, transductive=0.45 - lead, seed=seed, **method)
        add_evaluation(folder, 20, 0.2 + lead, 0.3 - lead)
    made = metasplit.report()
    for suffix, number, mode, difference in (("", 1, "inductive", 2), ("_transductive", 2, "transductive", -2)):
        for name in (f"differences1{suffix}", f"split_effect{suffix}", f"evaluation_differences{number}"):
            assert set(means(made.grids[name]).values()) == {difference}
            assert made.grids[name].caption()["Batch norm"] == mode
    assert [(row["published"], row["published_transductive"]) for row in made.records()] == [
        ("64.15 (Zhou et al.)", "67.43 ± 0.89"),
        ("", "63.56 ± 0.95"),
    ]
    assert [(row["batch_norm"][0], round(row["score"]), row["published"][:5]) for row in made.csv["evaluations"]] == [
        *(("i", 20, "33.61"), ("t", 30, "34.30"), ("i", 22, ""), ("t", 28, "21.32"))
    ]


@pytest.mark.parametrize(
    ("standard", "change", "expected"),
    [
        (True, {"data__augment": True}, "63.56 ± 0.95 (ours adds augmentation)"),
        (
            True,
            {"outer__optimizer": "muon", "outer__weight_decay": 0.1},
            "63.56 ± 0.95 (ours adds outer weight decay, Muon)",
        ),
        (False, {}, ""),
        (True, {"train_tasks": 16}, ""),
        (True, {"init_from": "abc"}, ""),
        (True, {"model__feature_blur": True}, ""),
        (True, {"model__prior_images": 10}, ""),
        (True, {"encoder__name": "resnet18"}, ""),
        (True, {"data__name": "arrays"}, ""),
    ],
    ids=str,
)
def test_published_figures_stand_only_beside_the_papers_protocol(fake, standard, change, expected):
    fake(0.5, 0.5, {"data_details": {"standard": standard}}, **ON_MINI["train-val"] | change)
    assert metasplit.report().records()[0]["published"] == expected


def test_real_evaluations_stand_beside_the_runs_own_test_and_name_only_the_changes_that_count(tiny):
    run = metasplit.train(**tiny | {"steps": 1, "inner.optimizer": "ridge"})
    further = metasplit.evaluate(run, shot=1)
    metasplit.evaluate(run, shot=1, lam=2.0)
    header, plain, changed = lines("evaluations1")
    assert header == ["method", "3-way 1-shot", "3-way 5-shot"] and changed[::2] == ["train-train, conv4, λ 2", ""]
    for cell, scores in zip(plain[1:], (further, run.results), strict=True):
        assert cell.startswith(f"{100 * scores['test']['accuracy']:.2f} ±")

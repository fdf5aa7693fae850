"""What stands beside a figure: the interval that decides, the mark of a leak, the other protocol and the paper's."""

import itertools
import json
from pathlib import Path

import numpy as np
import pytest

import metasplit
from metasplit.analysis.plots import draw
from metasplit.config.automatic import inner_loop_for
from metasplit.models.pretrained import SEEN_IMAGENET
from tests.analysis.conftest import records
from tests.analysis.test_paper import ARMS, lines

MINI = {"data__name": "mini-imagenet", "way": 5, "train_way": 20, "model__filters": 32, "eval__test_queries": 15}
MINI_ARMS = {
    "train-val": MINI | {"n1": 60, "n2": 60},
    "train-train": MINI | ARMS["train-train"] | {"method__rule": "envelope", "n1": 120, "n2": 120},
}
STANDARD = {"data_details": {"standard": True}}
UNRECORDED = "init_from was trained on other data or other splits, which may hold these test classes."


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def add_evaluation(folder, way, inductive, transductive, **more):
    results = json.loads((folder / "results.json").read_text())
    content = {key: results[key] for key in ("format_version", "shot", "best_step")} | {"batch_norm": "inductive"}
    content |= {"data": results["identity"]["data.name"], "way": way, "warnings": [], "split": "test"}
    content["protocol"] = {"model.source": None, "eval.test_queries": results["identity"].get("eval.test_queries", 1)}
    for suffix, score in (("", inductive), ("_transductive", transductive)):
        content[f"test{suffix}"] = {"accuracy": score, "ci95": 0.0, "episodes": 8, "fingerprint": f"{way} ways"}
        content[f"per_episode{suffix}"] = {"accuracy": [score] * 8}
    (folder / "evaluations").mkdir(exist_ok=True)
    (folder / "evaluations" / f"{way}.json").write_text(json.dumps(content | more))


def test_a_difference_is_shown_and_drawn_with_the_interval_that_judges_it(fake, report):
    """The seeds agree exactly, and the episodes do not."""
    gaps = 0.04 + np.tile([-0.1, 0.1], 4)
    for (name, arm), seed in itertools.product(ARMS.items(), range(3)):
        scores = 0.5 + gaps * (name == "train-val")
        edit(fake(0.5, scores.mean(), seed=seed, **arm) / "episodes.json", test={"accuracy": list(scores)})
    wanted = 2.3646 * 100 * gaps.std(ddof=1) / 8**0.5  # t(7)
    printed, made = report(), metasplit.report()
    assert "± 0.00" not in printed.partition("Paired differences")[2] and f"-4.00 ± {wanted:.2f}" in printed
    (row,) = records("differences.csv")
    assert (float(row["ci95"]), row["verdict"]) == (pytest.approx(wanted, 1e-4), "within the interval")
    for name in ("differences1", "split_effect"):
        assert lines(name)[1][1] == f"+4.00 ± {wanted:.2f}"
        assert rf"+4.00 $\pm$ {wanted:.2f}" in Path(f"runs/report/{name}.tex").read_text()
        figure = draw(made.grids[name])
        ((low, _), (high, _)) = figure.axes[0].collections[0].get_segments()[0]
        assert (low, high) == pytest.approx((4 - wanted, 4 + wanted), 1e-3)
        assert "3 seeds and episodes together" in figure.get_suptitle()


@pytest.mark.parametrize("warning", [SEEN_IMAGENET, UNRECORDED])
def test_a_possible_leak_of_one_seed_marks_every_table_and_plot(fake, report, warning):
    varied = [{}, {"n1": 3, "n2": 15}, {"train_tasks": 4}, {"lam": 9.0}, ARMS["train-train"]]
    for settings, seed in itertools.product(varied, range(2)):
        leaks = seed == 1 and "method__name" not in settings
        folder = fake(
            0.4 if "lam" in settings else 0.5, 0.5, {"warnings": [warning] * leaks}, "", 0.6, seed=seed, **settings
        )
        add_evaluation(folder, 2, 0.7, 0.8)
    report()
    made = metasplit.report()
    assert {"split_effect_transductive", "evaluation_differences2", "table1_lam"} < set(made.grids)
    assert len(made.charts) == 6
    for table in made.tables():
        assert "‡ The weights may have seen" in table.title and all(
            "‡" in form for form in (table.text(), table.html())
        )
        for line in table.rows:
            assert ("‡" in str(line)) == ("train-train" not in str(line) or "difference" in table.title.lower())
    for one in (*made.grids.values(), *made.charts.values()):
        figure = draw(one)
        marks = [text.get_text() for text in (*figure.legends[0].texts, *figure.axes[0].texts)]
        assert "‡ The weights may have seen" in figure.get_suptitle() and "‡" in str(marks)
    for path in Path("runs/report").glob("*.tex"):
        assert all(one.count(r"\ddagger") > 1 for one in path.read_text().split(r"\begin{table}")[1:] if "-val" in one)
    for path in Path("runs/report").glob("*.csv"):
        marked = [(bool(row["possible_leaks"]), row.get("method", "")[:11]) for row in records(path.name)]
        assert marked and all(is_marked == (method != "train-train") for is_marked, method in marked)


def test_an_evaluation_on_other_data_is_marked_and_the_runs_own_score_is_not(fake):
    add_evaluation(fake(0.5, 0.5, transductive=0.6), 2, 0.7, 0.8, warnings=[UNRECORDED])
    assert ["‡" in cell for cell in lines("evaluations1")[1][1:]] == [True, False]
    assert "‡" not in metasplit.report().grids["scores1"].table().text()


def test_runs_that_left_out_classes_say_so_and_share_no_table_with_others(fake):
    fake(0.5, 0.5)
    fake(0.5, 0.9, {"left_out_classes": {"val": [], "test": ["cat", "dog"]}}, **ARMS["train-train"])
    made = metasplit.report()
    assert ["without 2 test classes" in made.grids[f"scores{number}"].subject for number in (1, 2)] == [False, True]
    assert "left out: 1: the weights had seen 2 of the test classes (cat, dog)" in made.problems
    assert "split_effect" not in made.grids


def test_table_1_has_a_row_for_each_method_under_both_protocols_beside_the_published_figures(fake, report):
    for (name, arm), seed, way in itertools.product(MINI_ARMS.items(), range(2), (5, 20)):
        score, task = 2 / way + 0.01 * seed, {"way": way, "eval__val_way": 5 if way == 20 else None}
        lead = 0.02 * (name == "train-val")
        fake(0.5, score + lead, STANDARD, transductive=score + 0.05 - lead, seed=seed, **arm | task)

    def means(name):
        return [[line[0], *(cell.split()[0] for cell in line[1:])] for line in lines(name)[1:]]

    assert means("scores1") == [["train-train", "40.50", "10.50"], ["train-val", "42.50", "12.50"]]
    assert means("scores1_transductive") == [["train-train", "45.50", "15.50"], ["train-val", "43.50", "13.50"]]
    made = metasplit.report()
    for suffix, mode, difference in (("", " inductive", "+2.00"), ("_transductive", " transductive", "-2.00")):
        assert means(f"differences1{suffix}") == [["train-val - train-train", difference, difference]]
        assert [line[1] for line in means(f"split_effect{suffix}")] == [difference] * 2
        assert all(mode in made.grids[name + suffix].subject for name in ("scores1", "differences1", "split_effect"))
    assert "also differ" not in report()
    assert "5-way" in made.charts["table2_tasks_seen"].subject  # the way of its validation
    assert [(row["published"], row["published_transductive"]) for row in records()] == [
        ("64.15 (Zhou et al.)", "67.43 ± 0.89"),
        ("", "63.56 ± 0.95"),
        ("33.61 (Zhou et al.)", "34.30 ± 0.41"),
        ("", "21.32 ± 0.54"),
    ]
    for table in made.tables():
        assert "67.43" not in table.text() or "transductive" in table.title
        assert "64.15" not in table.text() or "inductive" in table.title
    assert [row["eval.batch_norm"] for row in records("differences.csv")] == ["inductive", "transductive"] * 2


def test_scores_from_evaluate_have_both_protocols_their_differences_and_the_published_figures(fake, report):
    for (name, arm), seed in itertools.product(MINI_ARMS.items(), range(2)):
        lead = 0.02 * (name == "train-val")
        add_evaluation(fake(0.5, 0.5, STANDARD, transductive=0.6, seed=seed, **arm), 20, 0.2 + lead, 0.3 - lead)
    report()
    assert [
        (row["batch_norm"], round(float(row["score"])), row["published"][:5]) for row in records("evaluations.csv")
    ] == [
        ("inductive", 20, "33.61"),
        ("transductive", 30, "34.30"),
        ("inductive", 22, ""),
        ("transductive", 28, "21.32"),
    ]
    assert [lines(f"evaluation_differences{number}")[1][-1] for number in (1, 2)] == ["+2.00 ± 0.00†", "-2.00 ± 0.00†"]
    assert [float(row["mean"]) for row in records("evaluation_differences.csv")] == pytest.approx([-2, 2])


def test_the_effect_of_the_split_names_each_rows_batch_norm_where_they_differ(fake):
    for arm, transductive in itertools.product(ARMS.values(), (None, 0.6)):
        fake(0.5, 0.5, transductive=transductive, **arm)
    assert sorted(row.split(", ")[-1] for row in metasplit.report().grids["split_effect"].rows) == [
        "inductive",
        "transductive",
    ]


def test_other_numbers_of_test_queries_are_another_table(fake):
    fake(0.5, 0.5, eval__test_queries=15)
    fake(0.5, 0.5, eval__test_queries=5, seed=1)
    assert [lines(name)[1][1] for name in ("scores1", "scores2")] == ["50.00 ± 1.34"] * 2


@pytest.mark.parametrize("held", [{}, {"inner.steps": 3}, {"inner.steps": 3, "cg.steps": 2, "eval.inner_steps": 10}])
def test_a_sweep_over_lam_is_one_curve_whether_the_steps_follow_it_or_are_held(fake, held):
    for lam in (5.0, 50.0, 500.0, 5000.0):
        loop = inner_loop_for(lam, 300.0, 20) | held
        fake(0.6 if lam == 500 else 0.5, 0.5, lam=lam, train_way=20, model__feature_length=300.0, **loop)
    curves = metasplit.report().charts["table1_lam"].curves
    assert {str(name): list(points) for name, points in curves.items()} == {"train-val": [5, 50, 500, 5000]}


def test_the_diagnostics_say_how_far_the_backbone_and_the_head_moved(fake, report):
    fake(0.5, 0.5, {"diagnostics": {"backbone_moved": 0.00123, "head_moved": 0.045}})
    assert all(part in report() for part in ("backbone moved", " 0.0012 ", "head moved", " 0.045 "))
    assert float(records()[0]["backbone_moved"]) == 0.00123


def test_a_real_run_has_both_scores_in_its_report_and_its_card(tiny, cli):
    run = metasplit.train(**tiny | {"steps": 0})
    further = metasplit.evaluate(run, shot=1)
    edit(Path(further["path"]), warnings=[UNRECORDED])
    cli("export", f"run={run.path}", "output=export")
    card, printed = Path("export/README.md").read_text(encoding="utf-8").splitlines(), str(metasplit.report())
    for record, (mode, name) in itertools.product(
        (run.results, further), (("inductive", "test"), ("transductive", "test_transductive"))
    ):
        figure = f"{100 * record[name]['accuracy']:.2f}"
        (line,) = (line for line in card if all(f"| {cell} " in line for cell in ("test", record["shot"], mode)))
        assert figure in line and figure in printed and ("‡" in line) == (record is further)
    assert any(line.startswith("‡ The weights may have seen") for line in card)

"""The compact tables, their LaTeX and their plots."""

import itertools
import json
import shutil
import subprocess
from pathlib import Path

import pytest
from matplotlib.collections import LineCollection, PolyCollection

import metasplit
from metasplit.analysis import comparisons, labels
from metasplit.analysis.plots import draw, render
from metasplit.analysis.report import make_report
from metasplit.models.pretrained import SEEN_IMAGENET, overlap_warnings
from metasplit.models.settings import ModelSettings
from tests.analysis.conftest import records

ARMS = {
    "train-val": {},
    "train-train": {"method__name": "train-train", "method__split": "whole", "n1": 18, "n2": 18},
}
NAMES = ["λ-prox Λ", "naïve_Ω & 100% $x^2$ #1", "原型网络", "прототип", "🙂", "e\u0301ą\x07", "[a]*\\{", "W" * 70]


@pytest.fixture
def arms(fake):
    """train-val leads by 3, 4 and 5 points, on seeds that differ by far more."""

    def write(study="", shift=0.0, **settings):
        for (name, arm), seed in itertools.product(ARMS.items(), range(3)):
            score = 0.4 + shift + 0.1 * seed + (0.03 + 0.01 * seed) * (name == "train-val")
            fake(score, score, study=study, seed=seed, **arm | settings)

    return write


def lines(name, **keywords):
    table = metasplit.report(**keywords).grids[name].table()
    return [list(table.header), *table.rows]


@pytest.mark.parametrize("bare", [False, True])
def test_methods_by_shot_and_their_paired_differences_over_seeds(arms, report, bare):
    arms(shot=5)
    arms(shot=1, shift=-0.2, lam=7.0)
    for path in Path("runs").glob("*/episodes.json") if bare else []:
        path.unlink()
    # t(2) = 4.303, and the seeds' deviations are 10, 11 and 1.
    assert lines("scores1") == [
        ["method", "3-way 1-shot", "3-way 5-shot"],
        ["train-train", "30.00 ± 24.84", "50.00 ± 24.84"],
        ["train-val", "34.00 ± 27.33", "54.00 ± 27.33"],
    ]
    assert lines("differences1")[1:] == [["train-val - train-train", "+4.00 ± 2.48†", "+4.00 ± 2.48†"]]
    assert ("no episodes.json: 12 runs" in report()) == bare
    assert records("differences.csv")[0]["verdict"] == "second is better" + " on these episodes" * bare


def test_captions_say_that_arms_were_tuned_apart(fake):
    for (name, arm), seed in itertools.product(ARMS.items(), range(2)):
        fake(0.5, 0.5, seed=seed, lam=len(name), **arm)
    grids = metasplit.report().grids
    assert all("also differ in lam." in grids[name].remarks for name in ("scores1", "differences1", "split_effect"))
    assert grids["split_effect"].rows[0].endswith("(tuned apart)")


@pytest.mark.parametrize("other", [{"model__feature_length": 100.0}, {}], ids=str)
def test_the_split_is_isolated_between_two_feature_lengths_but_not_from_a_free_one(fake, other):
    fake(0.5, 0.5, model__feature_length=30.0)
    fake(0.5, 0.5, **ARMS["train-train"] | other)
    effect = metasplit.report().grids.get("split_effect")
    assert "differ in model.feature_length" in effect.remarks if other else effect is None


def test_a_score_from_before_the_first_episode_is_not_passed_off_as_the_methods(fake):
    for (name, arm), seed in itertools.product(ARMS.items(), range(2)):
        fake(0.5, 0.5, {"best_step": 2 * seed if name == "train-val" else 2}, seed=seed, pretrain__epochs=1.0, **arm)
    made = metasplit.report()
    for name in ("scores1", "differences1", "split_effect"):
        kept = made.grids[name].table().title.partition("before the first episode for ")[2]
        assert kept.startswith("train-val") and kept.endswith("(1 of 2 runs).") and "train-train" not in kept
    assert "pre-trained" in made.grids["scores1"].subject
    assert sum(meta_model.startswith("step 0: train-val") for meta_model in made.problems) == 1


def test_a_table_alone_has_its_label_its_backbone_and_the_imagenet_warning(fake, report):
    model = ModelSettings(args={"model_name": "resnet18.a1_in1k", "pretrained": True})
    fake(0.5, 0.5, {"warnings": overlap_warnings(model, "cifar-fs")}, model__args__model_name="resnet18")
    report()
    text = Path("runs/report/scores1.tex").read_text(encoding="ascii")
    assert all(part in text for part in (r"\label{tab:scores1}", "resnet18", "pretrained on ImageNet"))


def test_a_caption_names_what_else_changes_from_column_to_column(arms):
    arms(shot=5, train_shot=5)
    arms(shot=1, train_shot=1)
    assert "Columns" not in metasplit.report().grids["scores1"].remarks
    arms(shot=2, train_shot=2, steps=40, pretrain__epochs=1.0, pretrain__lr=0.1)
    grids = metasplit.report().grids
    assert all(
        "Columns also differ in steps, pretrain.epochs." in grids[n].remarks for n in ("scores1", "differences1")
    )


def test_a_baseline_is_in_the_caption_and_the_notes(arms, fake):
    arms()
    fake(0.7, 0.7, method__name="baseline", steps=0, pretrain__epochs=1.0, model__filters=64, outer__lr=9.0)
    made = metasplit.report()
    assert made.grids["scores1"].remarks == "Rows also differ in model.filters, pretrain.epochs."
    assert [note.split()[2] for note in made.problems if note.startswith("not compared")] == ["baseline"]


def test_a_caption_counts_the_trials(arms, fake):
    arms()
    for seed in range(3):
        fake(0.1, 0.1, seed=seed, lam=9.0)
    assert "unequally many trials: train-val (2). The rest had one." in metasplit.report().grids["scores1"].remarks
    arms(lam=9.0)
    assert "each row's settings among 2 trials." in metasplit.report().grids["scores1"].remarks


def test_the_effect_across_studies_names_each_rows_budget_and_head(arms):
    arms("a", steps=10, meta_batch=100)
    arms("b", steps=10, meta_batch=100, inner__optimizer="ridge")
    arms("c", steps=30, meta_batch=100, model__filters=64)
    effect = make_report(Path("runs"), studies=True).grids["split_effect"]
    assert effect.rows == ["a", "b: ridge head", "c: 3,000 tasks seen"]
    assert "gradient steps, 1,000 tasks seen unless shown" in effect.subject and "model.filters" in effect.remarks


def test_other_seeds_of_the_same_arms_are_a_finding_and_the_same_seeds_are_not(fake):
    for study, seeds in {"first": (0, 1, 2), "part": (0, 1), "second": (3, 4)}.items():
        for seed, arm in itertools.product(seeds, ARMS.values()):
            fake(0.5, 0.5, study=study, seed=seed, **arm)
    assert make_report(Path("runs"), studies=True).grids["split_effect"].rows == ["first", "second"]


def test_a_curve_and_every_plot_carry_the_caveats(fake):
    fake(0.5, 0.5, {"best_step": 0}, lam=1.0)
    fake(0.4, 0.4, {"best_step": 2}, lam=2.0)
    made = metasplit.report()
    assert "first episode for train-val at 1 (1 of 1 run)." in made.grids["table1_lam"].table().title
    drawn = made.grids["scores1"], made.charts["table1_lam"], made.charts["table1_tasks_seen"]
    assert ["before the first episode" in draw(one).get_suptitle() for one in drawn] == [True, True, False]


def test_a_curve_over_lam_names_the_rate_that_it_holds(fake):
    for lam, rate in itertools.product((0.1, 1.0), (0.002, 0.005)):
        fake(0.5 - rate, 0.5, lam=lam, outer__lr=rate)
    assert lines("table1_lam")[0] == ["lam", "train-val, outer.lr=0.002"]


def test_one_seed_and_unequal_budgets_are_marked(arms, fake):
    arms()
    fake(0.5, 0.5, method__name="longer", steps=40)
    table = metasplit.report().grids["scores1"].table()
    assert table.rows[0] == ["longer", "50.00 ± 1.34*"]
    assert "over 3 seeds; * has one seed, over episodes" in table.title and "also differ in steps" in table.title


def test_a_cell_with_fewer_seeds_says_how_many(arms, fake):
    arms()
    assert "Brackets" not in metasplit.report().grids["scores1"].table().title
    for seed in (0, 1):
        fake(0.5, 0.5, method__name="other", seed=seed)
    table = metasplit.report().grids["scores1"].table()
    assert [name for name, cell in table.rows if cell.endswith(")")] == ["other"]
    assert ["other", "50.00 ± 0.00 (2)"] in table.rows and "cell with fewer than 3" in table.title


def test_studies_in_subfolders_get_tables_and_plots_of_their_own(arms, fake, report):
    arms("arms/five", shot=5)
    arms("arms/one", shot=1)
    for lam, shift in ((0.01, 0.0), (1.0, 0.2)):
        arms("lam", shift, lam=lam)
    for pool in (4, None, 2):
        arms("pool", train_tasks=pool)
    arms("pretraining")
    arms("pretraining", 0.1, pretrain__epochs=10.0, pretrain__lr=0.005, pretrain__augment="shift")
    made = metasplit.report()
    assert [study.name for study in made.studies] == ["arms", "lam", "pool", "pretraining"]
    assert lines("arms/scores1")[1][1:] == ["50.00 ± 24.84"] * 2  # the better λ of another study stays there
    assert [line[:2] for line in lines("lam/table1_lam")] == [
        ["lam", "train-train"],
        ["0.01", "50.00 ± 24.84"],
        ["1", "70.00 ± 24.84"],
    ]
    assert [line[0] for line in lines("pool/scores1")[1:]] == ["2 tasks", "4 tasks", "every task new"]
    assert ["train-val: pre-trained for 10 epochs - from scratch", "+10.00 ± 0.09†"] in lines(
        "pretraining/differences1"
    )
    effect = lines("split_effect")
    assert effect[0][1:] == ["train-val - train-train"] and [line[1] for line in effect[1:]] == ["+4.00 ± 2.48†"] * 6
    assert [line[0] for line in effect if "new" in line[0] or "scratch" in line[0]] == []  # `arms` has those runs
    assert [list(map(str, made.charts[name].curves)) for name in ("lam/table1_lam", "pool/table1_train_tasks")] == [
        ["train-train", "train-val"]
    ] * 2
    report()
    assert {record["study"] for record in records()} == {"arms", "lam", "pool", "pretraining"}
    assert Path("runs/report/pool/scores1.tex").is_file()
    Path("runs/report/mine.tex").touch()
    report("studies=false")
    assert not Path("runs/report/pool/scores1.tex").exists() and Path("runs/report/mine.tex").exists()


@pytest.mark.parametrize("key", ["seed", "lam", "method__name"])
def test_subfolders_that_share_out_one_study_are_pooled(fake, key):
    for seed, lam, name in itertools.product((0, 1), (0.1, 1.0), "ab"):
        settings = {"seed": seed, "lam": lam, "method__name": name}
        fake(0.5, 0.5, study=str(settings[key]), **settings)
    assert [(record["trials"], record["seeds"]) for record in metasplit.report().records()] == [(2, 2)] * 2


def test_the_ridge_head_and_pre_training_alone_are_rows_of_their_own(fake):
    fake(0.5, 0.5)
    fake(0.6, 0.6, inner__optimizer="ridge")
    fake(0.7, 0.7, method__name="baseline", steps=0, pretrain__epochs=1.0)
    assert [line[0] for line in lines("scores1")[1:]] == ["baseline", "train-val", "train-val, ridge head"]


def test_every_line_and_comparator_has_an_interval_and_a_short_name(arms, fake):
    arms()
    for seed in range(3):
        fake(0.5, 0.5 + seed / 50, seed=seed, n1=3, n2=15)
    fake(0.3, 0.3, steps=0)
    made = metasplit.report()
    ratios, history = (draw(made.charts[f"table1_{name}"]) for name in ("split_ratio", "tasks_seen"))
    assert [text.get_text() for text in ratios.legends[0].texts] == ["train-val", "untrained", "train-train"]
    (bars,) = (one for one in ratios.axes[0].collections if isinstance(one, LineCollection))
    assert [(top - bottom) / 2 for (_, bottom), (_, top) in bars.get_segments()] == pytest.approx([4.97, 27.33], 0.01)
    assert [band.get_height() / 2 for band in ratios.axes[0].patches] == pytest.approx([1.16, 24.84], 0.01)
    assert sum(isinstance(one, PolyCollection) for one in history.axes[0].collections) == 3


def test_plots_come_in_three_formats_whatever_the_name_and_repeat_exactly(fake, cli):
    fake(0.5, 0.5, method__name="$\\bad{ 原 λ$")
    cli("report")
    for suffix, start in (("png", b"\x89PNG"), ("pdf", b"%PDF"), ("svg", b"<?xml")):
        assert Path(f"runs/report/scores1.{suffix}").read_bytes().startswith(start)
    again = render(metasplit.report().charts["table1_tasks_seen"], ["png", "pdf", "svg"])
    assert all(Path(f"runs/report/table1_tasks_seen.{suffix}").read_bytes() == file for suffix, file in again.items())


def test_any_name_stays_distinct_in_plain_ascii_latex(fake, report):
    for name in NAMES:
        fake(0.5, 0.5, method__name=name)
    report()
    text = Path("runs/report/scores1.tex").read_text(encoding="ascii")
    assert r"$\lambda$-prox $\Lambda$" in text and "U+539F" in text


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs TeX")
def test_the_latex_compiles_without_packages_and_fits_the_page(fake, report):
    for name, way, shot, seed in itertools.product([*NAMES, "train-train-implicit"], (5, 10, 20), (1, 5), (0, 1)):
        fake(0.5, 0.3 + seed * len(name) / 200, method__name=name, way=way, shot=shot, seed=seed)
    fake(0.5, 0.5, {"warnings": ["x_" * 90]})
    report()
    Path("paper.tex").write_text(r"\documentclass{article}\begin{document}\input{runs/report/report}\end{document}")
    done = subprocess.run(["pdflatex", "-halt-on-error", "paper"], capture_output=True, stdin=subprocess.DEVNULL)
    log = Path("paper.log").read_text(errors="replace")
    assert done.returncode == 0, log[-2000:]
    assert not [line for line in log.splitlines() if any(w in line for w in ("Overfull", "too large", "Missing char"))]


def test_the_work_grows_in_step_with_the_rows(fake, monkeypatch):
    work, differing_keys = [], labels.differing_keys
    for module in (labels, comparisons):
        monkeypatch.setattr(module, "differing_keys", lambda rows: work.append(len(rows)) or differing_keys(rows))
    totals = []
    for start, stop in ((0, 20), (20, 80)):
        for number in range(start, stop):
            fake(0.5 + number / 1000, 0.9 - number / 1000, method__name=f"m{number:02}")
        work.clear()
        made = metasplit.report()
        made.write("report", formats=[])
        totals.append(sum(work))
    assert totals[1] < 4.5 * totals[0]
    assert {one.second.fixed["method.name"] for one in made.studies[0].groups[0].comparisons} == {"m79"}
    assert len(made.charts["table1_tasks_seen"].curves) == 10


def test_scores_from_evaluate_name_only_the_changes_that_count(tiny):
    run = metasplit.train(**tiny | {"steps": 1, "inner.optimizer": "ridge"})
    metasplit.evaluate(run, shot=[1, 2])
    metasplit.evaluate(run, shot=1, lam=2.0)
    assert lines("evaluations1")[0] == ["method", "3-way 1-shot", "3-way 2-shot", "3-way 5-shot"]
    assert [line[3] for line in lines("evaluations1")[1:]] == [lines("scores1")[1][1], ""]
    assert [line[0] for line in lines("evaluations1")[1:]] == ["train-train", "train-train, lam=2"]


def test_scores_from_evaluate_keep_their_runs_caveats(tiny):
    run = metasplit.train(**tiny | {"steps": 1})
    metasplit.evaluate(run, shot=1)
    (run.path / "results.json").write_text(json.dumps(run.results | {"warnings": [SEEN_IMAGENET]}))
    assert "pretrained on ImageNet" in metasplit.report().grids["evaluations1"].table().title


def test_one_seeds_loss_over_training_has_its_interval():
    results = metasplit.train(data="linear", steps=1, eval={"episodes": 2, "val_episodes": 4}).results
    cells = metasplit.report().charts["table1_tasks_seen"].cells()
    assert [cell.spread for cell in cells] == [entry["loss_ci95"] for entry in results["val_history"]]

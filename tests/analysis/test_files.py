"""The curves, the plots, the LaTeX, and the examples of docs/reports.md."""

import itertools
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest

import metasplit
from metasplit.analysis.plots import draw, render
from metasplit.analysis.tables import LATIN_GREEK_AND_SIGNS
from metasplit.config.automatic import inner_loop_for
from metasplit.runs.leaks import Leak
from tests.analysis.conftest import METHODS, records
from tests.helpers import REPOSITORY

NAMES = ["λ-prox Λ", "=naïve_Ω & 100% $x^2$ #1", "原型网络", "прототип", "🙂", "e\u0301ą\x07", "[a]*\\{|", "W" * 70]
WHERE = "_folder_3-way-5-shot"


def points(grid):
    return {row: {x: round(cell.mean) for (own, x), cell in grid.cells.items() if own == row} for row in grid.rows}


def test_the_split_ratios_are_drawn_with_intervals_beside_no_split_at_the_same_budget(both, fake):
    both()
    for seed in range(3):
        fake(0.5, 0.5 + seed / 50, {"possible_leaks": [Leak.FILE]}, seed=seed, n1=3, n2=15)
    both(steps=99)
    both(train_tasks=2)
    fake(0.3, 0.3, steps=0)
    chart = metasplit.report().charts[f"split_ratio{WHERE}"]
    assert points(chart) == {
        "train-val, conv4": {1 / 6: 52, 0.5: 54},
        "untrained, conv4": {"": 30},
        "train-train, conv4": {"": 50},
    }
    figure = draw(chart)
    bars = figure.axes[0].collections[0].get_segments()
    assert [(top - bottom) / 2 for (_, bottom), (_, top) in bars] == pytest.approx([5.15, 27.36], 0.001)
    assert [band.get_height() / 2 for band in figure.axes[0].patches] == pytest.approx([1.16, 24.88], 0.002)
    assert ["‡" in text.get_text() for text in figure.legends[0].texts] == [True, False, False]


def test_a_plots_caption_gives_the_budget_and_what_its_legend_hides(fake):
    for n1 in (3, 9):
        fake(0.5, 0.5, n1=n1, n2=18 - n1)
    facts = metasplit.report().charts[f"split_ratio{WHERE}"].caption()
    assert facts["Training tasks"] == "8" and "Also differing" not in facts
    fake(0.5, 0.5, train_shot=15, **METHODS["train-train"])
    assert metasplit.report().charts[f"split_ratio{WHERE}"].caption()["Also differing"] == "training shot"


def test_learning_curves_and_their_baseline_have_one_kind_of_interval(fake):
    for seed, steps in itertools.product(range(3), (0, 4)):
        fake(0.5, 0.5, seed=seed, steps=steps)
    chart = metasplit.report().charts[f"learning_curves{WHERE}"]
    assert len(chart.rows) == 2 and chart.caption()["Interval"] == "95% over 3 seeds"
    assert [cell.spread for cell in chart.cells.values()] == pytest.approx([0, 0, 0], abs=1e-9)


def test_a_pool_counts_only_the_tasks_that_were_seen(fake):
    for pool in (2, 4, 1024):
        fake(0.5, 0.5, train_tasks=pool)
    assert metasplit.report().charts[f"task_pool{WHERE}"].columns == [2, 4, 8]


@pytest.mark.parametrize("held", [{}, {"inner.steps": 3}, {"inner.steps": 3, "cg.steps": 2, "eval.inner_steps": 10}])
def test_a_sweep_over_lam_is_one_curve_whether_the_steps_follow_it_or_are_held(fake, held):
    for lam, rate in itertools.product((5.0, 50.0, 500.0, 5000.0), (0.01, 0.02)):
        loop = inner_loop_for(lam, 300.0, 20) | held | {"outer.lr": rate}
        fake(0.5 + 0.1 * (lam == 500) - rate, 0.9, lam=lam, train_way=20, model__feature_length=300.0, **loop)
    assert points(metasplit.report().grids[f"lam{WHERE}"]) == {
        "train-val, conv4, outer rate 0.01": {5: 49, 50: 49, 500: 59, 5000: 49}
    }


def test_the_splits_effect_is_drawn_where_the_table_has_it_and_every_line_has_its_own_colour(both):
    for shot, steps in itertools.product((1, 5), (10, 100)):
        both(lead=shot * steps / 100, shot=shot, steps=steps)
    made = metasplit.report()
    for bars, shot in zip(draw(made.grids["split_effect"]).axes[0].collections, (1, 5), strict=True):
        drawn = [[x, (top + bottom) / 2, (top - bottom) / 2] for (x, bottom), (_, top) in bars.get_segments()]
        assert drawn == [pytest.approx([tasks, shot * tasks / 200, 2.48], 0.02) for tasks in (20, 200)]
    lines = draw(made.charts[f"learning_curves{WHERE}"]).axes[0].containers
    assert len({line[0].get_color() for line in lines}) == len(lines) == 4
    (low, _), (high, _) = draw(made.grids["differences1"]).axes[0].collections[1].get_segments()[0]
    assert (low, high) == pytest.approx((0.5 - 2.48, 0.5 + 2.48), 0.01)


def test_plots_come_in_three_formats_whatever_the_name_and_repeat_exactly(fake, cli):
    fake(0.5, 0.5, {"val_history": []}, method__name="$\\bad{ 原 λ$")
    cli("report")
    for suffix, file in render(metasplit.report().grids["scores1"], ["png", "pdf", "svg"]).items():
        assert Path(f"runs/report/scores1.{suffix}").read_bytes() == file and suffix.encode() in file[:400].lower()


def test_any_name_stays_text_and_distinct(fake, report):
    for name in NAMES:
        fake(0.5, 0.5, method__name=name)
    report()
    text = Path("runs/report/scores1.tex").read_text(encoding="ascii")
    assert all(part in text for part in (r"\label{tab:scores1}", r"\lambda", "U+539F", r"\%", r"\$", r"\_"))
    assert len({line.partition(" & ")[0] for line in text.splitlines() if "50.00" in line}) == len(NAMES)
    assert f"'{NAMES[1]}, conv4" in [row["name"] for row in records()]
    assert r"naïve\_Ω \&" in Path("runs/report/report.md").read_text(encoding="utf-8")


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs TeX")
def test_the_latex_compiles_without_packages_and_fits_the_page(fake, report):
    for name, (way, shot), seed in itertools.product(NAMES, [(5, 1), (5, 5), (10, 1), (20, 5)], (0, 1)):
        fake(0.5, 0.3 + seed * len(name) / 200, method__name=name, way=way, shot=shot, seed=seed)
    signs = " ".join(filter(LATIN_GREEK_AND_SIGNS.match, map(chr, range(0x2300))))
    fake(0.5, 0.5, {"warnings": ["x_" * 90, signs]})
    report()
    Path("paper.tex").write_text(r"\documentclass{article}\begin{document}\input{runs/report/report}\end{document}")
    done = subprocess.run(["pdflatex", "-halt-on-error", "paper"], capture_output=True, stdin=subprocess.DEVNULL)
    log = Path("paper.log").read_text(errors="replace")
    assert done.returncode == 0, log[-2000:]
    assert not [line for line in log.splitlines() if any(w in line for w in ("Overfull", "too large", "Missing char"))]


def test_the_examples_of_the_page(fake, cli):
    for study, method in itertools.product(("splits", "budgets"), METHODS.values()):
        fake(0.5, 0.5, {"val_history": []}, study, **method)
        fake(0.5, 0.5, {"val_history": []}, study, steps=0, method__name="baseline")
    page = (REPOSITORY / "docs/reports.md").read_text(encoding="utf-8")
    commands = re.findall(r"^metasplit (report.*)", page, re.MULTILINE)
    assert commands and all("50.00" in cli(*shlex.split(line, comments=True), "formats=[]") for line in commands)
    (example,) = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    exec(example, {})

"""The docs' tables are those of the runs in results/. A failure prints the lines that belong there."""

import json

import pytest

import metasplit
from metasplit.config.composition import compose
from metasplit.config.identity import identity_of
from metasplit.config.setup import plan_of
from tests.helpers import REPOSITORY

RESULTS = REPOSITORY / "results"
DATA = {"mini-imagenet": "miniImageNet", "cifar-fs": "CIFAR-FS"}
MODES = "transductive", "inductive"


def read(pattern):
    return [json.loads(path.read_text(encoding="utf-8")) for path in sorted(RESULTS.glob(pattern))]


def figure(scores):
    return f"{100 * scores['accuracy']:.1f} ± {100 * scores['ci95']:.1f}"


def row(*cells):
    return f"| {' | '.join(map(str, cells))} |"


def headline_rows():
    scores = {
        (one["data"], one["way"], one["shot"], one["batch_norm"]): one["test"]
        for one in read("fast/*/results.json") + read("fast/*/evaluations/*.json")
    }
    assert {one["episodes"] for one in scores.values()} == {2000}
    return [
        row(DATA[data], f"{way}-way {shot}-shot", *(figure(scores[data, way, shot, mode]) for mode in MODES))
        for data, way, shot in sorted({key[:3] for key in scores})
    ]


def cost_rows():
    return [
        row(DATA[run["data"]], f"{run['images_seen']:,}", round(run["seconds"] / 60), figure(run["val"]))
        for run in read("fast/*/results.json")
    ]


def fast_trial_rows():
    rows = []
    for run in read("fast-tuning/*/results.json"):
        used = run["identity"]
        episodes = f"{run['tasks']} {used['train_way']}-way, `{run['method']}`", f"{used['outer.lr']:g}"
        cells = *(episodes if run["steps"] else ("none", "")), f"{run['lam']:g}", figure(run["val_history"][-1])
        rows.append(row(f"`{used['pretrain.augment']}`", *cells))
    return rows


def paper_trial_rows():
    return [
        row(
            f"`{run['method']}`",
            *(f"{run['identity'][key]:g}" for key in ("model.feature_length", "lam", "inner.lr")),
            figure(run["val"]),
            f"{run['diagnostics']['stationarity']:.2f}",
        )
        for run in read("paper-tuning/*/results.json")
    ]


@pytest.mark.parametrize(
    ("page", "rows"),
    [
        ("README.md", headline_rows),
        *(("docs/results.md", rows) for rows in (headline_rows, cost_rows, fast_trial_rows, paper_trial_rows)),
    ],
)
def test_the_tables(page, rows):
    text, wanted = (REPOSITORY / page).read_text(encoding="utf-8"), rows()
    assert wanted and all(f"\n{line}" in text for line in wanted), "\n" + "\n".join(wanted)


def test_the_headline_runs_are_what_the_recipe_gives_today():
    for run in read("fast/*/results.json"):
        settings = compose({"data": run["data"], "recipe": "fast", "precision": run["identity"]["precision"]})
        assert identity_of(settings, plan_of(settings), run["data_fingerprint"], None).entries == run["identity"]


def test_the_folder_is_small_and_reports_without_the_data():
    assert sum(path.stat().st_size for path in RESULTS.rglob("*") if path.is_file()) < 20e6
    report = str(metasplit.report(RESULTS))
    assert all(f"{100 * run['test']['accuracy']:.2f}" in report for run in read("fast/*/results.json"))

"""The docs' tables are those of the runs in results/. A failure prints the lines that belong there."""

import functools
import json
import re

import numpy as np
import pytest
from PIL import Image

import metasplit
from metasplit.analysis.published import TRAIN_TRAIN, TRAIN_VAL
from metasplit.config.components import algorithm_of
from metasplit.config.composition import compose
from metasplit.config.identity import identity_of
from metasplit.intervals import half_width
from metasplit.runs.shipped import SHIPPED
from tests.composing import settings_of
from tests.helpers import ONE_QUERY, REPOSITORY

RESULTS = REPOSITORY / "results"
DATA = {"mini-imagenet": "miniImageNet", "cifar-fs": "CIFAR-FS", "omniglot": "Omniglot"}
ARMS = "train-val", "train-train", "train-train-implicit"
MODES = "transductive", "inductive"
FROM_SCRATCH = {"paper": "recipe=paper method={}", "zhou": "experiment=zhou"}
STUDIES = {
    "ridge": ("scores1", "differences1"),
    "ridge-long": ("scores1", "differences1"),
    "ridge-mini": ("scores1", "differences1"),
    "ridge-pretrained": ("scores1", "split_effect"),
    "ridge-splits": ("scores1", "differences1"),
    "ridge-few-tasks": ("scores1", "split_effect"),
    "paper-cifar": ("scores1", "differences1"),
}


def read(pattern):
    return [json.loads(path.read_text(encoding="utf-8")) for path in sorted(RESULTS.glob(pattern))]


def identity_on_the_data_of(run, settings):
    return identity_of(settings, algorithm_of(settings), run["data_fingerprint"], None).entries


def figure(scores):
    return f"{100 * scores['accuracy']:.1f} ± {100 * scores['ci95']:.1f}"


def row(*cells):
    return f"| {' | '.join(map(str, cells))} |"


def scorings(folders):
    """Of the kept runs that match: each one's own test, and those made later."""
    return read(f"{folders}/results.json") + read(f"{folders}/evaluations/test-*.json")


def both_figures(found, *keys):
    """For each value of the keys, in order, its figures in the order of MODES."""
    assert {one["test"]["episodes"] for one in found} == {2000}
    cells = {}
    for one in found:
        known = cells.setdefault(tuple(one[key] for key in keys), {})
        assert known.setdefault(one["batch_norm"], figure(one["test"])) == figure(one["test"])
    return [(key, [known[mode] for mode in MODES]) for key, known in sorted(cells.items())]


def headline_rows():
    card = json.loads((SHIPPED / "mini-fast/card.json").read_text(encoding="utf-8"))
    assert card["identity"] in [run["identity"] for run in read("fast/*/results.json")]
    found = both_figures(card["evaluations"] + scorings("fast/*"), "data", "way", "shot")
    return [row(DATA[data], f"{way}-way {shot}-shot", *figures) for (data, way, shot), figures in found]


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
        epochs = round(used["pretrain.most_images"] / run["data_details"]["images"]["train"])
        rows.append(row(f"`{used['pretrain.augment']}`", epochs, *cells))
    return rows


def prior_rows():
    cells = {}
    for run in read("fast-statistics/*/results.json"):
        used = run["identity"]
        key = run["data"], used.get("model.feature_blur", False), used.get("model.prior_images", 0)
        cells.setdefault(key, {})[run["shot"], run["batch_norm"]] = f"{100 * run['val']['accuracy']:.1f}"
    return [
        row(DATA[data], str(blur).lower(), images, *(found[shot, mode] for shot in (1, 5) for mode in MODES))
        for (data, blur, images), found in sorted(cells.items())
    ]


def from_scratch():
    """The study, the method and its two figures."""
    rows = []
    for study in FROM_SCRATCH:
        found = scorings(f"{study}/*")
        methods = both_figures(found, "method")
        assert len(found) == len(MODES) * len(methods)  # none was scored twice
        rows += [(study, method, figures) for (method,), figures in methods]
    return rows


def paper_rows():
    return [row(f"`{method}`", *figures) for _, method, figures in from_scratch()]


def readme_paper_rows():
    return [
        row(f"miniImageNet, `{FROM_SCRATCH[study].format(method)}`", "5-way 5-shot", *figures)
        for study, method, figures in from_scratch()
    ]


def paper_curve_rows():
    return [
        row(
            f"`{run['method']}`",
            *(f"{100 * scores['accuracy']:.1f}" for scores in run["val_history"]),
            f"{run['diagnostics']['stationarity']:.2f}",
            f"{run['images_seen']:,}",
            round(run["seconds"] / 60),
        )
        for study in FROM_SCRATCH
        for run in read(f"{study}/*/results.json")
    ]


def zhou_adaptation_rows():
    keys = "eval.batch_norm", "eval.inner_steps", "inner.lr"
    found = read("zhou/*/evaluations/val-*.json")
    return sorted(row(*(one["protocol"][key] for key in keys), figure(one["val"])) for one in found)


def paper_idea_rows():
    keys = "steps", "lam", "inner.optimizer", "train_shot", "meta_batch", "outer.lr"
    recipe, rows = compose({"data": "mini-imagenet", "recipe": "paper"}), []
    for run in read("paper-ideas/*/results.json"):
        used, usual = run["identity"], identity_on_the_data_of(run, recipe)
        words = ["init_from=RUN_DIR"] if used["init_from"] else []
        words += [f"{key}={used[key]}".removesuffix(".0") for key in keys if used.get(key, usual[key]) != usual[key]]
        rows.append(row(f"`{' '.join(words)}`", figure(run["val"])))
    return rows


def paper_trial_rows():
    keys = "train_way", "model.feature_length", "lam", "inner.lr", "inner.steps", "cg.damping", "outer.lr"
    runs = read("paper-tuning/*/results.json")
    assert 2 * sum(run["method"] == "train-val" for run in runs) == len(runs)
    return [
        row(
            f"`{run['method']}`",
            *(f"{run['identity'][key]:g}" if key in run["identity"] else "" for key in keys),
            f"{100 * run['val']['accuracy']:.1f}",
            f"{run['diagnostics']['stationarity']:.2f}",
        )
        for run in sorted(runs, key=lambda run: (run["method"], run["val"]["accuracy"]))
    ]


def short_rows():
    def place(run):
        return run["identity"]["train_way"], -run["shot"], run["method"], run["n1"], run["lam"], changes(run)

    def changes(run):
        used, usual = run["identity"], identity_on_the_data_of(run, compose({"data": "cifar-fs", "recipe": "short"}))
        words = [f"{key}={used[key]}" for key in ("steps", "meta_batch", "outer.lr") if used[key] != usual[key]]
        return f"`{' '.join(words)}`" * bool(words)

    def diagnostic(run, name, form):
        return "" if run["diagnostics"][name] is None else format(run["diagnostics"][name], form)

    return [
        row(
            f"{run['way']}-way {run['shot']}-shot",
            f"`{run['method']}`" + f" {run['n1']}/{run['n2']}" * (run["method"] == "train-val"),
            *(f"{run['lam']:g}", changes(run), run["identity"]["inner.steps"]),
            *(figure(run["val"]), run["val"]["episodes"]),
            *(diagnostic(run, name, ".2f") for name in ("stationarity", "solver_residual")),
            *(diagnostic(run, name, ".1e") for name in ("backbone_moved", "head_moved")),
        )
        for run in sorted(read("short/*/results.json"), key=place)
    ]


def test_the_short_runs_have_todays_inner_loop_and_it_converges():
    runs = read("short/*/results.json")
    assert runs
    for run in runs:
        named = {key: run[key] for key in ("data", "method", "way", "shot", "lam")}
        today = identity_on_the_data_of(run, compose(named | {"recipe": "short"}))
        assert all(value == today[key] for key, value in run["identity"].items() if key.startswith(("inner.", "cg.")))
        assert run["diagnostics"]["stationarity"] <= 0.15 and (run["diagnostics"]["solver_residual"] or 0) <= 0.3


@functools.cache
def study_rows():
    """The scores and the paired differences, as the report prints them."""
    grids = {study: metasplit.report(RESULTS / study).grids for study in STUDIES}
    return [line for study, names in STUDIES.items() for name in names for line in markdown_rows(grids[study][name])]


def lam_rows():
    return markdown_rows(metasplit.report(RESULTS / "ridge-lam").grids["table1_lam"])


def baseline_rows():
    found = both_figures(scorings("baselines/*"), "method", "shot")
    return [row(f"`{method}`", shot, *figures) for (method, shot), figures in found]


def markdown_rows(grid):
    def marked_up(name):
        return re.sub(r"train-[a-z-]+( \d+/\d+)?", r"`\g<0>`", name).replace(" - ", " − ")

    return [row(marked_up(name), *cells) for name, *cells in grid.table().rows]


def rank_rows():
    return [line for study in ("ridge", "ridge-long", "ridge-mini") for line in rank_rows_of(study)]


def rank_rows_of(study):
    runs = read(f"{study}/*/results.json")

    def over_seeds(arm, shot, value):
        values = np.array([value(run) for run in runs if (run["method"], run["shot"]) == (arm, shot)])
        return f"{values.mean():.1f} ± {half_width(values):.1f}"

    def rank(run):
        return run["diagnostics"]["effective_rank"]

    def last_gain(run):
        return 100 * (run["val_history"][-1]["accuracy"] - run["val_history"][-2]["accuracy"])

    return [row(f"`{arm}`", *(over_seeds(arm, s, of) for of in (rank, last_gain) for s in (1, 5))) for arm in ARMS]


def ridge_trials():
    trials = {}
    for run in read("ridge-tuning/*/results.json"):
        trials.setdefault((run["shot"], run["lam"], run["identity"]["outer.lr"]), {})[run["method"]] = run
    return dict(sorted(trials.items()))


def ridge_trial_rows():
    def cell(run):
        return f"{100 * run['val']['accuracy']:.1f} ({run['diagnostics']['effective_rank']:.1f})" if run else ""

    return [
        row(*(f"{value:g}" for value in key), *(cell(runs.get(arm)) for arm in ARMS))
        for key, runs in ridge_trials().items()
    ]


@pytest.mark.parametrize(
    ("page", "rows"),
    [
        *(("README.md", rows) for rows in (headline_rows, readme_paper_rows)),
        *(("docs/results.md", rows) for rows in (paper_rows, paper_curve_rows, paper_idea_rows, prior_rows)),
        *(("docs/results.md", rows) for rows in (headline_rows, cost_rows, fast_trial_rows, paper_trial_rows)),
        *(("docs/results.md", rows) for rows in (study_rows, rank_rows, ridge_trial_rows, lam_rows, baseline_rows)),
        *(("docs/results.md", rows) for rows in (zhou_adaptation_rows, short_rows)),
    ],
)
def test_the_tables(page, rows):
    text, wanted = (REPOSITORY / page).read_text(encoding="utf-8"), rows()
    assert wanted and all(f"\n{line}" in text for line in wanted), "\n" + "\n".join(wanted)


def test_the_readmes_costs():
    text = " ".join((REPOSITORY / "README.md").read_text(encoding="utf-8").split())
    (cifar, mini), (whole, split) = read("fast/*/results.json"), read("paper/*/results.json")
    minutes = [round(run["seconds"] / 60) for run in (mini, cifar, whole, split, *read("zhou/*/results.json"))]
    wanted = r"took {} minutes for miniImageNet and {} for CIFAR-FS.*`train-train` took {} minutes.*`train-val` {} \("
    wanted += r".*`experiment=zhou`.*took {} \("
    assert re.search(wanted.format(*minutes), text)
    assert all(f"passes {run['images_seen'] / 1e6:.1f} million images" in text for run in (mini, cifar))


@pytest.mark.parametrize(("page", "paper_rows"), [("README.md", readme_paper_rows), ("docs/results.md", paper_rows)])
def test_the_published_column_has_the_reports_figures(page, paper_rows):
    text, mini = (REPOSITORY / page).read_text(encoding="utf-8"), "mini-imagenet"
    lines = [line for line in headline_rows() if DATA[mini] in line] + paper_rows()
    figures = [TRAIN_TRAIN[mini, way, shot] for way in (5, 20) for shot in (1, 5)]
    figures += [TRAIN_TRAIN[mini, 5, 5], TRAIN_VAL[mini, 5, 5, 3], TRAIN_TRAIN[mini, 5, 5]]
    assert all(f"\n{line} {one.split()[0]}" in text for line, one in zip(lines, figures, strict=True))


@pytest.mark.parametrize("recipe", ["fast", "paper"])
def test_the_headline_runs_are_what_the_recipe_gives_today(recipe):
    runs = read(f"{recipe}/*/results.json")
    assert runs
    for run in runs:
        named = {"data": run["data"], "method": run["method"], "recipe": recipe}
        settings = compose(named | ONE_QUERY | {"precision": run["identity"]["precision"]})
        assert identity_on_the_data_of(run, settings) == run["identity"]


def test_the_shipped_train_train_is_todays_zhou_and_beat_the_paper_recipe_on_the_same_validation_episodes():
    card, (rival,) = metasplit.load_run("shipped:mini-train-train").results, read("paper/train-train_*/results.json")
    settings = settings_of("experiment=zhou", "eval.every=20000", "eval.val_episodes=300")
    assert identity_on_the_data_of(card, settings) == card["identity"]
    used = {key: card["identity"][key] for key in ("eval.batch_norm", "eval.inner_steps", "inner.lr")}
    (own,) = [one["val"] for one in card["evaluations"] if one.get("val") and used.items() <= one["protocol"].items()]
    assert own["fingerprint"] == rival["val"]["fingerprint"] and own["accuracy"] > rival["val"]["accuracy"]


@pytest.mark.parametrize(("page", "end"), [("README.md", "In a clone"), ("docs/results.md", "\n## ")])
def test_the_answer_quotes_the_studys_differences(page, end):
    answer = (REPOSITORY / page).read_text(encoding="utf-8").partition(end)[0]
    quoted = re.findall(r"[\d.]+ ± \d+\.\d+", answer)
    assert quoted and set(quoted) <= set(re.findall(r"[+-]([\d.]+ ± [\d.]+)", "\n".join(study_rows())))


@pytest.mark.parametrize("shot", [1, 5])
def test_the_arms_had_equally_many_trials_and_ship_with_their_best(shot):
    trials = {
        arm: [runs[arm] for key, runs in ridge_trials().items() if key[0] == shot and arm in runs] for arm in ARMS
    }
    assert len(set(map(len, trials.values()))) == 1
    for arm, runs in trials.items():
        best = max(runs, key=lambda run: run["val"]["accuracy"])
        settings = settings_of("experiment=ridge", f"arm={arm}-{shot}shot")
        assert (settings.lam, settings.outer.lr) == (best["lam"], best["identity"]["outer.lr"])
        assert identity_on_the_data_of(best, settings) in [run["identity"] for run in read("ridge/*/results.json")]


def test_the_folder_is_small_and_reports_without_the_data():
    assert sum(path.stat().st_size for path in RESULTS.rglob("*") if path.is_file()) < 20e6
    report = metasplit.report(RESULTS)
    text = str(report)
    assert all(f"{100 * run['test']['accuracy']:.2f}" in text for run in read("fast/*/results.json"))
    with Image.open(REPOSITORY / "docs/images/split-effect.png") as picture:
        drawn = picture.info.get("Description")
    assert drawn == report.grids["split_effect"].table().markdown(), "Copy split_effect.png from the report."

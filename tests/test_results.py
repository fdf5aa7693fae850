"""The tables of docs/results.md are those of the runs in results/. A failure prints the table that belongs there."""

import functools
import itertools
import re
import shlex
import shutil

import pytest
from PIL import Image

import metasplit
from metasplit.analysis.comparisons import paired
from metasplit.analysis.grids import difference_cell, score_cell
from metasplit.analysis.published import INDUCTIVE_TRAIN_TRAIN, TRAIN_TRAIN, TRAIN_VAL
from metasplit.analysis.rows import rows_by_protocol
from metasplit.analysis.runs import TRANSDUCTIVE, collect
from metasplit.config.components import algorithm_of
from metasplit.config.composition import compose
from metasplit.config.identity import identity_of
from tests.composing import settings_of
from tests.helpers import ONE_QUERY, REPOSITORY

RESULTS = REPOSITORY / "results"
MINI, TIERED = "mini-imagenet", "tiered-imagenet"
DATA = {MINI: "miniImageNet", TIERED: "tieredImageNet", "cifar-fs": "CIFAR-FS", "omniglot": "Omniglot"}
WHOLE, IMPLICIT, SPLIT = METHODS = "train-train", "train-train-implicit", "train-val"
MODES = {"transductive": TRANSDUCTIVE, "inductive": "test"}
PREPRINT = {"protonet": {1: "55.5", 5: "72.0"}, "r2d2": {1: "60.0", 5: "76.1"}}  # Bertinetto et al. 2018, on CIFAR-FS
RFS = {1: "73.9", 5: "86.9"}  # Tian et al. 2020, distilled, on CIFAR-FS
FROZEN = {
    "cifar-fs": ("CIFAR-FS", "cifar-fs"),
    "grocery": ("Grocery Store", "folder"),
    "clinc150": ("CLINC150", "arrays"),
}
CONV4 = {"conv4": "Conv-4"}
RIDGE_NAMES = CONV4 | {"cifar-fs": "CIFAR-FS"}
FIGURE = re.compile(r"(?<![\w.])(?:\+|([−-]))?(\d+\.\d+)(?: ± (\d+\.\d+))?")


def page():
    return (REPOSITORY / "docs/results.md").read_text(encoding="utf-8")


@functools.cache
def rows_in(folder):
    runs, problems = collect(RESULTS / folder) if (RESULTS / folder).exists() else ([], [])
    assert not problems
    return [row for rows in rows_by_protocol(runs) for row in rows]


def runs_in(folder):
    return [run for row in rows_in(folder) for trial in row.trials for run in trial.runs.values()]


def find(folder, data, method, **settings):
    wanted = {"data.name": data, "method.name": method} | settings
    found = [row for row in rows_in(folder) if wanted.items() <= (row.fixed | {"tasks": row.tasks}).items()]
    assert len(found) <= 1, wanted
    return found[0] if found else None


def table(header, lines):
    return "".join(f"| {' | '.join(map(str, line))} |\n" for line in (header, ["---"] * len(header), *lines))


def score(row, key="test", seeds=False):
    cell = row and score_cell(row.chosen, key)
    return f"{cell.mean:.2f} ± {cell.spread:.2f}" + f" ({cell.seeds})" * seeds if cell else "not run"


def difference(first, second, key="test"):
    if not (first and second and (comparison := paired(first, second, key))):
        return "not run"
    cell = difference_cell(comparison)
    assert comparison.difference.over_episodes is not None, "Keep each run's episodes.json beside its results."
    return f"{cell.mean:+z.2f} ± {cell.spread:.2f}".replace("-", "−") + "†" * cell.is_clear + f" ({cell.seeds})"


def table_1(folder="tables"):
    tasks = list(TRAIN_TRAIN)
    whole = [find(folder, data, WHOLE, way=way, shot=shot) for data, way, shot in tasks]
    split = [find(folder, data, SPLIT, way=way, shot=shot, n1=10 * (shot + 1)) for data, way, shot in tasks]
    lines = [
        ["published, `train-val`", *(TRAIN_VAL[*task, (task[2] + 1) // 2] for task in tasks)],
        ["published, `train-train`", *TRAIN_TRAIN.values()],
    ]
    for mode, key in MODES.items():
        lines += [
            [f"ours {mode}, `{SPLIT}`", *(score(row, key, True) for row in split)],
            [f"ours {mode}, `{WHOLE}`", *(score(row, key, True) for row in whole)],
            [f"difference, {mode}", *(difference(*pair, key) for pair in zip(split, whole, strict=True))],
        ]
    return table(["", *(f"{data.partition('-')[0]} {way}w{shot}s" for data, way, shot in tasks)], lines)


def table_2(folder="tables"):
    cells = list(itertools.product((MINI, TIERED), (5, 3, 1)))
    split = [find(folder, data, SPLIT, way=5, shot=5, n1=20 * inner) for data, inner in cells]
    whole = [find(folder, data, WHOLE, way=5, shot=5) for data, _ in cells]
    lines = [["published", *(TRAIN_VAL[data, 5, 5, inner] for data, inner in cells)]]
    for mode, key in MODES.items():
        lines += [
            [f"ours {mode}", *(score(row, key, True) for row in split)],
            [f"less `{WHOLE}`, {mode}", *(difference(*pair, key) for pair in zip(split, whole, strict=True))],
        ]
    return table(["", *(f"{data.partition('-')[0]} {5 * inner}/{30 - 5 * inner}" for data, inner in cells)], lines)


def tiered_subset():
    whole, split = (find("tiered-subset", TIERED, method) for method in (WHOLE, SPLIT))
    lines = [
        [mode, score(whole, key, True), score(split, key, True), difference(split, whole, key)]
        for mode, key in MODES.items()
    ]
    return table(["subset, 5w1s, `recipe=short`", f"`{WHOLE}`", f"`{SPLIT}`", "difference"], lines)


def budgets():
    lines = []
    for shot, tasks in sorted({(row.fixed["shot"], row.tasks) for row in rows_in("ridge/budgets")}):
        *unsplit, split = rows = [find("ridge/budgets", "cifar-fs", one, shot=shot, tasks=tasks) for one in METHODS]
        lines.append([shot, f"{tasks:,}", *map(score, rows), *(difference(split, row) for row in unsplit)])
    names = [f"`{method}`" for method in METHODS]
    return table(["shots", "tasks", *names, *(f"split less {name}" for name in names[:2])], lines)


def other_conditions():
    cifar, usual = "cifar-fs", {"shot": 5, "tasks": 24000, "train_tasks": None}
    conditions = [
        *((f"split {n1}/{30 - n1}", "ridge", cifar, usual, {"n1": n1}) for n1 in (5, 25)),
        *((f"a pool of {pool} tasks", "ridge", cifar, {"train_tasks": pool}, {}) for pool in (64, 512)),
        *((f"miniImageNet at 42×42, {shot}-shot", "ridge", MINI, {"shot": shot}, {}) for shot in (1, 5)),
        ("gradient steps", "paper-cifar", cifar, {}, {}),
    ]
    lines = []
    for name, folder, data, shared, own in conditions:
        whole, split = find(folder, data, WHOLE, **shared), find(folder, data, SPLIT, **shared | own)
        lines.append([name, score(whole, seeds=True), score(split, seeds=True), difference(split, whole)])
    return table(["condition", f"`{WHOLE}`", f"`{SPLIT}`", "difference"], lines)


def accuracy_of(summary):
    return f"{100 * summary['accuracy']:.1f} ± {100 * summary['ci95']:.1f}"


def both_figures(run):
    """By way and shot, a run's test accuracy in the order of MODES."""
    found = {}
    for record in (run.results, *run.evaluations.values()):
        test = record["test"]
        assert test["episodes"] == 2000
        figure = accuracy_of(test)
        assert found.setdefault((record["way"], record["shot"]), {}).setdefault(record["batch_norm"], figure) == figure
    return [(task, [figures[mode] for mode in MODES]) for task, figures in sorted(found.items())]


def mean_of(published):
    return published.split()[0]


def earlier_protocol():
    lines = []
    for run in (*runs_in("paper"), *runs_in("zhou")):
        ((_, figures),), method, is_zhou = both_figures(run), run.results["method"], "zhou" in run.path.parts[-2]
        theirs = TRAIN_TRAIN[MINI, 5, 5] if method == WHOLE else TRAIN_VAL[MINI, 5, 5, 3]
        name = "experiment=zhou" if is_zhou else f"recipe=paper method={method}"
        lines.append([f"`{name}`", *figures, mean_of(theirs) + f" and {INDUCTIVE_TRAIN_TRAIN[MINI, 5, 5]}" * is_zhou])
        lines[-1] += [f"{run.results['images_seen'] / 1e6:.1f}", round(run.results["seconds"] / 60)]
    return table(["run", *MODES, "published", "images, millions", "minutes"], lines)


def fast():
    lines = []
    for run in sorted(runs_in("fast"), key=lambda run: run.results["data"] != MINI):
        for (way, shot), figures in both_figures(run):
            task = run.results["data"], way, shot
            theirs = PREPRINT["r2d2"][shot]
            if task in TRAIN_TRAIN:
                theirs = f"{mean_of(TRAIN_TRAIN[task])} and {INDUCTIVE_TRAIN_TRAIN[task]}"
            lines.append(
                [DATA[task[0]], f"{way}-way {shot}-shot", *figures, theirs, round(run.results["seconds"] / 60)]
            )
    return table(["data", "task", *MODES, "published", "minutes"], lines)


def resnet12():
    (run,) = runs_in("resnet12")
    lines, by_shot = [], {record["shot"]: record for record in (run.results, *run.evaluations.values())}
    for shot, record in sorted(by_shot.items()):
        tests = [record[key] for key in MODES.values()]
        assert record["batch_norm"] == "inductive" and {test["episodes"] for test in tests} == {2000}
        lines.append([f"{record['way']}-way {shot}-shot", *map(accuracy_of, tests), RFS[shot]])
    return table(["ResNet-12 on CIFAR-FS", *MODES, "published, inductive"], lines)


def baselines():
    lines = [
        [f"`{run.results['method']}`", shot, *figures, PREPRINT[run.results["method"]][shot]]
        for run in runs_in("baselines")
        for (_, shot), figures in both_figures(run)
    ]
    return table(["method", "shots", *MODES, "published"], lines)


def frozen_features():
    lines = []
    for (folder, (name, data)), shot in itertools.product(FROZEN.items(), (1, 5)):
        frozen, *trained = (find(f"frozen-features/{folder}", data, one, shot=shot) for one in ("baseline", *METHODS))
        gains, split = (difference(row, frozen) for row in trained), difference(trained[2], trained[0])
        cells = [name, shot, score(frozen), *gains, split]
        assert all(cell.endswith(" (10)") for cell in cells[3:])
        lines.append([str(cell).removesuffix(" (10)") for cell in cells])
    return table(["data", "shots", "frozen", *(f"gain of `{one}`" for one in METHODS), f"split less `{WHOLE}`"], lines)


def short_runs():
    """Without the trials of other outer settings."""
    figures, lams = {}, (50, 500, 5000)
    for run in runs_in("short"):
        used, val = run.identity, run.results["val"]
        if (used["outer.lr"], used["meta_batch"]) == (0.006, 4):
            split = used["method.name"] == SPLIT
            line = figures.setdefault((used["way"], used["shot"], split, used["n1"], used["n2"]), {})
            line[used["lam"]] = accuracy_of(val)
    lines = [
        [f"{way}w{shot}s", f"`{SPLIT}`, {n1}/{n2}" if split else f"`{WHOLE}`", *(line.get(x, "not run") for x in lams)]
        for (way, shot, split, n1, n2), line in sorted(figures.items())
    ]
    return table(["task", "method and split", *(f"λ = {lam}" for lam in lams)], lines)


def no_penalty():
    pairs = {}
    for run in runs_in("tuning/no-penalty"):
        key, val = tuple(run.results[name] for name in ("data", "method", "steps")), run.results["val"]
        figure = accuracy_of(val)
        figure += "" if run.results["best_step"] else ", untrained"
        pairs.setdefault(key, {})[run.identity["model.feature_length"]] = figure
    lines = [
        [DATA[data], f"`{method}`", steps, pair[None], pair[300]]
        for (data, method, steps), pair in sorted(pairs.items())
    ]
    return table(["data", "method", "steps", "free features", "length 300"], lines)


TABLES = (
    table_1,
    table_2,
    earlier_protocol,
    tiered_subset,
    budgets,
    other_conditions,
    short_runs,
    no_penalty,
    frozen_features,
    fast,
    resnet12,
    baselines,
)


@functools.cache
def tables():
    return [make() for make in TABLES]


def stale_tables(text):
    return [one for one in tables() if f"\n\n{one}\n" not in f"{text}\n"]


def figures(text):
    """As (is negative, mean, interval)."""
    return {(bool(minus), mean, spread) for minus, mean, spread in FIGURE.findall(text)}


def unsupported(text, source):
    """The figures of the text that the source lacks. A mean may be quoted without its interval."""
    known = figures(source)
    return figures(text) - known - {(minus, mean, "") for minus, mean, _ in known}


def test_the_tables_are_those_of_the_runs():
    if stale := stale_tables(page()):
        pytest.fail("docs/results.md should have:\n\n" + "\n".join(stale), pytrace=False)


def test_every_interval_on_the_page_comes_from_a_table_above():
    assert not [one for one in unsupported(page(), "".join(tables())) if one[2]]


def test_the_figures_of_the_readmes_results_stand_on_the_page():
    quoted = (REPOSITORY / "README.md").read_text(encoding="utf-8").split("## Results")[1].split("## ")[0]
    assert figures(quoted) and not unsupported(quoted, page())


@pytest.mark.parametrize(("sign", "flipped"), ["+−", "−+"])
def test_a_wrong_sign_is_seen(sign, flipped):
    right = re.search(rf"\{sign}\d+\.\d+ ± \d+\.\d+", budgets())[0]
    wrong = flipped + right[1:]
    assert stale_tables(page().replace(right, wrong)) == [budgets()]
    assert unsupported(f"| {wrong} |", page()) and not unsupported(f"| {right} |", page())


def test_new_runs_fill_their_cells_of_the_papers_tables(tmp_path):
    """Runs under the earlier protocol stand in for them, with their one score in the place of the inductive one."""
    shutil.copytree(RESULTS / "paper", tmp_path / "new")
    whole, split = (run.results["test"]["accuracy"] for run in runs_in("paper"))
    for make in (table_1, table_2):
        *_, last = make(tmp_path / "new").splitlines()
        cells = [cell.split()[0] for cell in last.split("|")[2:-1]]
        assert cells[:3] == ["not", f"{100 * (split - whole):+.2f}", "not"]


def is_made_by(run, settings, probed=()):
    """The `probed` entries come from running a module, and do not follow from the settings."""
    today = identity_of(settings, algorithm_of(settings), run.results["data_fingerprint"], None).entries
    return today | {key: run.results["identity"][key] for key in probed} == run.results["identity"]


def test_the_runs_are_what_their_commands_give_today():
    for run in runs_in("tables"):
        named = {key: run.identity[key] for key in ("way", "shot", "seed", "eval.val_way")}
        named |= {key: run.results[key] for key in ("data", "method")}
        ratio = {"split_ratio": run.identity["n1"] / (20 * (named["shot"] + 1))} if named["method"] == SPLIT else {}
        assert run.results["data_details"]["standard"] and is_made_by(run, compose(named | ratio)), run.path
    for recipe in ("fast", "paper"):
        for run in runs_in(recipe):
            named = {key: run.results[key] for key in ("data", "method")} | {"precision": run.identity["precision"]}
            assert is_made_by(run, compose(named | ONE_QUERY | {"recipe": recipe})), run.path
    for run in runs_in("tiered-subset"):
        named = {key: run.results[key] for key in ("data", "method", "seed")}
        assert is_made_by(run, compose(named | {"recipe": "short", "shot": 1, "eval.episodes": 600})), run.path
    shortened = "pretrain.most_images=192000", "eval.test_queries=1"
    settings = settings_of("data=cifar-fs", "recipe=fast", "model=resnet12", *shortened)
    assert is_made_by(*runs_in("resnet12"), settings, probed=["model.behaviour"])
    assert is_made_by(*runs_in("zhou"), settings_of("experiment=zhou", "eval.every=20000", "eval.val_episodes=300"))


def test_the_training_commands_of_the_page_are_understood():
    """With the first value of each sweep."""
    text = page().replace("METHOD KEY=VALUE", SPLIT).replace("glob(mini-*)", "mini-5w1s")
    text = re.sub(r"glob\(\*(.*?)\)", rf"{SPLIT}\1", text)
    for name, value in re.findall(r'^(\w+)="(.*)"$', text, re.MULTILINE):
        text = text.replace(f"${name}", value)
    commands = [shlex.split(line, comments=True) for line in re.findall("^metasplit train (.*)", text, re.MULTILINE)]
    assert commands
    for words in commands:
        assert settings_of(*(word.partition(",")[0] for word in words if word != "-m")).data.root == "DIR"


def test_the_methods_had_equally_many_trials_and_the_ridge_study_has_their_best():
    assert [run.results["method"] for run in runs_in("tuning/paper")].count(SPLIT) * 2 == len(runs_in("tuning/paper"))
    for method, (shot, count) in itertools.product(METHODS, {1: 7, 5: 4}.items()):
        row = find("tuning/ridge", "cifar-fs", method, shot=shot)
        settings = settings_of("experiment=ridge", f"arm={method}-{shot}shot")
        assert len(row.trials) == count
        assert (settings.lam, settings.outer.lr) == (row.chosen.settings["lam"], row.chosen.settings["outer.lr"])
        study = find("ridge/budgets", "cifar-fs", method, shot=shot, steps=settings.steps)
        assert is_made_by(study.chosen.runs[0], settings)


def test_the_short_runs_have_todays_inner_loop_which_converges_and_hardly_moves_the_backbone():
    assert runs_in("short")
    for named, same in itertools.groupby(runs_in("short"), lambda run: {k: run.results[k] for k in ("way", "lam")}):
        today = compose(named | {"data": "cifar-fs", "recipe": "short", "method": SPLIT})
        for run in same:
            used, found = run.identity, run.results["diagnostics"]
            assert (used["inner.steps"], used["inner.lr"]) == (today.inner.steps, today.inner.lr)
            assert used.get("cg.steps", today.cg.steps) == today.cg.steps
            assert found["stationarity"] <= 0.15 and (found["solver_residual"] or 0) <= 0.3
            assert found["backbone_moved"] <= 0.07 * found["head_moved"]


def test_the_folder_is_small():
    assert sum(path.stat().st_size for path in RESULTS.rglob("*") if path.is_file()) < 15e6


@pytest.mark.parametrize(
    ("image", "folder", "names", "name"),
    [
        ("split-effect", "ridge/budgets", RIDGE_NAMES, "split_effect"),
        ("split-ratio", "ridge", RIDGE_NAMES, "split_ratio_cifar-fs_5-way-5-shot"),
        ("table-2", "tables", CONV4 | {MINI: DATA[MINI]}, "split_ratio_transductive_mini-imagenet_5-way-5-shot"),
    ],
)
def test_the_picture_is_the_reports(image, folder, names, name):
    report = metasplit.report(RESULTS / folder, names=names)
    with Image.open(REPOSITORY / f"docs/images/{image}.png") as picture:
        drawn = picture.info["Description"]
    assert drawn == (report.grids | report.charts)[name].table().text(), "Make it again with the command on the page."

import csv
import functools
import itertools
import json
from pathlib import Path

import numpy as np
import pytest

import metasplit
from tests.helpers import FREE

NOISE = np.tile([-0.01, 0.01], 4)
ABSENT = object()
METHODS = {
    "train-val": {},
    "train-train": {"method__name": "train-train", "method__split": "whole", "n1": 18, "n2": 18},
}


@pytest.fixture(scope="package")
def template(tiny, tmp_path_factory):
    results = metasplit.train(**tiny | FREE, method="train-val", out=tmp_path_factory.mktemp("template")).results
    return results | {"test_transductive": None}


@pytest.fixture
def fake(template):
    """Writes a run with a real run's files and the given scores and settings. With `transductive`, it is inductive."""
    numbers = itertools.count()

    def write(val, test, results=None, study="", transductive=None, **settings):
        folder = Path("runs", study, str(next(numbers)))
        folder.mkdir(parents=True)
        episodes = {"val": val + NOISE, "test": test + NOISE * (1 + test)}
        means = {"val": val, "test": test}
        if transductive is not None:
            means["test_transductive"], episodes["test_transductive"] = transductive, transductive + NOISE
        scores = {"batch_norm": "transductive" if transductive is None else "inductive"} | {
            name: template[name.partition("_")[0]]
            | {"accuracy": mean, "episodes": 8, "ci95": 1.96 * episodes[name].std(ddof=1) / 8**0.5}
            for name, mean in means.items()
        }
        history = [{"step": step, "accuracy": val * step / 4, "ci95": 0.01, "loss": 1.0} for step in (2, 4)]
        identity = template["identity"] | {key.replace("__", "."): value for key, value in settings.items()}
        identity = {key: value for key, value in identity.items() if value is not ABSENT}
        content = template | scores | {"identity": identity, "val_history": history, "warnings": [], "best_step": 4}
        (folder / "results.json").write_text(json.dumps(content | (results or {})))
        stored = {split: {"accuracy": list(values)} for split, values in episodes.items()}
        (folder / "episodes.json").write_text(json.dumps({"format_version": 1, **stored}))
        return folder

    return write


@pytest.fixture
def both(fake):
    """train-val leads train-train by `lead` points and one more or less, on seeds that differ by far more."""

    def write(study="", shift=0.0, lead=4, **settings):
        for (name, method), seed in itertools.product(METHODS.items(), range(3)):
            score = 0.4 + shift + 0.1 * seed + (lead - 1 + seed) / 100 * (name == "train-val")
            fake(score, score, study=study, seed=seed, **method | settings)

    return write


@pytest.fixture
def report(cli):
    return functools.partial(cli, "report", "formats=[]")


def records(name="report.csv"):
    with Path("runs/report", name).open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def lines(name, **keywords):
    table = metasplit.report(**keywords).grids[name].table()
    return [list(table.header), *table.rows]


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def add_evaluation(folder, way, inductive, transductive, protocol=None, **more):
    results = json.loads((folder / "results.json").read_text())
    content = {key: results[key] for key in ("format_version", "shot", "best_step")} | {"batch_norm": "inductive"}
    content |= {"data": results["identity"]["data.name"], "way": way, "warnings": [], "protocol": protocol or {}}
    for suffix, score in (("", inductive), ("_transductive", transductive)):
        content[f"test{suffix}"] = {"accuracy": score, "ci95": 0.0, "episodes": 8, "fingerprint": f"{way} ways"}
        content[f"per_episode{suffix}"] = {"accuracy": [score] * 8}
    (folder / "evaluations").mkdir(exist_ok=True)
    (folder / "evaluations" / f"{way}.json").write_text(json.dumps(content | more))

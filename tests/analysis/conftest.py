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
        content = template | scores | {"identity": identity, "val_history": history, "warnings": []} | (results or {})
        (folder / "results.json").write_text(json.dumps(content))
        stored = {split: {"accuracy": list(values)} for split, values in episodes.items()}
        (folder / "episodes.json").write_text(json.dumps({"format_version": 1, **stored}))
        return folder

    return write


@pytest.fixture
def report(cli):
    return functools.partial(cli, "report", "formats=[]")


def records(name="report.csv"):
    with Path("runs/report", name).open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))

import csv
import shutil
from pathlib import Path

import pytest

import metasplit
from tests.helpers import make_pictures, save, write_classes

NAMES = ["=SUM(A1)", "a, b", "-3", "猫", "plain"]


@pytest.fixture
def run(tiny):
    """A 3-way run, a support of five classes with 1 to 5 images, and two queries of each."""
    classes = list(make_pictures(seed=5, signal=0.95)["train"].values())
    write_classes(Path("support"), {name: classes[index][: index + 1] for index, name in enumerate(NAMES)})
    for index, images in enumerate(classes):
        save(Path(f"query/{index}a.PNG"), images[-1])
        save(Path(f"query/{index}b/inner.png"), images[-2])
    return metasplit.train(**tiny | {"eval.inner_steps": 20, "inner.lr": 0.1})


def test_the_csv_names_the_right_classes_and_keeps_them_text(run, cli):
    cli("predict", f"run={run.path}", "support=support", "query=query", "output=out/labels.csv")
    with open("out/labels.csv", encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    assert list(rows[0]) == ["path", "label", "confidence", "familiar"]
    assert [row["label"] for row in rows] == [
        name for name in ("'=SUM(A1)", "a, b", "'-3", "猫", "plain") for _ in range(2)
    ]
    assert all(0.2 < float(row["confidence"]) <= 1 for row in rows)


def test_an_answer_does_not_depend_on_the_other_queries(run):
    for together in metasplit.predict(run, "support", "query", precision="float64")[::3]:
        (alone,) = metasplit.predict(run, "support", together.path, precision="float64")
        assert alone == (together.path, together.label, pytest.approx(together.confidence, rel=1e-10))


def test_classes_weigh_the_same_whatever_their_counts(run):
    for name, copies in (("few", 1), ("many", 9)):
        Path("same", name).mkdir(parents=True)
        for copy in range(copies):
            shutil.copy("query/0a.PNG", f"same/{name}/{copy}.png")
    assert metasplit.predict(run, "same", "query/0a.PNG")[0].confidence == pytest.approx(0.5, abs=1e-4)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ("support=support/plain", "at least two"),
        ("query=nowhere", "query=nowhere"),
        ("output=query/x.csv", "never written"),
        ("output=x.png", ".csv"),
        ("ouput=x.csv", "no setting ouput"),
    ],
)
def test_mistakes_are_named(run, cli, mistake, message):
    assert message in cli("predict", f"run={run.path}", "support=support", "query=query", mistake, fails=True)

import csv
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch

import metasplit
from metasplit import MetasplitError
from metasplit.scoring.balancing import balanced_tasks
from tests.helpers import relative_error, write_classes

COUNTS = [1, 1, 10, 10, 10]
LABELS = torch.repeat_interleave(torch.tensor(COUNTS))
HEADS = {
    "ridge": {"inner.optimizer": "ridge", "model.feature_length": None, "lam": 0.1},
    "gradient steps": {"method": "maml", "inner.lr": 0.05, "eval.inner_steps": 5},
    "protonet": {"method": "protonet"},
    "r2d2": {"method": "r2d2"},
}


@pytest.fixture(scope="module")
def run(tiny, tmp_path_factory):
    return metasplit.train(**tiny | {"steps": 0, "out": tmp_path_factory.mktemp("runs")})


@pytest.fixture
def folders(pictures):
    write_classes(Path("support"), {name: images[:2] for name, images in pictures["test"].items()})
    write_classes(Path("query"), {name: images[2:4] for name, images in pictures["test"].items()})
    return "support=support", "query=query"


def noisy_classes(seed, counts):
    """Five patterns under so much noise that one example tells little."""
    rng = np.random.default_rng(seed)
    patterns = rng.uniform(size=(5, 3, 4, 4)).repeat(4, 2).repeat(4, 3).repeat(counts, 0)
    noise = np.random.default_rng([seed, sum(counts)]).uniform(size=patterns.shape)
    return torch.tensor(0.3 * patterns + 0.7 * noise, dtype=torch.float32)


def test_balanced_tasks_have_every_example_in_rounds_of_one_from_each_class():
    labels = torch.tensor([2, 0, 1, 2, 2, 0, 1, 1, 2, 2])
    tasks = balanced_tasks(labels)
    assert labels[tasks].tolist() == [[0, 1, 2] * 2] * 3 and tasks.unique().tolist() == list(range(10))
    assert all(len(set(task)) == 6 for task in tasks.tolist())


@pytest.mark.parametrize("head", HEADS)
def test_classes_with_one_example_get_their_share_of_balanced_queries(tiny, head):
    run = metasplit.train(**tiny | {"steps": 0, "eval.episodes": 1, "eval.val_episodes": 1} | HEADS[head])
    given = [
        run.adapt(noisy_classes(seed, COUNTS), LABELS)(noisy_classes(seed, [20] * 5)).argmax(1) for seed in range(8)
    ]
    assert 0.3 < (torch.cat(given) < 2).double().mean() < 0.58  # their share is 0.4


def test_the_classifier_stands_for_the_mean_of_its_balanced_tasks_and_is_plain_pytorch(tiny):
    run = metasplit.train(**tiny | {"steps": 0, "model": "mlp", "model.feature_length": None} | HEADS["protonet"])
    labels = torch.tensor([0] * 4 + [1] * 8)
    images = noisy_classes(0, [4, 8, 0, 0, 0])
    tasks, classifier = balanced_tasks(labels), run.adapt(images, labels)
    expected = torch.stack([run.adapt(images[rows], labels[rows])(images[tasks[0]]) for rows in tasks]).mean((0, 1))
    assert relative_error(classifier(images[tasks[0]]).mean(0).diff(), expected.diff()) < 1e-2
    assert b"metasplit" not in pickle.dumps(classifier)
    assert run.adapt(images[[0, 4, 4]], [0, 1, 1])(images).isfinite().all()


def test_queries_that_cannot_be_read_are_named_and_the_rest_are_labelled(run, folders, cli):
    expected = metasplit.predict(run, "support", "query")
    Path("query/cut.png").write_bytes(Path(expected[0].path).read_bytes()[:100])
    Path("query/phone.heic").write_bytes(b"\0\0\0\x18ftypheic\0\0\0\0mif1heic")
    Path("query/gone.jpg").symlink_to("nowhere.jpg")
    with pytest.raises(MetasplitError, match="3 of 11 queries") as stop:
        metasplit.predict(run, "support", "query")
    assert stop.value.predictions == expected
    error = cli("predict", f"run={run.path}", *folders, "output=labels.csv", fails=True)
    assert all(name in error for name in ("cut.png", "phone.heic", "gone.jpg"))
    rows = list(csv.reader(Path("labels.csv").read_text().splitlines()))
    assert [row[:2] for row in rows[1:]] == [[path, label] for path, label, _ in expected]
    cli("predict", f"run={run.path}", folders[0], "query=query/cut.png", "output=none.csv", fails=True)
    assert not Path("none.csv").exists()


def test_corrected_labels_are_never_lost_and_untouched_ones_are_replaced(run, folders, cli):
    command = "predict", f"run={run.path}", *folders, "output=labels.csv"
    Path("labels.csv").write_text("my own")
    cli(*command)
    next(Path("query").glob("*/00.png")).unlink()
    cli(*command)
    written = Path("labels.csv").read_text()
    Path("labels.csv").write_text(written + "corrected")
    cli(*command)
    assert sorted(path.read_text() for path in Path().glob("*.csv")) == ["my own", written, written + "corrected"]

"""The examples in the docs run as they are written, on a smaller budget."""

import re
import shlex
import shutil
from pathlib import Path

import pytest
import torch
from torch.nn.functional import mse_loss

from metasplit import api
from metasplit.config.composition import compose
from metasplit.config.settings import Settings
from metasplit.schema import keys
from tests.helpers import REPOSITORY, arguments, make_pictures, results_in, write_classes

SHORT = {
    "steps": 1,
    "meta_batch": 1,
    "eval.episodes": 2,
    "eval.val_episodes": 1,
    "eval.inner_steps": 2,
    "data.size": 16,
}


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (REPOSITORY / "docs" / page).read_text(encoding="utf-8"), re.S)


@pytest.fixture
def folders():
    classes = make_pictures(classes=(15, 0, 0))["train"]
    write_classes(Path("photos"), classes)
    write_classes(Path("examples"), dict(list(classes.items())[:2]))
    shutil.copytree("photos/n00000001", "new")


@pytest.mark.parametrize("example", blocks("python.md", "python"), ids=lambda code: f"{len(code.splitlines())} lines")
def test_python_examples(example, folders, monkeypatch):
    if "learn2learn" in example:
        pytest.importorskip("learn2learn")
    monkeypatch.setattr(api, "compose", lambda settings: compose(settings | SHORT))
    exec(example.replace("84, 84", "16, 16"), {})
    assert len(results_in("runs")) == 1


def test_the_sine_wave_example_is_short_and_learns_to_adapt():
    (example,) = blocks("own-loop.md", "python")[:1]
    assert len(example.splitlines()) <= 20
    names = {}
    exec(example.replace("range(2000)", "range(150)"), names)
    x, y = names["waves"](40)
    adapted = [names["learner"].adapt(x[k, :10], y[k, :10])(x[k, 10:]) for k in range(40)]
    assert mse_loss(torch.stack(adapted), y[:, 10:]) < 0.7 * mse_loss(names["net"](x[:, 10:]), y[:, 10:])


def test_the_own_method_examples(cli):
    protonet, rule = blocks("extending.md", "python")
    assert len(protonet.splitlines()) <= 40
    Path("my_methods.py").write_text(protonet)
    Path("my_rules.py").write_text(rule)
    Path("my_configs/method").mkdir(parents=True)
    Path("my_configs/method/blended.yaml").write_text(*blocks("extending.md", "yaml"))
    for command in blocks("extending.md", "sh"):
        cli(*shlex.split(command)[1:], *arguments(SHORT))
    assert [(run["method"], run["n1"]) for run in results_in("runs").values()] == [("blended", 15), ("my-proto", 25)]


def test_the_own_images_example(cli, folders):
    commands = (
        blocks("data.md", "sh")[1].replace("PHOTOS", "photos").replace("EXAMPLES", "examples").replace("NEW", "new")
    )
    train, predict = commands.splitlines()
    cli(*train.split()[1:], *arguments(SHORT))
    cli(*predict.replace("RUN_DIR", str(*Path("runs").iterdir())).split()[1:])
    assert len(Path("labels.csv").read_text().splitlines()) == 9


def test_the_frozen_timm_example(cli, folders):
    pytest.importorskip("timm")
    (example,) = (block for block in blocks("methods.md", "sh") if "PHOTOS" in block)
    commands = example.replace("\\\n", "").replace("resnet18.a1_in1k", "test_resnet")
    train, predict = re.sub("PHOTOS|EXAMPLES|NEW", lambda name: name[0].lower(), commands).splitlines()
    cli(*shlex.split(train)[1:], *arguments(SHORT))
    (run,) = Path("runs").glob("baseline*")
    cli(*predict.replace("RUN_DIR", str(run)).split()[1:])
    assert len(Path("labels.csv").read_text().splitlines()) == 9


def test_every_key_is_documented():
    pages = "".join(page.read_text(encoding="utf-8") for page in (REPOSITORY / "docs").glob("*.md"))
    written = set(re.findall(r"`([\w.]+?)(?:\.\*)?[`=]", pages))
    assert [key for key in keys(Settings) if key not in written] == []


def test_the_theory_example(capsys):
    exec(*blocks("theory.md", "python"), {})
    constants = [float(line.split()[2]) for line in capsys.readouterr().out.splitlines()]
    assert constants == pytest.approx([3.04, 5.07], rel=0.02)

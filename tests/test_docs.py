"""The examples in the docs run as they are written, on a smaller budget. Some pages have test files of their own."""

import re
import shlex
import shutil
from pathlib import Path

import pytest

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


PAGES = [REPOSITORY / "README.md", REPOSITORY / "CHANGELOG.md", *sorted((REPOSITORY / "docs").glob("*.md"))]


@pytest.fixture
def folders():
    classes = make_pictures(classes=(25, 0, 0))["train"]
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


def test_the_tutorial(cli, folders):
    for command in blocks("tutorial.md", "sh"):
        program, name, *words = shlex.split(command.replace("PHOTOS", "photos").replace("seed=0,1,2", "seed=0"))
        if program == "metasplit":
            small = {"train": arguments(SHORT), "prepare_data": ["data.size=16"], "report": ["formats=[]"]}[name]
            cli(name, *words, *small)
    assert sorted(run["n1"] for run in results_in("study").values()) == [5, 15, 25, 30]
    assert "train-val" in Path("study/report/report.tex").read_text()


def test_every_key_is_documented():
    pages = "".join(page.read_text(encoding="utf-8") for page in PAGES)
    written = set(re.findall(r"`([\w.]+?)(?:\.\*)?[`=]", pages))
    assert [key for key in keys(Settings) if key not in written] == []


def test_every_link_leads_somewhere():
    broken = []
    for page in PAGES:
        for file, anchor in re.findall(r"\]\((?!https:)([^)#\s]*)#?([^)\s]*)\)", page.read_text(encoding="utf-8")):
            target = page.parent / file if file else page
            titles = (
                re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.M) if anchor and target.exists() else []
            )
            anchors = {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}
            broken += [f"{page.name}: {file}#{anchor}"] * (
                not target.exists() or bool(anchor and anchor not in anchors)
            )
    assert broken == []


def test_the_theory_example(capsys):
    exec(*blocks("theory.md", "python"), {})
    constants = [float(line.split()[2]) for line in capsys.readouterr().out.splitlines()]
    assert constants == pytest.approx([3.04, 5.07], rel=0.02)

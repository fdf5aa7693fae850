import csv
import io
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import metasplit
from metasplit import MetasplitError
from metasplit.commands.main import main
from metasplit.models import encoders, timm_models
from tests.encoders import save_encoder
from tests.helpers import REPOSITORY, make_pictures, save, write_classes, write_split_folders

NAMES = ["=SUM(A1)", "a, b", "-3", "猫", "plain"]
FOLDERS = "support=support", "query=query"


@pytest.fixture(scope="module")
def dinov2(tmp_path_factory):
    return save_encoder(tmp_path_factory.mktemp("dinov2"))


@pytest.fixture(autouse=True)
def folders(dinov2, monkeypatch):
    """Five classes with 1 to 5 examples, two queries of each, and a tiny model in the place of timm's DINOv2."""
    classes = list(make_pictures(seed=5, signal=0.85)["train"].values())
    write_classes(Path("support"), {name: classes[index][: index + 1] for index, name in enumerate(NAMES)})
    for index, images in enumerate(classes):
        save(Path(f"query/{index}a.PNG"), images[-1])
        save(Path(f"query/{index}b/inner.png"), images[-2])

    def create(name, **arguments):
        return timm_models.create_timm_model(dinov2 if name.endswith("lvd142m") else name, **arguments)

    monkeypatch.setattr(encoders, "create_timm_model", create)
    monkeypatch.setitem(metasplit.models.settings.SHORT_NAMES, "dinov2", ("vit_small_patch14_dinov2.lvd142m", 16))


def rows_of(text):
    return list(csv.DictReader(io.StringIO(text)))


def test_the_csv_names_the_right_classes_as_text_and_the_estimate_stays_out_of_it(cli, capsys):
    save(Path("query/other.png"), np.zeros((16, 16, 3), np.uint8))
    assert "accuracy: 100.0%" in cli("predict", *FOLDERS, "output=out/labels.csv")
    rows = rows_of(Path("out/labels.csv").read_text(encoding="utf-8"))
    assert list(rows[0]) == ["path", "label", "confidence", "familiar"]
    expected = [name for name in ("'=SUM(A1)", "a, b", "'-3", "猫", "plain") for _ in range(2)]
    assert [row["label"] for row in rows[:-1]] == expected
    assert [row["familiar"] for row in rows].count("true") >= 8 and rows[-1]["familiar"] == "false"
    main(["predict", *FOLDERS])
    printed = capsys.readouterr()
    assert rows_of(printed.out) == rows and "accuracy: 100.0%" in printed.err and "=SUM(A1)" in printed.err


def test_copies_among_the_examples_change_nothing_and_one_example_a_class_gives_no_estimate(cli, caplog):
    expected = metasplit.fit("support")
    for file in list(Path("support").glob("*/*.png")):
        shutil.copy(file, file.with_name(f"copy of {file.name}"))
        Image.open(file).transpose(0).save(file.with_name(f"mirrored {file.name}"))
    with_copies = metasplit.fit("support")
    assert (str(with_copies), with_copies.predict("query")) == (str(expected), expected.predict("query"))
    assert "30 examples" in caplog.text
    for file in list(Path("support").glob("*/*0[1-9].png")):
        file.unlink()
    assert metasplit.fit("support").accuracy is None and "not calibrated" in caplog.text
    assert {row["familiar"] for row in rows_of(cli("predict", *FOLDERS))} == {""}


def test_with_a_run_no_answer_depends_on_the_other_queries_and_classes_weigh_the_same(tiny):
    run = metasplit.train(**tiny | {"steps": 0, "eval.test": False})
    classifier = metasplit.fit("support", run, precision="float64")
    for together in classifier.predict("query")[::3]:
        (alone,) = classifier.predict(together.path)
        assert alone == (together.path, together.label, pytest.approx(together.confidence, rel=1e-10))
    for name, copies in (("few", 1), ("many", 9)):
        Path("same", name).mkdir(parents=True)
        for copy in range(copies):
            shutil.copy("query/0a.PNG", f"same/{name}/{copy}.png")
    ((_, _, confidence),) = metasplit.predict(run, support="same", query="query/0a.PNG")
    assert confidence == pytest.approx(0.5, abs=1e-4)


def test_queries_that_cannot_be_read_are_named_and_the_rest_are_labelled(cli):
    expected = metasplit.predict(support="support", query="query")
    Path("query/cut.png").write_bytes(Path(expected[0].path).read_bytes()[:100])
    Path("query/phone.heic").write_bytes(b"\0\0\0\x18ftypheic\0\0\0\0mif1heic")
    Path("query/gone.jpg").symlink_to("nowhere.jpg")
    with pytest.raises(MetasplitError, match="3 of 13 queries") as stop:
        metasplit.predict(support="support", query="query")
    assert stop.value.predictions == expected
    error = cli("predict", *FOLDERS, "output=labels.csv", fails=True)
    assert all(name in error for name in ("3 of 13", "cut.png", "phone.heic", "gone.jpg"))
    assert [row["path"] for row in rows_of(Path("labels.csv").read_text("utf-8"))] == [one.path for one in expected]
    cli("predict", FOLDERS[0], "query=query/cut.png", "output=none.csv", fails=True)
    assert not Path("none.csv").exists()


def test_corrected_labels_are_never_lost_and_untouched_ones_are_replaced(cli):
    command = "predict", *FOLDERS, "output=labels.csv"
    Path("labels.csv").write_text("my own")
    cli(*command)
    Path("query/0a.PNG").unlink()
    cli(*command)
    written = Path("labels.csv").read_bytes()
    Path("labels.csv").write_bytes(written + b"corrected")
    cli(*command)
    assert sorted(path.read_bytes() for path in Path().glob("*.csv")) == [b"my own", written, written + b"corrected"]


def test_a_saved_classifier_refuses_damage_and_another_encoder(cli):
    cli("predict", "support=support", f"encoder={save_encoder(Path('encoder'))}", "save=saved.pt")
    command = "predict", "classifier=saved.pt", "query=query"
    expected = cli(*command)
    Path("encoder").rename("moved")
    save_encoder(Path("encoder"), seed=1)
    assert "fingerprint" in cli(*command, fails=True) and cli(*command, "encoder=local-dir:moved") == expected
    content = bytearray(Path("saved.pt").read_bytes())
    content[len(content) // 2] ^= 1
    Path("saved.pt").write_bytes(content)
    assert "damaged" in cli(*command, fails=True)
    torch.save({"weight": torch.ones(1)}, "saved.pt")
    assert "saved.pt" in cli(*command, fails=True)


def test_mistakes_are_named(cli):
    for mistake, message in {
        "support=support/plain": "at least two",
        "query=nowhere": "query=nowhere",
        "output=query/x.csv": "never written",
        "save=support/x.pt": "never written",
        "output=x.png": ".csv",
        "ouput=x.csv": "no setting ouput",
        "lam=1": "no setting lam",
        "encoder=none": "run",
        "classifier=x.pt": "Drop support",
    }.items():
        assert message in cli("predict", *FOLDERS, mistake, fails=True)


@pytest.mark.parametrize("page", ["predict", "encoders"])
def test_the_pages_commands_and_examples_run(page, cli, dinov2, monkeypatch):
    for name, folder in (("EXAMPLES", "support"), ("examples", "support"), ("NEW", "query"), ("new", "query")):
        shutil.copytree(folder, name, dirs_exist_ok=True)
    shutil.copy("query/4a.PNG", "new/photo.png")
    pictures = make_pictures(classes=(5, 5, 5))
    write_split_folders(
        Path("DIR"),
        {split: {k: np.concatenate([v, 255 - v]) for k, v in one.items()} for split, one in pictures.items()},
    )
    short = "steps=2", "eval.episodes=4", "eval.val_episodes=4"
    blocks = re.findall(r"```(sh|python)\n(.*?)```", (REPOSITORY / "docs" / f"{page}.md").read_text("utf-8"), re.S)
    names = {}
    for kind, code in blocks:
        if kind == "python":
            exec(code, names)
            continue
        for _, *words in map(shlex.split, code.replace("local-dir:MODEL", dinov2).splitlines()):
            cli(*words, *short * (words[0] == "train"))
    if page == "predict":
        (expected,) = names["classifier"].predict("new/photo.png")
        exported = float(names["probabilities"][0, names["classifier"].classes.index(expected.label)])
        assert (exported, bool(names["familiar"])) == (pytest.approx(expected.confidence, abs=1e-3), expected.familiar)
    else:
        assert len(list(Path("runs").glob("*/results.json"))) == 2

"""Links, names and paths that could make a class vanish or double."""

import os
import shutil
import subprocess
import sys
import unicodedata
from pathlib import Path

import pytest

from metasplit import MetasplitError
from tests.helpers import (
    ENVIRONMENT,
    REPOSITORY,
    make_pictures,
    store_of,
    write_classes,
    write_image_lists,
    write_split_folders,
)

COMPOSED, DECOMPOSED = (unicodedata.normalize(form, "café") for form in ("NFC", "NFD"))
PICTURES = make_pictures(classes=(6, 2, 2))


@pytest.fixture(params=["one folder", "split folders"])
def classes(request):
    """The folder that holds the class n00000001."""
    if request.param == "one folder":
        write_classes(Path("root"), PICTURES["train"])
        return Path("root")
    return write_split_folders(Path("root"), PICTURES) / "train"


@pytest.mark.parametrize(
    ("link", "target", "message"),
    [
        ("007.Gone", "/no/such/disk", r"007\.Gone is a link to /no/such/disk, which does not exist"),
        ("n00000001/more", "../gone", "more is a link to .*does not exist"),
        ("self", "self", "self is a link to self, which is a loop of links"),
        ("n00000001/00.jpg", "00.jpg", r"00\.jpg is a link .*loop of links"),
        ("n00000001/up", "..", "up is a loop of links"),
        ("here", ".", "here is a loop of links"),
        ("copy", "n00000001", "'n00000001' and 'copy' both hold|'copy' and 'n00000001' both hold"),
    ],
)
def test_a_link_that_hides_or_repeats_a_class_is_named(classes, link, target, message):
    store_of("root")
    (classes / link).symlink_to(target)
    with pytest.raises(MetasplitError, match=message):
        store_of("root")


def test_sound_links_and_a_dangling_note_change_nothing(classes):
    before = store_of("root").fingerprint
    (classes / "n00000001").symlink_to(Path(shutil.move(classes / "n00000001", "elsewhere")).resolve())
    (classes / "notes.txt").symlink_to("gone")
    assert store_of("root").fingerprint == before


def test_folders_that_differ_only_in_unicode_form_are_refused(classes):
    shutil.copytree(classes / "n00000001", classes / COMPOSED)
    if (classes / DECOMPOSED).exists():
        pytest.skip("this file system makes them one")
    shutil.copytree(classes / "n00000002", classes / DECOMPOSED)
    with pytest.raises(MetasplitError, match="café twice, under names that differ only in Unicode form"):
        store_of("root")


def test_a_list_cannot_choose_between_two_unicode_forms():
    root = write_image_lists(Path("root"), PICTURES)
    for name in (COMPOSED, DECOMPOSED):
        shutil.copy(root / "images/n0000000100000001.jpg", root / f"images/{name}.jpg")
    if len(list(root.glob("images/caf*"))) == 1:
        pytest.skip("this file system makes them one")
    with (root / "val.csv").open("a", encoding="utf-8") as table:
        table.write(f"{COMPOSED}.jpg,new\n")
    with pytest.raises(MetasplitError, match="Unicode form"):
        store_of(root)


@pytest.mark.parametrize("key", ["root", "lists", "cache"])
@pytest.mark.parametrize(
    ("value", "message"),
    [("~nouser/x", "unknown user"), ("loop/x", "loop of links"), ("gone", "link to nowhere"), ("x" * 300, "too long")],
)
def test_a_path_that_leads_nowhere_is_named_by_its_key(cli, tiny, key, value, message):
    os.symlink("loop", "loop")
    os.symlink("nowhere", "gone")
    given = {"root": tiny["data.root"], key: value}
    error = cli("prepare_data", "data=folder", *(f"data.{name}={path}" for name, path in given.items()), fails=True)
    assert f"data.{key}={value}" in error and message in error


def test_names_are_utf_8_whatever_the_locale():
    names = ["zèbre", DECOMPOSED, "猫", "Ａ", "ÿ", "z"]
    write_classes(Path("root"), dict(zip(names, PICTURES["train"].values(), strict=True)))
    for split, pair in {"train": names[:2], "val": names[2:4], "test": names[4:]}.items():
        Path("root", f"{split}.txt").write_text("\n".join(pair), encoding="utf-8")
    shutil.copy("root/猫/00.png", "root/ÿ/é.png")  # so that the manifest names it
    ascii_only = ENVIRONMENT | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    # The package's __init__ is left out, since importing torch would take most of the time.
    code = f"""
import sys, types
sys.modules["metasplit"] = types.ModuleType("metasplit")
sys.modules["metasplit"].__path__ = [{str(REPOSITORY / "metasplit")!r}]
from metasplit.data.preparation import DataSettings, open_store
print(open_store(DataSettings(name="folder", root="root", size=16, channels=3)).fingerprint)
"""
    finished = subprocess.run([sys.executable, "-c", code], env=ascii_only, capture_output=True, check=False)
    assert store_of("root").fingerprint.encode() in finished.stdout, finished.stderr

import os
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest

import metasplit
from metasplit import MetasplitError
from metasplit.data import store as store_module
from metasplit.data.readers.pickles import load_pickle
from tests.data import forms
from tests.helpers import all_pixels, make_pictures, store_of, write_classes, write_image_lists, write_split_folders


@pytest.fixture
def root(tmp_path):
    (tmp_path / "root").mkdir()
    return tmp_path / "root"


def listing(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*")}


@pytest.mark.parametrize("form", forms.FORMS)
def test_every_form_gives_the_pixels_and_the_classes(pictures, root, form):
    forms.FORMS[form](root, pictures)
    before = listing(root)
    store = store_of(root)
    np.testing.assert_array_equal(store.examples, all_pixels(pictures))
    assert list(map(list, store.sizes.values())) == [list(map(len, own.values())) for own in pictures.values()]
    assert listing(root) == before


@pytest.mark.parametrize("form", ["cache, protocol 2", "npz", "PNG pickles"])
def test_forms_also_agree_when_resized_to_grey(tiny, pictures, root, form):
    forms.FORMS[form](root, pictures)
    assert store_of(root, size=9, channels=1).fingerprint == store_of(tiny["data.root"], size=9, channels=1).fingerprint


def test_lists_may_lie_elsewhere_and_a_subset_is_marked(tiny, pictures, root, tmp_path):
    forms.ilsvrc(root, pictures, "ravi")
    (tmp_path / "lists").mkdir()
    for table in root.glob("*.csv"):
        shutil.move(table, tmp_path / "lists")
    run = metasplit.train(**tiny | {"data": "mini-imagenet", "data.root": root, "data.lists": "lists", "train_way": 3})
    assert run.results["data_details"]["standard"] is False
    assert run.results["data_fingerprint"] == store_of(tiny["data.root"]).fingerprint


def test_omniglot_without_lists_splits_by_alphabet(pictures, root):
    forms.omniglot(root, pictures)
    alphabets = {
        split: {name.split("/")[0] for name in names} for split, names in store_of(root, "omniglot").classes.items()
    }
    assert alphabets["test"] == {"Script_(test)"}
    assert sorted([*alphabets["train"], *alphabets["val"]]) == ["Script_(train)", "Script_(val)"]


def test_one_folder_is_split_by_seed_whatever_its_class_names(root):
    names = ["=1+1", "train", "test", "café au lait", "猫", "a,b", "007", "7", "it's"]
    write_classes(root, dict(zip(names, make_pictures(classes=(9, 0, 0))["train"].values(), strict=True)))
    (root / ".ipynb_checkpoints").mkdir()
    for junk in ("7/._00.png", "7/.DS_Store", "7/Thumbs.db", "notes.txt"):
        (root / junk).write_text("junk")
    (root / "7" / "00.png").rename(root / "7" / "00.PNG")
    first, other = store_of(root), store_of(root, seed=1)
    assert sorted(name for split in first.classes.values() for name in split) == sorted(names)
    assert len(first.examples) == 81
    assert first.classes == store_of(root, cache="second").classes != other.classes


@pytest.mark.parametrize(
    "resave",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: "sep=;\n" + text.replace(",", ";"),
        lambda text: text.replace(",", "\t"),
        lambda text: text.replace("filename,label", "FileName, LABEL"),
        lambda text: "\nMy split\n" + text.replace("\n", "\n,\n\n"),
        lambda text: "".join('"{1}","{0}",\n'.format(*line.split(",")) for line in text.splitlines()),
        lambda text: "\n".join([text.splitlines()[0], *text.splitlines()[:0:-1]]),
    ],
)
def test_lists_as_spreadsheets_save_them_give_the_same_store(pictures, root, resave):
    for table in write_image_lists(root, pictures).glob("*.csv"):
        table.write_bytes(resave(table.read_text()).encode())
    np.testing.assert_array_equal(store_of(root).examples, all_pixels(pictures))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda text: text.encode("utf-16"), "not UTF-8"),
        (lambda text: b"", "is empty"),
        (lambda text: b"<!DOCTYPE html><p>", "web page"),
        (lambda text: text.partition("\n")[2].replace("\n", ",7\n").encode(), "header"),
        (lambda text: text.encode() + b"lonely.jpg\n", "line 37, lacks"),
        (lambda text: text.encode() + b"absent.jpg,n1\n", "absent.jpg"),
        (lambda text: text.encode() + b"n0000000100000001.jpg,n9\n", "as train.csv, line 2"),
    ],
)
def test_a_bad_list_is_named(pictures, root, spoil, message):
    table = write_image_lists(root, pictures) / "val.csv"
    table.write_bytes(spoil(table.read_text()))
    with pytest.raises(MetasplitError, match=rf"val\.csv.*{message}"):
        store_of(root)


@pytest.mark.parametrize("form", ["meta- folders", "class lists", "cache, protocol 2", "category", "PNG pickles"])
def test_splits_that_share_a_class_are_refused(pictures, root, form):
    forms.FORMS[form](root, pictures | {"test": pictures["test"] | {"n00000001": pictures["train"]["n00000001"]}})
    with pytest.raises(MetasplitError, match="'n00000001' is in both train and test"):
        store_of(root)


@pytest.mark.parametrize(
    ("form", "file"),
    [
        ("cache, protocol 2", "mini-imagenet-cache-test.pkl"),
        ("npz", "test_images.npz"),
        ("npz", "val_labels.pkl"),
        ("meta- folders", "meta-test/n00000010/03.png"),
    ],
)
@pytest.mark.parametrize(
    "spoil", [lambda old: b"", lambda old: b"\n<html>Quota exceeded", lambda old: old[: len(old) // 2]]
)
def test_a_bad_file_is_named_and_leaves_nothing_that_looks_finished(pictures, root, form, file, spoil):
    forms.FORMS[form](root, pictures)
    (root / file).write_bytes(spoil((root / file).read_bytes()))
    with pytest.raises(MetasplitError, match=file):
        store_of(root)
    assert not [path for path in Path().glob("cache/*") if path.is_dir()]


def test_a_flipped_byte_in_an_npz_file_is_noticed(pictures, root):
    forms.FORMS["npz"](root, pictures)
    content = bytearray((root / "val_images.npz").read_bytes())
    content[5000] ^= 1
    (root / "val_images.npz").write_bytes(content)
    with pytest.raises(MetasplitError, match=r"val_images\.npz.*CRC"):
        store_of(root)


@pytest.mark.parametrize("content", [{"labels": [1, 2]}, {"other": 1}, [1, 2]])
def test_labels_that_do_not_fit_are_refused(pictures, root, content):
    forms.FORMS["PNG pickles"](root, pictures)
    forms.dump(root / "val_labels.pkl", content)
    with pytest.raises(MetasplitError, match=r"val_.*(does not hold|no entry `labels`)"):
        store_of(root)


def test_a_pickle_cannot_run_code(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    for content, message in ((MakesFolder(), "mkdir"), (np.array([1j]), "type complex")):
        (tmp_path / "file.pkl").write_bytes(pickle.dumps({"image_data": content}))
        with pytest.raises(MetasplitError, match=rf"Refused .*file\.pkl.*{message}"):
            load_pickle(tmp_path / "file.pkl")
    assert not (tmp_path / "made").exists()


def test_unknown_incomplete_and_mislabelled_layouts_say_what_was_found(pictures, root):
    (root / "mini.tar.gz").touch()
    with pytest.raises(MetasplitError, match=r"(?s)holds mini\.tar\.gz.*Supported.*images/"):
        store_of(root)
    forms.cache_pickles(root, pictures)
    with pytest.raises(MetasplitError, match="belongs to data=mini-imagenet"):
        store_of(root, "tiered-imagenet")
    (root / "mini-imagenet-cache-test.pkl").unlink()
    with pytest.raises(MetasplitError, match=r"but not mini-imagenet-cache-test\.pkl"):
        store_of(root)


def test_a_store_is_reused_until_a_source_changes(pictures, root):
    first = store_of(write_split_folders(root, pictures))
    written = listing(first.folder)
    assert listing(store_of(root).folder) == written
    assert store_of(shutil.copytree(first.folder, "copied")).fingerprint == first.fingerprint
    shutil.copy(root / "train/n00000001/00.png", root / "test/n00000010/00.png")
    changed = store_of(root)
    assert changed.fingerprint != first.fingerprint
    assert [[split for split, _ in group] for group in changed.manifest.duplicates] == [["train", "test"]]


def test_an_added_image_and_an_edited_list_are_noticed_and_a_stray_file_is_not(pictures, root):
    forms.class_lists(root, pictures)
    first = store_of(root)
    written = (first.folder / "images.u8").stat().st_mtime_ns
    (root / "data/n00000001/.DS_Store").touch()
    assert (store_of(root).folder / "images.u8").stat().st_mtime_ns == written
    shutil.copy(root / "data/n00000001/00.png", root / "data/n00000001/new.png")
    assert len(store_of(root).examples) == len(first.examples) + 1
    (root / "splits/bertinetto/val.txt").write_text("n00000006\nn00000007\n")
    assert list(store_of(root).classes["val"]) == ["n00000006", "n00000007"]


@pytest.mark.parametrize(
    ("fault", "raised"),
    [(OSError(28, "No space left on device"), MetasplitError), (KeyboardInterrupt(), KeyboardInterrupt)],
)
def test_an_interrupted_preparation_starts_afresh(tiny, pictures, monkeypatch, fault, raised):
    def fail(descriptor):
        raise fault

    with monkeypatch.context() as patch, pytest.raises(raised, match=r"images\.u8: No space|^$"):
        patch.setattr(store_module.os, "fsync", fail)
        store_of(tiny["data.root"])
    assert not list(Path("cache").rglob("store.json"))
    np.testing.assert_array_equal(store_of(tiny["data.root"]).examples, all_pixels(pictures))


def test_wrapped_folders_take_lists_and_pickles_refuse_them(pictures, root, tmp_path):
    forms.omniglot(root / "omniglot", pictures, [""])
    (tmp_path / "lists").mkdir()
    for path in (root / "omniglot").glob("*.txt"):
        shutil.move(path, "lists")
    np.testing.assert_array_equal(store_of(root, lists="lists").examples, all_pixels(pictures))
    forms.cache_pickles(tmp_path / "pickles", pictures)
    with pytest.raises(MetasplitError, match=r"data\.lists would be ignored"):
        store_of("pickles", lists="lists")


def test_lists_and_an_emptied_images_folder_may_stay_beside_class_folders(pictures, root):
    write_split_folders(write_image_lists(root, pictures), pictures, ("train", "validation", "test"))
    for image in (root / "images").iterdir():
        image.unlink()
    np.testing.assert_array_equal(store_of(root).examples, all_pixels(pictures))


def test_own_classes_are_unwrapped_and_what_is_passed_over_is_said(root, caplog):
    write_classes(root / "wrapper", make_pictures(classes=(6, 0, 0))["train"])
    (root / "wrapper/n00000001/new").mkdir()
    (root / "wrapper/n00000001/IMG.HEIC").touch()
    assert len(store_of(root).examples) == 54
    assert "Passed over 1 files (.heic)" in caplog.text
    shutil.copy(root / "wrapper/n00000001/00.png", root / "wrapper/n00000001/new")
    assert len(store_of(root).examples) == 55

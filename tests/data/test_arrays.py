"""data=arrays: every form of the same numbers gives the same store, and nothing in a table gives the classes away."""

from pathlib import Path

import numpy as np
import pytest

from metasplit import MetasplitError
from metasplit.data.preparation import open_store
from metasplit.data.settings import DataSettings
from tests.helpers import SPLITS

LABELS = np.arange(9).repeat(4)
FEATURES = np.random.default_rng(0).normal(size=(36, 3)).round(4)
SIDES = np.array(SPLITS)[LABELS // 3]


def opened(root, **data):
    return open_store(DataSettings(name="arrays", root=str(root), cache="cache", **data))


def assert_has_the_numbers(store):
    order = [int(name) for names in store.classes.values() for name in names]
    np.testing.assert_array_equal(store.examples, FEATURES.astype(np.float32).reshape(9, 4, 3)[order].reshape(36, 3))


def table(header="a,b,c,label", row="{0},{1},{2},{label}", change=str, path="t.csv", rows=range(36)):
    lines = [row.format(*FEATURES[at], label=LABELS[at], at=at, split=SIDES[at]) for at in rows]
    Path(path).write_bytes(change("\n".join([header, *lines, ""])).encode())
    return path


@pytest.mark.parametrize(
    ("form", "data"),
    [
        ({}, {}),
        ({"change": lambda text: "\ufeffMy data\n\n" + text.replace("\n", "\r\n,,,\r\n")}, {}),
        ({"change": lambda text: text.replace(",", ";").replace(".", ",")}, {}),
        ({"change": lambda text: text.replace(",", "\t"), "path": "t.tsv"}, {}),
        ({"header": ",0,1,2,Label", "row": "{at},{0},{1},{2},{label}.0"}, {}),
        ({"header": "sample_id,Class,a,b,c,label_id", "row": "s{at},{label},{0},{1},{2},1{label}"}, {}),
        ({"header": "", "row": "{label},{0},{1},{2}"}, {"label_column": "1"}),
        ({"header": "n,a,b,c,y", "row": "{at},{0},{1},{2},{label}"}, {"ignore_columns": ("n",)}),
    ],
)
def test_a_table_as_people_save_it_gives_the_store_of_an_npz_file(form, data):
    np.savez("all.npz", features=np.asfortranarray(FEATURES), labels=LABELS.astype(str).astype(object))
    store = opened(table(**form), **data)
    assert_has_the_numbers(store)
    assert store.fingerprint == opened("all.npz").fingerprint != opened("all.npz", seed=1).fingerprint


@pytest.mark.parametrize("form", ["npz files", "tables", "entry", "column", "lists"])
def test_a_split_that_the_data_brings_is_followed(form):
    Path("root").mkdir()
    for split in SPLITS:
        own = np.flatnonzero(split == SIDES)
        if form == "npz files":
            np.savez_compressed(f"root/{split}.npz", features=FEATURES[own], labels=LABELS[own])
        elif form == "tables":
            order = {"header": "c,label,a,b", "row": "{2},{label},{0},{1}"} if split == "val" else {}
            table(path=f"root/{split}.csv", rows=own, **order)
        elif form == "lists":
            Path(f"root/{split}.txt").write_text("\n".join(map(str, set(LABELS[own]))))
    if form == "column":
        table("a,b,c,label,split", "{0},{1},{2},{label},{split}", path="root/all.csv")
    elif form in ("entry", "lists"):
        np.savez("root/all.npz", features=FEATURES, labels=LABELS, **({"split": SIDES} if form == "entry" else {}))
    store = opened("root", lists="root" if form == "lists" else None)
    assert_has_the_numbers(store)
    assert [list(names) for names in store.classes.values()] == [list("012"), list("345"), list("678")]
    if form not in ("entry", "column"):
        with pytest.raises(MetasplitError, match="look_beside=false"):
            opened("root" if form == "lists" else next(Path("root").glob("train.*")))


def stray(text):
    return text.replace("train", "test", 1)


@pytest.mark.parametrize(
    ("form", "message"),
    [
        ({"header": "n,a,b,c,label", "row": "{at}.5,{0},{1},{2},{label}"}, r"'n' of .*t\.csv.*row's number"),
        ({"header": "a,b,c,code,label", "row": "{0},{1},{2},7{label},k{label}"}, "'code'.*the class as a number"),
        ({"header": "a,b,c,label,split", "row": "{0},{1},{2},{label},{split}", "change": stray}, "'0' is in both"),
        ({"row": "{0},{1},{2},ant{label}", "change": lambda text: text + "1,2,3,Ant0.\n"}, "Spell them alike"),
        ({"header": "a;b;label", "row": "1.{at:03};7;{label}"}, r"t\.csv, line 2.*decimals or thousands"),
        ({"header": "1,,3,k0", "row": "{0},{1},{2},k{label}"}, "line 1, has no value in column 2"),
        ({"header": ",,,k0", "row": "{0},{1},{2},k{label}"}, "line 1, has a class but no numbers"),
        ({"header": "?,?,?,k0", "row": "{0},{1},{2},k{label}"}, "line 1, has a class but no numbers"),
        ({"header": "400,410,420,variety", "row": "{0},{1},{2},k{label}"}, "could be a header"),
        ({"header": "CO,NO,O3,label"}, "'NO'.*holds measurements"),
        ({"header": "a,b,target,label"}, "'target'.*holds measurements"),
        ({"header": "a,b,c,d"}, r"data\.label_column"),
        ({"row": "{0},{1},{2},{label}.5"}, r"t\.csv, line 2, has the label 0\.5"),
        ({"change": lambda text: text + "1,nan,3,4\n"}, r"t\.csv, line 38, has 'nan' in the column 'b'"),
        ({"change": lambda text: text + "1,,3,4\n"}, r"t\.csv, line 38, has '' in the column 'b'"),
        ({"change": lambda text: text + "1,2,1e60,4\n"}, r"t\.csv, line 38, holds 1e\+60"),
        ({"change": lambda text: text + "1,2,4\n"}, r"t\.csv, line 38, has 3 cells"),
        ({"change": lambda text: text + "1,2,3,NA\n"}, r"t\.csv, line 38, has 'NA' for a label"),
        ({"change": lambda text: text + '"1,234",2,3,4\n'}, r"t\.csv, line 38.*decimals or thousands"),
    ],
)
def test_a_table_that_would_mislead_is_refused(form, message):
    with pytest.raises(MetasplitError, match=message):
        opened(table(**form))


def test_a_column_that_tells_the_class_can_be_kept():
    path = table("a,b,c,code,label", "{0},{1},{2},7{label},k{label}")
    assert opened(path, ignore_columns=()).examples.shape == (36, 4)


def test_features_come_before_any_other_entry_and_two_others_are_ambiguous():
    np.savez("all.npz", features=FEATURES, labels=LABELS, images=np.ones((36, 2)), data=np.arange(36))
    assert_has_the_numbers(opened("all.npz"))
    np.savez("two.npz", x=FEATURES, labels=LABELS, data=np.arange(36))
    with pytest.raises(MetasplitError, match="both `data` and `x`"):
        opened("two.npz")


def changed(values, row, value):
    values = np.array(values, float)
    values[row] = value
    return values


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"features": changed(FEATURES, 7, np.nan)}, "row 7, holds NaN"),
        ({"features": changed(FEATURES, 7, -np.inf)}, "row 7, holds -inf"),
        ({"labels": changed(LABELS, 7, 1.5)}, "row 7, has the label 1.5"),
        ({"labels": changed(LABELS, 7, np.nan)}, "row 7, has the label nan"),
        ({"features": np.array([f[: 3 - (at == 7)] for at, f in enumerate(FEATURES)], object)}, r"row 7.* \(2,\)"),
        ({"features": FEATURES[1:]}, "35 examples and their 36 labels"),
    ],
)
def test_bad_arrays_are_named_by_their_file_and_row(arrays, message):
    np.savez("all.npz", **{"features": FEATURES, "labels": LABELS} | arrays)
    with pytest.raises(MetasplitError, match=rf"all\.npz.*{message}"):
        opened("all.npz")


def test_numbers_that_two_splits_share_are_one_class():
    Path("root").mkdir()
    for split, count in zip(SPLITS, (20, 8, 8), strict=True):
        np.savez(f"root/{split}.npz", features=FEATURES[:count], labels=LABELS[:count])
    with pytest.raises(MetasplitError, match="'0' is in both train and val"):
        opened("root")

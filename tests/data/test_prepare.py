"""`prepare` gives the store that the same examples give as files, and the page on data runs as it is written."""

import re
from pathlib import Path
from types import SimpleNamespace

import h5py
import numpy as np
import pyarrow.parquet
import pytest
import torch
from PIL import Image
from torch.utils.data import ConcatDataset, Subset, TensorDataset
from torchvision.datasets import ImageFolder
from torchvision.transforms.functional import to_tensor

import metasplit
from metasplit import MetasplitError, prepare
from metasplit.data.preparation import open_store
from tests.data import forms
from tests.data.test_encoding import MeanColour, settings
from tests.helpers import REPOSITORY, SPLITS, all_pixels, make_pictures, store_of, write_classes


def pairs(classes, convert=np.asarray):
    return [(convert(pixels), name) for name, images in classes.items() for pixels in images]


def merged(pictures):
    return {name: images for classes in pictures.values() for name, images in classes.items()}


@pytest.mark.parametrize(
    "convert",
    [
        np.asarray,
        Image.fromarray,
        to_tensor,
        lambda pixels: torch.tensor(pixels).permute(2, 0, 1) * 0.9999,
        lambda pixels: {"bytes": forms.png(pixels).tobytes(), "path": None},
    ],
)
def test_pictures_in_any_form_keep_every_pixel(pictures, convert):
    nearly_black = {"n00000099": np.eye(16, dtype=np.uint8)[None, :, :, None].repeat(3, 3)}
    pictures = pictures | {"test": pictures["test"] | nearly_black}
    root = prepare({split: iter(pairs(classes, convert)) for split, classes in pictures.items()}, cache="cache")
    np.testing.assert_array_equal(store_of(root).examples, all_pixels(pictures))


def test_the_result_serves_any_size_seed_and_encoder(pictures):
    write_classes(Path("photos"), merged(pictures))
    root = prepare(ImageFolder("photos"), cache="cache")
    assert prepare(ImageFolder("photos"), cache="cache") == root and len(list(Path("cache").iterdir())) == 1
    for data, encoder in (({"size": 7, "seed": 3}, None), ({}, MeanColour())):
        ours, theirs = (open_store(settings(each, **data), encoder=encoder) for each in (root, "photos"))
        assert (ours.fingerprint, ours.classes) == (theirs.fingerprint, theirs.classes)
    with (root / "examples.bin").open("r+b") as file:
        file.write(b"damage")
    with pytest.raises(MetasplitError, match=r"examples\.bin is damaged"):
        store_of(root)


def test_labels_get_the_names_of_their_own_data_set(tiny, pictures):
    train, val, test = (ImageFolder(Path(tiny["data.root"], split)) for split in SPLITS)

    class Rows(list):
        features = {"image": None, "label": SimpleNamespace(names=test.classes)}  # noqa: RUF012

    rows = Rows({"image": image, "label": label, "note": ""} for image, label in test)
    joined = Subset(ConcatDataset([val, train]), range(len(val) + len(train)))
    store = store_of(prepare({"train": joined, "test": rows}, cache="cache"))
    assert list(store.classes["test"]) == list(pictures["test"]) and len(store.classes["val"]) == 3
    assert store.classes["train"].keys() | store.classes["val"].keys() == {*pictures["train"], *pictures["val"]}


def test_arrays_keep_their_values_and_are_not_taken_for_pictures():
    bands = torch.randn(18, 8, 4, 4)
    root = prepare(TensorDataset(bands, torch.arange(9).repeat_interleave(2)), cache="cache")
    store = store_of(root, "arrays")
    order = [int(name) for names in store.classes.values() for name in names]
    np.testing.assert_array_equal(store.examples, bands.unflatten(0, (9, 2))[order].flatten(0, 1))
    for other in (root, prepare(zip(bands[:, :3], np.arange(18) // 2, strict=True), cache="cache")):
        with pytest.raises(MetasplitError, match=r"is no picture.*data=arrays"):
            store_of(other)


@pytest.mark.parametrize(
    ("dataset", "message"),
    [
        ({"train": [([1], 0), ([2], 1)], "test": [([3], 1)]}, "'1' is in both train and test"),
        ({"train": [([1], "cat")], "test": [([3], 1)]}, "has a class name, and row 0 of test a number"),
        ({"train": [([1], 0)], "extra": []}, "Give it train, val and test"),
        ([([1, 2], 0), ([1, np.nan], 0)], "Row 1 of the data set holds NaN"),
        ([([1, 2], 0), ([1], 0)], r"Row 1 of the data set has the shape \(1,\)"),
        ([([[1, 2], [1]], 0)], "Row 0 .*no array of one shape"),
        ([([1], torch.tensor(0.5))], "Row 0 .*has the label 0.5"),
        ([{"img": [1], "fine_label": 1, "coarse_label": 0}], "Give pairs"),
        ([("a sentence", 0)], "which is no file"),
        ([], "is empty"),
    ],
)
def test_a_bad_data_set_is_named_and_leaves_nothing(dataset, message):
    with pytest.raises(MetasplitError, match=message):
        prepare(dataset, cache="cache")
    assert not list(Path().glob("cache/*"))


@pytest.mark.parametrize(
    "example", re.findall(r"```python\n(.*?)```", (REPOSITORY / "docs/data.md").read_text("utf-8"), re.S), ids=len
)
def test_the_examples_of_the_manual(example, monkeypatch):
    pictures = make_pictures(classes=(3, 3, 3), size=16)
    rows = [
        {"image": {"bytes": forms.png(p).tobytes(), "path": "a.png"}, "label": n} for p, n in pairs(merged(pictures))
    ]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), "train-00000-of-00001.parquet")
    for split, classes in pictures.items():
        with h5py.File(f"{split}_data.hdf5", "w") as file:
            file.create_group("datasets").update(classes)
    for at, (pixels, name) in enumerate(pairs(merged(pictures)) if "scenes" in example else ()):
        Path("scenes", name).mkdir(parents=True, exist_ok=True)
        np.save(f"scenes/{name}/{at}.npy", pixels[:8].astype(np.uint16) * 39)
    brief = {"steps": 1, "meta_batch": 1, "way": 2, "train_way": 2, "eval.episodes": 2, "eval.val_episodes": 1}
    brief |= {"data.size": 16, "train_queries": 1, "eval.test_queries": 1, "inner.steps": 2, "eval.inner_steps": 1}
    train, names = metasplit.train, {}
    monkeypatch.setattr(metasplit, "train", lambda **given: train(**given, **brief))
    exec(example, names)
    assert sum(names["run"].results["data_details"]["images"].values()) == (81 if "prepare" in example else 1200)

"""Each class name gets its own pixels, however the labels count, or the data is refused."""

from pathlib import Path

import numpy as np
import pytest

from metasplit import MetasplitError
from tests.data import forms
from tests.data.test_layouts import write
from tests.helpers import SPLITS, save, store_of

NAMES = ["wren", "ant", "owl", "bee", "yak", "cat"]
PARTS = dict(zip(SPLITS, ([0, 1], [2, 3], [4, 5]), strict=True))
RIGHT = {name: 10 * number for number, name in enumerate(NAMES)}


def picture(number):
    return np.full((2, 2, 3), 10 * number, np.uint8)


def npz(split, numbers, labels, names):
    np.savez(f"root/{split}.npz", images=np.stack(list(map(picture, numbers))), labels=labels, class_names=names)


def pickles(split, numbers, labels, names):
    content = {"images": np.stack(list(map(picture, numbers))), "labels": list(map(float, labels)), "classes": names}
    forms.dump(Path(f"root/{split}.pkl"), content, 4)


def lists(split, numbers, labels, names, folder=lambda number: ""):
    files = [f"images/{folder(number)}{split}{at}.png" for at, number in enumerate(numbers)]
    for file, number in zip(files, numbers, strict=True):
        save(Path("root", file), picture(number))
    write(f"root/{split}.json", {"label_names": names, "image_names": files, "image_labels": labels})


def write_all(form, label, names, parts=PARTS):
    Path("root").mkdir()
    for split, own in parts.items():
        form(split, own * 4, [label(number, own) for number in own * 4], names(own))


def shades(**data):
    store = store_of("root", **data)
    return {
        name: int(store.examples[start].max())
        for split in SPLITS
        for name, start in zip(store.classes[split], store.starts[split], strict=True)
    }


def own_names(own):
    return [NAMES[number] for number in own]


@pytest.mark.parametrize("form", [npz, pickles, lists])
@pytest.mark.parametrize(
    ("label", "names"),
    [
        (lambda number, own: number, lambda own: NAMES),
        (lambda number, own: number + 1, lambda own: NAMES),
        (lambda number, own: own.index(number) + 1, own_names),
        (lambda number, own: number, own_names),
    ],
    ids=["from 0", "from 1", "from 1 in each split", "going on, beside each split's names"],
)
def test_each_name_has_its_own_pixels(form, label, names):
    write_all(form, label, names)
    assert shades() == RIGHT


@pytest.mark.parametrize("form", [npz, lists])
def test_a_count_that_nothing_shows_stops_until_it_is_given(form):
    write_all(form, lambda number, own: number + 1, lambda own: [*NAMES, "unused"])
    with pytest.raises(MetasplitError, match=r"train\..*data\.first_label=1"):
        shades()
    assert shades(first_label=1) == RIGHT
    assert shades(legacy=True) == shades(first_label=0) != RIGHT


@pytest.mark.parametrize("form", [npz, lists])
@pytest.mark.parametrize("label", [lambda n, own: n + (n > 3), lambda n, own: 3 * n])
def test_labels_that_do_not_fit_the_names_are_refused(form, label):
    write_all(form, label, lambda own: NAMES)
    with pytest.raises(MetasplitError, match="do not match"):
        shades()


@pytest.mark.parametrize(
    ("form", "names"),
    [
        (npz, own_names),
        (pickles, lambda own: dict(enumerate(own_names(own), 1))),
        (pickles, lambda own: {name: at for at, name in enumerate(own_names(own), 1)}),
    ],
)
def test_a_shared_class_is_found_by_its_name(form, names):
    write_all(form, lambda n, own: own.index(n) + 1, names, {"train": [0, 1, 2], "val": [3, 4], "test": [5, 0]})
    with pytest.raises(MetasplitError, match="'wren' is in both train and test"):
        shades()


def test_class_folders_settle_the_count():
    def in_folders(*content):
        lists(*content, folder=lambda number: f"{NAMES[number]}/")

    write_all(in_folders, lambda number, own: number + 1, lambda own: [*NAMES, "unused"])
    assert shades() == RIGHT


def test_an_array_by_class_takes_its_names():
    Path("root").mkdir()
    for split, own in PARTS.items():
        np.savez(f"root/{split}.npz", images=[[picture(n)] * 3 for n in own], class_names=own_names(own))
    assert shades() == RIGHT

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from metasplit import MetasplitError
from metasplit.data.class_names import meaningful_names
from metasplit.data.episodes import ALL, Shape
from metasplit.data.linear_episodes import LinearEpisodes
from metasplit.data.settings import DataSettings
from metasplit.data.store_episodes import StoreEpisodes
from tests.helpers import REPOSITORY, SPLITS, store_of, write_split_folders

SHAPE = Shape(2, 6)


def episodes_of(root, **data):
    return StoreEpisodes(store_of(root, **data), DataSettings())


def test_pictures_are_known_again_at_another_size_and_in_another_form(tiny, pictures):
    Path("arrays").mkdir()
    for split, classes in pictures.items():
        np.savez(f"arrays/{split}.npz", **classes)
    native, small = episodes_of(tiny["data.root"]), episodes_of("arrays", size=8, channels=1)
    assert [each.name for each in native.classes(ALL)] == [name for split in SPLITS for name in pictures[split]]
    for first, second in zip(native.classes(ALL), small.classes(ALL), strict=True):
        assert first.digests() == first.source_digests() == second.source_digests()
        assert not set(first.digests()) & set(second.digests())
    digests = [digest for each in small.classes("val") for digest in each.source_digests()]
    assert len(set(digests)) == sum(map(len, pictures["val"].values()))


def test_an_older_store_has_only_the_digests_of_its_own_pixels():
    shutil.copytree(REPOSITORY / "tests/stored/format1/store", "old")
    first = episodes_of("old", channels=1).classes("train")[0]
    assert first.digests() and first.source_digests() == []
    assert LinearEpisodes(3, 0, 0).classes("train") == []


@pytest.mark.parametrize("spoil", [Path.unlink, lambda path: path.write_bytes(path.read_bytes()[::-1])])
def test_a_store_that_lost_its_digests_is_refused(tiny, spoil):
    spoil(store_of(tiny["data.root"]).folder / "digests.bin")
    with pytest.raises(MetasplitError, match=r"digests\.bin"):
        store_of(tiny["data.root"])


@pytest.mark.parametrize(
    ("names", "numbers"),
    [
        (["heron", "n01532829", "001.Albatross", "Boeing 737", "Boeing 747", "train"], ["17", "class-000003"]),
        (["n01532829", "n01558993"], []),
        (["Latin/character01", "Greek/character01"], []),
        ([], ["s1", "s2", "s10"]),
        ([], ["train-000", "val-000", "test-000"]),
    ],
)
def test_a_name_that_is_only_a_number_is_told_apart(names, numbers):
    assert meaningful_names(names + numbers) == set(names)


def test_classes_that_are_left_out_are_never_scored_and_training_is_unchanged(tiny, pictures):
    whole, names = episodes_of(tiny["data.root"]), [min(pictures["train"]), max(pictures["test"])]
    fewer = whole.without(names)
    class_of = {image.tobytes(): name for each in pictures.values() for name in each for image in each[name]}
    for split in ("test", ALL):
        images = fewer.draw(split, 0, range(80), SHAPE).inputs.flatten(0, 1).numpy()
        remaining = {each.name for each in whole.classes(split)} - set(names)
        assert {class_of[image.tobytes()] for image in images} == remaining
        assert {each.name for each in fewer.classes(split)} == remaining
        assert fewer.capacity(split)[0].way == len(remaining)
    for seed in range(20):
        for split in SPLITS:
            first = [source.draw(split, seed, [0], SHAPE).inputs for source in (whole, fewer)]
            assert torch.equal(*first) == (split != "test")
    assert fewer.fingerprint == whole.fingerprint
    assert fewer.describe()["classes"] == {"train": 5, "val": 4, "test": 3}
    assert whole.without(pictures["val"]).capacity("val")[0].way == 0


@pytest.mark.parametrize("split", ["val", "test", ALL])
def test_no_scored_task_holds_a_picture_and_its_copy(pictures, split):
    doubled = {part: {name: images.repeat(2, 0) for name, images in own.items()} for part, own in pictures.items()}
    store = store_of(write_split_folders(Path("doubled"), doubled))
    now, earlier = (StoreEpisodes(store, DataSettings(legacy=legacy)) for legacy in (False, True))
    assert [each.capacity(split)[0].per_class for each in (now, earlier)] == [8, 16]
    assert all(len(task.unique(dim=0)) == len(task) for task in now.draw(split, 0, range(8), SHAPE).inputs)
    assert [each.scores_copies for each in (now, earlier)] == [False, True]

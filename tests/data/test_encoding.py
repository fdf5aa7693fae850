import shutil

import numpy as np
import pytest

from metasplit import MetasplitError
from metasplit.data.episodes import Shape
from metasplit.data.open_episodes import open_episodes
from metasplit.data.preparation import open_store
from metasplit.data.settings import DataSettings
from tests.helpers import all_pixels, save, store_of, write_split_folders


class MeanColour:
    batch = 8

    def __init__(self, key="mean", stop_after=None, error=0.0):
        self.key, self.stop_after, self.error, self.seen = key, stop_after, error, 0

    def preprocess(self, picture):
        return np.asarray(picture, np.float32)

    def __call__(self, batch):
        if self.seen == self.stop_after:
            raise KeyboardInterrupt
        self.seen += len(batch)
        return batch.mean((1, 2)) + self.error


def settings(root, **data):
    return DataSettings(**{"name": "folder", "root": str(root), "cache": "cache", "size": 4} | data)


def test_each_picture_is_encoded_once_at_its_own_size_through_interruptions_and_additions(tmp_path, pictures):
    root, pixels = write_split_folders(tmp_path / "root", pictures), all_pixels(pictures)
    with pytest.raises(KeyboardInterrupt):
        open_store(settings(root), encoder=MeanColour(stop_after=24))
    store = open_store(settings(root), encoder=(encoder := MeanColour()))
    assert encoder.seen == len(pixels) - 24 and not list(tmp_path.glob("cache/*/images.u8"))
    np.testing.assert_allclose(store.examples, pixels.mean((1, 2)), rtol=1e-5)
    assert open_store(settings(root, size=8), encoder=MeanColour(stop_after=0)).folder == store.folder
    save(root / "val/n00000006/new.png", pixels[0] // 2)
    grown = open_store(settings(root), encoder=(encoder := MeanColour()))
    assert encoder.seen == 1 and len(grown.examples) == len(pixels) + 1 and grown.fingerprint != store.fingerprint


def test_the_fingerprint_and_the_copies_go_by_the_pictures_and_the_key_and_not_by_the_floats(tmp_path, pictures):
    root = write_split_folders(tmp_path / "root", pictures)
    shutil.copy(root / "train/n00000001/00.png", root / "test/n00000010/copy.png")
    here, there, other = (
        open_store(settings(root, cache=f"cache{at}"), encoder=encoder)
        for at, encoder in enumerate([MeanColour(), MeanColour(error=1e-3), MeanColour("other")])
    )
    assert here.fingerprint == there.fingerprint != other.fingerprint and len(here.manifest.duplicates) == 1
    small = store_of(root, size=8)
    from_store = open_store(settings(small.folder), encoder=MeanColour())
    np.testing.assert_allclose(from_store.examples, small.examples.mean((1, 2)), rtol=1e-5)
    assert from_store.digests(range(9)) == here.digests(range(9)) == small.source_digests(range(9))
    assert from_store.fingerprint != here.fingerprint
    assert open_store(settings(here.folder), encoder=MeanColour(stop_after=0)).fingerprint == here.fingerprint
    with pytest.raises(MetasplitError, match="encoder=none"):
        open_store(settings(here.folder), encoder=MeanColour("other"))
    with pytest.raises(MetasplitError, match=r"NaN or infinity for .*00\.png"):
        open_store(settings(root), encoder=MeanColour("broken", error=np.nan))


def test_vectors_are_neither_turned_nor_shifted(tiny):
    plain, asked = (open_episodes(settings(tiny["data.root"], augment=on, rotations=on), MeanColour()) for on in (0, 1))
    inputs = asked.draw("train", 0, [0, 1], Shape(3, 2)).inputs
    assert asked.array_shape == (3,) and inputs.shape == (2, 6, 3)
    assert inputs.equal(plain.draw("train", 0, [0, 1], Shape(3, 2)).inputs)
    assert asked.draw_examples(0, [0], 4, "shift").inputs.shape == (1, 4, 3)

import gc
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from metasplit import MetasplitError
from metasplit.data import store as store_module
from tests.helpers import REPOSITORY, all_pixels, store_of, write_image_lists, write_split_folders


@pytest.fixture(params=["in the cache", "copied", "of the first release"])
def reopen(request, tiny):
    """Opens one store, which has been opened before."""
    root, settings = tiny["data.root"], {}
    if request.param == "copied":
        root = shutil.copytree(store_of(root).folder, "copy")
    elif request.param == "of the first release":
        root, settings = shutil.copytree(REPOSITORY / "tests/stored/format1/store", "old"), {"channels": 1}
    return lambda: store_of(root, **settings)


@pytest.mark.parametrize("where", [slice(0, 1), slice(4096, 8192), slice(-1, None)])
def test_damage_that_keeps_the_size_is_caught(reopen, where):
    pixels = reopen().folder / "images.u8"
    content = np.fromfile(pixels, np.uint8)
    content[where] = 0
    with pixels.open("r+b") as file:
        file.write(content.tobytes())
    with pytest.raises(MetasplitError, match=r"images\.u8 is damaged.*delete"):
        reopen()


def test_a_sound_store_is_hashed_at_most_once_and_never_written_to(reopen, monkeypatch):
    first = reopen()
    files = {path: path.read_bytes() for path in first.folder.iterdir()}
    monkeypatch.setattr(store_module, "fingerprint_of", None)
    assert reopen().fingerprint == first.fingerprint
    assert {path: path.read_bytes() for path in first.folder.iterdir()} == files


def test_damage_is_caught_in_every_block(tiny, monkeypatch):
    monkeypatch.setattr("metasplit.data.checksums.BLOCK", 4096)
    monkeypatch.setattr("metasplit.data.checksums.READ", 1024)
    store = store_of(tiny["data.root"])
    as_the_first_release_left_it(store)
    assert store_of(tiny["data.root"]).fingerprint == store.fingerprint
    sound = (store.folder / "images.u8").read_bytes()
    for position in range(0, len(sound), 4001):
        with (store.folder / "images.u8").open("r+b") as file:
            file.write(sound[:position] + bytes([sound[position] ^ 1]))
        with pytest.raises(MetasplitError, match="is damaged"):
            store_of(tiny["data.root"])


def move_an_image(manifest):
    manifest["classes"]["train"]["n00000001"] += 1
    manifest["classes"]["train"]["n00000002"] -= 1


@pytest.mark.parametrize(
    "spoil",
    [dict.clear, move_an_image, lambda m: m.pop("classes"), lambda m: m.update(image_shape=[])],
    ids=["empty", "counts", "classes", "shape"],
)
def test_a_damaged_manifest_is_named(reopen, spoil):
    path = reopen().folder / "store.json"
    manifest = json.loads(path.read_text())
    spoil(manifest)
    path.write_text(json.dumps(manifest))
    with pytest.raises(MetasplitError, match=r"store\.json.*delete"):
        reopen()


def test_a_mapped_store_is_never_replaced_and_goes_once_it_is_closed(pictures):
    root = write_split_folders(Path("root"), pictures)
    running = store_of(root)
    old = running.folder
    (root / "train/n00000001/00.png").unlink()
    assert len(store_of(root).examples) == len(running.examples) - 1
    assert (old / "images.u8").read_bytes() == all_pixels(pictures).tobytes()
    del running
    gc.collect()
    (root / "train/n00000001/01.png").unlink()
    newest = store_of(root).folder
    assert [path for path in Path("cache").iterdir() if path.is_dir()] == [newest] and newest != old


def as_the_first_release_left_it(store):
    manifest = json.loads((store.folder / "store.json").read_text())
    for key in ("checksum", "split_from"):
        manifest.pop(key, None)
    (store.folder / "store.json").write_text(json.dumps(manifest))
    for watched in store.folder.glob("sources*.txt"):
        watched.rename(store.folder / "sources.txt")


@pytest.mark.parametrize("write", [write_split_folders, write_image_lists])
def test_a_cached_store_of_the_first_release_is_kept(pictures, write):
    first = store_of(write(Path("root"), pictures))
    as_the_first_release_left_it(first)
    again = store_of("root")
    assert (again.folder, again.fingerprint) == (first.folder, first.fingerprint)
    assert again.manifest.checksum is None


@pytest.mark.parametrize(("suffix", "made_again"), [(".png", False), (".tif", True)])
def test_a_cached_store_is_made_again_if_its_tiffs_were_decoded_otherwise(pictures, monkeypatch, suffix, made_again):
    root = write_split_folders(Path("root"), pictures)
    Image.new("L", (4, 4)).save(root / f"train/n00000001/scan{suffix}")
    with monkeypatch.context() as patch:
        patch.setattr("metasplit.data.sources.TIFF_DECODING", 1)
        first = store_of(root)
    as_the_first_release_left_it(first)
    assert (store_of(root).folder != first.folder) == made_again

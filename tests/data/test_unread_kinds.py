"""A sound file of a kind that is not read is told apart from a damaged one."""

import io
import pickle
import re
import struct
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from metasplit import MetasplitError
from metasplit.data.images import ImageShape, decode
from tests.data.test_layouts import CLASSES, ROOT, write
from tests.helpers import SPLITS, store_of, write_classes


def assert_not_blamed(stop, kind):
    message = str(stop.value).replace(str(Path.cwd()), "")
    assert kind in message and not re.search("damaged|cut short|move|delete|again", message, re.IGNORECASE)


def bands(count):
    tags = {256: 2, 257: 2, 258: 8, 259: 1, 262: 1, 273: 8, 277: count, 278: 2, 279: 4 * count}
    directory = b"".join(struct.pack("<HHII", tag, 4, 1, value) for tag, value in tags.items())
    return b"II*\0" + struct.pack("<I", 8 + 4 * count) + bytes(4 * count) + b"\x09\0" + directory + bytes(4)


def saved(kind, pixels=None):
    content = io.BytesIO()
    Image.fromarray(next(iter(CLASSES.values()))[0] if pixels is None else pixels).save(content, kind)
    return content.getvalue()


SOUND = {
    "8 bands": bands(8),
    "2 bands": bands(2),
    "not between 0 and 1": saved("TIFF", np.full((2, 2), 300, np.float32)),
    "12-bit": saved("JPEG").replace(b"\xff\xc0\0\x11\x08", b"\xff\xc0\0\x11\x0c"),
    "ICO": saved("ICO"),
    "HEIC": b"\0\0\0\x18ftypheic\0\0\0\0mif1heic",
    "SVG": b'<?xml version="1.0"?>\n<svg></svg>',
}


@pytest.mark.parametrize("kind", SOUND)
def test_a_picture_of_another_kind_is_named(kind):
    with pytest.raises(MetasplitError, match="Convert it") as stop:
        decode(io.BytesIO(SOUND[kind]), ImageShape(4, 3), "scan.tif")
    assert_not_blamed(stop, kind)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF"])
@pytest.mark.parametrize("kept", [30, -200])
def test_a_picture_that_is_cut_short_is_still_called_damaged(kind, kept):
    with pytest.raises(MetasplitError, match=f"scan is a damaged or cut short {kind}"):
        decode(io.BytesIO(saved(kind)[:kept]), ImageShape(4, 3), "scan")


VECTORS, LABELS = np.random.default_rng(0).random((6, 32), np.float32), np.arange(6) % 2


@pytest.mark.parametrize(
    ("suffix", "save", "kind"),
    [
        (".npz", lambda path: np.savez(path, features=VECTORS, labels=LABELS), "embedding"),
        (".npz", lambda path: np.savez(path, embeddings=VECTORS, labels=LABELS), "embeddings"),
        (".npz", lambda path: np.savez(path, images=np.zeros((6, 4, 4, 8), np.uint8), labels=LABELS), "(4, 4, 8)"),
        (".npy", lambda path: np.save(path, VECTORS), "not read"),
        (".pkl", lambda path: path.write_bytes(pickle.dumps({"a": list(VECTORS), "b": list(VECTORS)})), "embedding"),
        (".pkl", lambda path: path.write_bytes(pickle.dumps({"data": torch.zeros(2)})), "torch"),
        (".pkl", lambda path: torch.save({"data": torch.zeros(2)}, path), "torch.save"),
        (".pt", lambda path: torch.save({"data": torch.zeros(2)}, path), "metasplit.prepare"),
        (".csv", lambda path: write(path, ["f1,f2,label", "0.1,0.2,a", "0.3,0.2,b"]), "table of features"),
    ],
)
def test_arrays_of_another_kind_are_named(suffix, save, kind):
    ROOT.mkdir()
    for split in SPLITS:
        save(ROOT / f"{split}{suffix}")
    with pytest.raises(MetasplitError) as stop:
        store_of(ROOT)
    assert_not_blamed(stop, kind)


def test_a_folder_of_label_tables_is_no_class_and_a_class_of_unread_files_is_not_lost():
    write_classes(ROOT, CLASSES)
    drawn = store_of(ROOT).classes
    for name in CLASSES:
        write(ROOT / "labels" / f"{name}.csv", ["x,y,width,height", "1,2,3,4"])
    store = store_of(ROOT)
    assert store.classes == drawn and "data.root/labels holds only tables" in store.manifest.warnings[0]
    write(ROOT / "otter/phone.heic", ["binary"])
    with pytest.raises(MetasplitError, match="otter") as stop:
        store_of(ROOT)
    assert_not_blamed(stop, ".heic")

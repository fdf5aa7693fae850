"""Where a split comes from: a stable random one, no split beside the root passed over, and a record in every run."""

import json
import logging
import shutil
from pathlib import Path

import numpy as np
import pytest

import metasplit
from metasplit import MetasplitError
from tests.data.test_layouts import CLASSES, EXPECTED, PICTURES, held, members, one, three, write
from tests.helpers import save, store_of, write_classes, write_split_folders

NAMES = list(CLASSES)


def split_of(store):
    return {name: split for split, names in store.classes.items() for name in names}


def test_adding_a_class_folder_moves_one_other_at_most_and_never_out_of_train():
    for number in range(21):
        save(Path(f"root/kind{number}/0.png"), np.full((2, 2, 3), number, np.uint8))
        if number == 17:
            before = split_of(store_of("root"))
        elif number > 17:
            after = split_of(store_of("root"))
            moved = [name for name in before if after[name] != before[name]]
            assert len(moved) <= 1 and all(after[name] == "train" for name in moved)
            before = after


def test_the_earlier_random_split_has_a_store_of_its_own():
    write_classes(Path("root"), CLASSES)
    three("{}.txt", list)
    earlier, now = store_of("root", legacy=True), store_of("root", look_beside=False)
    assert earlier.fingerprint == "1188a7085b991a55" != now.fingerprint and earlier.folder != now.folder


BESIDE = {
    "set/train.txt": lambda: three("set/{}.txt", list),
    "set/split.json": lambda: one("set/split.json", list),
    "set/splits/mine/train.txt": lambda: three("set/splits/mine/{}.txt", list),
    "set/other/train.json": lambda: three("set/other/{}.json", list),
    "splits/train.csv": lambda: three(
        "splits/{}.csv", lambda names: ["filename,label", *(f"{name}/{file},{name}" for name, file in members(names))]
    ),
}


@pytest.mark.parametrize("file", BESIDE)
def test_a_split_beside_the_root_stops_the_run_even_if_it_came_later(file):
    write_classes(Path("set/pictures"), CLASSES)
    drawn = store_of("set/pictures").classes
    BESIDE[file]()
    for cache in ("cache", "fresh"):
        with pytest.raises(MetasplitError, match=r"outside data\.root.*data\.lists.*look_beside=false") as stop:
            store_of("set/pictures", cache=cache)
    assert held(store_of("set/pictures", lists=str(stop.value).split()[0])) == EXPECTED
    assert store_of("set/pictures", look_beside=False).classes == drawn


@pytest.mark.parametrize(
    ("file", "content"),
    [
        ("protocol.yaml", ["train:", *(f"- {name}" for name in NAMES[:5]), "test:", f"- {NAMES[5]}"]),
        ("novel_classes.txt", NAMES[5:]),
        ("splits.json", {"train": [0, 1, 2], "val": [3, 4], "test": [5, 6]}),
        ("att_splits.mat", ["binary"]),
    ],
)
def test_so_does_one_that_could_not_be_followed(file, content):
    write_classes(Path("set/pictures"), CLASSES)
    write(f"set/{file}", content)
    with pytest.raises(MetasplitError, match=file):
        store_of("set/pictures")


def test_so_do_split_folders_and_lists_beside_a_link_and_lists_that_contradict_the_root(tiny):
    root = write_split_folders(Path("a/set"), PICTURES)
    write_classes(root / "train", {f"more{number}": CLASSES[NAMES[0]][:1] for number in range(2)})
    with pytest.raises(MetasplitError, match=r"Give .*set as data\.root"):
        store_of(root / "train")
    write_classes(Path("b/disk/pictures"), CLASSES)
    three("c/set/{}.txt", list)
    Path("c/set/pictures").symlink_to(Path("b/disk/pictures").resolve())
    with pytest.raises(MetasplitError, match=r"outside data\.root"):
        metasplit.train(**tiny | {"data.root": "c/set/pictures", "data.cache": "cache"})
    write_split_folders(Path("c/set/folders"), PICTURES)
    assert held(store_of("c/set/folders")) == EXPECTED
    three("c/set/{}.txt", list, ("test", "val", "train"))
    with pytest.raises(MetasplitError, match="the root has another"):
        store_of("c/set/folders")


def test_neighbours_that_are_no_split_of_these_classes_stop_nothing():
    write_classes(Path("set/pictures"), CLASSES)
    drawn = store_of("set/pictures")
    shutil.copytree(drawn.folder, "set/copied store")
    three("set/{}.txt", lambda names: [f"other {name[::-1]}" for name in names])
    write("set/classes.txt", NAMES)
    write("set/test_results.csv", ["class,accuracy", *(f"{name},0.5" for name in NAMES)])
    write("set/labels.csv", ["path,label,confidence", *(f"{n}/{file},{n},1" for n, file in members(NAMES))])
    for index, split in enumerate(("train", "test")):
        write(f"set/meta/{split}.txt", [f"{name}/{index:02}" for name in NAMES])
    write_classes(Path("set/second edition/images"), {NAMES[0]: CLASSES[NAMES[0]][:1]})
    three("set/second edition/{}.txt", list)
    assert store_of("set/pictures").classes == drawn.classes


def test_every_run_prints_and_records_its_split_and_the_warnings_without_a_path(tiny, tmp_path, caplog, cli):
    write_classes(Path("my photos"), CLASSES)
    three("my lists/{}.txt", list)
    settings = tiny | {"data.root": "my photos", "data.lists": "my lists/val.txt", "data.cache": "cache", "way": 2}
    store_of("my photos", lists="my lists/val.txt")
    write(Path("my photos", NAMES[0], "phone.heic"), ["binary"])  # the store stays, and its warnings change
    store_of("my photos", lists="my lists/val.txt")
    caplog.clear()
    with caplog.at_level(logging.INFO, "metasplit"):
        run = metasplit.train(**settings | {"steps": 0})
    warning = f"Passed over 1 files (.heic), such as data.root/{NAMES[0]}/phone.heic."
    assert run.results["data_details"]["split"] == "train.txt, val.txt, test.txt"
    assert run.results["data_details"]["warnings"] == [warning] and warning in run.results["warnings"]
    assert "Split: train.txt, val.txt, test.txt" in caplog.text and warning in caplog.text
    cli("export", f"run={run.path}", "output=export")
    assert all(str(tmp_path).encode() not in file.read_bytes() for file in Path("export").iterdir())


def test_an_older_store_tells_of_its_seed_but_not_of_its_authors_disk():
    write_classes(Path("root"), CLASSES)
    store = store_of("root")
    assert store.split_source == "the classes of data.root, split at random by data.seed=0"
    old = shutil.copytree(store.folder, "old") + "/store.json"
    manifest = {
        key: value
        for key, value in json.loads(Path(old).read_text()).items()
        if key not in ("split", "warnings", "is_dealt")
    }
    manifest["split_from"] = "the classes of /home/ann/birds, dealt at random by data.seed=0"
    Path(old).write_text(json.dumps(manifest))
    assert store_of("old").split_source == "as in the prepared store, drawn at random by data.seed=0"


@pytest.mark.parametrize("name", ["test_classes.npy", "train_classes.pkl", "splits.zip", "train.csv.gz"])
def test_a_packed_or_binary_split_beside_the_root_stops_the_run(name):
    write_classes(Path("set/pictures"), CLASSES)
    Path("set", name).write_bytes(b"\x80\x04")
    with pytest.raises(MetasplitError, match=f"{name} looks like a split"):
        store_of("set/pictures")


def test_the_labels_of_predict_and_an_archive_of_pictures_are_no_split():
    write_classes(Path("set/pictures"), CLASSES)
    Path("set/train.zip").write_bytes(b"PK")
    rows = [f"new/{number}.png,{name},0.5" for number, name in enumerate(NAMES[:3])]
    Path("set/test_predictions.csv").write_text("\n".join(["path,label,confidence", *rows]))
    assert "at random" in store_of("set/pictures").split_source

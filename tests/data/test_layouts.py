"""Layouts beyond the published files of the benchmarks: each gives the right pixels in the right split."""

import contextlib
import itertools
import json
import shutil
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest

from metasplit import MetasplitError
from tests.data import forms
from tests.helpers import SPLITS, make_pictures, save, store_of, write_classes, write_split_folders

PICTURES = make_pictures(classes=(4, 3, 2))
CLASSES = {name: images for classes in PICTURES.values() for name, images in classes.items()}
NUMBER = {name: number for number, name in enumerate(CLASSES)}
ROOT = Path("root")


def write(path, content):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    text = json.dumps(content) if path.suffix == ".json" else "".join(f"{line}\n" for line in content)
    path.write_text(text, encoding="utf-8")


def members(names):
    return [(name, f"{index:02}.png") for name in names for index in range(len(CLASSES[name]))]


def three(pattern, content, words=SPLITS):
    for word, classes in zip(words, PICTURES.values(), strict=True):
        write(pattern.format(word), content(list(classes)))


def one(path, content, words=SPLITS):
    write(path, {word: content(list(classes)) for word, classes in zip(words, PICTURES.values(), strict=True)})


def rows(line):
    return [line(split, *member) for split, classes in PICTURES.items() for member in members(classes)]


def flat(folder):
    for name, file in members(CLASSES):
        save(folder / f"{name}-{file}", CLASSES[name][int(file[:2])])


def held(store):
    """Each split's classes as their pixels, whatever they are called."""
    return {
        split: sorted(store.examples[start : start + size].tobytes() for start, size in zip(*where, strict=True))
        for split in SPLITS
        for where in [(store.starts[split], store.sizes[split])]
    }


EXPECTED = {split: sorted(images.tobytes() for images in classes.values()) for split, classes in PICTURES.items()}


def all_classes(store):
    return sorted(pixels for classes in held(store).values() for pixels in classes)


def file_lists(names):
    return {
        "label_names": list(CLASSES),
        "image_names": [f"/home/other/set/images/{name}/{file}" for name, file in members(names)][::-1],
        "image_labels": [NUMBER[name] for name, _ in members(names)][::-1],
    }


LISTS = {
    "JSON with class roots": lambda: three(
        "root/{}.json", lambda names: {"class_names": names, "class_roots": [f"./data/x/images/{n}" for n in names]}
    ),
    "JSON with absolute file names": lambda: three("root/{}.json", file_lists, ("base", "val", "novel")),
    "JSON of names": lambda: three("root/{}_labels.json", list),
    "JSON of pairs": lambda: three("root/split/{}.json", lambda names: [["coarse", name] for name in names]),
    "JSON from class to images": lambda: three(
        "root/meta/{}.json", lambda names: {name: [file for _, file in members([name])] for name in names}
    ),
    "JSON from class to number": lambda: three("root/{}.json", lambda names: {name: NUMBER[name] for name in names}),
    "JSON records": lambda: three(
        "root/{}.json", lambda names: [{"path": f"{name}/{file}", "label": name} for name, file in members(names)]
    ),
    "one JSON file": lambda: one("root/birds_splits.json", list, ("train", "valid", "test")),
    "one JSON file of any name": lambda: one("root/meta.json", list, ("base_classes", "val_classes", "novel_classes")),
    "one JSON file of triples": lambda: one(
        "root/s.json", lambda names: [[f"{name}/{file}", NUMBER[name], name] for name, file in members(names)]
    ),
    "JSON from class to split": lambda: write("root/s.json", {n: split for split in SPLITS for n in PICTURES[split]}),
    "text with affixes": lambda: three("root/lists/{}classes.txt", list),
    "text of paths and numbers": lambda: three(
        "root/{}.txt", lambda names: [f"images/{name}/{file} {NUMBER[name]}" for name, file in members(names)]
    ),
    "text of paths": lambda: three("root/{}.txt", lambda names: [f"{name}\\{file}" for name, file in members(names)]),
    "CSV without a header": lambda: three(
        "root/split/x/{}.csv", lambda names: [f"{name}/{file},{NUMBER[name]}" for name, file in members(names)]
    ),
    "CSV whose numbers restart": lambda: three(
        "root/{}.csv", lambda names: [f"{name}/{file},{names.index(name)}" for name, file in members(names)]
    ),
    "CSV with a long last column": lambda: three(
        "root/{}.csv", lambda names: ["filename, label, more", *(f"{f},{name},1,2,3" for name, f in members(names))]
    ),
    "CSV of classes with a header": lambda: three(
        "root/{}.csv", lambda names: ["id,class_name", *(f"{NUMBER[name]},{name}" for name in names)]
    ),
    "CSV of one column with a header": lambda: three("root/{}.csv", lambda names: ["Class", *names]),
    "one CSV of images": lambda: write(
        "root/all.csv", ["subset,img,category", *rows(lambda split, name, file: f"{split},{name}/{file},{name}")]
    ),
    "one CSV with a column for each split": lambda: write(
        "root/s.csv", ["Train,Val,Test,Notes", *map(",".join, itertools.zip_longest(*PICTURES.values(), fillvalue=""))]
    ),
    "CSV of classes on one line": lambda: three("root/{}.csv", lambda names: [",".join(names)]),
    "CSV of classes from pandas": lambda: three("root/{}.csv", lambda c: [",0", *(f"{NUMBER[n]},{n}" for n in c)]),
    "text of numbers and classes": lambda: three("root/{}.txt", lambda names: [f"{NUMBER[n]} {n}" for n in names]),
    "text of classes and numbers": lambda: three("root/{}.txt", lambda names: [f"{n} {NUMBER[n]}" for n in names]),
    "text of wnids and words": lambda: three("root/{}.txt", lambda names: [f"{n} finch, linnet" for n in names]),
    "text of numbers and paths": lambda: three(
        "root/{}.txt", lambda names: [f"{NUMBER[name]} {name}/{file}" for name, file in members(names)]
    ),
    "text with comments": lambda: three("root/{}.txt", lambda names: ["# ours", *names, "# n00000001"]),
    "text in a folder for each split": lambda: three("root/lists/{}/classes.txt", list),
    "JSON far down": lambda: three("root/meta/few-shot/splits/v1/{}.json", list),
    "JSON with eval for val": lambda: three("root/{}.json", list, ("train", "eval", "test")),
    "JSON lines": lambda: three(
        "root/{}.jsonl", lambda names: [json.dumps({"image": f"{n}/{f}", "label": n}) + "\n" for n, f in members(names)]
    ),
    "one JSON file with the split inside": lambda: write(
        "root/about.json", {"set": {"name": "x", "parts": {split: list(PICTURES[split]) for split in SPLITS}}}
    ),
    "CSV of one named column from pandas": lambda: three(
        "root/{}.csv", lambda names: [",kind", *(f"{NUMBER[name]},{name}" for name in names)]
    ),
    "CSV of paths from pandas": lambda: three(
        "root/{}.csv", lambda names: [",path", *(f"{at},{n}/{file}" for at, (n, file) in enumerate(members(names)))]
    ),
    "CSV of paths and their split": lambda: three(
        "root/{}.csv", lambda names: ["path,split", *(f"{n}/{file},part{len(names)}" for n, file in members(names))]
    ),
    "JSON records that name each image": lambda: three(
        "root/{}.json", lambda names: [{"path": f"{name}/{file}", "name": name + file} for name, file in members(names)]
    ),
    "one JSON file with camel-case keys": lambda: one("root/s.json", list, ("metaTrain", "metaVal", "metaTest")),
    "one JSON file with longer keys": lambda: one("root/s.json", list, ("train_wnids", "classes_val", "test_names")),
    "text with short names": lambda: three("root/{}.txt", list, ("trn", "val", "tst")),
    "one JSON file of records": lambda: write(
        "root/s.json", rows(lambda split, name, file: {"path": f"{name}/{file}", "label": name, "partition": split})
    ),
    "one CSV with two kinds of split": lambda: write(
        "root/s.csv",
        ["file,label,split,meta_split", *rows(lambda split, n, f: f"{n}/{f},{n},{SPLITS[int(f[:2]) % 3]},{split}")],
    ),
    "one CSV of classes": lambda: write("root/s.csv", [f"{n};{split}" for split in SPLITS for n in PICTURES[split]]),
}


@pytest.mark.parametrize(("lists", "classes_at"), list(zip(LISTS, itertools.cycle(["", "images", "archive/photos"]))))
def test_a_split_in_any_list_is_followed(lists, classes_at):
    write_classes(ROOT / classes_at, CLASSES)
    LISTS[lists]()
    assert held(store_of(ROOT)) == EXPECTED


@pytest.mark.parametrize("given", ["lists", "lists/val.json", "lists/one"])
def test_data_lists_is_a_folder_or_a_file(given):
    write_classes(ROOT, CLASSES)
    three("lists/{}.json", file_lists)
    one("lists/one/split.json", list)
    assert held(store_of(ROOT, lists=given)) == EXPECTED
    assert list(store_of(ROOT, lists="lists/one/split.json").classes["val"]) == list(PICTURES["val"])


def test_lists_may_point_outside_the_root():
    write_classes(Path("data/pictures"), CLASSES)
    three(
        "data/set/{}.json", lambda names: {"class_names": names, "class_roots": [f"data/pictures/{n}" for n in names]}
    )
    assert held(store_of("data/set")) == EXPECTED


def imagenet(folder, chosen_only, level=""):
    """Each class's chosen images are at the even positions."""
    for name, images in CLASSES.items():
        for position in range(1, 2 * len(images) + 1):
            if position % 2 == 0 or not chosen_only:
                pixels = images[position // 2 - 1] // (1 + position % 2)
                save(folder / name / level / f"{name}_{3 * position}.JPEG", pixels)
    three(
        "lists/{}.csv",
        lambda names: ["filename,label", *(f"{n}{2 * int(file[:2]) + 2:08}.jpg,{n}" for n, file in members(names))],
    )


@pytest.mark.parametrize("chosen_only", [False, True])
@pytest.mark.parametrize(("inside", "level"), [("", ""), ("images", ""), ("imagenet/train", ""), ("train", "images")])
def test_ravis_lists_fit_whole_imagenet_and_the_chosen_images(chosen_only, inside, level):
    imagenet(ROOT / inside, chosen_only, level)
    if "train" in inside:
        for name, images in CLASSES.items():
            save((ROOT / inside).with_name("val") / name / "ILSVRC2012_val_00000001.JPEG", images[0])
    assert held(store_of(ROOT, "mini-imagenet", lists="lists")) == EXPECTED


def test_imagenet_with_a_file_missing_is_not_taken_for_the_chosen_images():
    imagenet(ROOT, chosen_only=False)
    (ROOT / "n00000005/n00000005_3.JPEG").unlink()
    with pytest.raises(MetasplitError, match=r"val\.csv, line 9.*not among the 15 images"):
        store_of(ROOT, lists="lists")


def test_chosen_images_with_one_missing_need_a_key():
    imagenet(ROOT, chosen_only=True)
    (ROOT / "n00000005/n00000005_6.JPEG").unlink()
    with pytest.raises(MetasplitError, match=r"data\.whole_classes=true"):
        store_of(ROOT, lists="lists")
    assert len(store_of(ROOT, lists="lists", whole_classes=True).examples) == len(members(CLASSES)) - 1


def test_classes_whose_images_are_divided_between_folders_are_pooled_by_lists():
    write_classes(ROOT / "test", {name: images[:2] for name, images in CLASSES.items()})
    write_classes(ROOT / "train", {name: images[2:] for name, images in CLASSES.items()})
    three("lists/{}.txt", list)
    assert held(store_of(ROOT, "cifar-fs", lists="lists")) == EXPECTED


@pytest.mark.parametrize("names", [("base", "val", "novel"), ("train_images", "val_images", "test_images")])
def test_split_folders_under_other_names(names):
    assert held(store_of(write_split_folders(ROOT, PICTURES, names))) == EXPECTED


def test_an_images_level_in_each_class_changes_nothing(caplog):
    write_classes(ROOT, {f"{name.replace('n00000001', 'train')}/images": images for name, images in CLASSES.items()})
    assert all_classes(store_of(ROOT)) == sorted(images.tobytes() for images in CLASSES.values())
    assert "nested" not in caplog.text


def test_an_archive_with_annotations_is_split_like_its_class_folders(caplog):
    write_classes(ROOT / "set/images", CLASSES)
    write(ROOT / "set/parts/parts.txt", ["1 beak"])
    write(ROOT / "set/classes.txt", [f"{number} {name}" for name, number in NUMBER.items()])
    write(ROOT / "set/images.txt", [f"{at} {name}/{file}" for at, (name, file) in enumerate(members(CLASSES))])
    write(ROOT / "set/train_test_split.txt", [f"{at} {at % 2}" for at in range(len(members(CLASSES)))])
    assert store_of(ROOT).classes == store_of(ROOT / "set/images").classes
    assert "train_test_split.txt divides the images" in caplog.text


@pytest.mark.parametrize("header", ["FILE_NAME,CATEGORY,SUPER_CATEGORY", "shot,kind,label"])
def test_one_table_of_labels_is_split_like_class_folders_or_follows_class_lists(header):
    flat(ROOT / "images")
    write(ROOT / "labels.csv", [header, *rows(lambda _, name, file: f"{name}-{file},{name},thing")])
    if "kind" in header:
        write(ROOT / "info.json", {"image_column_name": "shot", "category_column_name": "kind"})
    write_classes(Path("folders"), CLASSES)
    assert store_of(ROOT).fingerprint == store_of("folders").fingerprint
    three("root/{}.txt", list)
    assert held(store_of(ROOT)) == EXPECTED


def test_data_label_column_settles_which_column_is_the_class():
    flat(ROOT / "images")
    write(ROOT / "labels.csv", ["file,kind,site", *rows(lambda split, name, file: f"{name}-{file},{name},{file[1]}x")])
    for wrong in (None, "sort"):
        with pytest.raises(MetasplitError, match=r"data\.label_column"):
            store_of(ROOT, label_column=wrong)
    assert all_classes(store_of(ROOT, label_column="Kind")) == sorted(images.tobytes() for images in CLASSES.values())


def test_a_class_that_is_called_like_a_column_is_no_header():
    names = dict(zip(CLASSES, ["ant", "label", "set", "bee", "image", "class", "dog", "eel", "file"], strict=True))
    write_classes(ROOT, {names[name]: images for name, images in CLASSES.items()})
    three("root/{}.csv", lambda own: [f"{names[name]},animal" for name in own])
    assert held(store_of(ROOT)) == EXPECTED


def by_class(classes):
    content = defaultdict(list)
    content.update({NUMBER[name]: list(images.astype(np.float32)) for name, images in classes.items()})
    return content


def labelled(classes, first=None):
    names, images, labels = forms.interleaved(classes)
    return images, labels + (NUMBER[min(names)] if first is None else first)


def named(keys, values):
    return dict(zip(keys.split(), values, strict=True))


ARRAYS = {
    "{}.pickle": lambda c: named("data labels", labelled(c)),
    "FC100_{}.pickle": lambda c: named("data labels", labelled(c, first=0)),
    "mini_imagenet_{}.pickle": by_class,
    "birds-{}.pkl": labelled,
    "channels_first_{}.pkl": lambda c: {name: images.transpose(0, 3, 1, 2) for name, images in c.items()},
    "unnamed-{}.npz": lambda c: named("arr_0 arr_1", labelled(c)),
    "few-shot-{}.npz": lambda c: named("features targets", labelled(c)),
}


@pytest.mark.parametrize("pattern", ARRAYS)
def test_pickles_and_numpy_files_under_other_names(pattern):
    ROOT.mkdir()
    for split, classes in PICTURES.items():
        path, content = ROOT / pattern.format(split), ARRAYS[pattern](classes)
        np.savez(path, **content) if path.suffix == ".npz" else forms.dump(path, content, 2)
    assert held(store_of(ROOT)) == EXPECTED


def test_npy_files_by_class_or_with_labels_apart():
    for folder in ("stacked", "apart"):
        Path(folder).mkdir()
    for split, classes in PICTURES.items():
        np.save(f"stacked/set-{split}.npy", np.stack([images[:8] for images in classes.values()]))
        np.save(f"apart/x_{split}.npy", labelled(classes)[0])
        np.save(f"apart/y_{split}.npy", labelled(classes)[1])
    assert held(store_of("apart")) == EXPECTED
    np.testing.assert_array_equal(store_of("stacked").examples, np.concatenate([each[:8] for each in CLASSES.values()]))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (lambda images, labels: (images, labels % 2), "'class-000000' is in both train and val"),
        (lambda images, labels: (images / 255, labels), r"train\.pkl.*not pixels from 0 to 255"),
        (lambda images, labels: (images.reshape(len(images), -1), labels), r"train\.pkl.*vector of 768 numbers"),
    ],
)
def test_arrays_that_are_not_few_shot_pictures_are_refused(content, message):
    for split, classes in PICTURES.items():
        forms.dump(ROOT / f"{split}.pkl", content(*labelled(classes)))
    with pytest.raises(MetasplitError, match=message):
        store_of(ROOT)


CHARACTERS = {name: f"Script_{number // 3}/character{number % 3:02}" for name, number in NUMBER.items()}


def test_merged_omniglot_has_characters_for_classes_and_is_split_by_alphabet():
    write_classes(ROOT, {CHARACTERS[name]: images for name, images in CLASSES.items()})
    store = store_of(ROOT, "omniglot")
    assert sorted(name for classes in store.classes.values() for name in classes) == sorted(CHARACTERS.values())
    assert [len({name.split("/")[0] for name in classes}) for classes in store.classes.values()] == [1, 1, 1]


@pytest.mark.parametrize("turned_copies", [False, True])
def test_merged_omniglot_follows_lists_of_rotations(turned_copies):
    for turn, level in enumerate(["rot000", "rot090"] if turned_copies else [""]):
        write_classes(ROOT / "data", {f"{CHARACTERS[n]}/{level}": np.rot90(CLASSES[n], turn, (1, 2)) for n in CLASSES})
    three("root/splits/v/{}.txt", lambda names: [f"{CHARACTERS[n]}/rot{turn:03}" for n in names for turn in (0, 90)])
    assert held(store_of(ROOT, "omniglot", channels=3)) == EXPECTED


def test_omniglot_follows_nested_json():
    for name, images in CLASSES.items():
        write_classes(ROOT / f"images_{'background' if NUMBER[name] < 6 else 'evaluation'}", {CHARACTERS[name]: images})

    def nested(names):
        alphabets = defaultdict(list)
        for alphabet, character in (CHARACTERS[name].split("/") for name in names):
            alphabets[alphabet].append(character)
        return {"background": alphabets, "evaluation": {}}

    three("root/{}.json", nested)
    assert held(store_of(ROOT, "omniglot", channels=3)) == EXPECTED


@pytest.mark.parametrize("inner", ["character{index:02}", "kind {outer}{index}"])
@pytest.mark.parametrize("within", ["", "train"])
def test_nested_folders_that_could_be_classes_are_refused(inner, within):
    write_split_folders(ROOT, {**PICTURES, "train": {}} if within else {"train": {}, "val": {}, "test": {}})
    for outer, images in CLASSES.items():
        write_classes(ROOT / within / outer[1:], {inner.format(outer=outer, index=i): images[i::2] for i in (0, 1)})
    with pytest.raises(MetasplitError, match=r"nested folders that could be the classes.*data=omniglot"):
        store_of(ROOT)
    if not within:
        assert [sum(map(len, store_of(ROOT, class_depth=depth).classes.values())) for depth in (1, 2)] == [9, 18]


def test_subfolders_that_every_class_has_count_towards_it_with_a_warning(caplog):
    for name, images in CLASSES.items():
        write_classes(ROOT / name, {"day1": images[:4], "day2": images[4:]})
    assert all_classes(store_of(ROOT)) == sorted(images.tobytes() for images in CLASSES.values())
    assert "such as day1 and day2, which count as one class" in caplog.text


@pytest.mark.parametrize(
    ("file", "content"),
    [
        ("split.json", {}),
        ("train.json", {}),
        ("splits.json", {"train": [0, 1, 2], "val": [3, 4], "test": [5, 6]}),
        ("classes.json", {"train": list(CLASSES)[:5], "test": list(CLASSES)[5:]}),
        ("classes.json", {"folds": [{"train": list(CLASSES)[:5], "test": list(CLASSES)[5:]}]}),
        ("classes.json", {"train": list(CLASSES)[:5], "val": ["absent"], "test": list(CLASSES)[5:]}),
        ("config.yaml", ["train:", "- n00000001", "- n00000002", "test:", "- n00000003"]),
        ("columns.csv", ["train,test", "n00000001,n00000002"]),
        ("classes.csv", ["class,split", "n00000001,fit", "n00000002,val", "n00000003,test"]),
        ("novel_classes.txt", list(CLASSES)[5:]),
        ("classes.json", {"seen": list(CLASSES)[:5], "unseen": list(CLASSES)[5:]}),
        ("classes.json", {"fold_0": list(CLASSES)[:5], "fold_1": list(CLASSES)[5:]}),
        ("unseen.txt", list(CLASSES)[5:]),
        ("lists/test/names.txt", list(CLASSES)[5:]),
        ("constants.py", [f"TRAIN_CLASSES = {list(CLASSES)[:5]}", f"TEST_CLASSES = {list(CLASSES)[5:]}"]),
        ("set.xml", ["<train><c>n00000001</c></train>", "<test><c>n00000002</c></test>"]),
        ("few-shot.json", {"train": [0, 1, 2, 3], "val": [4, 5, 6], "test": [7, 8]}),
        ("protocol.yaml", ["train_classes: [1, 2, 3, 4]", "test_classes: [5, 6, 7, 8, 9]"]),
        ("birds_test.txt", [7, 8]),
        ("test_list.txt", [name.upper() for name in list(CLASSES)[5:]]),
        ("protocol.txt", ["train: " + " ".join(list(CLASSES)[:5]), "test: " + " ".join(list(CLASSES)[5:])]),
        ("classes.csv", ["class,split", *(f"{name},{NUMBER[name] % 3}" for name in CLASSES)]),
        ("classes.csv", ["class,train,test", *(f"{n},{NUMBER[n] % 2},{1 - NUMBER[n] % 2}" for n in CLASSES)]),
        ("all.csv", ["file,label,fold", *(f"{n}/{file},{n},{NUMBER[n] % 3}" for n, file in members(CLASSES))]),
        ("about.json", {"train_ids": list(CLASSES)[:5], "test_ids": list(CLASSES)[5:]}),
        ("constants.py", [f"BASE_BIRDS = {list(CLASSES)[:5]}", f"NOVEL_BIRDS = {list(CLASSES)[5:]}"]),
        ("classes.csv", ["class,is_novel", *(f"{name},{NUMBER[name] > 4}" for name in CLASSES)]),
        ("all.json", [{"path": f"{n}/{file}", "label": n, "fold": NUMBER[n] % 3} for n, file in members(CLASSES)]),
        ("classes.txt", [f"{name} {split}" for split in SPLITS for name in PICTURES[split]]),
        ("classes.csv", ["seen,unseen", "n00000001,n00000002", "n00000003,n00000004"]),
        ("overlap.yaml", [f"train: {list(CLASSES)[:6]}", f"test: {list(CLASSES)[4:]}"]),
        ("SPLITS.md", ["See the paper."]),
        ("train.csv.gz", ["binary"]),
        ("class_partition.pkl", ["binary"]),
        ("att_splits.mat", ["binary"]),
        ("splits/fold1.pkl", ["binary"]),
    ],
)
def test_a_split_that_is_not_understood_is_named(file, content):
    write_classes(ROOT / ("images" * (len(file) % 2)), {name: images[:1] for name, images in CLASSES.items()})
    write(ROOT / file, content)
    with pytest.raises(MetasplitError, match=Path(file).name):
        store_of(ROOT)


def test_a_split_that_was_ignored_by_choice_stops_the_next_run_that_looks():
    write_classes(ROOT, CLASSES)
    write(ROOT / "novel_classes.txt", list(CLASSES)[5:])
    assert store_of(ROOT, look_beside=False).manifest.is_random
    with pytest.raises(MetasplitError, match=r"novel_classes\.txt.*data\.look_beside=false"):
        store_of(ROOT)


@pytest.mark.parametrize("text", ["{}", "[]", '{"class_names": ["a", ', '{"a": [], "a": []}', "null"])
def test_one_bad_json_file_of_three_is_named(text):
    write_classes(ROOT, CLASSES)
    three("root/{}.json", list)
    (ROOT / "val.json").write_text(text)
    with pytest.raises(MetasplitError, match=r"val\.json"):
        store_of(ROOT)


def test_other_files_beside_class_folders_leave_the_random_split_as_it_is():
    write_classes(ROOT, CLASSES)
    drawn = store_of(ROOT).fingerprint
    assert drawn == "8af91627052ac888"  # a change of the random split would part users' runs from their splits
    write(ROOT / "info.json", {})
    write(ROOT / "config.json", {"train": {"lr": 0.1}, "test": {"batch": 4}})
    write(ROOT / "train_log.txt", ["step 1: 0.5", "step 2: 0.4"])
    write(ROOT / "test_results.csv", ["class,accuracy", *(f"{name},0.5" for name in CLASSES)])
    write(ROOT / "classes.txt", CLASSES)
    write(ROOT / "counts.csv", ["class,train,test", *(f"{name},6,2" for name in CLASSES)])
    write(ROOT / "scores.json", {key: dict.fromkeys(CLASSES, 0.5) for key in ("train_accuracy", "test_accuracy")})
    write(ROOT / "scores.csv", ["class,train_loss,test_loss", *(f"{name},0.{NUMBER[name] % 2},1" for name in CLASSES)])
    write(ROOT / "sizes.json", {"train": 4, "val": 3, "test": 2})
    write(ROOT / "folds.csv", ["id,kind,fold", *(f"{n}-{f[:2]},{n},{int(f[:2]) % 2}" for n, f in members(CLASSES))])
    write(ROOT / "train.zip", ["binary"])
    (ROOT / "latest.log").symlink_to("gone.log")
    write(ROOT / "train.py", ["train = load('train')", "test = load('test')"])
    write(ROOT / "split_data.py", ["import random"])
    write(ROOT / "groups.json", {"birds": list(CLASSES)[:5], "fish": list(CLASSES)[5:]})
    write(ROOT / "README.txt", ["train", "test", *CLASSES])
    write(ROOT / "labels.csv", ["path,label,confidence", *rows(lambda _, name, file: f"{name}/{file},{name},1")])
    write(ROOT / "split_images.json", {split: [[f"{name}/00.png", name] for name in CLASSES] for split in SPLITS})
    assert store_of(ROOT).fingerprint == drawn


@pytest.mark.parametrize(
    ("files", "line"),
    [("train1 val1 test1 train2 val2 test2", "{}/{:02}.png"), ("train test", "{}/{:02}")],
    ids=["DTD", "Food-101"],
)
def test_lists_that_divide_every_class_are_passed_over_with_a_warning(files, line, caplog):
    write_classes(ROOT / "images", CLASSES)
    drawn = store_of(ROOT).fingerprint
    for index, file in enumerate(files.split()):
        write(ROOT / "meta" / f"{file}.txt", [line.format(name, index) for name in CLASSES])
    assert store_of(ROOT).fingerprint == drawn and "divides the images of each class" in caplog.text
    assert "another split" not in caplog.text


def test_split_folders_of_files_named_by_their_wnids():
    for split, classes in PICTURES.items():
        for name, file in members(classes):
            save(ROOT / split / f"{name}000000{file}", CLASSES[name][int(file[:2])])
    assert held(store_of(ROOT, "mini-imagenet")) == EXPECTED


def test_a_class_of_imagenet_files_may_be_called_train():
    for folder, (name, images) in zip(["train", *"abcdefgh"], CLASSES.items(), strict=True):
        for index, pixels in enumerate(images):
            save(ROOT / folder / f"{name}_{index}.png", pixels)
    assert all_classes(store_of(ROOT)) == sorted(images.tobytes() for images in CLASSES.values())


@pytest.mark.parametrize("each_image", [False, True])
def test_pickles_in_split_folders_whose_numbers_count_into_names(each_image):
    for split, classes in PICTURES.items():
        names, images, labels = forms.interleaved(classes)
        listed = [names[label] for label in labels] if each_image else list(names)
        (ROOT / split).mkdir(parents=True)
        forms.dump(ROOT / split / "data.pkl", {"data": images, "labels": labels, "class_names": listed}, 4)
    store = store_of(ROOT)
    assert held(store) == EXPECTED and list(store.classes["val"]) == list(PICTURES["val"])


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (["train_data.hdf5", "val_data.hdf5"], r"(?s)not a known layout.*metasplit\.prepare"),
        (["data/train-00000-of-00001.parquet"], r"(?s)not a known layout.*metasplit\.prepare"),
        (["train/a/0.png", "val/images/0.png", "test/images/0.png"], "val has no class folders.*as data.root"),
    ],
)
def test_a_form_that_is_not_read_says_what_to_do(files, message):
    for file in files:
        write(ROOT / file, ["content"])
    with pytest.raises(MetasplitError, match=message):
        store_of(ROOT, "mini-imagenet")


@pytest.mark.parametrize(("beside", "stops"), [("{number}", False), ("{number} {parity}", True)])
def test_an_unnamed_label_that_disagrees_with_the_folders_is_refused(beside, stops):
    write_classes(ROOT, CLASSES)
    line = "{}/{} " + beside
    three("root/{}.txt", lambda c: [line.format(n, f, number=NUMBER[n], parity=int(f[1]) % 2) for n, f in members(c)])
    with pytest.raises(MetasplitError, match="which column is the class") if stops else contextlib.nullcontext():
        assert held(store_of(ROOT)) == EXPECTED
    assert len(store_of(ROOT, legacy=True).examples) == len(members(CLASSES))


def test_a_benchmark_mentions_the_folders_that_no_list_names_unless_they_are_imagenets(caplog):
    write_classes(ROOT, CLASSES | {name: CLASSES["n00000001"] // 2 for name in ("n00000099", "otter")})
    three("root/{}.txt", list)
    assert held(store_of(ROOT, "cifar-fs")) == EXPECTED
    assert "No list names 1 of the folders" in caplog.text and "otter" in caplog.text


def test_a_benchmark_says_when_it_takes_nested_folders_for_the_classes(caplog):
    write_split_folders(ROOT, {s: {f"{s}-kinds/{name}": CLASSES[name] for name in PICTURES[s]} for s in SPLITS})
    assert held(store_of(ROOT, "cifar-fs")) == EXPECTED and "Took the nested folders" in caplog.text


def test_a_split_added_later_is_noticed():
    write_classes(ROOT / "images", CLASSES)
    (ROOT / "lists").mkdir()
    assert held(store_of(ROOT)) != EXPECTED
    one("root/lists/s.json", list)
    assert held(store_of(ROOT)) == EXPECTED


def test_two_splits_need_a_choice_and_a_contrary_one_is_mentioned(caplog):
    write_classes(ROOT, CLASSES)
    one("root/a.json", list)
    one("root/b.json", list, ("test", "val", "train"))
    with pytest.raises(MetasplitError, match=r"Both .*a\.json and .*b\.json.*data\.lists"):
        store_of(ROOT)
    three("root/{}.txt", list)
    assert held(store_of(ROOT)) == EXPECTED
    assert "b.json gives another split" in caplog.text and "a.json" not in caplog.text


def test_a_missing_image_is_never_replaced_by_a_namesake():
    write_classes(ROOT / "photos", CLASSES)
    write(ROOT / "notes/x.txt", ["x"])
    three("root/{}.csv", lambda names: ["filename,label", *(f"{file},{name}" for name, file in members(names))])
    shutil.copytree(ROOT / "photos/n00000006", ROOT / "photos/unlisted")
    (ROOT / "photos/n00000006/08.png").unlink()
    with pytest.raises(MetasplitError, match=r"val\.csv, line 18, lists '08\.png'"):
        store_of(ROOT)


@pytest.mark.parametrize(("usual", "odd"), [("sea gull", "sea\xa0gull"), ("12", "12.0"), ("12", "１２")])
def test_labels_that_only_look_alike_are_refused(usual, odd):
    write_classes(ROOT, CLASSES)
    three("root/{}.csv", lambda names: ["filename,label", *(f"{n}/{file},{n}" for n, file in members(names))])
    write("root/val.csv", ["filename,label", f"n00000005/00.png,{usual}", f"n00000005/01.png,{odd}"])
    with pytest.raises(MetasplitError, match=r"val\.csv, line \d, has the label.*Spell them alike"):
        store_of(ROOT)


@pytest.mark.parametrize("label", ["NaN", "n/a", "NA", "#DIV/0!", "#N/A"])
def test_a_missing_value_is_not_a_class(label):
    flat(ROOT / "images")
    lines = rows(lambda _, name, file: f"{name}-{file},{label if file == '03.png' else name}")
    write(ROOT / "labels.csv", ["filename,label", *lines])
    with pytest.raises(MetasplitError, match=f"line 5, has '{label}' for a label"):
        store_of(ROOT)


def test_class_lists_beside_tiny_imagenet():
    write_classes(ROOT / "train", {f"{name}/images": images for name, images in CLASSES.items()})
    for split in ("val", "test"):
        write_classes(ROOT / split, {"images": CLASSES["n00000001"] // 2})
    three("root/{}.txt", list)
    assert held(store_of(ROOT)) == EXPECTED


def test_prepare_data_says_the_layout_and_where_the_split_came_from(cli):
    write_classes(ROOT, CLASSES)
    command = ("prepare_data", "data=folder", "data.root=root", "data.size=8", "data.seed=3")
    for _ in ("made", "reopened"):
        printed = cli(*command)
        assert "layout: one folder of classes\n" in printed and "split at random by data.seed=3\n" in printed
    three("root/{}.json", list)
    assert "split: data.root/train.json, val.json, test.json\n" in cli(*command)


def coco(names):
    listed = list(enumerate(members(names)))
    return {
        "images": [{"id": at, "file_name": f"day{file[1]}/{name}-{file}"} for at, (name, file) in listed],
        "annotations": [{"image_id": at, "category_id": NUMBER[name]} for at, (name, _) in listed[::-1]],
        "categories": [{"id": NUMBER[name], "name": name} for name in CLASSES],
    }


def numbered_records(names):
    return [{"file_name": f"day{f[1]}/{name}-{f}", "category_id": NUMBER[name]} for name, f in members(names)]


def numbered_rows(names):
    return ["id,file,label_id", *(f"7,day{f[1]}/{name}-{f},{NUMBER[name]}" for name, f in members(names))]


@pytest.mark.parametrize(("suffix", "content"), [("json", coco), ("json", numbered_records), ("csv", numbered_rows)])
def test_numbered_categories_are_the_classes_whatever_the_folders(suffix, content):
    for name, file in members(CLASSES):
        save(ROOT / "images" / f"day{file[1]}" / f"{name}-{file}", CLASSES[name][int(file[:2])])
    three("root/{}." + suffix, content)
    assert held(store_of(ROOT)) == EXPECTED


@pytest.mark.parametrize("pattern", ["root/{}.csv", "root/{}/metadata.csv"])
def test_file_names_may_start_again_in_each_splits_folder(pattern):
    for split, classes in PICTURES.items():
        for at, (name, file) in enumerate(members(classes)):
            save(ROOT / split / f"{at:03}.png", CLASSES[name][int(file[:2])])
    three(pattern, lambda names: ["file_name,label", *(f"{at:03}.png,{n}" for at, (n, _) in enumerate(members(names)))])
    assert held(store_of(ROOT)) == EXPECTED


@pytest.mark.parametrize("linked", [False, True])
def test_a_split_made_of_a_link_or_a_file_for_each_class_is_not_drawn_again(linked):
    write_classes(ROOT / "images", CLASSES)
    for name, split in {name: each for each in SPLITS for name in PICTURES[each]}.items():
        (folder := ROOT / "protocol" / split).mkdir(parents=True, exist_ok=True)
        if linked:
            (folder / name).symlink_to(f"../../images/{name}")
        else:
            write(folder / f"{name}.txt", [file for _, file in members([name])])
    with pytest.raises(MetasplitError, match=r"protocol.*at random"):
        store_of(ROOT)
    if linked:
        assert held(store_of(ROOT / "protocol")) == EXPECTED


def test_files_that_are_not_read_are_mentioned_under_class_lists_too(caplog):
    write_classes(ROOT, CLASSES)
    three("root/{}.txt", list)
    write(ROOT / next(iter(CLASSES)) / "phone.heic", ["binary"])
    assert held(store_of(ROOT)) == EXPECTED
    assert "Passed over 1 files (.heic)" in caplog.text


@pytest.mark.parametrize("has_split", [False, True])
@pytest.mark.parametrize("cut", [0, 2])
def test_own_images_that_no_list_names_are_mentioned(has_split, cut, caplog):
    flat(ROOT / "images")
    lines = rows(lambda split, name, file: f"{name}-{file},{name}" + f",{split}" * has_split)
    write(ROOT / "labels.csv", ["filename,label" + ",split" * has_split, *lines[cut:]])
    assert len(store_of(ROOT).examples) == len(lines) - cut
    assert ("No list names 2 of the images" in caplog.text) if cut else not caplog.text.count("No list")


@pytest.mark.parametrize("spelling", ["N{}", "n{}.", "\uff4e{}"])
def test_a_label_spelt_in_two_ways_is_mentioned(spelling, caplog):
    flat(ROOT / "images")
    lines = rows(lambda split, name, file: f"{name}-{file},{name},{split}")
    file, name, split = lines[0].split(",")
    write(ROOT / "all.csv", ["filename,label,split", f"{file},{spelling.format(name[1:])},{split}", *lines[1:]])
    assert len(store_of(ROOT).classes["train"]) == len(PICTURES["train"]) + 1
    assert "counts as another class" in caplog.text

"""Damages sound data sets at random, and demands a store or a short error of each, under a cap on memory and time.

python -m tests.data.fuzz CASES_OF_EACH_KIND [SEED]
"""

import json
import logging
import os
import random
import resource
import shutil
import signal
import sys
import tempfile
import traceback
from collections import Counter
from pathlib import Path

import numpy as np

from metasplit.data.preparation import open_store
from metasplit.data.settings import DataSettings
from metasplit.data.summary import save_contact_sheet, summarise
from metasplit.errors import MetasplitError
from tests.data import forms
from tests.helpers import make_pictures, write_classes

SPARE_MEMORY, SECONDS, LONGEST_MESSAGE = 1 << 30, 20, 900
PICTURES = {
    split: {name: images[:2] for name, images in classes.items()}
    for split, classes in make_pictures(classes=(2, 2, 2), size=4).items()
}
PIECES = [
    *(bytes([byte]) for byte in b",;\t\n\r\"' /\\.{}[]:0\0\xff"),
    *(word.encode() for word in ("..", "train", "label", "split", "filename", ".png", "/rot000", "é", "²", "sep=;\n")),
    *(b"9" * 5000, b"[" * 5000, b"\xff\xff\xff\x7f", b"r\xff\xff\xff\x7f", b"\x96" + (1 << 35).to_bytes(8, "little")),
]
WORDS = ["train", "val", "test", "labels", "data", "images", "class_names", "class_roots", "image_labels", "split"]
VALUES = [None, True, -1, 0, 1, 1.5, 10**30, "", ".", "/", "a\0b", "\ud800", "x" * 5000, "n00000001", "00.png", *WORDS]


def mutate_bytes(content, rng):
    content = bytearray(content)
    for _ in range(rng.choice([1, 1, 2, 5])):
        start = rng.randrange(len(content) + 1)
        end = start + rng.choice([0, 1, 1, 4, 30, len(content)])
        source = rng.randrange(len(content) + 1)
        content[start:end] = rng.choice(
            [b"", rng.choice(PIECES), rng.randbytes(min(end - start, 4)), content[source : source + 30]]
        )
    return bytes(content)


def mutate_value(value, rng):
    if isinstance(value, dict) and value and rng.random() < 0.85:
        key = rng.choice(list(value))
        others = {name: item for name, item in value.items() if name != key}
        changed = value | {key: mutate_value(value[key], rng)}
        return rng.choice([changed, changed, changed, others, others | {rng.choice(VALUES[7:]): value[key]}])
    if isinstance(value, list) and value and rng.random() < 0.7:
        at = rng.randrange(len(value))
        return [*value[:at], *rng.choice([[mutate_value(value[at], rng)], [], [value[at]] * 2]), *value[at + 1 :]]
    if isinstance(value, np.ndarray) and rng.random() < 0.7:
        shapes = [value[:0], value[1:], value[None], value.T, value.ravel(), value[..., :0], value.tolist()]
        return rng.choice([*shapes, value.astype(rng.choice("?fiSO")), np.empty((10**9, 0, 0, 3), np.uint8)])
    return rng.choice([rng.choice(VALUES), rng.choice(VALUES), [], {}, [value], {rng.choice(WORDS): value}])


def each_split(pattern, content):
    return {pattern.format(split): content(classes) for split, classes in PICTURES.items()}


def images_of(classes):
    return [(f"{name}/{index:02}.png", name) for name in classes for index in range(2)]


def lines(rows):
    return "".join(f"{row}\n" for row in rows).encode()


def file_list(classes):
    files, labels = zip(*images_of(classes), strict=True)
    numbers = [list(classes).index(label) for label in labels]
    return {"label_names": list(classes), "image_names": list(files), "image_labels": numbers}


def labelled(classes):
    names, images, labels = forms.interleaved(classes)
    return {"data": images, "labels": labels.tolist(), "catname2label": {name: at for at, name in enumerate(names)}}


def cache_pickle(classes):
    rows = {name: [2 * at, 2 * at + 1] for at, name in enumerate(classes)}
    return {"image_data": np.concatenate(list(classes.values())), "class_dict": rows}


SAMPLES = {
    "lists": [
        each_split("{}.csv", lambda c: lines(["filename,label", *map(",".join, images_of(c))])),
        each_split("{}.csv", lambda c: lines(f"{file},{name[-1]}" for file, name in images_of(c))),
        each_split("{}.txt", lambda c: lines(map(" ".join, images_of(c)))),
        each_split("{}.txt", lines),
        each_split("{}.txt", lambda c: lines(f"{at} {name}" for at, name in enumerate(c))),
        {"split.csv": lines(map(",".join, [PICTURES, *zip(*PICTURES.values(), strict=True)]))},
        {"split.csv": lines(["class,split", *(f"{name},{split}" for split in PICTURES for name in PICTURES[split])])},
        {"labels.csv": lines(["file,class", *(",".join(row) for c in PICTURES.values() for row in images_of(c))])},
    ],
    "JSON splits": [
        each_split("{}.json", lambda c: {"class_names": list(c), "class_roots": [f"./images/{name}" for name in c]}),
        each_split("{}.json", file_list),
        each_split("{}.json", lambda c: [{"path": file, "label": name} for file, name in images_of(c)]),
        each_split("{}.jsonl", lambda c: lines(json.dumps({"path": file}) for file, _ in images_of(c))),
        {"split.json": each_split("{}", list)},
        {"about.json": {"set": {"parts": each_split("{}", list)}}},
        {"split.json": each_split("{}", lambda c: {name: ["00.png", "01.png"] for name in c})},
    ],
    "pickles": [
        each_split("mini-imagenet-cache-{}.pkl", cache_pickle),
        each_split("{}.pickle", labelled),
        each_split("{}.pkl", lambda c: {"data": labelled(c)["data"], "labels": [0, 1, 0, 1], "classes": list(c)}),
        each_split("by_class_{}.pkl", lambda c: {name: list(images) for name, images in c.items()}),
        each_split("{}_images_png.pkl", lambda c: [forms.png(image) for image in labelled(c)["data"]])
        | each_split("{}_labels.pkl", lambda c: {"label_specific": np.arange(4) % 2, "label_specific_str": list(c)}),
    ],
    "tables of features": [
        {"features.csv": lines(["id,a,b,label", *(f"{n},0.{n * 7 % 12},{n * 5 % 3}.5,k{n // 2}" for n in range(12))])},
        {"features.csv": lines(f"k{n // 2};0,{n * 7 % 12};{n * 5 % 3}" for n in range(12))},
        {"features.npz": {"features": np.eye(12, 3), "labels": np.array(list("aabbccddeeff"), object)}},
    ],
    "NumPy files": [
        each_split("{}.npz", lambda c: {"x": labelled(c)["data"], "y": np.array(list(c) * 2)}),
        each_split("{}.npy", lambda c: np.stack(list(c.values()))),
    ],
}


def write(path, content, rng):
    if path.suffix in (".pkl", ".pickle"):
        forms.dump(path, content, rng.choice([2, 4, 5]))
    elif path.suffix == ".npz":
        rng.choice([np.savez, np.savez_compressed])(path, **content)
    elif path.suffix == ".npy":
        np.save(path, content)
    else:
        path.write_bytes(json.dumps(content).encode() if path.suffix == ".json" else content)


def write_damaged(root, sample, rng):
    for name, content in sample.items():
        write(root / name, content, rng)
    path = root / rng.choice(list(sample))
    if path.suffix in (".json", ".pkl", ".pickle") and rng.random() < 0.6:
        write(path, mutate_value(sample[path.name], rng), rng)
    else:
        path.write_bytes(mutate_bytes(path.read_bytes(), rng))


def settings_for(root):
    if table := next(Path(root).glob("features.*"), None):
        return DataSettings(name="arrays", root=str(table), cache="cache")
    return DataSettings(name="folder", root=str(root), cache="cache", size=4, channels=3)


def outcome_of(root):
    try:
        store = open_store(settings_for(root))
    except MetasplitError as error:
        assert len(str(error).replace(os.getcwd(), "")) < LONGEST_MESSAGE, str(error)
        assert not isinstance(error.__cause__, MemoryError), str(error)
        return "refused"
    summarise("folder", store)
    if store.has_pictures:
        save_contact_sheet(store, Path("cache/sheet.png"))
    return "opened"


def time_is_up(*_):
    traceback.print_stack()
    sys.exit(f"A case took more than {SECONDS} s.")


def cap_resources():
    signal.signal(signal.SIGALRM, time_is_up)
    if sys.platform == "linux":
        in_use = int(Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_DATA, (in_use + SPARE_MEMORY, resource.getrlimit(resource.RLIMIT_DATA)[1]))


def fuzz(cases, seed):
    """Returns how often each kind of file opened, was refused or failed."""
    for classes in PICTURES.values():
        write_classes(Path("root/images"), classes)
    sound = shutil.copytree(open_store(settings_for("root")).folder, "store")
    samples = SAMPLES | {"manifests": [{"store.json": json.loads(Path(sound, "store.json").read_bytes())}]}
    outcomes = Counter()
    for kind, case in ((kind, case) for kind in samples for case in range(cases)):
        rng, root = random.Random(f"{kind} {seed} {case}"), Path(sound if kind == "manifests" else "root")
        sample = rng.choice(samples[kind])
        write_damaged(root, sample, rng)
        signal.alarm(SECONDS)
        try:
            outcomes[f"{kind}: {outcome_of(root)}"] += 1
        except Exception:
            outcomes[f"{kind}: failed"] += 1
            print(f"{kind}, seed {seed}, case {case}\n{traceback.format_exc(-3)[:2000]}", file=sys.stderr)
        signal.alarm(0)
        for name in sample:
            (root / name).unlink()
        shutil.rmtree("cache", ignore_errors=True)
    return dict(sorted(outcomes.items()))


if __name__ == "__main__":
    logging.disable()
    cap_resources()
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        counts = fuzz(int(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else 0)
    print(json.dumps(counts, indent=2))
    sys.exit(any(outcome.endswith("failed") for outcome in counts))

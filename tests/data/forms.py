"""Writes the same pictures in each published form."""

import io
import pickle
import struct

import numpy as np
from PIL import Image

from tests.helpers import save, write_classes, write_image_lists, write_split_folders


class Python2Pickler(pickle._Pickler):
    """Python 2 wrote text and bytes alike as its `str`."""

    def save_as_str(self, value):
        content = value.encode() if isinstance(value, str) else value
        self.write(pickle.BINSTRING + struct.pack("<i", len(content)) + content)

    dispatch = pickle._Pickler.dispatch | {bytes: save_as_str, str: save_as_str}


def dump(path, content, protocol=4):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        (Python2Pickler(file, 2) if protocol == "py2" else pickle.Pickler(file, protocol)).dump(content)


def interleaved(classes):
    """Names in reverse order, images and ids, with the classes' rows mixed: a reader may assume no order."""
    names = sorted(classes, reverse=True)
    rows = sorted((index, label) for label, name in enumerate(names) for index in range(len(classes[name])))
    return (
        names,
        np.stack([classes[names[label]][index] for index, label in rows]),
        np.array([label for _, label in rows]),
    )


def png(pixels):
    content = io.BytesIO()
    Image.fromarray(pixels).save(content, "PNG")
    return np.frombuffer(content.getvalue(), np.uint8)[:, None]


def cache_pickles(root, pictures, protocol=2, middle="validation", key=str):
    for split, classes in pictures.items():
        names, images, labels = interleaved(classes)
        rows = {key(name): list(np.flatnonzero(labels == label)) for label, name in enumerate(names)}
        content = {key("image_data"): images, key("class_dict"): rows}
        dump(root / f"mini-imagenet-cache-{middle if split == 'val' else split}.pkl", content, protocol)


def category_pickles(root, pictures, prefix="miniImageNet_category_split_", train="train_phase_train", named=True):
    for number, (split, classes) in enumerate(pictures.items()):
        names, images, labels = interleaved(classes)
        content = {"data": images, "labels": (100 * number + 90 - 3 * labels).tolist()}
        if named:
            content["catname2label"] = {name: 100 * number + 90 - 3 * label for label, name in enumerate(names)}
        dump(root / f"{prefix}{train if split == 'train' else split}.pickle", content, "py2")
    dump(root / f"{prefix}train_phase_val.pickle", {"data": images[:1], "labels": [0]})


def tiered(root, pictures, images="png", schema="ren", prefix="", protocol=4):
    for number, (split, classes) in enumerate(pictures.items()):
        names, pixels, labels = interleaved(classes)
        ren = {
            "label_specific": labels.astype(np.int32),
            "label_specific_str": names,
            "label_general_str": {0: "thing"},
        }
        content = ren if schema == "ren" else {"labels": (100 * number + 90 - labels).tolist()}
        dump(root / f"{prefix}{split}_labels.pkl", content, protocol)
        if images == "png":
            dump(root / f"{prefix}{split}_images_png.pkl", [png(image) for image in pixels], protocol)
        else:
            getattr(np, images)(root / f"{split}_images.npz", images=pixels[..., ::-1])


def ilsvrc(root, pictures, lists):
    """File numbers with gaps, whose order as text is not their order as numbers, and a class that no list names."""
    for split, classes in pictures.items():
        rows = {"ravi": ["filename,label"], "easyfsl": ["class_name,image_name"], "tiered": []}
        for name, images in classes.items():
            rows["tiered"].append(f"{name},n09999999")
            for index, pixels in enumerate(images):
                number = 4 + 7 * index if lists == "ravi" else 10 + index
                save(root / "train" / name / f"{name}_{number}.JPEG", pixels)
                rows["ravi"].append(f"{name}{index + 1:08}.jpg,{name}")
                rows["easyfsl"].append(f"{name},{name}_{number}")
        (root / f"{split}.csv").write_text("\n".join(rows[lists]) + "\n")
    save(root / "train" / "n07777777" / "n07777777_1.JPEG", pixels)
    save(root / "val" / "ILSVRC2012_val_00000001.JPEG", pixels)


def class_lists(root, pictures):
    (root / "splits" / "bertinetto").mkdir(parents=True)
    for split, classes in pictures.items():
        write_classes(root / "data", classes)
        (root / "splits" / "bertinetto" / f"{split}.txt").write_text("\n".join(reversed(classes)) + "\n")


def omniglot(root, pictures, lists=None):
    for split, classes in pictures.items():
        write_classes(
            root / ("images_evaluation" if split == "test" else "images_background") / f"Script_({split})", classes
        )
        if lists:
            (root / f"{split}.txt").write_text(
                "".join(f"Script_({split})/{name}{end}\n" for name in classes for end in lists)
            )


def lists_in_subfolder(root, pictures):
    write_image_lists(root, pictures)
    (root / "split").mkdir()
    for table in root.glob("*.csv"):
        table.rename(root / "split" / table.name)


FORMS = {
    "image lists": write_image_lists,
    "image lists in split/": lists_in_subfolder,
    "meta- folders": lambda r, p: write_split_folders(r, p, ("meta-train", "meta-val", "meta-test")),
    "wrapped folders": lambda r, p: write_split_folders(r / "cifarfs" / "processed", p),
    "class lists": lambda r, p: class_lists(r / "cifar100", p),
    "cache, protocol 2": cache_pickles,
    "cache, protocol 5": lambda r, p: cache_pickles(r, p, 5, "val"),
    "cache, bytes keys": lambda r, p: cache_pickles(r, p, 3, key=str.encode),
    "cache, Python 2": lambda r, p: cache_pickles(r, p, "py2"),
    "category": category_pickles,
    "category without names": lambda r, p: category_pickles(r, p, named=False),
    "CIFAR-FS pickles": lambda r, p: category_pickles(r, p, "CIFAR_FS_", "train", named=False),
    "PNG pickles": tiered,
    "PNG pickles, Python 2 from Zenodo": lambda r, p: tiered(r, p, prefix="tiered-imagenet-", protocol="py2"),
    "npz": lambda r, p: tiered(r, p, "savez"),
    "npz, compressed with plain labels": lambda r, p: tiered(r, p, "savez_compressed", "metaoptnet"),
    "ILSVRC, Ravi": lambda r, p: ilsvrc(r, p, "ravi"),
    "ILSVRC, easyfsl": lambda r, p: ilsvrc(r, p, "easyfsl"),
    "ILSVRC, tiered": lambda r, p: ilsvrc(r, p, "tiered"),
    "Omniglot, Vinyals": lambda r, p: omniglot(r, p, [""]),
    "Omniglot, Snell": lambda r, p: omniglot(r, p, ["/rot000", "/rot090"]),
}

"""Saves any data set of a program in a folder that serves as data.root."""

import bisect
import hashlib
import io
import math
import os
import tempfile
import zlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch
from PIL import Image
from torch.utils.data import ConcatDataset, IterableDataset, Subset

from metasplit.data.images import as_rgb, as_shown, open_picture
from metasplit.data.readers.examples import floats_of, label_of, may_be_picture
from metasplit.data.readers.places import split_named
from metasplit.data.readers.prepared import EXAMPLES, INDEX, Index, Saved
from metasplit.data.readers.tables import LABEL_KEYS, key_of, short
from metasplit.data.store import SPLITS, refuse_shared_classes
from metasplit.errors import MetasplitError
from metasplit.files import json_bytes, unwritable, write_atomically
from metasplit.paths import user_path
from metasplit.progress_bars import progress_bar

EXAMPLE_KEYS = ("image", "img", "pixelvalue", "feature", "embedding", "input", "x")


def prepare(dataset: Iterable[Any] | Mapping[str, Iterable[Any]], cache: str | Path = "data/cache") -> Path:
    """Saves (picture or array, label) pairs under `cache`, and returns a `data.root` for `folder` or `arrays`.

    `dataset` is a sequence, an iterator or a torch Dataset, or a dict of them by split. A row may also be a dict, as
    Hugging Face's are. Only one example is in memory at a time, and the same data always gets the same folder.
    """
    parts, parent = _parts(dataset), user_path("cache", cache).resolve()
    try:
        parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(".partial", "prepared-", parent) as scratch:
            (partial := Path(scratch, "prepared")).mkdir()
            with (partial / EXAMPLES).open("wb") as file:
                index, digest = _write_examples(parts, file)
                file.flush()
                os.fsync(file.fileno())
            write_atomically(partial / INDEX, content := json_bytes(index.model_dump()))
            folder = parent / f"prepared-{hashlib.sha256(digest + content).hexdigest()[:16]}"
            try:
                partial.rename(folder)
            except OSError:
                if not (folder / INDEX).is_file():  # else the same data is there already
                    raise
    except OSError as error:
        if error.filename and not Path(error.filename).is_relative_to(parent):  # one of the data set's own files
            raise
        raise unwritable(parent, error) from error
    return folder


def _parts(dataset: Any) -> dict[str | None, Any]:
    if not isinstance(dataset, Mapping):
        return {None: dataset}
    parts = {split_named(str(key)): part for key, part in dataset.items()}
    if None in parts or len(parts) < len(dataset) or set(parts) not in ({*SPLITS}, {"train", "test"}, {"train"}):
        raise MetasplitError(
            f"prepare got a dict with the keys {short(list(dataset))}. Give it train, val and test, or train and test, "
            "or one sequence of (example, label)."
        )
    return parts


def _write_examples(parts: Mapping[str | None, Any], file: BinaryIO) -> tuple[Index, bytes]:
    index, digest, first = Index(), hashlib.sha256(), None
    classes: dict[str, set[str]] = {split: set() for split in SPLITS}
    has_names = {}
    for part, dataset in parts.items():
        for at, item in enumerate(_items(dataset)):
            where = f"Row {at} of {part or 'the data set'}"
            example, number, word = _unpacked(item, where)
            name = _class_name(dataset, at, number, where)
            label, split = str(number) if name is None else name, part or (word and split_named(str(word)))
            if word and not split:
                raise MetasplitError(f"{where} names the split {short(word)}. Write train, val or test.")
            has_names[name is not None or isinstance(number, str)] = where
            if split and label not in classes[split]:
                classes[split].add(label)
                refuse_shared_classes(classes, "the data set", "give all as one sequence, to split them at random")
            if (content := _picture_file(example, where)) is None:
                values = _array(example, where)
                first = first or (where, values.shape)
                if values.shape != first[1] and not (may_be_picture(values.shape) and may_be_picture(first[1])):
                    raise MetasplitError(
                        f"{where} has the shape {values.shape}, and {first[0].lower()} has {first[1]}. "
                        "Pad or crop the examples to one shape."
                    )
                index.highest = max(index.highest, float(values.max()) if values.dtype.kind == "f" else 0)
                np.save(saved := io.BytesIO(), values)
                content = saved.getvalue()
            file.write(content)
            digest.update(content)
            index.rows.append(Saved(label, split, len(content), zlib.crc32(content)))
    if len(has_names) > 1:  # a class could then be in two splits unnoticed
        raise MetasplitError(
            f"{has_names[True]} has a class name, and {has_names[False].lower()} a number. Use one kind."
        )
    if not index.rows or (len(parts) > 1 and not all(classes[split or ""] for split in parts)):
        raise MetasplitError("The data set, or one of its splits, is empty. Give prepare some examples of each.")
    if not classes["val"]:  # it is then drawn from the training classes, as the test classes are if there are none
        index.rows = [row._replace(split=None) if row.split == "train" else row for row in index.rows]
    return index, digest.digest()


def _items(dataset: Any) -> Iterator[Any]:
    is_indexed = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__") and not hasattr(dataset, "__iter__")
    if isinstance(dataset, str | bytes | os.PathLike) or not (is_indexed or isinstance(dataset, Iterable)):
        raise MetasplitError(
            f"prepare takes a sequence of (example, label), not a {type(dataset).__name__}. Files go in data.root."
        )
    total = len(dataset) if hasattr(dataset, "__len__") and not isinstance(dataset, IterableDataset) else None
    items = map(dataset.__getitem__, range(total or 0)) if is_indexed else dataset
    yield from progress_bar(items, desc="saving", total=total, unit="example", leave=False, delay=0.5)


def _unpacked(item: Any, where: str) -> tuple[Any, str | int, Any]:
    """Its example, its label and, if it has one, its split."""
    split = None
    if isinstance(item, Mapping):
        split, keys = item.get("split"), [key for key in item if key != "split"]
        labels = [key for key in keys if key_of(str(key)) == "label"]
        labels = labels or [key for key in keys if key_of(str(key)) in (*LABEL_KEYS, "y")]
        others = [key for key in keys if key not in labels]
        examples = others if len(others) == 1 else [key for key in others if key_of(str(key)) in EXAMPLE_KEYS]
        if len(labels) != 1 or len(examples) != 1:
            raise MetasplitError(
                f"{where} has the keys {short(list(item))}, which do not say what the example and the label are. "
                "Give pairs, as in prepare((row[A], row[B]) for row in dataset)."
            )
        item = item[examples[0]], item[labels[0]]
    if not isinstance(item, tuple | list) or len(item) != 2:
        raise MetasplitError(
            f"{where} is no pair of an example and a label. For two arrays, give zip(examples, labels)."
        )
    example, label = item
    is_one_number = isinstance(label, np.ndarray | np.generic | torch.Tensor) and math.prod(label.shape) == 1
    return example, label_of(label.item() if is_one_number else label, where), split


def _class_name(dataset: Any, at: int, label: str | int, where: str) -> str | None:
    """From torchvision's or Hugging Face's list of them. Each part of a joined data set counts into its own."""
    if isinstance(dataset, Subset):
        return _class_name(dataset.dataset, int(dataset.indices[at]), label, where)
    if isinstance(dataset, ConcatDataset):
        part = bisect.bisect(dataset.cumulative_sizes, at)
        return _class_name(dataset.datasets[part], at - [0, *dataset.cumulative_sizes][part], label, where)
    names: Any = getattr(dataset, "wnids", getattr(dataset, "classes", None))
    if isinstance(features := getattr(dataset, "features", None), Mapping):
        keys = sorted(
            (key for key in features if key_of(key) in (*LABEL_KEYS, "y")), key=lambda k: key_of(k) != "label"
        )
        names = getattr(features[keys[0]], "names", None) if keys else None
    are_names = isinstance(names, list | tuple | np.ndarray) and len(names) and isinstance(names[0], str)
    if isinstance(label, str) or not are_names or getattr(dataset, "target_transform", None):
        return None
    if not 0 <= label < len(names):
        raise MetasplitError(f"{where} has the label {label}, and there are {len(names)} class names. Remove the row.")
    is_shared = list(names).count(names[label]) > 1  # ImageNet has a bird and a machine called crane
    return f"{label_of(str(names[label]), where)}" + f" ({label})" * is_shared


def _picture_file(example: Any, where: str) -> bytes | None:
    if isinstance(example, Mapping) and example.keys() == {"bytes", "path"}:  # as Hugging Face's parquet files have it
        example = example["bytes"] or example["path"]
    if isinstance(example, str | os.PathLike):
        if not os.path.isfile(example):
            raise MetasplitError(f"{where} has {short(example)}, which is no file. Turn text into vectors first.")
        open_picture(Path(example))
        return Path(example).read_bytes()
    if isinstance(example, bytes):
        open_picture(io.BytesIO(example), where)
        return example
    if not isinstance(example, Image.Image):
        return None
    try:
        picture = as_rgb(as_shown(example))
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise MetasplitError(f"{where} is a picture that cannot be read ({error}). Convert or remove it.") from error
    picture.info = {}
    picture.save(content := io.BytesIO(), "PNG", compress_level=1)
    return content.getvalue()


def _array(example: Any, where: str) -> np.ndarray:
    if isinstance(example, torch.Tensor):
        example = example.detach().cpu()
        example = example.float() if example.is_floating_point() else example
    try:
        values = np.asarray(example)
    except (ValueError, TypeError) as error:
        raise MetasplitError(f"{where} is no picture, and no array of one shape. Pad or remove it.") from error
    floats = floats_of(values, where)
    return values if values.ndim and values.dtype.kind in "biu" else floats

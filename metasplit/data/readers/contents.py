"""Finds the images and their classes in what a pickle or a NumPy file holds."""

import io
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from metasplit.data.filesystem import normalised
from metasplit.data.images import open_picture
from metasplit.data.readers.label_names import Counted, LabelNames
from metasplit.data.readers.npz import NpyRows
from metasplit.data.readers.pickles import PickledArray, text
from metasplit.data.unread_kinds import UnreadKind

IMAGE_KEYS = ("image_data", "data", "images", "features", "imgs", "x", "X")
LABEL_KEYS = ("label_specific", "labels", "targets", "label", "fine_labels", "y", "Y")
NAME_KEYS = ("label_specific_str", "class_names", "label_names", "classes", "label_str", "catname2label")
MAPPING_KEYS = ("label_specific_str", "catname2label")
SEQUENCES = (list, tuple, PickledArray, NpyRows)

ClassRows = dict[str | int, list[int]]
"""A class that has no name goes by its number."""


class Contents(NamedTuple):
    classes: ClassRows
    row: Callable[[int], Any]
    total: int
    labelled: bool = True
    """False where a class is only a position in the file."""


def contents_of(content: Any, label_names: LabelNames, source: object) -> Contents:
    """Images beside their labels, a mapping from each class to its images, or one array (class, image, ...)."""
    if isinstance(content, Mapping) and content.keys() == {"arr_0", "arr_1"}:  # np.savez(file, images, labels)
        content = content["arr_0"], content["arr_1"]
    if isinstance(content, tuple | list) and len(content) == 2:
        content = {"images": content[0], "labels": content[1]}
    if not isinstance(content, Mapping):
        content = {"images": content}
    key = next((key for key in IMAGE_KEYS if key in content), None)
    if key is None:
        return _by_class(content)
    images = rows_of(content[key])
    if len(getattr(images, "shape", ())) == 5 and not any(key in content for key in LABEL_KEYS):
        count, each = images.shape[:2]
        classes: ClassRows = {number: list(range(number * each, (number + 1) * each)) for number in range(count)}
        names = next((_vector(content[key]) for key in NAME_KEYS if isinstance(content.get(key), SEQUENCES)), [])
        if labelled := len(names) == count and not label_names.legacy:
            classes = _renamed(classes, names.__getitem__)
        return Contents(classes, lambda row: images[divmod(row, each)], count * each, labelled)
    return Contents(classes_of(content, label_names, source), images.__getitem__, len(images))


def classes_of(content: Mapping[str, Any], label_names: LabelNames, source: object) -> ClassRows:
    if "class_dict" in content:
        return _renamed({name: _vector(rows) for name, rows in content["class_dict"].items()}, lambda name: name)
    rows = _rows_by_label(content)
    names: Mapping[Any, Any] = {}
    for given in _names_in(content, rows, source, label_names.legacy):
        if names := label_names(given) if isinstance(given, Counted) else given:
            break
    if lacking := [label for label in rows if names and label not in names]:
        raise ValueError(f"its label {lacking[0]!r:.80} has no class name")
    return _renamed(rows, lambda label: text(names[label]) if names else label)


def counted_in(content: Any, source: object) -> list[Counted]:
    """Its labels, if they count into a list of names."""
    if not isinstance(content, Mapping) or not any(key in content for key in LABEL_KEYS):
        return []
    first = next(_names_in(content, _rows_by_label(content), source, legacy=False), None)
    return [first] if isinstance(first, Counted) else []


def _rows_by_label(content: Mapping[str, Any]) -> dict[Any, list[int]]:
    key = next((key for key in LABEL_KEYS if key in content), None)
    if key is None:
        raise UnreadKind("it has no entry `labels`")
    rows = defaultdict(list)
    for row, label in enumerate(_vector(content[key])):
        rows[label].append(row)
    return rows


def _names_in(
    content: Mapping[str, Any], rows: Mapping[Any, list[int]], source: object, legacy: bool
) -> Iterator[Mapping[Any, Any] | Counted]:
    """Each label's name, from a mapping or from a name for each image, or else a list that the labels count into."""
    for key in (key for key in NAME_KEYS if key in content):
        given = content[key]
        if isinstance(given, Mapping) and (key in MAPPING_KEYS or not legacy):
            pairs = [(int(a) if isinstance(a, str) and a.isdecimal() else a, b) for a, b in given.items()]
            inverse = {label: name for name, label in given.items() if isinstance(label, int | str)}
            both = [inverse] if key == "catname2label" else [given, dict(pairs), inverse]
            yield from (names for names in both if key in MAPPING_KEYS or names.keys() & rows.keys())
        if not isinstance(given, SEQUENCES) or not len(names := _vector(given)):
            continue
        if len(names) == sum(map(len, rows.values())):
            if all(len({names[row] for row in members}) == 1 for members in rows.values()):
                yield {label: names[members[0]] for label, members in rows.items()}
                continue
            if legacy:
                continue
            if len(set(names)) < len(names):
                raise ValueError(f"its `{key}` gives images of one label different names")
        only_lists_the_labels = rows.keys() <= set(names) and names != list(range(len(names))) and not legacy
        if rows and not only_lists_the_labels and not any(isinstance(label, str | bytes) for label in rows):
            yield Counted(source, set(rows), names)


def rows_of(images: Any) -> Any:
    if isinstance(images, PickledArray):
        images = np.asarray(images)
    if not isinstance(images, list | tuple | np.ndarray | NpyRows) or 0 in getattr(images, "shape", ()):
        raise UnreadKind("it has no array or list of images")
    return images


def picture_of(item: Any, name: str, bgr: bool = False) -> Image.Image:
    """From an encoded picture, or from an array with its channels first, last or absent."""
    if isinstance(item, str | bytes | bytearray):
        return open_picture(io.BytesIO(item.encode("latin1") if isinstance(item, str) else item), name)
    if not isinstance(item, PickledArray | np.ndarray):
        raise UnreadKind(f"each example is a {type(item).__name__}")
    pixels = np.asarray(item)
    if pixels.dtype == np.uint8 and pixels.shape[1:] in ((), (1,)) and not isinstance(item, np.ndarray):
        return open_picture(io.BytesIO(pixels.tobytes()), name)
    if pixels.ndim == 3 and pixels.shape[0] in (1, 3) and pixels.shape[2] not in (1, 3):
        pixels = pixels.transpose(1, 2, 0)
    if pixels.ndim == 1:
        raise UnreadKind(f"each example is a vector of {len(pixels)} numbers, such as an embedding or a flat image")
    if pixels.ndim < 2 or pixels.shape[2:] not in ((), (1,), (3,)) or not pixels.size:
        raise UnreadKind(f"each example has the shape {pixels.shape}")
    if pixels.dtype != np.uint8:
        whole = pixels.dtype.kind in "iuf" and np.array_equal(pixels, np.clip(pixels, 0, 255).round())
        if not whole or pixels.max() == 1:
            raise UnreadKind(f"its {pixels.dtype} values are not pixels from 0 to 255")
        pixels = pixels.astype(np.uint8)
    pixels = pixels.reshape(*pixels.shape[:2], -1)[..., :: -1 if bgr else 1]
    return Image.fromarray(pixels if pixels.shape[2] == 3 else pixels[..., 0]).convert("RGB")


def _by_class(content: Mapping[Any, Any]) -> Contents:
    if not all(isinstance(images, SEQUENCES) for images in content.values()):
        raise UnreadKind(f"it has no entry `images` or `data`, only {str(list(content)[:4])[:100]}")
    groups = {name: rows_of(images) for name, images in content.items()}
    if any(len(getattr(groups.get(key), "shape", ())) == 1 for key in LABEL_KEYS):  # and not a class of that name
        raise UnreadKind(f"it has labels but no entry `images` or `data`, only {str(list(content)[:4])[:100]}")
    places: list[tuple[Any, int]] = []
    classes = {}
    for name, images in groups.items():
        classes[name] = list(range(len(places), len(places) + len(images)))
        places += [(images, index) for index in range(len(images))]
    numbered = _renamed(classes, lambda name: int(name) if isinstance(name, str) and name.isdecimal() else name)
    return Contents(numbered, lambda row: places[row][0][places[row][1]], len(places))


def _renamed(rows: Mapping[Any, list[int]], name_for: Callable[[Any], Any]) -> ClassRows:
    classes: ClassRows = {}
    for label, members in rows.items():
        name = name_for(label)
        if isinstance(name, float) and name.is_integer():
            name = int(name)
        classes[name if type(name) is int else normalised(text(name))] = members
    if len(classes) != len(rows):
        raise ValueError("two classes have one name")
    return classes


def _vector(values: Any) -> list[Any]:
    """Never through NumPy from a list, which can be nested to any size in a few bytes."""
    if isinstance(values, PickledArray | np.ndarray | NpyRows):
        array = np.asarray(values)
        if array.size and array.size == max(array.shape, default=1):
            return array.ravel().tolist()
    elif isinstance(values, list | tuple):
        flat = [value[0] if isinstance(value, list) and len(value) == 1 else value for value in values]
        if all(isinstance(value, int | float | str | bytes) for value in flat):
            return flat
    raise UnreadKind("its labels are not one number or name for each image")

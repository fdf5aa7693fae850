"""The published pickles and npz files of miniImageNet, tieredImageNet and CIFAR-FS."""

import contextlib
import io
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from metasplit.data.images import ImageShape, conform, decode, in_parallel
from metasplit.data.readers.base import Found, Request, find_splits
from metasplit.data.readers.npz import open_npz_images
from metasplit.data.readers.pickles import load_pickle, text
from metasplit.data.store import SPLITS, SplitImages, refuse_shared_classes
from metasplit.errors import MetasplitError

ClassRows = dict[str, list[int]]


class Contents(NamedTuple):
    classes: ClassRows
    image: Callable[[int], np.ndarray]
    total: int


Opener = Callable[[str], contextlib.AbstractContextManager[Contents]]


def read_cache_pickles(request: Request) -> Found | None:
    """Ren et al.'s and learn2learn's miniImageNet."""
    files = find_splits(request.root, "mini-imagenet-cache-{}.pkl")
    if files is None:
        return None

    @contextlib.contextmanager
    def open_split(split: str) -> Iterator[Contents]:
        content = load_pickle(files[split])
        classes = {text(name): np.asarray(rows).tolist() for name, rows in content["class_dict"].items()}
        yield _from_array(classes, np.asarray(content.pop("image_data")), request.shape)

    return _found("cache pickles", "mini-imagenet", files, open_split, request)


def read_category_pickles(request: Request) -> Found | None:
    """Gidaris's and MetaOptNet's. `train_phase_val` and `train_phase_test` hold training classes, and are ignored."""
    patterns = "miniImageNet_category_split_{}.pickle", "miniImageNet_category_split_{}_phase_train.pickle"
    mini = find_splits(request.root, *patterns)
    files = mini or find_splits(request.root, "CIFAR_FS_{}.pickle")
    if files is None:
        return None

    @contextlib.contextmanager
    def open_split(split: str) -> Iterator[Contents]:
        content = load_pickle(files[split])
        names = {label: name for name, label in content.get("catname2label", {}).items()}
        yield _from_array(_group(content["labels"], names), np.asarray(content.pop("data")), request.shape)

    return _found("category pickles", "mini-imagenet" if mini else "cifar-fs", files, open_split, request)


def read_tiered(request: Request) -> Found | None:
    """PNG pickles or npz files, beside pickled labels. Where there are both, the pickles are the originals."""

    def find(ending: str) -> dict[str, Path] | None:
        return find_splits(request.root, "{}_" + ending, "tiered-imagenet-{}_" + ending)

    pngs = find("images_png.pkl")
    files = pngs or find("images.npz")
    if files is None:
        return None
    labels = find("labels.pkl")
    if labels is None:
        raise MetasplitError(f"{files['train']} has no train_labels.pkl beside it. Add the labels of all three splits.")
    classes: dict[str, ClassRows] = {}

    @contextlib.contextmanager
    def open_split(split: str) -> Iterator[Contents]:
        if not classes:  # the labels are small, so their faults show before any image is read
            classes.update({name: _tiered_classes(labels[name], name) for name in SPLITS})
            refuse_shared_classes(classes, request.root)
        if pngs:
            encoded = load_pickle(files[split])
            yield Contents(
                classes[split],
                lambda row: _decode_png(encoded[row], request.shape, f"{files[split]}, row {row},"),
                len(encoded),
            )
        else:
            with open_npz_images(files[split], Path(request.settings.cache).expanduser()) as rows:
                yield _from_array(classes[split], rows, request.shape, bgr=True)

    return _found(
        "PNG pickles" if pngs else "npz files", "tiered-imagenet", files, open_split, request, *labels.values()
    )


def _tiered_classes(path: Path, split: str) -> ClassRows:
    with _blaming(path):
        content = load_pickle(path)
        if "label_specific" not in content:
            return _group(content["labels"], {})
        names = content.get("label_specific_str", {})
        names = names if isinstance(names, Mapping) else dict(enumerate(np.asarray(names).tolist()))
        return _group(content["label_specific"], names, unnamed=split)  # these ids restart in each split


def _group(labels: Any, names: Mapping[int, Any], unnamed: str = "class") -> ClassRows:
    rows = defaultdict(list)
    for row, label in enumerate(np.asarray(labels).ravel().tolist()):
        rows[label].append(row)
    classes = {text(names[label]) if names else f"{unnamed}-{label:06d}": members for label, members in rows.items()}
    if len(classes) != len(rows):
        raise ValueError("two classes have one name")
    return classes


def _from_array(classes: ClassRows, images: Any, shape: ImageShape, bgr: bool = False) -> Contents:
    if images.dtype != np.uint8 or len(images.shape) != 4 or images.shape[3] != 3:
        raise ValueError(f"its images are {images.dtype} {images.shape}, not uint8 (N, rows, columns, 3)")

    def image(row: int) -> np.ndarray:
        pixels = images[row]
        if bgr:
            return conform(Image.frombytes("RGB", pixels.shape[1::-1], pixels.tobytes(), "raw", "BGR"), shape)
        return (
            pixels
            if pixels.shape == (shape.size, shape.size, shape.channels)
            else conform(Image.fromarray(pixels), shape)
        )

    return Contents(classes, image, len(images))


def _decode_png(encoded: Any, shape: ImageShape, name: str) -> np.ndarray:
    content = encoded.encode("latin1") if isinstance(encoded, str) else np.asarray(encoded).tobytes()
    return decode(io.BytesIO(content), shape, name)


def _found(
    form: str, benchmark: str, files: Mapping[str, Path], open_split: Opener, request: Request, *more: Path
) -> Found:
    if request.settings.name not in (benchmark, "folder"):
        raise MetasplitError(
            f"{files['train']} belongs to data={benchmark}, not data={request.settings.name}. Change data or data.root."
        )
    if request.settings.lists:
        raise MetasplitError(f"{files['train']} brings its own split, so data.lists would be ignored. Drop it.")
    seen: dict[str, list[str]] = {}

    def one_split(split: str) -> Iterator[SplitImages]:
        with _blaming(files[split]), open_split(split) as contents:
            classes = {name: sorted(rows) for name, rows in sorted(contents.classes.items())}
            order = [row for rows in classes.values() for row in rows]
            if not order or sorted(order) != list(range(contents.total)):
                raise ValueError(f"its {contents.total} images and their {len(order)} labels do not match one to one")
            seen[split] = list(classes)
            refuse_shared_classes(seen, request.root)

            def images() -> Iterator[tuple[str, np.ndarray]]:
                with _blaming(files[split]):
                    for row, pixels in zip(order, in_parallel(contents.image, order), strict=True):
                        yield f"{files[split].name}, row {row}", pixels

            yield SplitImages(split, {name: len(rows) for name, rows in classes.items()}, images())

    # Each split's generator ends, and frees its file's contents, before the next file is read.
    return Found(form, [*files.values(), *more], lambda: (images for split in SPLITS for images in one_split(split)))


@contextlib.contextmanager
def _blaming(path: Path) -> Iterator[None]:
    try:
        yield
    except (KeyError, IndexError, TypeError, ValueError, AttributeError) as error:
        cause = f"it has no entry {error}" if isinstance(error, KeyError) else error
        raise MetasplitError(
            f"{path} does not hold what its name says: {cause}. Get the published file again."
        ) from error

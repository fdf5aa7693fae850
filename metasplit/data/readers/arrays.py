"""Data sets that come as one pickle or NumPy file for each split, perhaps with a file of labels beside it."""

import contextlib
import functools
import re
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from PIL import Image

from metasplit.data.readers.base import Found, Request, name_files
from metasplit.data.readers.contents import (
    IMAGE_KEYS,
    ClassRows,
    Contents,
    classes_of,
    contents_of,
    counted_in,
    picture_of,
    rows_of,
)
from metasplit.data.readers.label_names import Counted, LabelNames
from metasplit.data.readers.npz import open_arrays
from metasplit.data.readers.pickles import WHAT_IS_READ, load_pickle
from metasplit.data.readers.places import ARRAY_SUFFIXES, document_triples, list_folders
from metasplit.data.readers.triples import Triple, find_splits
from metasplit.data.rows import Row
from metasplit.data.store import refuse_shared_classes
from metasplit.data.unread_kinds import UnreadKind
from metasplit.errors import MetasplitError

PUBLISHED = (
    ("cache pickles", ["mini-imagenet-cache-{}.pkl"]),
    (
        "category pickles",
        ["miniImageNet_category_split_{}.pickle", "miniImageNet_category_split_{}_phase_train.pickle"],
    ),
    ("category pickles", ["CIFAR_FS_{}.pickle"]),
    ("PNG pickles", ["{}_images_png.pkl", "tiered-imagenet-{}_images_png.pkl"]),  # the originals of the npz files
    ("npz files", ["{}_images.npz", "tiered-imagenet-{}_images.npz"]),
)
TIERED_FORMS = ("PNG pickles", "npz files")
NAMING = 2  # raise it with any change to the names that labels get, so that cached stores are made again
BENCHMARKS = ("tiered-imagenet", "mini-imagenet", "cifar-fs", "omniglot")


def read_published_arrays(request: Request) -> Found | None:
    for form, patterns in PUBLISHED:
        if files := find_splits(request.root, *patterns):
            labels = None
            if form in TIERED_FORMS:
                labels = find_splits(request.root, "{}_labels.pkl", "tiered-imagenet-{}_labels.pkl")
                if labels is None:
                    raise MetasplitError(
                        f"{files['train']} has no train_labels.pkl beside it. Add the labels of all three splits."
                    )
            return _found(form, files, labels, request, published=True)
    return None


def read_other_arrays(request: Request) -> Found | None:
    """The same contents, and their like, under any names."""
    for folder in list_folders(request.root):
        triples = document_triples(folder, ARRAY_SUFFIXES)
        labels = [key for key in triples if re.search(r"label|target|(?<![a-z])y(?![a-z])", key)]
        images = [key for key in triples if key not in labels and "bookkeeping" not in key]
        images = [key for key in images if key.endswith("images_png.pkl")] or images
        if len(images) > 1 or (images and len(labels) > 1):
            first, second = (triples[key]["train"] for key in (images if len(images) > 1 else labels)[:2])
            raise MetasplitError(f"Both {first} and {second.name} could be the train split. Move one set of files.")
        if images:
            files, beside = triples[images[0]], triples[labels[0]] if labels else None
            # Only Ren et al.'s unpacker writes this pair of names, and it keeps OpenCV's order of colours.
            rens = images[0].endswith("{}_images.npz") and labels and labels[0].endswith("{}_labels.pkl")
            kind = "NumPy files" if files["train"].suffix.lower() in (".npz", ".npy") else "pickles"
            return _found("npz files" if rens else f"{kind} of images and labels", files, beside, request)
    return None


def _found(form: str, files: Triple, labels: Triple | None, request: Request, published: bool = False) -> Found:
    letters = re.sub("[^a-z]", "", files["train"].name.lower())
    named = (name for name in BENCHMARKS if name.replace("-", "") in letters)
    benchmark = "tiered-imagenet" if form in TIERED_FORMS else next(named, request.settings.name)
    if request.settings.name not in (benchmark, "folder"):
        raise MetasplitError(
            f"{files['train']} belongs to data={benchmark}, not data={request.settings.name}. Change data or data.root."
        )
    if request.settings.lists:
        raise MetasplitError(f"{files['train']} brings its own split, so data.lists would be ignored. Drop it.")
    scratch = Path(request.settings.cache).expanduser()

    def counted() -> Iterator[Counted]:
        for path in (labels or files).values():
            with _blaming(path), _opened(path, scratch) as content:
                yield from counted_in(content, path)

    label_names = LabelNames(request.settings, counted)

    def read(stack: contextlib.ExitStack) -> list[Row]:
        name_classes = _namer(request.root, may_restart=not published)
        apart = {}
        for split, path in (labels or {}).items():  # these are small, so their faults show before any image is read
            with _blaming(path), _opened(path, scratch) as content:
                content = content if isinstance(content, dict) else {"labels": content}
                apart[split] = name_classes(split, classes_of(content, label_names, path), "label_specific" in content)
        held: dict[str, Contents] = {}
        lock = threading.Lock()

        def contents(split: str) -> Contents:
            with lock:
                if split not in held:
                    held.clear()
                    is_pickle = files[split].suffix.lower() not in (".npz", ".npy")
                    content = (
                        load_pickle(files[split]) if is_pickle else stack.enter_context(_opened(files[split], scratch))
                    )
                    held[split] = _unlabelled(content) if apart else contents_of(content, label_names, files[split])
                return held[split]

        def picture(split: str, row: int) -> Image.Image:
            with _blaming(path := files[split]):
                return picture_of(contents(split).row(row), f"{path}, row {row},", bgr=form == "npz files")

        rows = []
        for split, path in files.items():
            with _blaming(path):
                classes = apart.get(split) or name_classes(split, contents(split).classes, not contents(split).labelled)
                order, total = [row for own in classes.values() for row in own], contents(split).total
                if not order or len(order) != total or sorted(order) != list(range(total)):
                    raise ValueError(f"its {total} images and their {len(order)} labels do not match one to one")
                if empty := [name for name, own in classes.items() if not own]:
                    raise ValueError(f"its class {empty[0]!r:.80} has no images")
            picture(split, 0)  # arrays that are no pictures are the first thing to tell
            for name, own in classes.items():
                rows += [Row(f"{path.name}, row {r}", name, split, functools.partial(picture, split, r)) for r in own]
        return rows

    naming = None if published or request.settings.legacy else NAMING
    return Found(form, name_files(files.values()), [*files.values(), *(labels or {}).values()], read, naming)


Namer = Callable[[str, ClassRows, bool], dict[str, list[int]]]


def _namer(root: Path, may_restart: bool) -> Namer:
    """Names and orders each split's classes in turn, and refuses one that an earlier split had."""
    seen: dict[str, list[str]] = {}
    numbers: dict[str, list[int]] = {}

    def name_classes(split: str, classes: ClassRows, restarts: bool) -> dict[str, list[int]]:
        numbers[split] = own = sorted(name for name in classes if isinstance(name, int))
        # The same numbers as in train are the same classes. Fewer of them, from the same start, are a new count.
        counted = own == numbers["train"][: len(own)] != numbers["train"] and own == list(range(*_span(own)))
        prefix = split if restarts or (may_restart and counted) else "class"
        named = {name if isinstance(name, str) else f"{prefix}-{name:06d}": rows for name, rows in classes.items()}
        seen[split] = list(named)
        refuse_shared_classes(seen, root)
        return {name: sorted(rows) for name, rows in sorted(named.items())}

    return name_classes


def _span(numbers: list[int]) -> tuple[int, int]:
    return (numbers[0], numbers[0] + len(numbers)) if numbers else (0, 0)


def _unlabelled(content: Any) -> Contents:
    if isinstance(content, dict):
        content = content[next((key for key in IMAGE_KEYS if key in content), "images")]
    images = rows_of(content)
    return Contents({}, images.__getitem__, len(images))


def _opened(path: Path, scratch: Path) -> contextlib.AbstractContextManager[Any]:
    if path.suffix.lower() in (".npz", ".npy"):
        return open_arrays(path, scratch)
    return contextlib.nullcontext(load_pickle(path))


@contextlib.contextmanager
def _blaming(path: Path) -> Iterator[None]:
    try:
        yield
    except UnreadKind as error:
        raise MetasplitError(f"{path} holds data of a kind that is not read: {error}. {WHAT_IS_READ}") from error
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError) as error:
        cause = f"it has no entry {error}" if isinstance(error, KeyError) else str(error)
        raise MetasplitError(
            f"{path} does not hold what its name says: {cause[:200]}. Correct it, or get the published file again."
        ) from error

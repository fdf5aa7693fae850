"""Pickles and NumPy files of examples and labels: one for each split, perhaps with the labels in a file beside it."""

import contextlib
import functools
import itertools
import re
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from metasplit.data.readers import places
from metasplit.data.readers.examples import floats_of, label_of, picture_of
from metasplit.data.readers.labels import Counted, label_names
from metasplit.data.readers.npz import open_arrays
from metasplit.data.readers.pickles import WHAT_IS_READ, PickledArray, load_pickle
from metasplit.data.rows import Example, Row, Source
from metasplit.data.settings import DataSettings
from metasplit.data.unread_kinds import UnreadKind
from metasplit.errors import MetasplitError

PUBLISHED = (
    ("cache pickles", "mini-imagenet-cache-{}.pkl"),
    ("category pickles", "miniImageNet_category_split_{}.pickle", "miniImageNet_category_split_{}_phase_train.pickle"),
    ("category pickles", "CIFAR_FS_{}.pickle"),
    ("PNG pickles", "{}_images_png.pkl", "tiered-imagenet-{}_images_png.pkl"),  # the originals of the npz files
    ("npz files", "{}_images.npz", "tiered-imagenet-{}_images.npz"),
)
TIERED_FORMS = ("PNG pickles", "npz files")
BENCHMARKS = ("tiered-imagenet", "mini-imagenet", "cifar-fs", "omniglot")
NAMING = 2  # raise it with any change to the names that labels get, so that cached stores are made again
EXAMPLE_KEYS = ("image_data", "data", "images", "features", "imgs", "x", "X")
LABEL_KEYS = ("label_specific", "labels", "targets", "label", "fine_labels", "y", "Y")
NAME_KEYS = ("label_specific_str", "class_names", "label_names", "classes", "label_str", "catname2label")
SEQUENCES = (list, tuple, PickledArray, np.ndarray)

Files = Mapping[Any, Path]
"""By split, which is None for one file that has all the classes."""


class Labels(NamedTuple):
    rows: dict[Any, list[int]]
    names: list[Mapping[Any, Any] | Counted]
    """What may name them, in order."""
    restarts: bool = False
    """Whether the numbers are known to start again in each split."""


def read_published_arrays(root: Path, settings: DataSettings) -> Source | None:
    for form, *patterns in PUBLISHED:
        if files := places.find_triple(root, *patterns):
            is_tiered = form in TIERED_FORMS
            labels = places.find_triple(root, "{}_labels.pkl", "tiered-imagenet-{}_labels.pkl") if is_tiered else None
            if is_tiered and labels is None:
                raise MetasplitError(f"{files['train']} has no train_labels.pkl beside it. Add those of all splits.")
            return array_source(form, files, labels, settings, is_published=True)
    return None


def read_other_arrays(root: Path, settings: DataSettings) -> Source | None:
    """The same contents, and their like, under any names."""
    for folder in places.list_folders(root):
        triples = places.document_triples(folder, places.ARRAY_SUFFIXES)
        labels = [key for key in triples if re.search(r"label|target|(?<![a-z])y(?![a-z])", key)]
        images = [key for key in triples if key not in labels and "bookkeeping" not in key]
        images = [key for key in images if key.endswith("images_png.pkl")] or images
        if len(images) > 1 or (images and len(labels) > 1):
            first, second = (triples[key]["train"] for key in (images if len(images) > 1 else labels)[:2])
            raise MetasplitError(f"Both {first} and {second.name} could be the train split. Move one set of files.")
        if images:
            # Only Ren et al.'s unpacker writes this pair of names, and it keeps OpenCV's order of colours.
            is_rens = images[0].endswith("{}_images.npz") and labels and labels[0].endswith("{}_labels.pkl")
            kind = "NumPy files" if images[0].endswith((".npz", ".npy")) else "pickles"
            form = f"{kind} of {'features' if settings.name == 'arrays' else 'images'} and labels"
            apart = triples[labels[0]] if labels else None
            return array_source("npz files" if is_rens else form, triples[images[0]], apart, settings)
    return None


def array_source(
    form: str, files: Files, apart: Files | None, settings: DataSettings, is_published: bool = False
) -> Source:
    """`apart` are the files of the labels, if they have their own."""
    first, are_floats = next(iter(files.values())), settings.name == "arrays"
    named = (name for name in BENCHMARKS if name.replace("-", "") in re.sub("[^a-z]", "", first.name.lower()))
    benchmark = "tiered-imagenet" if form in TIERED_FORMS else next(named, settings.name)
    if settings.name not in (benchmark, "folder", "arrays"):
        raise MetasplitError(
            f"{first} belongs to data={benchmark}, not data={settings.name}. Change data or data.root."
        )
    if settings.lists and None not in files:
        raise MetasplitError(f"{first} brings its own split, so data.lists would be ignored. Drop it.")
    held: dict[Path, tuple[Callable[[int], Any], int]] = {}  # one file's examples, since a pickle may take gigabytes
    lock = threading.Lock()

    def opened(path: Path) -> Any:
        is_numpy = path.suffix.lower() in (".npz", ".npy")
        return open_arrays(path, Path(settings.cache).expanduser()) if is_numpy else load_pickle(path)

    def example(path: Path, row: int, count: int) -> Example:
        with _blaming(path):
            with lock:
                if path not in held:
                    held.clear()
                    held[path] = _examples(_as_mapping(opened(path), "images", is_pair=not apart), are_floats)
                get, total = held[path]
            if total != count:
                raise ValueError(f"its {total} examples and their {count} labels do not match one to one")
            where = f"{path}, row {row},"
            return floats_of(get(row), where) if are_floats else picture_of(get(row), where, bgr=form == "npz files")

    def rows() -> list[Row]:
        labels, splits, found = {}, [], []
        for split, path in (apart or files).items():
            with _blaming(path):
                content = _as_mapping(opened(path), "labels" if apart else "images", is_pair=not apart)
                labels[split] = _labels(content, path, settings.legacy, is_apart=bool(apart))
                splits = _splits(content) if split is None else []
                del content
        counted = [names for own in labels.values() for names in own.names[:1] if isinstance(names, Counted)]
        numbers: dict[Any, list[int]] = {}
        for split, path in files.items():
            with _blaming((apart or files)[split]):
                classes = _named(labels[split], counted, settings, path)
                count = sum(map(len, classes.values()))
                if splits and len(splits) != count:
                    raise ValueError(f"it has {count} labels and {len(splits)} entries in `split`")
            numbers[split] = own = sorted(name for name in classes if isinstance(name, int))
            # The same numbers as in train are the same classes. Fewer of them, from the same start, are a new count.
            is_prefix = own == numbers.get("train", own)[: len(own)] != numbers.get("train", own)
            may_restart = is_prefix and not (is_published or are_floats) and own and own[-1] - own[0] == len(own) - 1
            prefix = split if labels[split].restarts or may_restart else "class"
            for name, members in classes.items():
                is_bare = isinstance(name, str) or split is None or (are_floats and prefix == "class")
                label = str(name) if is_bare else f"{prefix}-{name:06d}"
                for row in sorted(members):
                    load = functools.partial(example, path, row, count)
                    found.append(Row(f"{path.name}, row {row}", label, splits[row] if splits else split, load))
            if len(numbers) == 1:
                found[0].load()  # examples of the wrong kind are the first thing to tell
        return found

    where = "the classes of " * (None in files) + places.name_files(files.values())
    version = None if is_published or settings.legacy else NAMING
    return Source(form, where, rows, [*files.values(), *(apart or {}).values()], is_packed=True, version=version)


def _as_mapping(content: Any, key: str, is_pair: bool) -> Mapping[Any, Any]:
    if isinstance(content, Mapping) and content.keys() == {"arr_0", "arr_1"}:  # np.savez(file, images, labels)
        content = content["arr_0"], content["arr_1"]
    if is_pair and isinstance(content, tuple | list) and len(content) == 2:
        return {"images": content[0], "labels": content[1]}
    return content if isinstance(content, Mapping) else {key: content}


def _groups(content: Mapping[Any, Any]) -> Mapping[Any, Any] | None:
    """Each class's examples, where they come as a mapping or as one array (class, image, row, column, channel)."""
    key, labelled = (next((key for key in keys if key in content), None) for keys in (EXAMPLE_KEYS, LABEL_KEYS))
    if key is not None:
        examples = None if labelled or "class_dict" in content else _sequence(content[key])
        return dict(enumerate(examples)) if getattr(examples, "ndim", 0) == 5 else None  # type: ignore[arg-type]
    is_label = labelled and getattr(_sequence(content[labelled]), "ndim", 0) == 1  # and not a class of that name
    if is_label or not all(isinstance(examples, SEQUENCES) for examples in content.values()):
        raise UnreadKind(f"it has no entry `images` or `features`, only {str(list(content)[:4])[:100]}")
    return {name: _sequence(examples) for name, examples in content.items()}


def _examples(content: Mapping[Any, Any], are_floats: bool) -> tuple[Callable[[int], Any], int]:
    if (groups := _groups(content)) is None:
        key, *others = (
            ["features"] if are_floats and "features" in content else [k for k in EXAMPLE_KEYS if k in content]
        )
        if are_floats and others:
            raise UnreadKind(f"both `{key}` and `{others[0]}` could be its examples, so name one `features`")
        examples = _sequence(content[key])
        return examples.__getitem__, len(examples)
    every = [example for examples in groups.values() for example in examples]
    return every.__getitem__, len(every)


def _labels(content: Mapping[Any, Any], source: Path, legacy: bool, is_apart: bool) -> Labels:
    if "class_dict" in content:
        return Labels({name: _vector(rows) for name, rows in content["class_dict"].items()}, [])
    key = next((key for key in LABEL_KEYS if key in content), None)
    if not is_apart and (groups := _groups(content)) is not None:
        count, is_stacked = itertools.count(), not content.keys().isdisjoint(EXAMPLE_KEYS)
        numbered = {int(name) if str(name).isdecimal() else name: own for name, own in groups.items()}
        rows = {name: list(itertools.islice(count, len(own))) for name, own in numbered.items()}
        names = next(
            (_vector(content[k]) for k in NAME_KEYS if is_stacked and isinstance(content.get(k), SEQUENCES)), []
        )
        is_named = len(names) == len(rows) and not legacy
        return Labels(rows, [dict(enumerate(names))] * is_named, restarts=is_stacked and not is_named)
    if key is None:
        raise UnreadKind("it has no entry `labels`")
    rows = defaultdict(list)
    for row, label in enumerate(_vector(content[key])):
        rows[label_of(label, f"{source}, row {row},")].append(row)
    candidates = itertools.islice(_names_in(content, rows, source, legacy), None if legacy else 1)
    return Labels(rows, list(candidates), restarts=key == "label_specific")


def _names_in(
    content: Mapping[str, Any], rows: Mapping[Any, list[int]], source: Path, legacy: bool
) -> Iterator[Mapping[Any, Any] | Counted]:
    """Each label's name, from a mapping or from a name for each example, or else a list that the labels count into."""
    for key, given in ((key, content[key]) for key in NAME_KEYS if key in content):
        given = given.item() if isinstance(given, np.ndarray) and not given.ndim else given
        is_sure = key in ("label_specific_str", "catname2label")
        if isinstance(given, Mapping) and given and (is_sure or not legacy):
            numbered = {int(a) if isinstance(a, str) and a.isdecimal() else a: b for a, b in given.items()}
            inverse = {label: name for name, label in given.items() if isinstance(label, int | str)}
            both = [inverse] if key == "catname2label" else [given, numbered, inverse]
            yield from (names for names in both if is_sure or names.keys() & rows.keys())
        if not isinstance(given, SEQUENCES) or not (names := _vector(given)):
            continue
        if len(names) == sum(map(len, rows.values())):
            if all(len({names[row] for row in members}) == 1 for members in rows.values()):
                yield {label: names[members[0]] for label, members in rows.items()}
            elif len(set(names)) < len(names) and not legacy:
                raise ValueError(f"its `{key}` gives examples of one label different names")
            if legacy:
                continue
        only_lists_the_labels = rows.keys() <= set(names) and names != list(range(len(names))) and not legacy
        if rows and not only_lists_the_labels and all(isinstance(label, int) for label in rows):
            yield Counted(source, set(rows), names)


def _named(labels: Labels, counted: list[Counted], settings: DataSettings, path: Path) -> dict[str | int, list[int]]:
    """Each class's rows. A class that has no name goes by its number."""
    given = (label_names(each, counted, settings) if isinstance(each, Counted) else each for each in labels.names)
    names = next(filter(None, given), None)
    if lacking := [label for label in labels.rows if names and label not in names]:
        raise ValueError(f"its label {lacking[0]!r:.80} has no class name")
    named = {label: label_of(names[label] if names else label, str(path)) for label in labels.rows}
    classes = {str(name) if names else name: labels.rows[label] for label, name in named.items()}
    if len(set(map(str, classes))) != len(named):
        raise ValueError("two classes have one name")
    order = sorted(row for rows in classes.values() for row in rows)
    if not classes or not all(classes.values()) or order != list(range(len(order))) or {*map(type, order)} != {int}:
        raise ValueError("a class has no examples, or its examples and labels do not match one to one")
    return classes


def _splits(content: Mapping[Any, Any]) -> list[str]:
    """Of each row of a file that has all the classes, if it says."""
    words = next((_vector(content[key]) for key in ("split", "splits") if key in content), [])
    splits = {word: places.split_named(str(label_of(word, "`split`"))) for word in set(words)}
    if unknown := [word for word in splits if not splits[word]]:
        raise ValueError(f"its `split` has {unknown[0]!r:.80}, and not only train, val and test")
    return [splits[word] or "" for word in words]


def _sequence(examples: Any) -> Any:
    examples = np.asarray(examples) if isinstance(examples, PickledArray) else examples
    if not isinstance(examples, list | tuple | np.ndarray) or 0 in getattr(examples, "shape", ()):
        raise UnreadKind("it has no array or list of examples")
    return examples


def _vector(values: Any) -> list[Any]:
    """Never through NumPy from a list, which can be nested to any size in a few bytes."""
    if isinstance(values, PickledArray | np.ndarray) and (array := np.asarray(values)).size == max((1, *array.shape)):
        values = array.ravel().tolist()
    if isinstance(values, list | tuple):
        flat = [value[0] if isinstance(value, list) and len(value) == 1 else value for value in values]
        if all(isinstance(value, int | float | str | bytes | None) for value in flat):
            return flat
    raise UnreadKind("its labels are not one number or name for each example")


@contextlib.contextmanager
def _blaming(path: Path) -> Iterator[None]:
    try:
        yield
    except UnreadKind as error:
        raise MetasplitError(f"{path} holds data of a kind that is not read: {error}. {WHAT_IS_READ}") from error
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError) as error:
        raise MetasplitError(f"{path} does not hold what its name says: {str(error)[:200]}. Correct it.") from error

"""From data settings to a store: finds it in the cache, or makes it from the user's files."""

import contextlib
import functools
import hashlib
import logging
from collections.abc import Callable, Generator, Sequence
from dataclasses import replace
from pathlib import Path

from PIL import Image

from metasplit.data import glyphs, sources
from metasplit.data.checksums import image_digest
from metasplit.data.encoding import Encoder, encoded
from metasplit.data.generations import discard, generations, newest, next_generation
from metasplit.data.images import ImageShape, conform
from metasplit.data.readers import places, recognise
from metasplit.data.readers.other_splits import DOCUMENTS, check_beside, check_under
from metasplit.data.readers.prepared import INDEX
from metasplit.data.remarks import keeping_remarks, without_places
from metasplit.data.rows import Example, Row, class_sizes, loaded
from metasplit.data.settings import LEGACY_NAMES, READING_KEYS, DataSettings
from metasplit.data.splitting import split_rows
from metasplit.data.standards import STANDARDS
from metasplit.data.store import (
    ARRAY_FILES,
    MANIFEST,
    SPLITS,
    Classes,
    Item,
    Manifest,
    Store,
    read_manifest,
    write_store,
)
from metasplit.errors import MetasplitError
from metasplit.files import refuse_inside
from metasplit.locks import locked
from metasplit.paths import user_path

logger = logging.getLogger(__name__)


def open_store(settings: DataSettings, look_again: bool = False, encoder: Encoder | None = None) -> Store:
    """With `look_again`, the layout is recognised, and remarked on, even if no file has changed."""
    if not settings.has_store:
        raise MetasplitError(
            f"data={settings.name} is drawn as it is needed and has no examples to prepare. Choose another data set."
        )
    root, cache = None if settings.is_generated else find_root(settings), user_path("data.cache", settings.cache)
    refuse_inside("data.cache", settings.cache, root)
    if root and (root / MANIFEST).is_file():
        if settings.lists:
            raise MetasplitError(f"{root} is a prepared store, whose splits are fixed. Drop data.lists.")
        return _from_store(Store(root, cache), settings, encoder)
    first = _first_generation(settings, encoder)
    if not look_again and sources.untouched(folder := newest(first)) and (folder / MANIFEST).is_file():
        store = Store(folder, cache)
        _look_beside(settings, store.classes, store.manifest.is_random)
        return store

    return _from_files(root, replace(settings, lists=_absolute_lists(settings)), encoder)


def _from_files(root: Path | None, settings: DataSettings, encoder: Encoder | None) -> Store:
    first, cache = _first_generation(settings, encoder), user_path("data.cache", settings.cache)
    is_own_folder = root is not None and root.is_dir() and not (root / INDEX).is_file()
    # Stamps are taken before any example is read, so that a change during the reading shows next time.
    with keeping_remarks(root, settings.lists) as warnings:
        source = recognise(root, settings) if root else glyphs.glyph_source(settings.seed)
        files: list[str | Path] = list(source.files)
        signature = sources.signature(files, source.form, source.version)
        known = read_manifest(newest(first)) if source.is_packed and _is_current(newest(first), signature) else None
        rows, is_random = ([], known.is_random) if known else split_rows(source, settings)
        classes = known.classes if known else class_sizes(rows)
        if not source.is_packed:
            files = [*(row.origin for row in rows), *files]
            signature = sources.signature(files, source.form, classes)
        if root and is_own_folder and settings.look_beside and (is_random or not settings.lists):
            check_under(root, classes, is_random, source)
    _look_beside(settings, classes, is_random)
    # A split that data.look_beside=false passed over must stop the next run that does look.
    watched = root and settings.look_beside and sources.watch_list(files, _consulted(root, settings), root)
    drawn = f", split at random by data.seed={settings.seed}" + " and data.legacy=true" * settings.legacy
    split = without_places(source.where, root, settings.lists) + drawn * is_random
    notes = {"split": split, "is_dealt": is_random, "warnings": known.warnings if known else warnings}

    def write(folder: Path) -> None:
        with contextlib.closing(_items(rows, settings, encoder)) as items:
            described = {"form": source.form, "signature": signature, "encoder": encoder and encoder.key}
            write_store(folder, classes, items, described | notes | {"crop": None if encoder else settings.crop})

    store = Store(newest(first) if known else _current(first, signature, write), cache)
    # A warning can change while the examples do not.
    earlier, store.manifest = store.manifest, Manifest.model_validate(store.manifest.model_dump(by_alias=True) | notes)
    with contextlib.suppress(MetasplitError):  # a read-only cache still opens, only more slowly
        if store.manifest != earlier:
            store.manifest.write(store.folder)
        if watched:
            sources.watch(store.folder, watched)
    return store


def _current(first: Path, signature: str, write: Callable[[Path], None]) -> Path:
    """The newest generation of a store, which is written first if its sources have changed."""
    if _is_current(folder := newest(first), signature):
        return folder
    with locked(first.with_suffix(".lock")):
        if not _is_current(folder := newest(first), signature):  # another job may have made it meanwhile
            changed = "The source files have changed. " if (folder / MANIFEST).exists() else ""
            logger.info("%sPreparing the data in %s", changed, folder := next_generation(first))
            write(folder)
            for older in generations(first)[:-1]:
                discard(older / ARRAY_FILES[read_manifest(folder).dtype])
    return folder


def _items(rows: Sequence[Row], settings: DataSettings, encoder: Encoder | None) -> Generator[Item, None, None]:
    def item(row: Row, example: Example) -> Item:
        if isinstance(example, Image.Image):
            return Item(row.origin, *conform(example, ImageShape(settings.size, settings.channels, settings.crop)))
        return Item(row.origin, example, image_digest(example.tobytes()))

    if encoder is None:
        yield from loaded(rows, item)
    else:
        memory = user_path("data.cache", settings.cache) / "encoded" / f"{_digest(encoder.key)}.sqlite"
        yield from encoded(rows, encoder, memory)


def _from_store(store: Store, settings: DataSettings, encoder: Encoder | None) -> Store:
    """A prepared store that is given as data.root."""
    made = store.manifest
    if not store.has_pictures:
        if encoder and not (made.encoder == encoder.key or (made.encoder or "").startswith(f"{encoder.key} on ")):
            raise MetasplitError(f"{store.folder} holds arrays, and not pictures for this encoder. Set encoder=none.")
        return store
    size, _, channels = made.shape
    if encoder is None:
        if (size, channels, made.crop) != (settings.size, settings.channels, settings.crop):
            raise MetasplitError(
                f"{store.folder} was prepared with another shape. Set data.size={size} data.channels={channels} "
                f"data.crop={made.crop or 'null'}."
            )
        return store

    def picture(row: int) -> Image.Image:
        return Image.fromarray(store.examples[row].repeat(3 // channels, 2))

    def write(folder: Path) -> None:
        labels = [(name, s) for s in SPLITS for name, count in store.classes[s].items() for _ in range(count)]
        rows = [Row(f"row {at}", *label, functools.partial(picture, at)) for at, label in enumerate(labels)]
        digests = store.source_digests(range(len(rows))) or store.digests(range(len(rows)))
        # The digests are of the pictures before they shrank, so the key has to tell what the encoder saw of them.
        notes = {"encoder": f"{encoder.key} on {size}x{size}x{channels}", "split": store.split_source}
        notes |= made.model_dump(by_alias=True, include={"form", "is_random", "warnings"}) | {"signature": signature}
        with contextlib.closing(_items(rows, settings, encoder)) as items:
            known = (item._replace(source_digest=digest) for item, digest in zip(items, digests, strict=True))
            write_store(folder, store.classes, known, notes)

    signature = _digest(ascii((store.fingerprint, store.classes)))
    return Store(_current(_first_generation(settings, encoder), signature, write))


def cache_folder(settings: DataSettings, encoder: Encoder | None = None) -> Path:
    """Where `open_store` keeps the store that it makes for these settings."""
    return newest(_first_generation(settings, encoder))


def download_folder(settings: DataSettings) -> Path:
    return user_path("data.cache", settings.cache) / "downloads" / settings.name


def find_root(settings: DataSettings) -> Path:
    user_path("data.cache", settings.cache)
    if settings.lists is not None and not user_path("data.lists", settings.lists).exists():
        raise MetasplitError(f"data.lists={settings.lists} does not exist. Point it to the folder of the split lists.")
    if settings.root is not None:
        root = user_path("data.root", settings.root)
        if not (root.is_dir() or (settings.name == "arrays" and root.is_file())):
            problem = (
                "is a file. Give its folder, and unpack it if it is an archive"
                if root.exists()
                else "does not exist. Check the path"
            )
            raise MetasplitError(f"data.root={settings.root} {problem}.")
        return root.resolve()
    for root in (user_path("data.root", f"data/{settings.name}"), download_folder(settings)):
        if root.is_dir():
            return root.resolve()
    fetch = (
        f", or run `metasplit prepare_data data={settings.name} download=true`" if settings.name in STANDARDS else ""
    )
    raise MetasplitError(
        f"data={settings.name} needs its files. Set data.root=DIR, put them in data/{settings.name}{fetch}."
    )


def given_root(settings: DataSettings) -> Path:
    """As `find_root`, but where the root is a link, the link."""
    root = find_root(settings)
    given = user_path("data.root", settings.root or f"data/{settings.name}")
    return given.parent.resolve() / given.name if given.is_symlink() else root


def _look_beside(settings: DataSettings, classes: Classes, is_random: bool) -> None:
    """At every opening, since the folders round the root change too often to be watched.

    A benchmark with its own split often lies beside the lists of other benchmarks of the same classes.
    """
    is_chosen = settings.legacy or not settings.look_beside or (settings.lists and not is_random)
    if not is_chosen and (is_random or settings.name == "folder") and not (find_root(settings) / INDEX).is_file():
        for root in dict.fromkeys([given_root(settings), find_root(settings)]):
            check_beside(root, classes, is_random)


def _consulted(root: Path, settings: DataSettings) -> list[Path]:
    """The folders in which lists were looked for, and their files."""
    given = Path(settings.lists or root)
    folders = [given if given.is_dir() else given.parent] if settings.lists else []
    folders += places.list_folders(root) if root.is_dir() else []
    return [*folders, *(file for folder in folders for file in places.documents(folder, DOCUMENTS))]


def _first_generation(settings: DataSettings, encoder: Encoder | None) -> Path:
    root = None if settings.is_generated else find_root(settings)
    shape = encoder.key if encoder else (settings.size, settings.size, settings.channels)
    origin = repr((str(root), _absolute_lists(settings), shape, settings.seed, settings.holdout))
    if (
        settings.legacy != (settings.name in LEGACY_NAMES) or settings.first_label is not None
    ):  # else as release 0.1 named it
        origin += repr((settings.legacy, settings.first_label))
    origin += repr(settings.crop) if settings.crop and not encoder else ""
    reading = {key: getattr(settings, key) for key in READING_KEYS}
    origin += "".join(ascii(item) for item in reading.items() if item[1] != getattr(DataSettings, item[0]))
    return user_path("data.cache", settings.cache) / f"{settings.name}-{_digest(origin)}"


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:10]


def _absolute_lists(settings: DataSettings) -> str | None:
    if not settings.lists:
        return settings.lists
    path = user_path("data.lists", settings.lists)
    # One list of three may be a link, and the other two lie beside the link.
    return str(path.resolve() if path.is_dir() else path.parent.resolve() / path.name)


def _is_current(folder: Path, signature: str) -> bool:
    return (folder / MANIFEST).is_file() and read_manifest(folder).signature == signature

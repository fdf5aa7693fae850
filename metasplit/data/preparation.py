"""From data settings to a store: finds it in the cache, or makes it from the user's files."""

import contextlib
import hashlib
import logging
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path

from metasplit.data import glyphs, sources
from metasplit.data.generations import discard, generations, newest, next_generation
from metasplit.data.images import ImageShape
from metasplit.data.readers import recognise
from metasplit.data.readers.base import Found, Request
from metasplit.data.readers.beside import refuse_split_beside
from metasplit.data.remarks import keeping_remarks, without_places
from metasplit.data.settings import DataSettings
from metasplit.data.standards import STANDARDS
from metasplit.data.store import MANIFEST, PIXELS, Store, read_manifest, write_store
from metasplit.errors import MetasplitError
from metasplit.files import refuse_inside, write_json
from metasplit.locks import locked
from metasplit.paths import user_path

logger = logging.getLogger(__name__)


def open_store(settings: DataSettings, look_again: bool = False) -> Store:
    """With `look_again`, the layout is recognised, and remarked on, even if no file has changed."""
    if not settings.has_store:
        raise MetasplitError(
            f"data={settings.name} is drawn as it is needed and has no images to prepare. Choose another data set."
        )
    shape = (settings.size, settings.size, settings.channels)
    root, cache = None if settings.is_generated else find_root(settings), user_path("data.cache", settings.cache)
    refuse_inside("data.cache", settings.cache, root)
    if root and (root / MANIFEST).is_file():
        if settings.lists:
            raise MetasplitError(f"{root} is a prepared store, whose splits are fixed. Drop data.lists.")
        return _prepared_elsewhere(Store(root, cache), shape)
    first = _first_generation(settings)
    if not look_again and sources.untouched(folder := newest(first)) and (folder / MANIFEST).is_file():
        store = Store(folder, cache)
        _look_beside(settings, store.classes, bool(store.manifest.get("is_dealt")))
        return store

    lists = _absolute_lists(settings)
    with keeping_remarks(root, lists) as warnings:
        found = recognise(Request(root, replace(settings, lists=lists))) if root else _generated(settings)
    if isinstance(found.layout, Mapping):
        _look_beside(settings, found.layout, found.is_dealt)
    notes = {"split": without_places(found.split_from, root, lists), "is_dealt": found.is_dealt, "warnings": warnings}
    # Both are taken before any image is read, so that a change during the reading shows next time.
    signature, watched = sources.signature(found), root and sources.watch_list(found, root)
    if not _is_current(folder := newest(first), signature):
        with locked(first.with_suffix(".lock")):
            if not _is_current(folder := newest(first), signature):  # another job may have made it meanwhile
                changed = "The source files have changed. " if (folder / MANIFEST).exists() else ""
                folder = next_generation(first)
                logger.info("%sPreparing %s (%s) in %s", changed, settings.name, found.form, folder)
                write_store(folder, found.splits(), shape, {"form": found.form, **notes, "signature": signature})
                for older in generations(first)[:-1]:
                    discard(older / PIXELS)
    store = Store(folder, cache)
    earlier, store.manifest = store.manifest, store.manifest | notes  # a warning can change while the pixels do not
    with contextlib.suppress(MetasplitError):  # a read-only cache still opens, only more slowly
        if store.manifest != earlier:
            write_json(folder / MANIFEST, store.manifest)
        if watched:
            sources.watch(folder, watched)
    return store


def cache_folder(settings: DataSettings) -> Path:
    """Where `open_store` keeps the store that it makes for these settings."""
    return newest(_first_generation(settings))


def download_folder(settings: DataSettings) -> Path:
    return user_path("data.cache", settings.cache) / "downloads" / settings.name


def find_root(settings: DataSettings) -> Path:
    user_path("data.cache", settings.cache)
    if settings.lists is not None and not user_path("data.lists", settings.lists).exists():
        raise MetasplitError(f"data.lists={settings.lists} does not exist. Point it to the folder of the split lists.")
    if settings.root is not None:
        root = user_path("data.root", settings.root)
        if not root.is_dir():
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


def _look_beside(settings: DataSettings, classes: Mapping[str, Collection[str]], is_dealt: bool) -> None:
    """At every opening, since the folders round the root change too often to be watched.

    A benchmark with its own split often lies beside the lists of other benchmarks of the same classes.
    """
    is_chosen = settings.legacy or not settings.look_beside or (settings.lists and not is_dealt)
    if not is_chosen and (is_dealt or settings.name == "folder"):
        for root in dict.fromkeys([given_root(settings), find_root(settings)]):
            refuse_split_beside(root, classes, is_dealt)


def _first_generation(settings: DataSettings) -> Path:
    root = None if settings.is_generated else find_root(settings)
    shape = (settings.size, settings.size, settings.channels)
    origin = repr((str(root), _absolute_lists(settings), shape, settings.seed, settings.holdout))
    if settings.legacy != settings.may_be_dealt or settings.first_label is not None:  # else as release 0.1 named it
        origin += repr((settings.legacy, settings.first_label))
    digest = hashlib.sha256(origin.encode()).hexdigest()[:10]
    return user_path("data.cache", settings.cache) / f"{settings.name}-{digest}"


def _absolute_lists(settings: DataSettings) -> str | None:
    if not settings.lists:
        return settings.lists
    path = user_path("data.lists", settings.lists)
    # One list of three may be a link, and the other two lie beside the link.
    return str(path.resolve() if path.is_dir() else path.parent.resolve() / path.name)


def _prepared_elsewhere(store: Store, shape: tuple[int, int, int]) -> Store:
    if store.images.shape[1:] != shape:
        size, _, channels = store.images.shape[1:]
        raise MetasplitError(
            f"{store.folder} was prepared with another shape. Set data.size={size} data.channels={channels}."
        )
    return store


def _generated(settings: DataSettings) -> Found:
    shape = ImageShape(settings.size, settings.channels)
    split_from = f"generated from data.seed={settings.seed}"
    return Found("generated", split_from, [], lambda: glyphs.glyph_splits(settings.seed, shape), glyphs.VERSION)


def _is_current(folder: Path, signature: str) -> bool:
    return (folder / MANIFEST).is_file() and read_manifest(folder).get("signature") == signature

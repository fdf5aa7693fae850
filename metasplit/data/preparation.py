"""From data settings to a store: finds it in the cache, or makes it from the user's files."""

import hashlib
import logging
from dataclasses import replace
from pathlib import Path

from metasplit.data import glyphs, sources
from metasplit.data.images import ImageShape
from metasplit.data.readers import recognise
from metasplit.data.readers.base import Found, Request
from metasplit.data.settings import DataSettings
from metasplit.data.standards import STANDARDS
from metasplit.data.store import MANIFEST, Store, write_store
from metasplit.errors import MetasplitError
from metasplit.files import locked, refuse_inside

logger = logging.getLogger(__name__)


def open_store(settings: DataSettings) -> Store:
    if not settings.has_classes:
        raise MetasplitError(
            f"data={settings.name} is drawn as it is needed and has no images to prepare. Choose another data set."
        )
    shape = (settings.size, settings.size, settings.channels)
    root = None if settings.is_generated else find_root(settings)
    refuse_inside("data.cache", settings.cache, root)
    if root and (root / MANIFEST).is_file():
        if settings.lists:
            raise MetasplitError(f"{root} is a prepared store, whose splits are fixed. Drop data.lists.")
        return _prepared_elsewhere(root, shape)
    lists, folder = _absolute_lists(settings), cache_folder(settings)
    if sources.untouched(folder) and (folder / MANIFEST).is_file():
        return Store(folder)

    found = recognise(Request(root, replace(settings, lists=lists))) if root else _generated(settings)
    # Both are taken before any image is read, so that a change during the reading shows next time.
    signature, watched = sources.signature(found), root and sources.watch_list(found, root)
    if not _is_current(folder, signature):
        with locked(folder.with_suffix(".lock")):
            if not _is_current(folder, signature):  # another job may have made it meanwhile
                changed = "The source files have changed. " if (folder / MANIFEST).exists() else ""
                logger.info("%sPreparing %s (%s) in %s", changed, settings.name, found.form, folder)
                write_store(folder, found.splits(), shape, {"form": found.form, "signature": signature})
    if watched:
        sources.watch(folder, watched)
    return Store(folder)


def cache_folder(settings: DataSettings) -> Path:
    """Where `open_store` keeps the store that it makes for these settings."""
    root = None if settings.is_generated else find_root(settings)
    shape = (settings.size, settings.size, settings.channels)
    origin = repr((str(root), _absolute_lists(settings), shape, settings.seed, settings.holdout))
    return Path(settings.cache).expanduser() / f"{settings.name}-{hashlib.sha256(origin.encode()).hexdigest()[:10]}"


def download_folder(settings: DataSettings) -> Path:
    return Path(settings.cache).expanduser() / "downloads" / settings.name


def find_root(settings: DataSettings) -> Path:
    if settings.lists is not None and not Path(settings.lists).expanduser().is_dir():
        raise MetasplitError(f"data.lists={settings.lists} is not a folder. Point it to the folder of the split lists.")
    if settings.root is not None:
        root = Path(settings.root).expanduser()
        if not root.is_dir():
            problem = (
                "is a file. Give its folder, and unpack it if it is an archive"
                if root.exists()
                else "does not exist. Check the path"
            )
            raise MetasplitError(f"data.root={settings.root} {problem}.")
        return root.resolve()
    for root in (Path("data", settings.name), download_folder(settings)):
        if root.is_dir():
            return root.resolve()
    fetch = (
        f", or run `metasplit prepare_data data={settings.name} download=true`" if settings.name in STANDARDS else ""
    )
    raise MetasplitError(
        f"data={settings.name} needs its files. Set data.root=DIR, put them in data/{settings.name}{fetch}."
    )


def _absolute_lists(settings: DataSettings) -> str | None:
    return settings.lists and str(Path(settings.lists).expanduser().resolve())


def _prepared_elsewhere(folder: Path, shape: tuple[int, int, int]) -> Store:
    store = Store(folder)
    if store.images.shape[1:] != shape:
        size, _, channels = store.images.shape[1:]
        raise MetasplitError(
            f"{folder} was prepared with another shape. Set data.size={size} data.channels={channels}."
        )
    return store


def _generated(settings: DataSettings) -> Found:
    shape = ImageShape(settings.size, settings.channels)
    return Found("generated", [], lambda: glyphs.glyph_splits(settings.seed, shape), glyphs.VERSION)


def _is_current(folder: Path, signature: str) -> bool:
    return (folder / MANIFEST).is_file() and Store(folder).manifest["signature"] == signature

"""From data settings to a store: finds it in the cache, or makes it from the user's files."""

import hashlib
import logging
import os
from pathlib import Path

from metasplit.data import glyphs
from metasplit.data.episodes import EpisodeSource
from metasplit.data.image_episodes import ImageEpisodes
from metasplit.data.images import ImageShape
from metasplit.data.linear_episodes import LinearEpisodes
from metasplit.data.readers import recognise
from metasplit.data.readers.base import Found, Request
from metasplit.data.standards import STANDARDS
from metasplit.data.store import MANIFEST, Store, write_store
from metasplit.errors import MetasplitError
from metasplit.files import locked, refuse_inside
from metasplit.settings import DataSettings

logger = logging.getLogger(__name__)


def open_episodes(settings: DataSettings) -> EpisodeSource:
    if settings.name == "linear":
        return LinearEpisodes(settings.dim, settings.noise, settings.seed)
    return ImageEpisodes(open_store(settings), settings)


def open_store(settings: DataSettings) -> Store:
    if settings.name == "linear":
        raise MetasplitError("data=linear is drawn as it is needed and has no images to prepare. Choose another data set.")
    shape = (settings.size, settings.size, settings.channels)
    if settings.name == "glyphs":
        root = None
        found = Found("generated", [], lambda: glyphs.glyph_splits(settings.seed, ImageShape(*shape[1:])), glyphs.VERSION)
    else:
        root = find_root(settings)
        refuse_inside("data.cache", settings.cache, root)
        if (root / MANIFEST).is_file():
            return _prepared_elsewhere(root, shape)
        found = recognise(Request(root, settings))

    origin = repr((str(root), settings.lists, shape, settings.seed, settings.holdout))
    folder = Path(settings.cache).expanduser() / f"{settings.name}-{hashlib.sha256(origin.encode()).hexdigest()[:10]}"
    signature = _signature(found)
    # Looking before locking lets a finished cache be read-only.
    if store := _current(folder, signature):
        return store
    with locked(folder.with_suffix(".lock")):
        if store := _current(folder, signature):
            return store
        changed = "The source files have changed. " if (folder / MANIFEST).exists() else ""
        logger.info("%sPreparing %s (%s) in %s", changed, settings.name, found.form, folder)
        write_store(folder, found.splits(), shape, {"form": found.form, "signature": signature})
        return Store(folder)


def download_folder(settings: DataSettings) -> Path:
    return Path(settings.cache).expanduser() / "downloads" / settings.name


def find_root(settings: DataSettings) -> Path:
    if settings.lists is not None and not Path(settings.lists).expanduser().is_dir():
        raise MetasplitError(f"data.lists={settings.lists} is not a folder. Point it to the folder of the split lists.")
    if settings.root is not None:
        root = Path(settings.root).expanduser()
        if not root.is_dir():
            problem = "is a file. Give its folder, and unpack it if it is an archive" if root.exists() else "does not exist. Check the path"
            raise MetasplitError(f"data.root={settings.root} {problem}.")
        return root.resolve()
    for root in (Path("data", settings.name), download_folder(settings)):
        if root.is_dir():
            return root.resolve()
    fetch = f", or run `metasplit prepare_data data={settings.name} download=true`" if settings.name in STANDARDS else ""
    raise MetasplitError(f"data={settings.name} needs its files. Set data.root=DIR, put them in data/{settings.name}{fetch}.")


def _prepared_elsewhere(folder: Path, shape: tuple[int, int, int]) -> Store:
    store = Store(folder)
    if store.images.shape[1:] != shape:
        size, _, channels = store.images.shape[1:]
        raise MetasplitError(f"{folder} was prepared with another shape. Set data.size={size} data.channels={channels}.")
    return store


def _current(folder: Path, signature: str) -> Store | None:
    store = Store(folder) if (folder / MANIFEST).is_file() else None
    return store if store and store.manifest["signature"] == signature else None


def _signature(found: Found) -> str:
    """Changes with any source file's name, size or modification time, without reading the files."""
    digest = hashlib.sha256(ascii((found.form, found.layout)).encode())
    for file in found.files:
        try:
            status = os.stat(file)
        except OSError as error:
            raise MetasplitError(f"Cannot read {file}: {error.strerror}. Restore or remove it.") from error
        digest.update(os.fsencode(f"{file}\0{status.st_size}\0{status.st_mtime_ns}\0"))
    return digest.hexdigest()[:16]

"""Fetches a benchmark into the cache. Only `prepare_data download=true` calls this."""

import collections
import hashlib
import http.client
import logging
import pickletools
import zipfile
from pathlib import Path
from typing import NamedTuple

from metasplit.data.transfer import transfer
from metasplit.errors import MetasplitError
from metasplit.files import unwritable
from metasplit.locks import locked

ZENODO = "https://zenodo.org/records/7978538/files"
OMNIGLOT = "https://github.com/brendenlake/omniglot/raw/master/python"

logger = logging.getLogger(__name__)


class Source(NamedTuple):
    address: str
    md5: dict[str, str | None]
    """By file name; None where no checksum is published."""


SOURCES = {
    "mini-imagenet": Source(
        ZENODO,
        {
            "mini-imagenet-cache-train.pkl": "ee4e80dc7b716f3ceec891d199b5277a",
            "mini-imagenet-cache-validation.pkl": "c1145a80890b88d54a67d6e0022d53a5",
            "mini-imagenet-cache-test.pkl": "389b6c59d348b2e1ae9610f00a5e6724",
        },
    ),
    "tiered-imagenet": Source(
        ZENODO,
        {
            "tiered-imagenet-train_labels.pkl": None,
            "tiered-imagenet-val_labels.pkl": None,
            "tiered-imagenet-test_labels.pkl": None,
            "tiered-imagenet-train_images_png.pkl": "e1a48fcfa1c8b3a0b402a19ba892adfb",
            "tiered-imagenet-val_images_png.pkl": "6162949244106b348e24264057f5b66e",
            "tiered-imagenet-test_images_png.pkl": "4d9b27d03460a3b2c525c249655ae501",
        },
    ),
    "omniglot": Source(
        OMNIGLOT,
        {
            "images_background.zip": "68d2efa1b9178cc56df9314c21c6e718",
            "images_evaluation.zip": "6b91aef0f799c5bb55b94e3f2daec811",
        },
    ),
    "cifar-fs": Source(ZENODO, {"cifar100.zip": "fdb4405027b809aa4c059047f21ca3d1"}),
}


def download(name: str, folder: Path, mirror: str | None = None) -> None:
    """`folder` appears only when every file is whole. If it is there, its files are checked, and mended."""
    if name not in SOURCES:
        raise MetasplitError(
            f"There is no download for data={name}, only for {', '.join(SOURCES)}. Drop download=true."
        )
    source, partial = SOURCES[name], folder.with_name(folder.name + ".partial")
    with locked(folder.with_name(folder.name + ".lock")):
        is_new = not folder.is_dir()
        for file, md5 in source.md5.items():
            path = (partial if is_new else folder) / file
            if not is_new and path.suffix == ".zip" and not path.exists():  # unpacked, and deleted to save space
                continue
            if is_fetched := not path.is_file() or _fault(path, md5):
                _fetch(f"{(mirror or source.address).rstrip('/')}/{file}", path, md5)
            if path.suffix == ".zip" and (is_new or is_fetched):
                extract(path)
        if is_new:
            partial.rename(folder)


def _fetch(url: str, path: Path, md5: str | None) -> None:
    logger.info("Downloading %s", url)
    unchecked = path.with_name(f".{path.name}.download")
    try:
        transfer(url, unchecked)
    except (OSError, http.client.HTTPException, ValueError) as error:
        raise MetasplitError(
            f"Cannot download {url} to {path.parent} ({error}). "
            "Run the command again to go on from there, set mirror, or give your own copy as data.root."
        ) from error
    if fault := _fault(unchecked, md5):
        unchecked.unlink()
        raise MetasplitError(f"{url} {fault}. Try again, or set mirror.")
    unchecked.replace(path)


def _fault(path: Path, md5: str | None) -> str | None:
    """The files without a checksum are pickles, which mark their own end. A server need not state a length."""
    with path.open("rb") as file:
        if file.peek().lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"<"):
            return "gave a web page, not data"
        if md5 is not None:
            found = hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False)).hexdigest()
            return None if found == md5 else f"arrived cut short or changed: its MD5 checksum is not {md5}"
        try:
            collections.deque(pickletools.genops(file), maxlen=0)  # which only parses
        except (ValueError, MemoryError, OverflowError):
            return "arrived cut short, or is not a pickle"
    return None


def extract(path: Path) -> None:
    """Beside the archive. `zipfile` makes no links, so checking the names is enough."""
    folder = path.parent.resolve()
    try:
        with zipfile.ZipFile(path) as archive:
            for name in archive.namelist():
                if not (folder / name).resolve().is_relative_to(folder):
                    raise MetasplitError(
                        f"Refused {path}: its entry {name!r} would land outside its folder. Delete it."
                    )
            archive.extractall(folder)
    except zipfile.BadZipFile as error:
        raise MetasplitError(f"{path} is cut short or is not a zip file. Delete it and try again.") from error
    except OSError as error:
        raise unwritable(folder, error) from error

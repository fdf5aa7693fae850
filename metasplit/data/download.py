"""Fetches a benchmark into the cache. Only `prepare_data download=true` calls this."""

import http.client
import logging
import zipfile
from pathlib import Path
from typing import NamedTuple

from metasplit.data.readers.pickles import refuse_failed_download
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
    """`folder` appears only when every file is whole. Finished files survive an interruption."""
    if name not in SOURCES:
        raise MetasplitError(
            f"There is no download for data={name}, only for {', '.join(SOURCES)}. Drop download=true."
        )
    source, partial = SOURCES[name], folder.with_name(folder.name + ".partial")
    with locked(folder.with_name(folder.name + ".lock")):
        if folder.is_dir():
            return
        for file, md5 in source.md5.items():
            _fetch(f"{(mirror or source.address).rstrip('/')}/{file}", partial / file, md5)
        for file in source.md5:
            if file.endswith(".zip"):
                extract(partial / file)
        partial.rename(folder)


def _fetch(url: str, path: Path, md5: str | None) -> None:
    from torchvision.datasets.utils import check_md5, download_url  # importing torchvision takes seconds

    if path.is_file():
        return
    logger.info("Downloading %s", url)
    unchecked = path.with_name(path.name + ".download")
    try:
        unchecked.unlink(missing_ok=True)
        download_url(url, unchecked.parent, unchecked.name)
        refuse_failed_download(unchecked)
        if md5 is not None and not check_md5(unchecked, md5):
            raise MetasplitError(
                f"{url} arrived cut short or changed: its MD5 checksum is not {md5}. Try again, or set mirror."
            )
        unchecked.rename(path)
    except (OSError, http.client.HTTPException, RuntimeError, ValueError) as error:
        raise MetasplitError(
            f"Cannot download {url} to {path.parent} ({error}). "
            "Try again, set mirror, or give your own copy as data.root."
        ) from error
    finally:
        unchecked.unlink(missing_ok=True)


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

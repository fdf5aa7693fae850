"""usage: metasplit prepare_data data=NAME [data.root=DIR] [download=true] [mirror=URL] [data.KEY=value ...]

Converts a data set to a store under data.cache, says what layout it found and where the split came from, and saves
a contact sheet. `train` prepares data by itself, but never downloads.
NAME is mini-imagenet, tiered-imagenet, omniglot, cifar-fs, folder, arrays or glyphs."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from metasplit.commands.arguments import parse
from metasplit.config.components import encoder_of
from metasplit.config.composition import compose
from metasplit.data.download import download
from metasplit.data.preparation import download_folder, open_store
from metasplit.data.summary import save_contact_sheet, summarise
from metasplit.errors import MetasplitError
from metasplit.runtime.hardware import resolve_device


def main(arguments: Sequence[str]) -> None:
    values = parse(arguments, __doc__)
    wanted, mirror = values.pop("download", False), values.pop("mirror", None)
    settings = compose(values)
    data = settings.data
    if not isinstance(wanted, bool):
        raise MetasplitError(f"download must be true or false, not {wanted!r}.")
    if wanted:
        if data.root is not None:
            raise MetasplitError("download=true writes under data.cache, never into data.root. Drop one of the two.")
        download(data.name, download_folder(data), mirror and str(mirror))
        data = replace(data, root=str(download_folder(data)))
    store = open_store(data, look_again=True, encoder=encoder_of(settings, resolve_device(settings.device)))
    print(f"{summarise(data.name, store)}\nstore: {store.folder}")
    if store.has_pictures:
        save_contact_sheet(store, sheet := Path(data.cache).expanduser() / f"{data.name}-{store.fingerprint}.png")
        print(f"contact sheet: {sheet}")

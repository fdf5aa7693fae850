"""What `prepare_data` shows of a store."""

import io
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from metasplit.data.images import picture_grid
from metasplit.data.standards import is_standard
from metasplit.data.store import MANIFEST, SPLITS, Store
from metasplit.outputs import write_output

SHEET_CLASSES, SHEET_IMAGES, CAPTION_WIDTH = 5, 10, 200
LISTED_DUPLICATES = 10


def summarise(name: str, store: Store) -> str:
    lines = [
        f"{name}: {'x'.join(map(str, store.manifest.shape))}, fingerprint {store.fingerprint}",
        f"layout: {store.manifest.form}",
        f"split: {store.split_source}",
    ]
    for split, sizes in store.sizes.items():
        each = str(sizes.min()) if sizes.min() == sizes.max() else f"{sizes.min()} to {sizes.max()}"
        lines.append(f"  {split:<5} {len(sizes):>5} classes {sizes.sum():>7} examples ({each} in each)")
    if is_standard(name, store) is False:
        lines.append(f"These are not the published sizes of {name}, so results are marked as non-standard.")
    groups = store.manifest.duplicates
    lines.append(f"Groups of identical examples that cross splits: {len(groups)}")
    lines += [
        "  " + " = ".join(f"{origin} ({split})" for split, origin in group[:3]) for group in groups[:LISTED_DUPLICATES]
    ]
    if len(groups) > LISTED_DUPLICATES:
        lines.append(f"  All are listed in {store.folder / MANIFEST}")
    return "\n".join(lines)


def save_contact_sheet(store: Store, path: Path) -> None:
    """A row of images for each of a few classes of each split, to check colours and labels by eye."""
    captions, rows = [], []
    for split in SPLITS:
        names, sizes = list(store.classes[split]), store.sizes[split]
        for index in np.unique(np.linspace(0, len(names) - 1, SHEET_CLASSES).astype(int)):
            captions.append(f"{split}: {names[index]}".encode("ascii", "replace").decode())
            rows.append(store.starts[split][index] + np.arange(SHEET_IMAGES) % sizes[index])
    grid = picture_grid(store.examples[np.concatenate(rows)], SHEET_IMAGES)
    sheet = Image.fromarray(np.pad(grid, ((0, 0), (0, CAPTION_WIDTH), (0, 0)), constant_values=255))
    for number, caption in enumerate(captions):
        ImageDraw.Draw(sheet).text((grid.shape[1] + 6, number * len(grid) // len(rows) + 4), caption, fill="black")
    content = io.BytesIO()
    sheet.save(content, "PNG")
    write_output(path, content.getvalue())

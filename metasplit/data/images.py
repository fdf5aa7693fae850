"""Decodes any common picture to uint8 pixels of the store's shape."""

import itertools
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import BinaryIO, NamedTuple, TypeVar

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from metasplit.errors import MetasplitError

SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".webp", ".tif", ".tiff", ".ppm", ".pgm", ".avif")
FORMATS = ("JPEG", "PNG", "BMP", "GIF", "WEBP", "TIFF", "PPM", "AVIF")
MAX_PIXELS = 80_000_000
T = TypeVar("T")

warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # MAX_PIXELS is stricter


class ImageShape(NamedTuple):
    size: int
    channels: int


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "@eaDir")


def is_image(name: str) -> bool:
    return name.lower().endswith(SUFFIXES) and not is_hidden(name)


def decode(source: str | Path | BinaryIO, shape: ImageShape, name: object = None) -> np.ndarray:
    try:
        Image.init()
        with Image.open(source, formats=[known for known in FORMATS if known in Image.OPEN]) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            if image.mode == "I" and image.format == "TIFF":
                raise ValueError("32-bit or signed pixels have no agreed white; save it with 8 or 16 bits")
            ImageOps.exif_transpose(image, in_place=True)
            return conform(image, shape)
    except Image.DecompressionBombError:
        raise MetasplitError(f"{name or source} has more than {MAX_PIXELS:,} pixels. Shrink or remove it.") from None
    except UnidentifiedImageError:
        raise MetasplitError(f"{name or source} is not an image, or is empty. Replace or remove it.") from None
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        raise MetasplitError(f"Cannot read the image {name or source} ({error}). Replace or remove it.") from error


def conform(image: Image.Image, shape: ImageShape) -> np.ndarray:
    """Transparency becomes white, and the whole picture is squashed to a square."""
    if image.mode.startswith("I") or image.mode == "F":  # Pillow's own conversion would clip these at 255
        values, white = np.asarray(image), 1 if image.mode == "F" else 65535
        if not (values.min() >= 0 and values.max() <= white):
            raise ValueError(f"its values are not between 0 and {white}")
        image = Image.fromarray(np.rint(values * (255 / white)).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert("RGB" if shape.channels == 3 else "L").resize((shape.size,) * 2, Image.Resampling.LANCZOS)
    return np.asarray(image).reshape(shape.size, shape.size, shape.channels)


def picture_grid(images: np.ndarray, columns: int) -> np.ndarray:
    """One RGB picture of (images, rows, columns, channels), whose number `columns` divides."""
    framed = np.pad(images, ((0, 0), (1, 1), (1, 1), (0, 0)), constant_values=128)
    return np.vstack([np.hstack(list(row)) for row in np.split(framed, len(images) // columns)]).repeat(
        3 // images.shape[3], 2
    )


def in_parallel(function: Callable[[T], np.ndarray], items: Sequence[T]) -> Iterator[np.ndarray]:
    """`map`, in order, on threads, with little in flight."""
    threads, group = min(16, os.cpu_count() or 1), 32
    with ThreadPoolExecutor(threads) as pool:
        for start in range(0, len(items), 8 * threads * group):
            block = items[start : start + 8 * threads * group]
            groups = [block[first : first + group] for first in range(0, len(block), group)]
            yield from itertools.chain.from_iterable(pool.map(lambda some: [function(item) for item in some], groups))

"""Opens any common picture, and brings it to the shape of a store."""

import contextlib
import io
import logging
import os
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import BinaryIO, NamedTuple, TypeVar

import numpy as np
from PIL import ExifTags, Image, TiffImagePlugin, UnidentifiedImageError

from metasplit.data.checksums import image_digest
from metasplit.data.unread_kinds import FORMATS, UnreadKind, why_unread
from metasplit.errors import MetasplitError

SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".webp", ".tif", ".tiff", ".ppm", ".pgm", ".avif")
MAX_PIXELS = 80_000_000
TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}  # by EXIF orientation. ImageOps.exif_transpose also writes the tags anew, which fails if any is mistyped
T = TypeVar("T")
R = TypeVar("R")

warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # MAX_PIXELS is stricter
warnings.filterwarnings("ignore", category=UserWarning, module="PIL.TiffImagePlugin")  # of odd tags, naming no file
logging.getLogger("PIL.TiffImagePlugin").addHandler(logging.NullHandler())  # likewise, of too many bands
# Pillow knows 16 bits with zero for white only in Intel's byte order, and ImageJ writes the other.
TiffImagePlugin.OPEN_INFO.setdefault((TiffImagePlugin.MM, 0, (1,), 1, (16,), ()), ("I;16B", "I;16B"))


class ImageShape(NamedTuple):
    size: int
    channels: int
    crop: float | None = None

    @property
    def scaled(self) -> int:
        """The length of the shorter side before the crop."""
        return int(self.size / (self.crop or 1))


class Picture(NamedTuple):
    pixels: np.ndarray
    """In the store's shape, as (rows, columns, channels)."""
    source_digest: bytes
    """Of its RGB pixels before any resizing, so the same at every data.size and data.channels."""


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "@eaDir")


def is_image(name: str) -> bool:
    return name.lower().endswith(SUFFIXES) and not is_hidden(name)


def decode(source: str | Path | BinaryIO, shape: ImageShape, name: object = None) -> Picture:
    return conform(open_picture(source, name), shape)


def open_picture(source: str | Path | BinaryIO, name: object = None) -> Image.Image:
    """Upright and in RGB, at its own size. An error calls it `name`."""
    name = name or source
    with contextlib.ExitStack() as stack:
        try:
            # Given a path, Pillow maps an uncompressed file, and then mixes up the rows of a TIFF on its side.
            file = stack.enter_context(open(source, "rb")) if isinstance(source, str | Path) else source
        except OSError as error:
            raise MetasplitError(f"Cannot read {name}: {error.strerror}. Check its path and permissions.") from error
        try:
            return as_rgb(as_shown(stack.enter_context(_open(file))))
        except Image.DecompressionBombError:
            raise MetasplitError(f"{name} has more than {MAX_PIXELS:,} pixels. Shrink it.") from None
        except Exception as error:  # each of Pillow's decoders has its own kinds
            if str(name).lower().endswith(".avif") and "AVIF" not in Image.OPEN:
                raise MetasplitError(
                    f"This Pillow cannot read AVIF, as {name} is. Install Pillow 11.3 or later."
                ) from None
            raise MetasplitError(f"{name} {why_unread(file, error)}") from error


def _open(file: BinaryIO) -> Image.Image:
    Image.init()
    try:
        return Image.open(file, formats=[known for known in FORMATS if known in Image.OPEN])
    except UnidentifiedImageError:
        # Pillow gives a JPEG up over some mistyped EXIF resolutions. Hide the block while it opens the file.
        file.seek(0)
        content = file.read()
        start = content.find(b"Exif\0\0")
        if not content.startswith(b"\xff\xd8") or start < 0:
            raise
        image = Image.open(io.BytesIO(content.replace(b"Exif\0\0", b"Skip\0\0", 1)), formats=["JPEG"])
        image.info["exif"] = content[start : start - 2 + int.from_bytes(content[start - 2 : start], "big")]
        return image


def as_shown(image: Image.Image) -> Image.Image:
    if image.width * image.height > MAX_PIXELS:
        raise Image.DecompressionBombError
    if isinstance(image, TiffImagePlugin.TiffImageFile):
        return _tiff_as_shown(image)
    image.load()
    try:
        turn = TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # viewers show a picture whose EXIF block is unreadable as it is stored
        turn = None
    return image if turn is None else image.transpose(turn)


def _tiff_as_shown(image: TiffImagePlugin.TiffImageFile) -> Image.Image:
    """Pillow stands a TIFF up as it loads it, but leaves grey of more than 8 bits as it is stored."""
    tags = image.tag_v2
    if image.mode == "I" or 2 in tags.get(TiffImagePlugin.SAMPLEFORMAT, ()):
        raise UnreadKind("32-bit or signed pixels have no agreed white")
    image.load()
    if not image.mode.startswith("I") and image.mode != "F":
        return image
    values = np.asarray(image)
    if tags[TiffImagePlugin.BITSPERSAMPLE][0] == 12:
        values = np.rint(values * (65535 / 4095)).astype(np.uint16)
    if tags.get(TiffImagePlugin.PHOTOMETRIC_INTERPRETATION) == 0:  # zero is white
        values = (1 if image.mode == "F" else 65535) - values
    return Image.fromarray(values)


def as_rgb(image: Image.Image) -> Image.Image:
    """Transparency becomes white."""
    if image.mode.startswith("I") or image.mode == "F":  # Pillow's own conversion would clip these at 255
        values, white = np.asarray(image), 1 if image.mode == "F" else 65535
        if not (values.min() >= 0 and values.max() <= white):
            raise UnreadKind(f"its values are not between 0 and {white}")
        image = Image.fromarray(np.rint(values * (255 / white)).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def conform(rgb: Image.Image, shape: ImageShape) -> Picture:
    """The whole picture is squashed to a square or, with a crop, scaled and cut as timm does."""
    width, height = (shape.scaled * side // min(rgb.size) if shape.crop else shape.size for side in rgb.size)
    left, top = (round((side - shape.size) / 2) for side in (width, height))
    small = (rgb if shape.channels == 3 else rgb.convert("L")).resize((width, height), Image.Resampling.LANCZOS)
    small = small.crop((left, top, left + shape.size, top + shape.size))
    return Picture(np.asarray(small).reshape(shape.size, shape.size, shape.channels), image_digest(rgb.tobytes()))


def picture_grid(images: np.ndarray, columns: int) -> np.ndarray:
    """One RGB picture of (images, rows, columns, channels), whose number `columns` divides."""
    framed = np.pad(images, ((0, 0), (1, 1), (1, 1), (0, 0)), constant_values=128)
    return np.vstack([np.hstack(list(row)) for row in np.split(framed, len(images) // columns)]).repeat(
        3 // images.shape[3], 2
    )


def in_parallel(function: Callable[[T], R], items: Sequence[T], ahead: int = 1024) -> Iterator[R]:
    """`map`, in order, on threads that stay about `ahead` items in front of the caller."""
    threads = min(16, os.cpu_count() or 1)
    group = min(32, max(1, ahead // (2 * threads)))
    running: deque[Future[list[R]]] = deque()
    pool = ThreadPoolExecutor(threads)
    try:
        for start in range(0, len(items), group):
            running.append(pool.submit(list, map(function, items[start : start + group])))
            if len(running) * group > ahead:
                yield from running.popleft().result()
        while running:
            yield from running.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)

"""Makes a picture, an array of floats or a class's name of what a file or a program holds."""

import io
from typing import Any

import numpy as np
from PIL import Image

from metasplit.data.filesystem import normalised
from metasplit.data.images import open_picture
from metasplit.data.readers.pickles import PickledArray
from metasplit.data.unread_kinds import UnreadKind
from metasplit.errors import MetasplitError


def picture_of(item: Any, where: str, bgr: bool = False) -> Image.Image:
    """From an encoded picture, or from values from 0 to 255 with their channels first, last or absent."""
    if isinstance(item, str | bytes | bytearray):
        return open_picture(io.BytesIO(item.encode("latin1") if isinstance(item, str) else item), where)
    if not isinstance(item, PickledArray | np.ndarray):
        raise UnreadKind(f"each example is a {type(item).__name__}")
    pixels = np.asarray(item)
    if pixels.dtype == np.uint8 and pixels.shape[1:] in ((), (1,)) and not isinstance(item, np.ndarray):
        return open_picture(io.BytesIO(pixels.tobytes()), where)
    if pixels.ndim == 1:
        raise UnreadKind(f"each example is a vector of {len(pixels)} numbers, such as an embedding or a flat image")
    if not may_be_picture(pixels.shape):
        raise UnreadKind(f"each example has the shape {pixels.shape}")
    if pixels.dtype != np.uint8:
        whole = pixels.dtype.kind in "iuf" and np.array_equal(pixels, np.clip(pixels, 0, 255).round())
        if not whole or pixels.max() == 1:
            raise UnreadKind(f"its {pixels.dtype} values are not pixels from 0 to 255")
    pixels = np.atleast_3d(pixels.astype(np.uint8))
    pixels = (pixels if pixels.shape[2] in (1, 3) else pixels.transpose(1, 2, 0))[..., :: -1 if bgr else 1]
    return Image.fromarray(pixels if pixels.shape[2] == 3 else pixels[..., 0]).convert("RGB")


def may_be_picture(shape: tuple[int, ...]) -> bool:
    return 0 not in shape and (len(shape) == 2 or (len(shape) == 3 and bool({shape[0], shape[2]} & {1, 3})))


def floats_of(item: Any, where: str) -> np.ndarray:
    values = np.asarray(item) if isinstance(item, PickledArray | np.generic | float | int) else item
    if isinstance(values, list | tuple) or getattr(values, "dtype", None) == np.dtype(object):
        values = np.array(values.tolist() if isinstance(values, np.ndarray) else values) if _is_flat(values) else None
    if not isinstance(values, np.ndarray) or values.dtype.kind not in "biuf" or not values.size:
        raise MetasplitError(f"{where} is not an array of numbers. Correct or remove that row.")
    with np.errstate(over="ignore"):
        floats = np.atleast_1d(values).astype(np.float32, order="C")
    if not np.isfinite(floats).all():
        value = values.ravel()[np.isfinite(floats).ravel().argmin()]
        cause = ", which is too large for float32" if np.isfinite(value) else ""
        raise MetasplitError(f"{where} holds {'NaN' if np.isnan(value) else value}{cause}. Correct or remove that row.")
    return floats


def label_of(value: Any, where: str) -> str | int:
    """A name, or a whole number."""
    if isinstance(value, float) and value.is_integer():
        return int(value)
    if isinstance(value, bytes):
        try:
            value = value.decode()
        except UnicodeDecodeError:
            value = value.decode("latin1")
    if not isinstance(value, str | int) or not str(value).strip():
        raise MetasplitError(f"{where} has the label {value!r:.80}. A label is a class's name or a whole number.")
    return value if type(value) is int else normalised(str(value))


def _is_flat(values: Any) -> bool:
    """Lists inside lists can be nested to any size in a few bytes of a pickle."""
    return all(isinstance(value, int | float) for value in (values.flat if isinstance(values, np.ndarray) else values))

"""Says why a file gives no picture: it is damaged, or it is sound and of a kind that is not read."""

import contextlib
import re
from typing import BinaryIO

from PIL import Image, TiffImagePlugin

FORMATS = ("JPEG", "PNG", "BMP", "GIF", "WEBP", "TIFF", "PPM", "AVIF")
UNREAD_SUFFIXES = (".heic", ".heif", ".jxl", ".jp2", ".psd", ".svg", ".dcm", ".exr", ".dng", ".cr2", ".nef", ".arw")
CONVERT = "Convert it to an RGB or grey JPEG or PNG."
RESTORE = "Replace it with a sound copy, or leave it out."
UNKNOWN_TO_PILLOW = {
    rb"....ftyp(hei|hev|mif1|msf1)": "HEIC",
    rb"....ftyp(?!avi)|\x1aE\xdf\xa3|RIFF....AVI ": "video",
    rb"\xff\x0a|\0\0\0\x0cJXL ": "JPEG XL",
    rb"%PDF": "PDF",
    rb".{128}DICM": "DICOM",
    rb"\x93NUMPY": "NumPy",
    rb"v/1\x01": "OpenEXR",
    rb"\s*(<\?xml[^>]*>\s*)?(<!(?!DOCTYPE html)[^>]*>\s*)*<svg": "SVG",
}
UNREAD_VARIANT = re.compile("cannot handle|unsupported|not supported|not available", re.IGNORECASE)


class UnreadKind(ValueError):
    """A file is sound, but is not read. Its text says what the file is or has."""


def why_unread(file: BinaryIO, error: Exception) -> str:
    """Completes "FILE ...", for one on which Pillow failed with `error`."""
    if isinstance(error, UnreadKind):
        return f"is a picture of a kind that is not read: {error}. {CONVERT}"
    file.seek(0)
    if not (start := file.read(1024)):
        return f"is empty. {RESTORE}"
    if other := next((kind for mark, kind in UNKNOWN_TO_PILLOW.items() if re.match(mark, start, re.DOTALL)), None):
        return f"is a {other} file, which is not read. {CONVERT}"
    claimed = [kind for kind, (_, accepts) in Image.OPEN.items() if accepts and len(start) > 15 and accepts(start[:16])]
    kind = next((kind for kind in claimed if kind in FORMATS), None)
    if kind is None:
        what = f"a {claimed[0]} file, which is not read" if claimed else f"none of {', '.join(FORMATS)}"
        return f"is {what}. {CONVERT}"
    if isinstance(error, Image.UnidentifiedImageError):  # which hides the reason
        if kind == "TIFF" and (described := _tiff_samples(file, start)):
            return f"is a TIFF with {described}, which is not read. {CONVERT}"
        try:
            file.seek(0)
            Image.OPEN[kind][0](file, "")
        except Exception as reason:
            error = reason
    if UNREAD_VARIANT.search(str(error)):
        return f"is a kind of {kind} that is not read ({str(error)[:200]}). {CONVERT}"
    return f"is a damaged or cut short {kind} ({str(error)[:200]}). {RESTORE}"


def _tiff_samples(file: BinaryIO, start: bytes) -> str | None:
    """None unless its tags are whole."""
    with contextlib.suppress(Exception):
        tags = TiffImagePlugin.ImageFileDirectory_v2(start[: 16 if 43 in start[2:4] else 8])  # 43 marks a BigTIFF
        file.seek(tags.next)
        tags.load(file)
        if TiffImagePlugin.STRIPOFFSETS in tags or TiffImagePlugin.TILEOFFSETS in tags:
            bands, bits = tags.get(TiffImagePlugin.SAMPLESPERPIXEL, 1), tags[TiffImagePlugin.BITSPERSAMPLE][0]
            compression = tags.get(TiffImagePlugin.COMPRESSION, 1)
            unknown = f" under compression {compression}" * (compression not in TiffImagePlugin.COMPRESSION_INFO)
            return f"{bands} band{'s' * (bands > 1)} of {bits} bits{unknown}"
    return None

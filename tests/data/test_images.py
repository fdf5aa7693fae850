import io
import struct
import tomllib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, features

from metasplit.data import images
from metasplit.data.glyphs import glyph_rows
from metasplit.data.images import ImageShape, decode
from metasplit.errors import MetasplitError
from tests.helpers import REPOSITORY

SHAPE = ImageShape(4, 3)
COLOUR = Image.new("RGB", (9, 6), (200, 40, 90))


@pytest.mark.parametrize(
    ("image", "name", "expected"),
    [
        (Image.new("L", (9, 6), 77), "grey.png", (77, 77, 77)),
        (Image.new("1", (9, 6), 1), "bits.png", (255, 255, 255)),
        (COLOUR.convert("CMYK"), "cmyk.jpg", (200, 40, 90)),
        (COLOUR.quantize(), "palette.gif", (200, 40, 90)),
        (Image.new("RGBA", (9, 6), (0, 0, 200, 128)), "half.png", (127, 127, 227)),
        (Image.new("LA", (9, 6), (0, 0)), "clear.png", (255, 255, 255)),
        (Image.new("I;16", (9, 6), 257 * 100), "deep.png", (100, 100, 100)),
        (Image.new("I;16", (9, 6), 257 * 100), "deep.tiff", (100, 100, 100)),
    ],
)
def test_every_mode_gives_the_colour_that_a_viewer_shows(image, name, expected):
    image.save(name)
    np.testing.assert_allclose(decode(name, SHAPE).pixels, np.broadcast_to(expected, (4, 4, 3)), atol=2)


def test_exif_orientation_is_applied():
    upright, exif = np.arange(48, dtype=np.uint8).reshape(4, 4, 3), Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(upright)).save("turned.png", exif=exif)
    np.testing.assert_array_equal(decode("turned.png", SHAPE).pixels, upright)


UPRIGHT = np.random.default_rng(0).integers(0, 256, (3, 5), dtype=np.uint8).repeat(8, 0).repeat(8, 1)
STORED = {
    1: UPRIGHT,
    2: UPRIGHT[:, ::-1],
    3: UPRIGHT[::-1, ::-1],
    4: UPRIGHT[::-1],
    5: UPRIGHT.T,
    6: np.rot90(UPRIGHT),
    7: UPRIGHT[::-1, ::-1].T,
    8: np.rot90(UPRIGHT, -1),
}


def assert_shows(name, pixels=UPRIGHT, within=0):
    expected = Image.fromarray(pixels).resize((16, 16), Image.Resampling.LANCZOS)
    np.testing.assert_allclose(decode(name, ImageShape(16, 1)).pixels[..., 0].astype(int), expected, atol=within)


@pytest.mark.parametrize("orientation", STORED)
def test_every_orientation_is_applied_once_in_every_kind_of_file(orientation):
    grey, exif = Image.fromarray(STORED[orientation]), Image.Exif()
    exif[0x0112] = orientation
    for image in (
        grey,
        grey.convert("RGB"),
        grey.convert("RGBA"),
        Image.fromarray(STORED[orientation] * np.uint16(257)),
    ):
        for compression in ("raw", "tiff_lzw"):
            image.save("turned.tif", tiffinfo={0x0112: orientation}, compression=compression)
            assert_shows("turned.tif")
    for suffix in ("png", "jpg", "webp", *["avif"] * bool(features.check("avif"))):
        grey.save(f"turned.{suffix}", exif=exif.tobytes(), quality=100)
        assert_shows(f"turned.{suffix}", within=3)


def write_tiff(pixels, bits, white_is_zero=False, sample_format=1):
    tags = {256: 40, 257: 24, 258: bits, 259: 1, 262: int(not white_is_zero), 273: 8, 279: len(pixels)}
    fields = [struct.pack("<HHII", tag, 4, 1, value) for tag, value in (tags | {339: sample_format}).items()]
    directory = struct.pack("<H", len(fields)) + b"".join(fields) + bytes(4)
    Path("scan.tif").write_bytes(b"II*\0" + struct.pack("<I", 8 + len(pixels)) + pixels + directory)


@pytest.mark.parametrize(("dtype", "white"), [("u1", 255), ("<u2", 65535), ("<f4", 1)])
@pytest.mark.parametrize("white_is_zero", [False, True])
def test_a_tiff_says_whether_zero_is_white(dtype, white, white_is_zero):
    values = (255 - UPRIGHT if white_is_zero else UPRIGHT) * (white / 255)
    write_tiff(values.astype(dtype).tobytes(), 8 * np.dtype(dtype).itemsize, white_is_zero, 3 if white == 1 else 1)
    assert_shows("scan.tif")


def test_zero_may_be_white_in_a_big_endian_tiff():
    stored = ((255 - UPRIGHT) * np.uint16(257) // 256 * 256).astype(">u2")  # the two bytes differ
    Image.frombytes("I;16B", (40, 24), stored.tobytes()).save("scan.tif")
    black, white = (struct.pack(">HHIH", 262, 3, 1, value) for value in (1, 0))
    Path("scan.tif").write_bytes(Path("scan.tif").read_bytes().replace(black, white))
    assert_shows("scan.tif", within=2)


def test_a_pillow_without_avif_names_the_version_that_the_package_asks_for(monkeypatch):
    project = tomllib.loads((REPOSITORY / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    (least,) = (line.removeprefix("pillow>=") for line in project["dependencies"] if line.startswith("pillow"))
    Image.init()
    monkeypatch.delitem(Image.OPEN, "AVIF", raising=False)
    Path("photo.avif").write_bytes(b"\0\0\0 ftypavif")
    with pytest.raises(MetasplitError, match=f"photo.avif.*Install Pillow {least} or later"):
        decode("photo.avif", SHAPE)


def test_white_is_4095_at_twelve_bits():
    write_tiff(bytes.fromhex("".join(f"{round(int(value) * 4095 / 255):03x}" for value in UPRIGHT.ravel())), 12)
    assert_shows("scan.tif")


def test_signed_pixels_are_refused():
    write_tiff(UPRIGHT.tobytes(), 8, sample_format=2)
    with pytest.raises(MetasplitError, match=r"scan\.tif.*signed"):
        decode("scan.tif", SHAPE)


@pytest.mark.parametrize("tag", [0x011A, 0x010F, 0x8769])
@pytest.mark.parametrize(("kind", "count", "value"), [(2, 3, b"72"), (2, 2, b"7"), (7, 1, b"H"), (11, 1, b"\0\0\x80?")])
def test_a_jpeg_with_a_mistyped_exif_field_opens_upright(tag, kind, count, value):
    fields = [(0x0112, 3, 1, b"\6"), (0x0128, 3, 1, b"\2"), (tag, kind, count, value)]
    directory = b"".join(struct.pack("<HHI4s", *field) for field in sorted(fields))
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, len(fields)) + directory + bytes(4)
    Image.fromarray(STORED[6]).save("photo.jpg", exif=exif, quality=100)
    assert_shows("photo.jpg", within=3)


@pytest.mark.skipif(not features.check("avif"), reason="this Pillow has no AVIF")
@pytest.mark.parametrize("kept", [0.3, 0.6, 0.95])
def test_a_damaged_avif_is_named(kept):
    content = io.BytesIO()
    Image.fromarray(UPRIGHT).save(content, "AVIF")
    whole = content.getvalue()
    start = whole[: min(int(kept * len(whole)), whole.index(b"mdat") + 8)]
    Path("photo.avif").write_bytes(start.ljust(len(whole), b"\0"))
    with pytest.raises(MetasplitError, match=r"photo\.avif"):
        decode("photo.avif", SHAPE)


def test_one_bit_strokes_are_averaged_when_shrunk():
    Image.fromarray(np.indices((40, 40)).sum(0) % 2 == 0).save("checks.png")
    np.testing.assert_allclose(decode("checks.png", ImageShape(4, 1)).pixels, 127, atol=2)


def test_the_pixel_limit_names_the_file(monkeypatch):
    COLOUR.save("large.png")
    monkeypatch.setattr(images, "MAX_PIXELS", 50)
    with pytest.raises(MetasplitError, match=r"large\.png has more than 50 pixels"):
        decode("large.png", SHAPE)


def test_glyphs_follow_their_seed():
    first, same, other = (np.asarray(next(glyph_rows(seed)).load()) for seed in (0, 0, 1))
    assert np.array_equal(first, same) and not np.array_equal(first, other)

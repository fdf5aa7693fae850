import numpy as np
import pytest
from PIL import Image

from metasplit.data import images
from metasplit.data.glyphs import glyph_splits
from metasplit.data.images import ImageShape, decode
from metasplit.errors import MetasplitError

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
    np.testing.assert_allclose(decode(name, SHAPE), np.broadcast_to(expected, (4, 4, 3)), atol=2)


def test_exif_orientation_is_applied():
    upright, exif = np.arange(48, dtype=np.uint8).reshape(4, 4, 3), Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(upright)).save("turned.png", exif=exif)
    np.testing.assert_array_equal(decode("turned.png", SHAPE), upright)


def test_one_bit_strokes_are_averaged_when_shrunk():
    Image.fromarray(np.indices((40, 40)).sum(0) % 2 == 0).save("checks.png")
    np.testing.assert_allclose(decode("checks.png", ImageShape(4, 1)), 127, atol=2)


def test_the_pixel_limit_names_the_file(monkeypatch):
    COLOUR.save("large.png")
    monkeypatch.setattr(images, "MAX_PIXELS", 50)
    with pytest.raises(MetasplitError, match=r"large\.png has more than 50 pixels"):
        decode("large.png", SHAPE)


def test_glyphs_follow_their_seed():
    first, same, other = (next(next(glyph_splits(seed, ImageShape(28, 1))).images)[1] for seed in (0, 0, 1))
    assert np.array_equal(first, same) and not np.array_equal(first, other)

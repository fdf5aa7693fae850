"""The starter set: invented characters, each a few pen strokes, drawn by an unsteady hand over a stray mark."""

import functools
from collections.abc import Iterator

import numpy as np
from PIL import Image, ImageDraw

from metasplit.data.rows import Row, Source

VERSION = 1  # raise it with any change to the drawing, so that cached stores are made again
CLASSES = {"train": 240, "val": 60, "test": 60}
DRAWINGS = 20
STROKES = 3
CANVAS = 64

_ALONG = np.linspace(0, 1, 9)[:, None]
_BEZIER = np.hstack([(1 - _ALONG) ** 2, 2 * _ALONG * (1 - _ALONG), _ALONG**2])


def glyph_source(seed: int) -> Source:
    where = f"generated from data.seed={seed}"
    return Source("generated", where, lambda: list(glyph_rows(seed)), is_packed=True, version=VERSION)


def glyph_rows(seed: int) -> Iterator[Row]:
    for number, (split, count) in enumerate(CLASSES.items()):
        rng = np.random.default_rng([seed, number])
        for name in (f"{split}-{index:03}" for index in range(count)):
            strokes = rng.uniform(-0.36, 0.36, (STROKES, 3, 2))
            for index in range(DRAWINGS):
                yield Row(f"{name}/{index}", name, split, functools.partial(_draw(strokes, rng).convert, "RGB"))


def _draw(strokes: np.ndarray, rng: np.random.Generator) -> Image.Image:
    slant = np.eye(2) + rng.normal(0, 0.1, (2, 2))
    written = (strokes + rng.normal(0, 0.025, strokes.shape)) @ slant + rng.uniform(-0.1, 0.1, 2)
    stray = rng.uniform(-0.4, 0.4, 2) + rng.uniform(-0.15, 0.15, (3, 2))
    image = Image.new("L", (CANVAS, CANVAS))
    pen, width = ImageDraw.Draw(image), int(rng.integers(2, 5))
    for controls in [*written, stray]:
        pen.line(((_BEZIER @ controls + 0.5) * CANVAS).ravel().tolist(), fill=255, width=width)
    return image

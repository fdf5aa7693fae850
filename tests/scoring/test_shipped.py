"""The weights that come with the package."""

from pathlib import Path

import numpy as np
import pytest

import metasplit
from metasplit.config.settings import Settings
from metasplit.runs.card import card_text
from metasplit.runs.folder import RunFolder
from metasplit.runs.shipped import SHIPPED, shipped_names
from metasplit.schema import build
from tests.helpers import REPOSITORY, write_classes


def stripes(rng, count, upright):
    """Both classes get the same widths, so that only the direction tells them apart."""
    phase, period = rng.uniform(0, 7, (count, 1)), np.linspace(1, 3, count)[:, None]
    waves = 128 + 100 * np.sin(np.arange(84) / period + phase)
    grey = waves[:, None, :, None] if upright else waves[:, :, None, None]
    return (grey + rng.uniform(-25, 25, (count, 84, 84, 3))).astype(np.uint8)


def test_they_are_under_3_mb_and_their_cards_are_those_of_kept_runs():
    assert sum(path.stat().st_size for path in SHIPPED.rglob("*") if path.is_file()) < 3e6
    kept = [RunFolder(path.parent).read(path) for path in (REPOSITORY / "results").rglob("results.json")]
    assert "mini-fast" in shipped_names()
    for name in shipped_names():
        card = metasplit.load_run(f"shipped:{name}").results
        assert any(run.items() <= card.items() for run in kept)
        page = (SHIPPED / name / "README.md").read_text(encoding="utf-8")
        assert page == card_text(name, build(Settings, card["settings"]), card)
        assert "non-commercial" in page
        assert ("precision=" in page) == (card["precision"] != "float32")  # which `auto` came to is no change


@pytest.mark.parametrize("name", shipped_names())
def test_they_label_new_pictures_and_write_nothing_beside_themselves(name):
    rng, before = np.random.default_rng(0), sorted(SHIPPED.rglob("*"))
    for folder in ("examples", "new"):
        write_classes(Path(folder), {"upright": stripes(rng, 5, True), "level": stripes(rng, 5, False)})
    predictions = metasplit.predict(f"shipped:{name}", "examples", "new")
    assert [one.label for one in predictions] == ["level"] * 5 + ["upright"] * 5
    assert sorted(SHIPPED.rglob("*")) == before

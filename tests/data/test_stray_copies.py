"""A few training pictures that have strayed into a test class."""

from pathlib import Path

import metasplit
from metasplit.config.composition import compose
from metasplit.data.episodes import Shape
from metasplit.data.open_episodes import open_episodes
from tests.helpers import make_pictures, write_split_folders


def test_they_are_not_scored_and_a_run_that_scored_them_is_not_taken_as_done(tiny):
    pictures = make_pictures()
    stray = pictures["train"]["n00000001"][0]
    pictures["test"]["n00000010"][3] = stray
    settings = tiny | {"data.root": str(write_split_folders(Path("root"), pictures)), "steps": 0}

    def is_drawn(**change):
        episodes = open_episodes(compose(settings | change).data)
        images = episodes.draw("test", 0, range(20), Shape(4, 7)).inputs.numpy()
        return (images == stray).all((2, 3, 4)).any()

    assert not is_drawn() and is_drawn(**{"data.legacy": True})
    assert metasplit.train(**settings).path != metasplit.train(**settings | {"data.legacy": True}).path

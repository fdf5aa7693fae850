import numpy as np
import pytest
import torch

from metasplit.data.episodes import Shape
from metasplit.data.linear_episodes import LinearEpisodes
from metasplit.data.settings import DataSettings
from metasplit.data.store_episodes import StoreEpisodes
from tests.helpers import store_of

SHAPE = Shape(3, 6)


@pytest.fixture
def source(tiny):
    return lambda **data: StoreEpisodes(store_of(tiny["data.root"], cache=tiny["data.cache"]), DataSettings(**data))


def test_an_episode_depends_on_seed_split_and_index_alone(source):
    episodes = source(augment=True, rotations=True)
    first = episodes.draw("train", 0, [3, 7], SHAPE).inputs[1]
    assert torch.equal(source(augment=True, rotations=True).draw("train", 0, [7], SHAPE).inputs[0], first)
    for other in (("val", 0, [7]), ("train", 1, [7]), ("train", 0, [8])):
        assert not torch.equal(episodes.draw(*other, SHAPE).inputs[0], first)


@pytest.mark.parametrize("split", ["train", "val", "test"])
def test_labels_are_true_and_fresh_and_no_image_repeats(source, pictures, split):
    class_of = {image.tobytes(): name for name, images in pictures[split].items() for image in images}
    labelled, seen = set(), set()
    for images, labels in zip(*source().draw(split, 0, range(150), SHAPE), strict=True):
        contents = [image.numpy().tobytes() for image in images]
        pairs = {(class_of[content], label) for content, label in zip(contents, labels.tolist(), strict=True)}
        assert len(pairs) == len({name for name, _ in pairs}) == 3
        assert len(set(contents)) == 18 and labels.tolist() == [0, 1, 2] * 6
        labelled, seen = labelled | pairs, seen | set(contents)
    assert len(labelled) == 3 * len(pictures[split])
    assert seen == set(class_of)


def test_rotations_turn_whole_training_classes_only(source, pictures):
    origin = {
        np.rot90(image, turns).tobytes(): (name, turns)
        for name, images in pictures["train"].items()
        for image in images
        for turns in range(4)
    }
    found = set()
    for images in source(rotations=True).draw("train", 0, range(60), SHAPE).inputs.numpy():
        classes = [{origin[image.tobytes()] for image in images[label::3]} for label in range(3)]
        assert [len(members) for members in classes] == [1, 1, 1]
        found = found.union(*classes)
    assert len(found) == 20
    plain, varied = source(), source(rotations=True, augment=True)
    assert torch.equal(plain.draw("val", 0, [0], SHAPE).inputs, varied.draw("val", 0, [0], SHAPE).inputs)


def test_augmentation_shifts_and_mirrors_the_same_images(source):
    plain, varied = (source(name="folder", augment=on).draw("train", 0, [0], SHAPE).inputs[0] for on in (False, True))
    kinds = set()
    for before, after in zip(plain, varied, strict=True):
        moves = [(r, c, mirror) for r in range(3) for c in range(3) for mirror in (False, True)]
        (kind,) = [
            (r, c, m)
            for r, c, m in moves
            if torch.equal(before[r : r + 14, c : c + 14], (after.flip(1) if m else after)[1:15, 1:15])
        ]
        kinds.add(kind)
    assert len(kinds) > 6


def test_linear_tasks_have_the_papers_distribution():
    episodes = LinearEpisodes(10, 0.5, 0)
    x, y, w = map(np.stack, zip(*(episodes.sample("train", 0, index, 5) for index in range(2000)), strict=True))
    assert ((w - episodes.centroid) ** 2).sum(1).mean() == pytest.approx(1, rel=0.05)
    assert (x.std(), (y - np.einsum("tnd,td->tn", x, w)).std()) == pytest.approx((1, 0.5), rel=0.03)

"""The published size of each benchmark, against which a user's copy is marked standard or not."""

from typing import NamedTuple

from metasplit.data.store import SPLITS, Store


class Standard(NamedTuple):
    classes: tuple[int, int, int]
    images: tuple[int, int, int]
    image_shape: tuple[int, int, int]


STANDARDS = {
    "mini-imagenet": Standard((64, 16, 20), (38_400, 9_600, 12_000), (84, 84, 3)),
    "tiered-imagenet": Standard((351, 97, 160), (448_695, 124_261, 206_209), (84, 84, 3)),
    "omniglot": Standard((1028, 172, 423), (20_560, 3_440, 8_460), (28, 28, 1)),  # Vinyals et al.
    "cifar-fs": Standard((64, 16, 20), (38_400, 9_600, 12_000), (32, 32, 3)),
}


def is_standard(name: str, store: Store) -> bool | None:
    """Whether the counts and, for pictures, their shape are the published ones; None where nothing is published."""
    if name not in STANDARDS:
        return None
    standard, sizes = STANDARDS[name], [store.sizes[split] for split in SPLITS]
    shape = store.examples.shape[1:] if store.has_pictures else standard.image_shape
    return standard == (tuple(map(len, sizes)), tuple(int(each.sum()) for each in sizes), shape)

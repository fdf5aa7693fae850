"""The settings of a data set."""

from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import BeforeValidator

from metasplit.errors import MetasplitError
from metasplit.schema import (
    NO_FLAG,
    NOTHING,
    WEIGHTS,
    Listed,
    PositiveCount,
    Range,
    RateOrZero,
    Section,
    Seed,
    limit,
    setting,
)

DataName = Literal[
    "glyphs",
    "mini-imagenet",
    "tiered-imagenet",
    "omniglot",
    "cifar-fs",
    "folder",
    "arrays",
    "linear",
    "sine",
    "taskset",
    "episodes",
]
Column = Annotated[str, BeforeValidator(lambda name: str(name) if type(name) is int else name)]
CONTENT = "data.fingerprint"
LEGACY_NAMES = ("folder", "omniglot")  # whose classes release 0.1 split at random, in another way
READING_KEYS = ("label_column", "ignore_columns", "class_depth", "whole_classes")  # that settle how files are read
REGRESSIONS = ("linear", "sine")
GIVEN = ("taskset", "episodes")  # by a program, as `episodes=`


@dataclass(frozen=True)
class DataSettings(Section):
    prefix = "data."
    name: DataName = setting("glyphs", WEIGHTS)
    root: str | None = setting(None, WEIGHTS, through=CONTENT)
    lists: str | None = setting(None, WEIGHTS, through=CONTENT)  # a folder of split lists that are not under the root
    cache: str = setting("data/cache", NOTHING)
    size: Annotated[PositiveCount, limit(2048)] = setting(28, WEIGHTS, through=CONTENT)
    # The share of a picture's shorter side that a central square keeps. Without it, the whole is squashed to a square.
    crop: Annotated[float, Range(0.1, 1)] | None = setting(None, WEIGHTS, through=CONTENT)
    channels: Annotated[Literal[1, 3], NO_FLAG] = setting(1, WEIGHTS, through=CONTENT)
    augment: bool = setting(False, WEIGHTS)
    rotations: bool = setting(False, WEIGHTS)
    seed: Seed = setting(0, WEIGHTS, through=CONTENT)  # of the glyphs, the linear centroid, and a random split
    # The share of one folder's classes for val, and again for test.
    holdout: Annotated[float, Range(0, 0.45)] = setting(0.2, WEIGHTS, through=CONTENT)
    # Whether a split that lies under or beside the root, and is not followed, stops the run.
    look_beside: bool = setting(True, WEIGHTS, through=CONTENT)
    # The label that the first of a list of class names belongs to, where the files do not show it.
    first_label: Annotated[Literal[0, 1], NO_FLAG] | None = setting(None, WEIGHTS, through=CONTENT)
    # The column of a table that has the classes: its name or, where there is no header, its number from 1.
    label_column: Column | None = setting(None, WEIGHTS, through=CONTENT)
    # Those of a table that are no features. Any list, even an empty one, says that all the others are.
    ignore_columns: Listed[Column] | None = setting(None, WEIGHTS, through=CONTENT)
    # Whether the classes are the folders themselves (1) or the folders inside them (2), where that is not plain.
    class_depth: Annotated[Literal[1, 2], NO_FLAG] | None = setting(None, WEIGHTS, through=CONTENT)
    # Takes all the images of each class in Ravi's lists, for folders that hold only the chosen ones.
    whole_classes: bool = setting(False, WEIGHTS, through=CONTENT)
    # Splits and names the classes as release 0.1 did, so that its runs keep their data.
    legacy: bool = setting(False, WEIGHTS, through=CONTENT)
    dim: Annotated[PositiveCount, limit(10**6)] = setting(20, WEIGHTS, through=CONTENT)
    n: Annotated[PositiveCount, limit(10**6)] = setting(20, WEIGHTS, through="n1")
    noise: RateOrZero = setting(0.0, WEIGHTS, through=CONTENT)
    # A run fills these two in from its data, so that its model can be built again without the data.
    shape: Listed[PositiveCount] | None = setting(None, WEIGHTS, through=CONTENT)  # of the model's input, if an array
    outputs: PositiveCount | None = setting(None, WEIGHTS, through=CONTENT)  # of a regression

    def __post_init__(self) -> None:
        if self.name in REGRESSIONS:
            object.__setattr__(self, "outputs", 1)
        if self.is_generated and self.root is not None:
            raise MetasplitError(
                f"data={self.name} is generated and would ignore data.root. Add data=folder, or the data set's name."
            )

    @property
    def is_generated(self) -> bool:
        return self.name in ("glyphs", *REGRESSIONS)

    @property
    def is_given(self) -> bool:
        return self.name in GIVEN

    @property
    def has_store(self) -> bool:
        """Otherwise each task is made when it is drawn."""
        return self.name not in (*REGRESSIONS, *GIVEN)

    @property
    def array_shape(self) -> tuple[int, ...] | None:
        """Of one input of the model. None for pictures, which have `size` and `channels`."""
        return (self.dim,) if self.name == "linear" else self.shape

    @property
    def task_size(self) -> int | None:
        """The examples of every task, for data that counts them as Bai et al.'s theory does, and not in shots."""
        return self.n if self.name == "linear" else None

    @property
    def may_split_at_random(self) -> bool:
        """A benchmark has a published split, so only one's own data may, and Omniglot, which has several."""
        return self.name in ("folder", "arrays", "omniglot")

    @property
    def may_be_mirrored(self) -> bool:
        """A character's mirror image is another character."""
        return self.name not in ("glyphs", "omniglot")

    @property
    def has_classes(self) -> bool:
        """Whether a task is examples of a few classes. Otherwise it is examples of one function to regress."""
        return self.outputs is None

    def task_shape(self, way: int, per_class: int) -> tuple[int, int]:
        """What a task of that shape comes to. Without classes, its examples count as one class."""
        return (way, per_class) if self.has_classes else (1, self.task_size or per_class)

"""The settings of a data set."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from metasplit.errors import MetasplitError
from metasplit.schema import NOTHING, WEIGHTS, NonNegative, PositiveCount, Range, Section, Seed, setting

DataName = Literal["glyphs", "mini-imagenet", "tiered-imagenet", "omniglot", "cifar-fs", "folder", "linear", "taskset"]
CONTENT = "data.fingerprint"
DEALT = ("folder", "omniglot")


@dataclass(frozen=True)
class DataSettings(Section):
    prefix = "data."
    name: DataName = setting("glyphs", WEIGHTS)
    root: str | None = setting(None, WEIGHTS, through=CONTENT)
    lists: str | None = setting(None, WEIGHTS, through=CONTENT)  # a folder of split lists that are not under the root
    cache: str = setting("data/cache", NOTHING)
    size: PositiveCount = setting(28, WEIGHTS, through=CONTENT)
    channels: Literal[1, 3] = setting(1, WEIGHTS, through=CONTENT)
    augment: bool = setting(False, WEIGHTS)
    rotations: bool = setting(False, WEIGHTS)
    seed: Seed = setting(0, WEIGHTS, through=CONTENT)  # of the glyphs, the linear centroid, and splits dealt here
    # The share of one folder's classes for val, and again for test.
    holdout: Annotated[float, Range(0, 0.45)] = setting(0.2, WEIGHTS, through=CONTENT)
    # Whether a split that lies just outside the root stops the run.
    look_beside: bool = setting(True, WEIGHTS, through=CONTENT)
    # The label that the first of a list of class names belongs to, where the files do not show it.
    first_label: Literal[0, 1] | None = setting(None, WEIGHTS, through=CONTENT)
    # Deals and names the classes as release 0.1 did, so that its runs keep their split.
    legacy: bool = setting(False, WEIGHTS, through=CONTENT)
    dim: PositiveCount = setting(20, WEIGHTS, through=CONTENT)
    n: PositiveCount = setting(20, WEIGHTS, through="n1")
    noise: NonNegative = setting(0.0, WEIGHTS, through=CONTENT)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.is_generated and self.root is not None:
            raise MetasplitError(
                f"data={self.name} is generated and would ignore data.root. Add data=folder, or the data set's name."
            )

    @property
    def is_generated(self) -> bool:
        return self.name in ("glyphs", "linear")

    @property
    def may_be_dealt(self) -> bool:
        """A benchmark has a published split, so only own images are dealt, and Omniglot, which has several."""
        return self.name in DEALT

    @property
    def has_classes(self) -> bool:
        """Whether a task is images of a few classes. Otherwise it is `n` examples of one function to regress."""
        return self.name != "linear"

    def task_shape(self, way: int, per_class: int) -> tuple[int, int]:
        """What a task of that shape comes to. Without classes, its examples count as one class."""
        return (way, per_class) if self.has_classes else (1, self.n)


def with_its_own_split(stored: Mapping[str, Any]) -> dict[str, Any]:
    """A run's stored settings. Those from before `data.legacy` existed get it, since their classes were dealt so."""
    return {**stored, "data": {"legacy": stored["data"]["name"] in DEALT, **stored["data"]}}

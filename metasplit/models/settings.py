"""The settings of a model."""

from dataclasses import dataclass
from typing import Any, Literal

from metasplit.schema import WEIGHTS, Positive, PositiveCount, Section, setting


@dataclass(frozen=True)
class ModelSettings(Section):
    prefix = "model."
    name: str = setting("conv4", WEIGHTS)
    filters: PositiveCount = setting(32, WEIGHTS)
    feature_length: Positive | None = setting(None, WEIGHTS, added=True)
    # The rest describe a user's own module.
    _target_: str | None = setting(None, WEIGHTS)
    args: dict[str, Any] = setting(dict, WEIGHTS)
    head: str | None = setting(None, WEIGHTS)
    adapt: tuple[str, ...] | None = setting(None, WEIGHTS)
    shared: tuple[str, ...] = setting((), WEIGHTS)
    batch_norm: Literal["batch", "frozen"] = setting("batch", WEIGHTS)
    mean: tuple[float, ...] = setting((0.0,), WEIGHTS)
    std: tuple[Positive, ...] = setting((1.0,), WEIGHTS)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self._target_ is not None and self.name == "conv4":
            object.__setattr__(self, "name", self._target_)

    def uses(self, key: str) -> bool:
        """Whether this model reads the key. A built-in one reads its width and its features' length alone."""
        return key == "feature_length" or (key == "filters") == (self._target_ is None)

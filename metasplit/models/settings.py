"""The settings of a model."""

from dataclasses import dataclass
from typing import Any, Literal

from metasplit.schema import WEIGHTS, Count, Positive, PositiveCount, Section, setting

MODULES = ("resnet12", "timm")  # built in, but run as a user's own module is
CONV4_KEYS = ("filters", "feature_blur", "prior_images")


@dataclass(frozen=True)
class ModelSettings(Section):
    prefix = "model."
    name: str = setting("conv4", WEIGHTS)
    filters: PositiveCount = setting(32, WEIGHTS)
    feature_length: Positive | None = setting(None, WEIGHTS, added=True)
    feature_blur: bool = setting(False, WEIGHTS, added=True)
    prior_images: Count = setting(0, WEIGHTS, added=True)
    # The rest describe an nn.Module.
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

    def is_built_in(self, *names: str) -> bool:
        return self._target_ is None and self.name in names

    def uses(self, key: str) -> bool:
        """Whether this model reads the key. A module ignores Conv-4's, which a recipe may set."""
        is_module = self._target_ is not None or self.name in MODULES
        return key == "feature_length" or (key in CONV4_KEYS) != is_module

    def has(self, key: str) -> bool:
        """Whether the key is switched on, and this model reads it."""
        return bool(getattr(self, key)) and self.uses(key)

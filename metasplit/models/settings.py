"""The settings of a model, and of the encoder in front of it."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator

from metasplit.schema import WEIGHTS, Count, Listed, Positive, PositiveCount, Rate, Section, limit, setting

MODULES = ("resnet12", "timm")  # built in, but run as a user's own module is
DEFAULT_MODELS = ("conv4", "projection", "mlp")  # for pictures, vectors and regression
SHORT_NAMES = {"dinov2": ("vit_small_patch14_dinov2.lvd142m", 224)}
CONV4_KEYS = ("filters", "feature_blur", "prior_images")
# The layers of an nn.Sequential are named 0, 1 and so on, which the command line reads as numbers.
LayerName = Annotated[str, BeforeValidator(lambda name: str(name) if type(name) is int else name)]


@dataclass(frozen=True)
class ModelSettings(Section):
    prefix = "model."
    name: str = setting("conv4", WEIGHTS)
    filters: Annotated[PositiveCount, limit(4096)] = setting(32, WEIGHTS)
    feature_length: Rate | None = setting(None, WEIGHTS)
    feature_blur: bool = setting(False, WEIGHTS)
    prior_images: Count = setting(0, WEIGHTS)
    # The rest describe an nn.Module.
    _target_: str | None = setting(None, WEIGHTS)
    args: dict[str, Any] = setting(dict, WEIGHTS)
    head: LayerName | None = setting(None, WEIGHTS)
    adapt: Listed[LayerName] | None = setting(None, WEIGHTS)
    shared: Listed[LayerName] = setting((), WEIGHTS)
    batch_norm: Literal["batch", "frozen"] = setting("batch", WEIGHTS)
    mean: Listed[float] = setting((0.0,), WEIGHTS)
    std: Listed[Positive] = setting((1.0,), WEIGHTS)

    def __post_init__(self) -> None:
        if self._target_ is not None and self.name in DEFAULT_MODELS:
            object.__setattr__(self, "name", self._target_)

    @property
    def is_module(self) -> bool:
        return self._target_ is not None or self.name in MODULES

    def is_built_in(self, *names: str) -> bool:
        return self._target_ is None and self.name in names

    def uses(self, key: str) -> bool:
        """Whether this model reads the key. The others ignore Conv-4's, which a recipe may set."""
        if key == "prior_images" and self.is_built_in("resnet12"):
            return self.batch_norm == "batch"
        if key in CONV4_KEYS:
            return self.is_built_in("conv4")
        return key == "feature_length" or self.is_module or (key == "args" and self.name == "mlp")

    def has(self, key: str) -> bool:
        """Whether the key is switched on, and this model reads it."""
        return bool(getattr(self, key)) and self.uses(key)


@dataclass(frozen=True)
class PerceptronSettings(Section):
    prefix = "model.args."
    widths: Listed[Annotated[PositiveCount, limit(2**16)]] = ()  # none is two layers as wide as the input, 40 to 256


@dataclass(frozen=True)
class EncoderSettings(Section):
    """A frozen model in front of all others, which turns pictures into vectors."""

    prefix = "encoder."
    name: str | None = setting(None, WEIGHTS)
    size: Annotated[PositiveCount, limit(2048)] | None = setting(None, WEIGHTS)  # None is the encoder's own
    fingerprint: str | None = setting(None, WEIGHTS)  # of its weights; a run fills it in, and then refuses others

    def __post_init__(self) -> None:
        if self.name in SHORT_NAMES:
            name, size = SHORT_NAMES[self.name]
            object.__setattr__(self, "name", name)
            object.__setattr__(self, "size", self.size or size)

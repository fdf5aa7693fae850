"""Declares settings as dataclasses, and has pydantic check values against them."""

import dataclasses
import difflib
import enum
import functools
import json
import math
import operator
import os
import reprlib
from collections.abc import Callable, Iterator, Mapping
from typing import Annotated, Any, ClassVar, NamedTuple, TypeVar

from annotated_types import Ge, GroupedMetadata, Gt, Le
from pydantic import AfterValidator, BeforeValidator, ConfigDict, TypeAdapter, ValidationError, ValidationInfo

from metasplit.errors import MetasplitError

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class Range(GroupedMetadata):
    low: float
    high: float = math.inf
    strict: bool = False

    def __iter__(self) -> Iterator[object]:
        yield Gt(self.low) if self.strict else Ge(self.low)
        if self.high < math.inf:
            yield Le(self.high)
        yield NO_FLAG


def limit(largest: float, smallest: float = 0) -> AfterValidator:
    """Against values that could only overflow or fill the memory. Whatever a stored run holds is still read."""

    def check(value: float, info: ValidationInfo) -> float:
        if value and info.context != "stored" and not smallest <= value <= largest:
            raise ValueError(f"from {smallest:g} to {largest:g}" if smallest else f"at most {largest:,}")
        return value

    return AfterValidator(check)


def _refuse_flag(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("a number")
    return value


NO_FLAG = BeforeValidator(_refuse_flag)  # to Python, true is 1
IN_FLOAT32 = limit(1e38, 1e-38)  # anything further out is infinite or zero there
Count = Annotated[int, Range(0)]
PositiveCount = Annotated[int, Range(1)]
Seed = Annotated[int, Range(0, 2**63 - 1)]
Positive = Annotated[float, Range(0, strict=True)]
NonNegative = Annotated[float, Range(0)]
Fraction = Annotated[float, Range(0, 1)]
Rate = Annotated[Positive, IN_FLOAT32]
RateOrZero = Annotated[NonNegative, IN_FLOAT32]
Listed = Annotated[tuple[T, ...], BeforeValidator(lambda value: value if isinstance(value, list | tuple) else [value])]
"""A list, or one value for a list of one."""

_adapter: Callable[[Any], TypeAdapter[Any]] = functools.cache(TypeAdapter)
_BRIEF = reprlib.Repr()
_BRIEF.maxstring, _BRIEF.maxlevel = 100, 2
_PLAIN_WORDS = {
    "a valid integer": "a whole number",
    "a valid number": "a number",
    "a valid boolean": "true or false",
    "a valid string": "text",
    "a valid dictionary": "a group of settings",
    "greater than or equal to": "at least",
    "less than or equal to": "at most",
    "greater than": "above",
}


class Affects(enum.IntEnum):
    """The earliest thing that a setting changes. Each changes those below it too."""

    NOTHING = 0
    TEST_SCORE = 1
    CHECKPOINT = 2
    WEIGHTS = 3


NOTHING, TEST_SCORE, CHECKPOINT, WEIGHTS = Affects


class Role(NamedTuple):
    """How a setting enters the identity of a run."""

    affects: Affects
    through: str | None = None
    """The key that stands in for it, as the fingerprint of the data does for its path."""


def setting(default: Any, affects: Affects, *, through: str | None = None) -> Any:
    """A field of a run's settings. A callable `default` makes the default."""
    metadata = {"role": Role(affects, through)}
    if callable(default):
        return dataclasses.field(default_factory=default, metadata=metadata)
    return dataclasses.field(default=default, metadata=metadata)


class Section:
    """Base of the frozen settings dataclasses. `prefix` is how their keys begin on the command line."""

    prefix: ClassVar[str] = ""
    __pydantic_config__ = ConfigDict(extra="forbid", allow_inf_nan=False, defer_build=True)


def build(cls: type[T], values: Mapping[str, Any], stored: bool = False) -> T:
    """A section from nested mappings, which is the one place where values are checked. `stored` lifts the limits."""
    values = _plain(values)
    if empty := [
        key for key, value in flatten(values).items() if isinstance(value, str) and not value and key in keys(cls)
    ]:
        raise MetasplitError(f"{empty[0]} is empty. Give it a value, or leave it out.")
    try:
        return _adapter(cls).validate_python(values, context="stored" if stored else None)
    except ValidationError as error:
        raise MetasplitError(_explained(error, cls)) from None


def keys(cls: Any) -> list[str]:
    """Every dotted key of a settings dataclass."""
    return list(_leaves(cls, cls.prefix))


def roles(cls: Any) -> dict[str, Role]:
    return {key: field.metadata["role"] for key, field in _leaves(cls, cls.prefix).items()}


def recorded(section: Section) -> dict[str, Any]:
    """The settings that the identity of a run holds under their own dotted keys."""
    own = [key for key, role in roles(type(section)).items() if role.affects and not role.through]
    return flatten({key: operator.attrgetter(key.removeprefix(section.prefix))(section) for key in own})


def suggestion(word: str, known: list[str]) -> str:
    close = difflib.get_close_matches(word, known, n=1)
    return f" Did you mean {close[0]}?" if close else " `--help` lists the settings."


def flatten(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """{"a": {"b": 1}} becomes {"a.b": 1}."""
    flat = {}
    for name, value in values.items():
        flat.update(flatten(value, f"{prefix}{name}.") if isinstance(value, Mapping) else {f"{prefix}{name}": value})
    return flat


def as_typed(value: Any) -> str:
    """As it stands after `key=` on the command line."""
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"), default=str)


def merge(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """A copy of `base` with `changes`, whose keys may be nested or dotted."""
    merged = dict(base)
    for key, value in changes.items():
        name, _, rest = str(key).partition(".")
        change = {rest: value} if rest else value
        earlier = merged.get(name)
        merged[name] = (
            merge(earlier if isinstance(earlier, Mapping) else {}, change) if isinstance(change, Mapping) else change
        )
    return merged


def _leaves(cls: Any, prefix: str) -> dict[str, dataclasses.Field[Any]]:
    leaves: dict[str, dataclasses.Field[Any]] = {}
    for field in dataclasses.fields(cls):
        key = prefix + field.name
        leaves |= _leaves(field.type, f"{key}.") if dataclasses.is_dataclass(field.type) else {key: field}
    return leaves


def _plain(value: Any) -> Any:
    """Paths as text, and NumPy's scalars, from a loop in a notebook, as Python's."""
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value.item() if getattr(value, "shape", None) == () else value


def _explained(error: ValidationError, cls: Any) -> str:
    """The first fault, by its key. A union has one for each of its members."""
    known, faults = keys(cls), error.errors()
    paths = [cls.prefix + ".".join(map(str, fault["loc"])) for fault in faults]
    if faults[0]["type"] in ("unexpected_keyword_argument", "invalid_key"):
        return f"There is no setting {paths[0]}.{suggestion(paths[0], known)}"
    key = next((key for key in known if f"{paths[0]}.".startswith(f"{key}.")), paths[0])
    wanted = [_wanted(fault) for fault, path in zip(faults, paths, strict=True) if f"{path}.".startswith(f"{key}.")]
    return f"{key} must be {', or '.join(dict.fromkeys(wanted))}, not {_BRIEF.repr(faults[0]['input'])}."


def _wanted(fault: Any) -> str:
    if fault["type"] == "value_error":
        return str(fault["ctx"]["error"])
    if fault["type"] == "literal_error":
        return fault["ctx"]["expected"].replace("'", "")
    if fault["type"] == "dataclass_type":
        return "a group of settings"
    wanted = fault["msg"].removeprefix("Input should be ").partition(",")[0]
    return functools.reduce(lambda text, words: text.replace(*words), _PLAIN_WORDS.items(), wanted)

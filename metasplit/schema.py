"""Checks settings against their dataclass annotations, with messages that name the key."""

import contextlib
import dataclasses
import difflib
import enum
import functools
import json
import math
import operator
import os
import reprlib
import sys
import types
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, TypeVar, Union, get_args, get_origin, get_type_hints

from metasplit.errors import MetasplitError

T = TypeVar("T")


class Range(NamedTuple):
    low: float
    high: float = math.inf
    strict: bool = False

    def __contains__(self, value: Any) -> bool:
        return (self.low < value if self.strict else self.low <= value) and value <= self.high

    def __str__(self) -> str:
        if self.high < math.inf:
            return f"from {self.low} to {self.high}"
        return f"above {self.low}" if self.strict else f"of at least {self.low}"


Count = Annotated[int, Range(0)]
PositiveCount = Annotated[int, Range(1)]
Seed = Annotated[int, Range(0, 2**63 - 1)]
Positive = Annotated[float, Range(0, strict=True)]
NonNegative = Annotated[float, Range(0)]
Fraction = Annotated[float, Range(0, 1)]

_NOUNS = {int: "a whole number", float: "a number", bool: "true or false", str: "text", type(None): "null"}
_BRIEF = reprlib.Repr()
_BRIEF.maxstring, _BRIEF.maxlevel = 100, 2
_hints = functools.cache(functools.partial(get_type_hints, include_extras=True))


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
    added: bool = False
    """Whether it came after the first release. It is then left out at its default, so that old runs are found."""


def setting(default: Any, affects: Affects, *, through: str | None = None, added: bool = False) -> Any:
    """A field of a run's settings. A callable `default` makes the default."""
    metadata = {"role": Role(affects, through, added)}
    if callable(default):
        return dataclasses.field(default_factory=default, metadata=metadata)
    return dataclasses.field(default=default, metadata=metadata)


class Section:
    """Base of the frozen settings dataclasses. `prefix` is how their keys begin on the command line."""

    prefix: ClassVar[str] = ""

    def __post_init__(self) -> None:
        for name, hint in _fields(type(self)).items():
            object.__setattr__(self, name, _checked(self.prefix + name, getattr(self, name), hint))


def build(cls: type[T], values: Mapping[str, Any], prefix: str = "") -> T:
    """A dataclass from nested mappings. Unknown keys are refused."""
    hints = _fields(cls)
    arguments = {}
    for name, value in values.items():
        if name not in hints:
            raise MetasplitError(
                f"There is no setting {prefix}{name}.{suggestion(prefix + str(name), keys(cls, prefix))}"
            )
        if dataclasses.is_dataclass(hints[name]) and isinstance(value, Mapping):
            arguments[name] = build(hints[name], value, f"{prefix}{name}.")
        else:
            arguments[name] = _checked(prefix + name, value, hints[name])
    return cls(**arguments)


def keys(cls: Any, prefix: str = "") -> list[str]:
    """Every dotted key of a settings dataclass."""
    return list(_leaves(cls, prefix))


def roles(cls: Any) -> dict[str, Role]:
    return {key: field.metadata["role"] for key, field in _leaves(cls, cls.prefix).items()}


def recorded(section: Section) -> dict[str, Any]:
    """The settings that the identity of a run holds under their own dotted keys."""
    values = {}
    for key, field in _leaves(type(section), section.prefix).items():
        role, value = field.metadata["role"], operator.attrgetter(key.removeprefix(section.prefix))(section)
        default = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
        if role.affects and not role.through and not (role.added and value == default):
            values[key] = value
    return flatten(values)


def _leaves(cls: Any, prefix: str) -> dict[str, dataclasses.Field[Any]]:
    leaves: dict[str, dataclasses.Field[Any]] = {}
    for field in dataclasses.fields(cls):
        key, hint = prefix + field.name, _hints(cls)[field.name]
        leaves |= _leaves(hint, f"{key}.") if dataclasses.is_dataclass(hint) else {key: field}
    return leaves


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


def _fields(cls: Any) -> dict[str, Any]:
    return {field.name: _hints(cls)[field.name] for field in dataclasses.fields(cls)}


def _checked(key: str, value: Any, hint: Any) -> Any:
    try:
        return _converted(value, hint)
    except ValueError:
        raise MetasplitError(f"{key} must be {_describe(hint)}, not {_BRIEF.repr(value)}.") from None


def _converted(value: Any, hint: Any) -> Any:
    origin, arguments = get_origin(hint), get_args(hint)
    if hasattr(value, "dtype") and hasattr(value, "item"):  # a NumPy scalar, from a loop in a notebook
        value = value.item()
    if origin in (Union, types.UnionType):
        for option in arguments:
            with contextlib.suppress(ValueError):
                return _converted(value, option)
    elif origin is Annotated:
        value = _converted(value, arguments[0])
        if value in arguments[1]:
            return value
    elif origin is Literal:
        if value in arguments and not isinstance(value, bool):
            return value
    elif origin is tuple and value is not None:
        return tuple(_converted(item, arguments[0]) for item in (value if isinstance(value, list | tuple) else [value]))
    elif hint in (int, float):
        if type(value) in (int, float) and abs(value) <= sys.float_info.max and (hint is float or value == int(value)):
            return hint(value)
    elif hint is str and isinstance(value, os.PathLike):
        return os.fspath(value)
    elif isinstance(value, origin or hint) and value != "":
        return value
    raise ValueError


def _describe(hint: Any) -> str:
    origin, arguments = get_origin(hint), get_args(hint)
    if origin in (Union, types.UnionType):
        return ", or ".join(map(_describe, arguments))
    if origin is Annotated:
        return f"{_describe(arguments[0])} {arguments[1]}"
    if origin is Literal:
        return "one of " + ", ".join(map(str, arguments))
    return "a list" if origin is tuple else _NOUNS.get(hint, "a group of settings")

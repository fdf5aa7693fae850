"""`key=value` arguments for the commands that need no config files. Unlike Hydra's grammar, any path can be typed."""

import dataclasses
import sys
from collections.abc import Sequence
from typing import Any, TypeVar

import yaml

from metasplit.errors import MetasplitError
from metasplit.paths import user_path
from metasplit.schema import build, flatten

PATH_KEYS = (
    "run",
    "runs",
    "support",
    "query",
    "classifier",
    "save",
    "output",
    "out",
    "init_from",
    "extend",
    "data.root",
    "data.lists",
    "data.cache",
)
T = TypeVar("T")


def parse(arguments: Sequence[str], usage: str | None) -> dict[str, Any]:
    if {"-h", "--help"} & set(arguments):
        print(usage)
        sys.exit()
    values = {}
    for argument in arguments:
        key, equals, text = argument.lstrip("+").partition("=")
        if not equals or key.startswith("-"):
            raise MetasplitError(f"{argument!r} is not key=value. `--help` lists the settings.")
        values[key] = _value(key, text)
        if key in PATH_KEYS and values[key]:
            user_path(key, values[key])
    return values


def parse_into(cls: type[T], arguments: Sequence[str], usage: str | None) -> T:
    defaults = flatten(dataclasses.asdict(cls()))  # type: ignore[call-overload]
    listed = "".join(
        f"\n  {key}={yaml.safe_dump([value], default_flow_style=True)[1:-2]}" for key, value in defaults.items()
    )
    return build(cls, parse(arguments, f"{usage}\n\nSettings, with their defaults:{listed}"))


def required(values: dict[str, Any], key: str, what: str) -> str:
    if not values.get(key):
        raise MetasplitError(f"Give {key}=, {what}.")
    return values.pop(key)


def listed(key: str, value: Any) -> Any:
    """1,5 as [1, 5]."""
    return [_value(key, part) for part in value.split(",")] if isinstance(value, str) and "," in value else value


def is_quoted(text: str) -> bool:
    return len(text) > 1 and text[0] == text[-1] and text[0] in "'\""


def _value(key: str, text: str) -> Any:
    if key in PATH_KEYS and text != "null":
        return text[1:-1] if is_quoted(text) else text
    for read in (int, float, yaml.safe_load):
        try:
            return read(text)
        except (ValueError, RecursionError, yaml.YAMLError):
            continue
    return text

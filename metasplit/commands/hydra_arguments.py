"""Smooths the edges of Hydra's command line: paths that it refuses, lists that it misreads, and its errors."""

import argparse
import contextlib
import os
import re
from collections.abc import Iterator, Sequence
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString, ValueType
from hydra.errors import MissingConfigException, OverrideParseException

from metasplit.commands.arguments import PATH_KEYS, is_quoted
from metasplit.config.composition import CHOICES, GROUPS, implied_choices, options
from metasplit.config.settings import Settings
from metasplit.errors import MetasplitError
from metasplit.schema import keys, suggestion

OPTIONAL_GROUPS = tuple(choice for choice in CHOICES if choice != "recipe")


@contextlib.contextmanager
def lazy_help_allowed() -> Iterator[None]:
    """From Python 3.14 argparse insists that a help text is a string, and one of Hydra 1.3's is not."""
    parser: Any = argparse.ArgumentParser
    parser._check_help = lambda *_: None  # it only hides the method of the base class
    try:
        yield
    finally:
        del parser._check_help


def with_implied_choices(arguments: Sequence[str]) -> list[str]:
    """`encoder=` also takes the name of any timm model, for which there is no file."""
    changed, typed = list(arguments), {}
    for index, argument in enumerate(arguments):
        key, equals, text = argument.partition("=")
        if key == "encoder" and not set(text.split(",")) <= set(options("encoder")):
            if text != "null" and {"none", "null"} & set(text.split(",")):
                raise MetasplitError(f"{argument} mixes runs with and without an encoder. Make it two sweeps.")
            key, text = ("encoder", "none") if text == "null" else ("encoder.name", text)
            changed[index] = f"{key}={text}"
        if equals:
            typed[key.lstrip("+")], last = text, index
    if implied := implied_choices(typed) if "extend" not in typed else []:
        changed[last + 1 : last + 1] = implied  # Hydra wants its overrides side by side
    return changed


def quote_paths(arguments: Sequence[str]) -> list[str]:
    """In a sweep, a comma still separates values, unless the path exists as typed."""
    sweep = bool({"-m", "--multirun"} & set(arguments))
    quoted = []
    for argument in arguments:
        key, _, text = argument.partition("=")
        if key in PATH_KEYS and text not in ("", "null") and not is_quoted(text):
            parts = text.split(",") if sweep and not os.path.exists(text) else [text]
            argument = f"{key}=" + ",".join(QuotedString(part, Quote.single).with_quotes() for part in parts)
        if key.lstrip("+") in OPTIONAL_GROUPS and text == "null":  # which Hydra takes only from a config file
            argument = f"{key}=[]"
        # A module's and a method's arguments are the user's own, so they need no "+".
        quoted.append("++" + argument if key.startswith(("model.args.", "method.args.")) else argument)
    return quoted


def refuse_what_hydra_trips_on(arguments: Sequence[str]) -> None:
    for argument in arguments:
        if not re.match(r"[+~]*[\w.]+=", argument):
            continue
        try:
            override = OverridesParser.create().parse_override(argument)
        except (ValueError, RecursionError):
            raise MetasplitError(f"Cannot read {argument!r}: its value is too long.") from None
        group = override.key_or_group
        if group in (*GROUPS, *CHOICES) and override.value_type != ValueType.GLOB_CHOICE_SWEEP:  # it finds only options
            swept = override.sweep_iterator() if override.is_choice_sweep() else [override.value()]
            for value in (item for each in swept for item in (each if isinstance(each, list) else [each])):
                if isinstance(value, int | float | list | None) and not override.is_delete():
                    known = options(group)
                    remedy = (
                        "It can only be null, and not in a list"
                        if group == "tuned"
                        else f"Choose from {', '.join(known)}"
                    )
                    raise MetasplitError(f"There is no {group}={'null' if value is None else value}. {remedy}.")


def explain(error: Exception) -> str:
    message = str(error).strip()
    if isinstance(error, MissingConfigException) and str(error.missing_cfg_file).startswith("hydra/"):
        return f"{message.splitlines()[0]}. Its plugin may be missing: install the extra joblib, slurm or optuna."
    if isinstance(error, MissingConfigException) and error.options:
        group, _, option = str(error.missing_cfg_file).rpartition("/")
        return f"There is no {group}={option}. Choose from {', '.join(error.options)}."
    if isinstance(error, OverrideParseException):
        return f"Cannot read {error.override!r}. Write key=value or, with special characters, key='\"value\"'."
    if match := re.match(r"Could not override '([^']+)'", message):
        known = [*keys(Settings), *GROUPS, "recipe", "experiment"]
        return f"There is no setting {match[1]}.{suggestion(match[1], known)}"
    if match := re.match(r"Ambiguous value for argument '(.+)'", message):
        return f"{match[1]} lists several values. Add -m to sweep over them."
    return message.splitlines()[0].rpartition("MetasplitError raised while resolving interpolation: ")[2]

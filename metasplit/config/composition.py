"""Builds settings from the files in `configs/` as the command line does, but without Hydra."""

import functools
import inspect
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import yaml

from metasplit.config.automatic import FOLLOWERS, settings_from
from metasplit.config.settings import Settings
from metasplit.errors import MetasplitError
from metasplit.importing import locate
from metasplit.schema import flatten, merge

_PACKAGE = Path(__file__).parent.parent
CONFIGS = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"  # wheel or clone
GROUPS = {"model": "conv4", "data": "glyphs", "method": "train-train"}
DEFAULT_RECIPE = "auto"

Case = dict[str, Any]


def compose(overrides: Mapping[str, Any], with_data: bool = True) -> Settings:
    """`method`, `data` and `model` name config files, alone or as the `name` in a mapping. Keys may be dotted.

    Without data, no data set and no recipe changes the defaults.
    """
    changes, chosen = nested(overrides), dict(GROUPS)
    cases = _cases(changes.pop("recipe", DEFAULT_RECIPE), changes.pop("tuned", True)) * with_data
    values: dict[str, Any] = {}
    for group in GROUPS if with_data else ["method"]:
        section = changes.get(group, {})
        if not isinstance(section, dict):
            raise MetasplitError(f"{group} must be a name or a mapping, not {section!r}.")
        if section.get("_target_") and "name" not in section:
            continue
        if "rule" in section and "name" not in section:
            raise MetasplitError("A method with a rule of its own needs a method.name, under which it is recorded.")
        chosen[group] = section.get("name", chosen[group])
        is_own = "rule" in section or "_target_" in section
        if not is_own or chosen[group] in options(group):
            values = merge(values, _read(group, chosen[group]))
    for data, method in ((None, None), (chosen["data"], None), (chosen["data"], chosen["method"])):
        values = merge(values, recipe_layer(cases, data, method))
    return settings_from(merge(values, changes))


def departures(settings: Settings, choices: Mapping[str, str]) -> dict[str, Any]:
    """The dotted keys to give beside these `choices` of groups and recipe, so that they come to `settings`."""
    wanted, usual = flatten(asdict(settings)), flatten(asdict(compose(choices)))
    changes = {key: value for key, value in wanted.items() if key not in FOLLOWERS and usual.get(key, ...) != value}
    if usual["most_epochs"]:  # which came with its `steps=up-to-N`, and goes with it
        changes |= {"steps": settings.steps, "most_epochs": settings.most_epochs}
        changes = {key: value for key, value in changes.items() if key != "most_epochs" or value}
    leading = {key: wanted[key] for key in ("lam", "model.feature_length", "way", "train_way")}
    following = flatten(asdict(compose({**choices, **leading})))
    changes |= {key: wanted[key] for key in FOLLOWERS if wanted[key] != following[key]}
    return {key: wanted[key] for key in wanted if key in changes}


def nested(overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Keywords as nested mappings, in which `data="folder"` is `data.name` and `method=ProtoNet` is its path."""
    changes: dict[str, Any] = {}
    for key, value in overrides.items():
        if key == "method" and not isinstance(value, str | Mapping | None):
            value = {"rule": _path_of(value), "name": own_name(value.__name__.lower())}
        changes = merge(changes, {key: {"name": value} if key in GROUPS and isinstance(value, str) else value})
    return changes


def own_name(name: str) -> str:
    """Under a built-in method's name, a user's would get that one's settings, and its row in a report."""
    return f"own-{name}" if name in options("method") else name


def options(group: str) -> list[str]:
    return sorted(path.stem for path in (CONFIGS / group).glob("*.yaml"))


@functools.cache
def recipes() -> dict[str, list[Case]]:
    """The file's, and the default, which takes each data set's cases from one of those."""
    named = yaml.safe_load((CONFIGS / "recipes.yaml").read_text(encoding="utf-8"))
    by_data = [
        case | {"data": [data for data in case["data"] if data in data_sets]}
        for recipe, data_sets in named[DEFAULT_RECIPE].items()
        for case in named[recipe]
    ]
    return named | {DEFAULT_RECIPE: by_data}


def recipe_layer(cases: list[Case], data: str | None, method: str | None) -> dict[str, Any]:
    """What a recipe sets for everything, for a data set, or for a method on a data set."""
    values: dict[str, Any] = {}
    for case in cases:
        if "method" in case:
            holds = method in case["method"] and data in case.get("data", [data])
        else:
            holds = method is None and data in case.get("data", [None])
        values = merge(values, case["set"] if holds else {})
    return values


def _path_of(rule: Any) -> str:
    """A run stores the path alone, so it must lead back to this very object."""
    if not (inspect.isclass(rule) or inspect.isfunction(rule)):
        raise MetasplitError(
            f"method must be a name, a mapping, a class or a function, not a {type(rule).__name__} object. "
            "A class takes its keywords from method.args."
        )
    path = f"{rule.__module__}.{rule.__qualname__}"
    if "<" in path or locate("method", path) is not rule:
        raise MetasplitError(
            f"A run stores its method by name, and {path} does not lead to the one given. Define it at the top level "
            'of a file or notebook, or assign it there and give method={"name": NAME, "rule": "module.variable"}.'
        )
    return path


def _cases(recipe: Any, tuned: Any) -> list[Case]:
    known = recipes()
    if recipe not in (*known, None):
        raise MetasplitError(f"There is no recipe={recipe}. Choose from {', '.join(known)}.")
    if tuned not in (True, None):
        raise MetasplitError(f"tuned can only be null, not {tuned!r}. Choose the settings with recipe=.")
    return [case for case in known.get(recipe, []) if tuned or "method" not in case]


@functools.cache
def _read(group: str, name: str) -> dict[str, Any]:
    if name not in options(group):
        raise MetasplitError(f"There is no {group}={name}. Choose from {', '.join(options(group))}.")
    return yaml.safe_load((CONFIGS / group / f"{name}.yaml").read_text(encoding="utf-8"))

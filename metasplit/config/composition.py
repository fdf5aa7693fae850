"""Has Hydra compose the files in `configs/`, for the command line and for Python alike."""

import contextlib
import functools
import inspect
import itertools
import threading
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import yaml
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.utils import create_config_search_path
from hydra.core.config_store import ConfigNode, ConfigStore
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.types import RunMode
from omegaconf import OmegaConf

from metasplit.config.automatic import DERIVED, settings_from
from metasplit.config.settings import Settings
from metasplit.data.settings import DataSettings
from metasplit.errors import MetasplitError
from metasplit.importing import locate
from metasplit.meta.rules import RULES
from metasplit.schema import flatten, merge

_PACKAGE = Path(__file__).parent.parent
CONFIGS = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"  # wheel or clone
GROUPS = ("model", "data", "encoder", "method")
"""Each names a file, and is also a section of the settings."""
CHOICES = ("recipe", "tuned", "experiment", "column", "arm")
"""These only name files."""
DEFAULT_RECIPE, NO_RECIPE = "auto", "none"
Case = dict[str, Any]

_swapping_stores = threading.RLock()


def compose(overrides: Mapping[str, Any], with_data: bool = True) -> Settings:
    """A group's name stands alone or as the `name` in a mapping. Keys may be dotted.

    Without data, no data set and no recipe changes the defaults.
    """
    choices, changes = _divided(overrides)
    values, _ = _composed(choices if with_data else (*choices, "~data", f"recipe={NO_RECIPE}"))
    return settings_from(merge(values, changes))


def sweep(overrides: Mapping[str, Any]) -> list[dict[str, Any]] | None:
    """The `overrides` of each run, if they name an experiment that sweeps over keys which they leave open."""
    choices, changes = _divided(overrides)
    sweeper, given = _composed(choices)[1], {key.partition("=")[0] for key in choices} | flatten(changes).keys()
    if not sweeper["_target_"].endswith("BasicSweeper"):
        raise MetasplitError(f"experiment={overrides['experiment']} is a search. Start it from the command line.")
    swept = [f"{key}={values}" for key, values in (sweeper["params"] or {}).items() if key not in given]
    with _own_store():
        parsed = OverridesParser.create(_loader()).parse_overrides(swept)
        lists = {
            one.key_or_group: list(one.sweep_iterator()) if one.is_sweep_override() else [one.value()] for one in parsed
        }
    runs = [dict(zip(lists, values, strict=True)) | flatten(overrides) for values in itertools.product(*lists.values())]
    return runs if swept else None


def implied_choices(typed: Mapping[str, Any]) -> list[str]:
    """The files that follow from dotted keys, where `typed` has a group's name under the group itself."""
    # A user's rule is not train-train, whose settings the default of `method` would bring.
    is_own_rule = typed.get("method.rule", "envelope") not in RULES and not {"method", "tuned"} & typed.keys()
    has_encoder = typed.get("encoder.name") not in (None, "null") and "encoder" not in typed
    return ["tuned=[]"] * is_own_rule + ["encoder=timm"] * has_encoder


def choices_of(settings: Settings) -> dict[str, str]:
    """The files that a command for these settings names."""
    named = {group: getattr(settings, group).name for group in GROUPS}
    named["encoder"] = named["encoder"] and "timm"
    return {group: name for group, name in named.items() if name in options(group)}


def departures(settings: Settings, choices: Mapping[str, str]) -> dict[str, Any]:
    """The dotted keys to give beside these `choices` of groups and recipe, so that they come to `settings`."""
    wanted, usual = flatten(asdict(settings)), flatten(asdict(compose(choices)))
    changes = {key: value for key, value in wanted.items() if key not in DERIVED and usual.get(key, ...) != value}
    if usual["most_epochs"]:  # which came with its `steps=up-to-N`, and goes with it
        changes |= {"steps": settings.steps, "most_epochs": settings.most_epochs}
        changes = {key: value for key, value in changes.items() if key != "most_epochs" or value}
    if settings.model.is_built_in("timm"):  # whose default depends on its name
        changes |= {"data.size": settings.data.size, "data.crop": settings.data.crop}
    leading = {
        key: wanted[key] for key in ("lam", "model.feature_length", "way", "train_way", "model.adapt", "model.shared")
    }
    following = flatten(asdict(compose({**choices, **leading})))
    changes |= {key: wanted[key] for key in (*DERIVED, "data.augment") if wanted[key] != following[key]}
    return {key: wanted[key] for key in wanted if key in changes}


def nested(overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Keywords as nested mappings, in which `data="folder"` is `data.name` and `method=ProtoNet` is its path."""
    changes: dict[str, Any] = {}
    for key, value in sorted(overrides.items(), key=lambda item: item[0] not in GROUPS):  # so that `method.name` wins
        if key == "method" and not isinstance(value, str | Mapping | None):
            value = {"rule": _path_of(value), "name": own_name(value.__name__.lower())}
        is_name = key in GROUPS and (isinstance(value, str) or (key, value) == ("encoder", None))
        changes = merge(changes, {key: {"name": value} if is_name else value})
    return changes


def own_name(name: str) -> str:
    """Under a built-in method's name, a user's would get that one's settings, and its row in a report."""
    return f"own-{name}" if name in options("method") else name


@functools.cache
def options(group: str) -> list[str]:
    return list(recipes()) if group == "recipe" else sorted(path.stem for path in (CONFIGS / group).glob("*.yaml"))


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


def register() -> None:
    """Gives Hydra the defaults and the recipes, which are not files of its kind."""
    ConfigStore.instance().repo.update(_stored_configs())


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


def _divided(overrides: Mapping[str, Any]) -> tuple[tuple[str, ...], dict[str, Any]]:
    """Hydra's choices of files, and the values. Those need not pass through its grammar, and so can be anything."""
    changes = nested(overrides)
    chosen = {key: changes.pop(key) for key in CHOICES if key in changes}
    for group in GROUPS:
        if not isinstance(section := changes.get(group, {}), dict):
            raise MetasplitError(f"{group} must be a name or a mapping, not {section!r}.")
        if "rule" in section and "name" not in section:
            raise MetasplitError("A method with a rule of its own needs a method.name, under which it is recorded.")
        is_own = group == "encoder" or "rule" in section or "_target_" in section
        if (
            isinstance(bare := overrides.get(group), str)
            and bare in options(group)
            and (is_own or section["name"] == bare)
        ):
            chosen[group] = bare
        elif "name" in section and (not is_own or section["name"] in options(group)):
            chosen[group] = section["name"]
    if changes.get("encoder", {}).get("name") in ("timm", "none"):  # these files leave the name to `encoder.name`
        del changes["encoder"]["name"]
    if (tuned := chosen.pop("tuned", True)) not in (True, None):
        raise MetasplitError(f"tuned can only be null, not {tuned!r}. Choose the settings with recipe=.")
    chosen |= {"recipe": NO_RECIPE} if chosen.get("recipe", "") is None else {}
    chosen = {key: name for key, name in chosen.items() if name is not None or key in GROUPS}
    for key, name in chosen.items():
        if name not in options(key) and (key, name) != ("recipe", NO_RECIPE):
            raise MetasplitError(f"There is no {key}={name}. Choose from {', '.join(options(key))}.")
    choices = [f"{key}={name}" for key, name in sorted(chosen.items())] + ["tuned=[]"] * (not tuned)
    return tuple(dict.fromkeys(choices + implied_choices(flatten(changes) | chosen))), changes


@functools.cache
def _composed(choices: tuple[str, ...]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The values, and the settings of the sweeper."""
    with _own_store():
        config = _loader().load_configuration("config", list(choices), RunMode.RUN, from_shell=False)
    values: Any = OmegaConf.to_container(config)
    sweeper = values.pop("hydra")["sweeper"]
    return values, sweeper


@functools.cache
def _loader() -> ConfigLoaderImpl:
    """Hydra's own `compose` needs its one global instance, which a user's Hydra application already holds."""
    return ConfigLoaderImpl(create_config_search_path(f"file://{CONFIGS}"))


@contextlib.contextmanager
def _own_store() -> Iterator[None]:
    """Keeps our groups and those of a user's application apart."""
    _loader()  # on this first use, Hydra's plugins add to the store
    with _swapping_stores:
        store = ConfigStore.instance()
        theirs, store.repo = store.repo, {"hydra": store.repo["hydra"], **_stored_configs()}
        try:
            yield
        finally:
            store.repo = theirs


@functools.cache
def _stored_configs() -> dict[str, Any]:
    """In the form of Hydra's store. It knows only groups of options, so each recipe becomes a few of those."""
    repo: dict[str, Any] = {}
    nodes: dict[str, Any] = {}

    def store(group: str | None, name: str, values: dict[str, Any]) -> None:
        if repr(values) not in nodes:  # Hydra copies its store for every job, and a shared node only once
            nodes[repr(values)] = OmegaConf.create(values)
        node = ConfigNode(f"{name}.yaml", nodes[repr(values)], group, "_global_", None)
        (repo.setdefault(group, {}) if group else repo)[node.name] = node

    store(None, "schema", asdict(Settings()))
    # A layer, so that a size from the user's own files or command still wins.
    store("by_model", "timm", {"defaults": [{"optional /timm_size": "${data}"}]})
    for data in options("data"):
        own = yaml.safe_load((CONFIGS / "data" / f"{data}.yaml").read_text(encoding="utf-8"))["data"]
        size = f"pretrained-or-{own.get('size', DataSettings.size)}"
        store("timm_size", data, {"data": {"size": size, "crop": "pretrained"}})
    for name, cases in [*recipes().items(), (NO_RECIPE, list[Case]())]:
        store("recipe", name, _recipe_layer(cases, None, None))
        for encoder in options("encoder"):
            data = "${data}" if encoder == "none" and cases else "arrays"  # what comes out of an encoder is vectors
            layers = [{"optional /by_data": f"{name}_{data}"}, {"optional /tuned": f"{name}_{data}_${{method}}"}]
            layers += [{"optional /by_model": "${model}"}] * (encoder == "none")
            store("cases", f"{name}_{encoder}", {"defaults": layers})
        for data, method in itertools.product(options("data"), [None, *options("method")]):
            if values := _recipe_layer(cases, data, method):
                store("tuned" if method else "by_data", "_".join(filter(None, [name, data, method])), values)
    return repo


def _recipe_layer(cases: list[Case], data: str | None, method: str | None) -> dict[str, Any]:
    """What a recipe sets for everything, for a data set, or for a method on a data set."""
    values: dict[str, Any] = {}
    for case in cases:
        if "method" in case:
            holds = method in case["method"] and data in case.get("data", [data])
        else:
            holds = method is None and data in case.get("data", [None])
        values = merge(values, case["set"] if holds else {})
    return values

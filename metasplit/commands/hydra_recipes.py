"""Serves `configs/recipes.yaml` to Hydra, which knows only groups of options."""

import functools
from typing import Any

from hydra.core.config_store import ConfigStore
from omegaconf import DictConfig

from metasplit.config.composition import options, recipe_layer, recipes


@functools.cache
def register_recipes() -> None:
    shared: dict[str, DictConfig] = {}

    def store(group: str, name: str, node: dict[str, Any]) -> None:
        ConfigStore.instance().store(name, node, group, "_global_")
        # Hydra copies its whole store for every job, and one object that many names share only once.
        stored = ConfigStore.instance().repo[group][f"{name}.yaml"]
        stored.node = shared.setdefault(repr(node), stored.node)

    for name, cases in recipes().items():
        layers = [{"optional /by_data": name + "_${data}"}, {"optional /tuned": name + "_${data}_${method}"}]
        store("recipe", name, recipe_layer(cases, None, None))
        store("cases", name, {"defaults": layers})
        for data in options("data"):
            if values := recipe_layer(cases, data, None):
                store("by_data", f"{name}_{data}", values)
            for method in options("method"):
                if values := recipe_layer(cases, data, method):
                    store("tuned", f"{name}_{data}_{method}", values)

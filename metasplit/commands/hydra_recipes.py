"""Serves `configs/recipes.yaml` to Hydra, which knows only groups of options."""

from typing import Any

from hydra.core.config_store import ConfigStore

from metasplit.config.composition import DEFAULT_RECIPE, options, recipe_layer, recipes


def register_recipes() -> None:
    def store(path: str, node: dict[str, Any]) -> None:
        group, _, name = path.rpartition("/")
        ConfigStore.instance().store(name, node, group, "_global_")

    for name, cases in recipes().items():
        # The default recipe's cases keep the first release's paths, which users' config files name and add to.
        tuned = "" if name == DEFAULT_RECIPE else f"{name}/"
        layers = [{"optional /cases/by_data": f"{name}/${{data}}"}, {"optional /tuned": tuned + "${data}/${method}"}]
        store(f"recipe/{name}", recipe_layer(cases, None, None))
        store(f"cases/{name}", {"defaults": layers})
        for data in options("data"):
            if values := recipe_layer(cases, data, None):
                store(f"cases/by_data/{name}/{data}", values)
            for method in options("method"):
                if values := recipe_layer(cases, data, method):
                    store(f"tuned/{tuned}{data}/{method}", values)

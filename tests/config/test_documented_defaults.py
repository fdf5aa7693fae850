"""The manual's tables of defaults are what runs really get. A failure prints the lines that belong there."""

import contextlib
import re
from collections import defaultdict
from dataclasses import asdict

import yaml

from metasplit import MetasplitError
from metasplit.config.composition import compose, options
from metasplit.config.settings import Settings
from metasplit.schema import flatten
from tests.helpers import REPOSITORY

PAGE = (REPOSITORY / "docs" / "configuration.md").read_text(encoding="utf-8")
DATA = ["glyphs", "omniglot", "cifar-fs", "mini-imagenet", "tiered-imagenet", "folder", "linear"]


def values(settings):
    flat = flatten(asdict(settings))
    return {key: value for key, value in flat.items() if not key.startswith(("data.", "method.", "model.name"))}


def shown(value):
    return f"{value:g}" if isinstance(value, float) else yaml.safe_dump(value).split("\n")[0]


BASE = values(Settings())
BY_DATA = {data: values(compose({"data": data, "recipe": "short", "tuned": None})) for data in DATA}
BY_RECIPE = {
    key for data in DATA for key, value in values(compose({"data": data})).items() if value != BY_DATA[data][key]
}
VARYING = [key for key in BASE if any(each[key] != BASE[key] for each in BY_DATA.values())]


def data_table():
    rows = [f"| `{key}` | {' | '.join(shown(each[key]) for each in BY_DATA.values())} |" for key in VARYING]
    return "\n".join([f"| key | {' | '.join(f'`{data}`' for data in DATA)} |", "|---" * (len(DATA) + 1) + "|", *rows])


def method_table():
    methods = defaultdict(list)
    for method in options("method"):
        cases = defaultdict(list)
        for data in DATA:
            with contextlib.suppress(MetasplitError):  # not every method suits data without classes
                own = values(compose({"data": data, "method": method, "recipe": "short"}))
                cases[" ".join(f"{k}={shown(v)}" for k, v in own.items() if v != BY_DATA[data][k])].append(data)
        for changes, names in cases.items():
            where = "all" if len(cases) == 1 else ", ".join(names)
            methods[where, changes] += [f"`{method}`"]
    rows = [f"| {', '.join(names)} | {where} | `{changes}` |" for (where, changes), names in methods.items() if changes]
    return "\n".join(["| method | on | sets |", "|---|---|---|", *rows])


def test_each_data_sets_defaults():
    assert sorted(DATA) == options("data")
    assert data_table() in PAGE, "\n" + data_table()


def test_each_methods_changes():
    assert method_table() in PAGE, "\n" + method_table()


def test_the_defaults_beside_the_keys():
    checked = 0
    for names, defaults in re.findall(r"^\| ((?:`[\w.]+`(?:, )?)+) \| ([^|]+) \| [^|]*\|$", PAGE, re.M):
        keys, texts = names.replace("`", "").split(", "), defaults.replace("`", "").split(", ")
        for key, text in zip(keys, texts, strict=False):
            if key in BASE and not texts[0].startswith(("as ", "a ")):
                assert text == (
                    "by data" if key in VARYING else "by recipe" if key in BY_RECIPE else shown(BASE[key])
                ), key
                checked += 1
    assert checked > 40

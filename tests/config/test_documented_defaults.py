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
BY_DATA = {data: values(compose({"data": data, "method": "train-val"})) for data in DATA}
VARYING = [key for key in BASE if any(each[key] != BASE[key] for each in BY_DATA.values())]


def data_table():
    rows = [f"| `{key}` | {' | '.join(shown(each[key]) for each in BY_DATA.values())} |" for key in VARYING]
    return "\n".join([f"| key | {' | '.join(f'`{data}`' for data in DATA)} |", "|---" * (len(DATA) + 1) + "|", *rows])


def method_table():
    rows = ["| method | on | sets |", "|---|---|---|"]
    for method in options("method"):
        cases = defaultdict(list)
        for data in DATA:
            with contextlib.suppress(MetasplitError):  # not every method suits data without classes
                own = values(compose({"data": data, "method": method}))
                cases[" ".join(f"{k}={shown(v)}" for k, v in own.items() if v != BY_DATA[data][k])].append(data)
        for changes, names in cases.items():
            where = "all" if len(cases) == 1 else ", ".join(names)
            rows += [f"| `{method}` | {where} | `{changes}` |"] if changes else []
    return "\n".join(rows)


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
                assert text == ("by data" if key in VARYING else shown(BASE[key])), key
                checked += 1
    assert checked > 40

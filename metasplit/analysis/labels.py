"""The names of tables and rows."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from metasplit.analysis.grouping import Keys, Row, differing_keys, group, tasks_seen
from metasplit.analysis.scorings import LEFT_OUT, TRANSDUCTIVE
from metasplit.analysis.tables import shown

IN_THE_NAME = ("method.name", "n1", "n2")
SPLIT = "n1/n2"
PRETRAINED = "pretrain.epochs"
TRIED_FIRST = (SPLIT, PRETRAINED, "train_tasks", "model.name")
WHERE_ABSENT = {PRETRAINED: 0, "train_queries": 1}


def title(rows: list[Row], score: str = "test") -> str:
    run = rows[0].fixed
    scored = f"{task(run)}, {batch_norm(run, score)}, accuracy in %" if "way" in run else f"loss at {task(run)}"
    scored += f", {run['eval.val_way']}-way validation" if run["eval.val_way"] else ""
    keys = ", ".join(f"{key}={run[key]}" for key in ("eval.seed", "eval.queries", "eval.test_queries") if key in run)
    episodes = f"{run['eval.episodes']} test episodes ({keys})"
    return f"{data_name(rows[0])}, {scored}; {episodes}; data {run['data.fingerprint']}"


def batch_norm(settings: Keys, score: str) -> str:
    return "transductive" if score == TRANSDUCTIVE else settings["eval.batch_norm"]


def data_name(row: Row) -> str:
    name = row.fixed["data.name"] + " (non-standard)" * (row.chosen.results["data_details"].get("standard") is False)
    return f"{name} ({row.fixed[LEFT_OUT]})" if LEFT_OUT in row.fixed else name


def task(settings: Keys) -> str:
    return f"{settings['way']}-way {settings['shot']}-shot" if "way" in settings else f"n={settings['data.n']}"


def metric(settings: Keys) -> str:
    return "accuracy (%)" if "way" in settings else "loss"


def model_name(settings: Keys) -> str:
    return str(settings.get("model.args.model_name") or settings.get("model.name"))


def method_name(settings: Keys) -> str:
    if settings["steps"] or settings["method.name"] == "baseline":
        return settings["method.name"]
    if settings.get(PRETRAINED):
        return f"{settings['method.name']}, no episodes"
    return "untrained" if settings["init_from"] is None else "init_from, not trained further"


def arm(settings: Keys) -> str:
    return " ".join(filter(None, [method_name(settings), _split(settings)]))


def labels(rows: list[Row]) -> dict[Row, str]:
    """With every setting in which the trained rows differ."""
    keys = [key for key in differing_keys([row.fixed for row in rows if row.fixed["steps"]]) if key not in IN_THE_NAME]
    return {
        row: " ".join([arm(row.fixed), *(f"{key}={shown(row.fixed[key])}" for key in keys if key in row.fixed)])
        for row in rows
    }


class Name(NamedTuple):
    """As short as tells a row from the others."""

    method: str
    details: tuple[str, ...] = ()

    def __str__(self) -> str:
        return ", ".join([self.method, *self.details])


def telling_keys(columns: Iterable[Sequence[Keys]]) -> list[str]:
    """Few keys that, with the method's name, tell apart the settings within each column."""
    alike = [same for column in columns for same in group(column, method_name)]
    keys = []
    for key in dict.fromkeys([*TRIED_FIRST, *(key for same in alike for one in same for key in one)]):
        finer = [part for same in alike for part in group(same, functools.partial(_value, key=key))]
        if len(finer) > len(alike) and key not in ("n1", "n2"):
            keys.append(key)
            alike = finer
    return keys


def short_name(settings: Keys, keys: Sequence[str]) -> Name:
    details = [_detail(key, value) for key in keys if key != SPLIT and (value := _value(settings, key)) is not ...]
    return Name(arm(settings) if SPLIT in keys else method_name(settings), tuple(details))


def training(settings: Keys) -> tuple[str, ...]:
    """What most decides a score, besides the data, the task and the method."""
    head = "ridge head" if settings.get("inner.optimizer") == "ridge" else "gradient steps"
    start = _detail(PRETRAINED, settings.get(PRETRAINED))
    return model_name(settings), head, start, f"{tasks_seen(settings):,} tasks seen"


def name_order(settings: Keys, keys: Sequence[str]) -> list[Any]:
    """Numbers by their size, and null after them."""
    values = [settings["n1"] if key == SPLIT else _value(settings, key) for key in keys]
    ranks = [(0, value) if isinstance(value, int | float) else (1, str(value)) for value in values]
    return [bool(settings["steps"]), method_name(settings), *ranks]


def _split(settings: Keys) -> str:
    has_split = settings["steps"] and settings["method.split"] != "whole" and "n1" in settings
    return f"{settings['n1']}/{settings['n2']}" if has_split else ""


def _value(settings: Keys, key: str) -> Any:
    return _split(settings) if key == SPLIT else settings.get(key, WHERE_ABSENT.get(key, ...))


def _detail(key: str, value: Any) -> str:
    if key == PRETRAINED:
        return f"pre-trained for {shown(value)} epoch{'s' * (value != 1)}" if value else "from scratch"
    if key == "train_tasks":
        return f"{value} tasks" if value else "every task new"
    return "ridge head" if (key, value) == ("inner.optimizer", "ridge") else f"{key}={shown(value)}"

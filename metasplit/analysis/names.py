"""Plain words for settings, the names of rows and lines, and the user's own names for them."""

import functools
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from metasplit.analysis.rows import DATA, Row, differing_keys, group, without
from metasplit.analysis.runs import Keys, left_out
from metasplit.config.identity import model_label
from metasplit.data.standards import STANDARDS
from metasplit.errors import MetasplitError

Name = tuple[str, ...]
"""Its parts, which are shown with commas between them."""

GROUPS = {"cg": "solver", "cv": "cross-validation", "pretrain": "pre-training", "inner": "inner", "outer": "outer"}
WORDS = {  # where the last part of the key does not say it
    **{"lam": "λ", "lr": "rate", "n1": "inner examples", "n2": "outer examples", "meta_batch": "tasks a step"},
    **{"train_tasks": "task pool", "train_way": "training way", "train_shot": "training shot"},
    **{"train_queries": "training queries", "init_from": "initial weights", "augment": "augmentation"},
    **{"eval.every": "validation interval", "eval.inner_steps": "test-time steps", "eval.seed": "episode seed"},
    "eval.inner_way": "way of the inner rate",
    **{"val_episodes": "validation episodes", "val_batches": "validation batches", "val_way": "validation way"},
    **{"tf32": "TF32", "_target_": "class", "learn_head": "learned head", "fingerprint": "data", "n": "task size"},
    **{"left_out.val": "validation classes", "left_out.test": "test classes", "adapt": "adapted weights"},
    **{"model.source": "model code", "model.behaviour": "model version", "model.name": "model"},
    **{"method.source": "method code", "method.behaviour": "method version", "method.name": "method"},
    **{"encoder.name": "encoder", "encoder.size": "encoder size", "method.split": "kind of split"},
}
HASHES = (".source", ".behaviour", ".fingerprint", "init_from", "extended_from", *DATA[2:])
WITHOUT_EPISODES = ("model.", "encoder.", "data.", "pretrain.", "init_from")  # these shape any network
TRIED_FIRST = ("split", "inner.optimizer", "pretrain.epochs", "train_tasks", "tasks")


def word(key: str) -> str:
    """`cg.steps` is "solver steps"."""
    first, last = key.partition(".")[0], key.rpartition(".")[2]
    own = last.replace("_", " ") if ".args." in key else WORDS.get(key, WORDS.get(last, last.replace("_", " ")))
    return f"{GROUPS[first]} {own}" if first in GROUPS else own


def shown(value: Any) -> str:
    return "null" if value is None else f"{value:.10g}" if isinstance(value, float) else str(value)


def phrase(key: str, value: Any) -> str:
    """A setting with its value."""
    if key in ("data", "task", "model", "against"):
        return value
    if key == "tasks":
        return f"{value:,} tasks"
    if key == "train_tasks":
        return f"pool of {value:,} tasks" if value else "every task new"
    if key == "pretrain.epochs":
        return f"pre-trained for {shown(value)} epoch{'s' * (value != 1)}" if value else "not pre-trained"
    if (key, value) == ("inner.optimizer", "ridge"):
        return "ridge head"
    if value is None or isinstance(value, bool):
        return f"{'with' if value else 'no'} {word(key)}"
    return f"{word(key)} {str(value)[:6] if key.endswith(HASHES) else shown(value)}"


def described(row: Row) -> Keys:
    """Its fixed settings, with the method, the model, the split and the number of tasks as a reader knows them."""
    settings, method = row.fixed, row.fixed["method.name"]
    if not row.tasks and method != "baseline":
        untrained = "not trained further" if settings["init_from"] else "untrained"
        method = f"{method} without episodes" if settings.get("pretrain.epochs") else untrained
    ours = {"method": method, "model": model_label(settings), "pretrain.epochs": 0}
    ours |= {"tasks": row.tasks} if row.tasks else {}
    ours |= {"split": f"{settings['n1']}/{settings['n2']}"} if row.has_split else {}
    return ours | without(settings, ("n1", "n2"))


def telling_keys(columns: Iterable[Sequence[Keys]], given: Sequence[str]) -> list[str]:
    """Few keys that, beside those `given`, tell apart the settings within each column."""
    alike = [same for column in columns for same in group(column, lambda one: [one.get(key) for key in given])]
    keys = []
    for key in dict.fromkeys([*TRIED_FIRST, *(key for same in alike for one in same for key in one)]):
        finer = [part for same in alike for part in group(same, functools.partial(_entry, key))]
        if len(finer) > len(alike):
            keys.append(key)
            alike = finer
    return keys


def names_of(columns: Sequence[Sequence[Keys]]) -> list[list[Name]]:
    """For `described` settings. What tells the trained ones apart may mean nothing for the others."""
    keys = {
        side: telling_keys(([one for one in own if bool(one["steps"]) == side] for own in columns), ("method", "model"))
        for side in (False, True)
    }
    return [
        [(one["method"], one["model"], *phrases(one, keys[bool(one["steps"])])) for one in column] for column in columns
    ]


def phrases(settings: Keys, keys: Iterable[str]) -> list[str]:
    return [phrase(key, settings[key]) for key in keys if key in settings]


def task_name(settings: Keys) -> str:
    if settings.get("way"):
        return f"{settings['way']}-way {settings['shot']}-shot"
    return f"{settings['shot']}-shot" if settings.get("shot") else f"{settings['data.n']} examples"


def as_scored(settings: Keys, score: str) -> Keys:
    """With the way of this score's own tasks, since validation can have another than the test."""
    if score != "val" or not settings.get("way"):
        return settings
    return settings | {"way": settings["eval.val_way"] or settings["way"], "eval.val_way": None}


def task_facts(settings: Keys, score: str) -> dict[str, str]:
    """The task of this score, and the other split's if it differs."""
    other, label = ("test", "Test task") if score == "val" else ("val", "Validation task")
    own, others = (task_name(as_scored(settings, one)) for one in (score, other))
    return {"Task": own, label: others * (others != own)}


def metric(row: Row) -> str:
    return "accuracy (%)" if "way" in row.fixed else "loss"


def other_differences(sets: Iterable[Sequence[Row]], named: Collection[str] = ()) -> list[str]:
    """The keys that differ within any of the `sets` of rows, but for those that are `named` or go with the method."""
    said = (*named, "n1", "n2", "model.name", "model._target_", "encoder.name", *["steps"] * ("tasks" in named))
    keys = []
    for rows in sets:
        all_of = [row.chosen.settings for row in rows]
        keys += differing_keys([without(one, ("method.",)) for one in all_of if one["steps"]])
        keys += [key for key in differing_keys(all_of) if key.startswith(WITHOUT_EPISODES)]
        for same in group(all_of, lambda one: one["method.name"]):
            keys += [key for key in differing_keys(same) if key.startswith("method.")]
    return [key for key in dict.fromkeys(keys) if key not in said]


@dataclass
class Naming:
    """Turns names into text. The user's `own` replace a whole name, or any one part of it."""

    own: Mapping[str, str]
    data: dict[str, str] = field(default_factory=dict)
    """A name for each data set, by its `DATA` keys."""
    known: set[str] = field(default_factory=set)

    def __call__(self, *name: str) -> str:
        whole = ", ".join(name)
        self.known |= {whole, *name}
        return self.own.get(whole) or ", ".join(self.own.get(part, part) for part in name)

    def distinct(self, names: Sequence[Name]) -> list[str]:
        texts = [self(*name) for name in names]
        if repeated := next((text for text in texts if texts.count(text) > 1), None):
            raise MetasplitError(f"Two rows would both be called {repeated!r}. Give them different names.")
        return texts

    def name_data(self, rows: Iterable[Row]) -> None:
        """Data sets that share a name, such as two folders, are told apart by their fingerprints."""
        found = {_data_key(row): row for row in rows}
        for same in group(found.values(), lambda row: row.fixed["data.name"]):
            for row in same:
                name, results = row.fixed["data.name"], row.chosen.first.results
                is_other = name in STANDARDS and results["data_details"].get("standard") is False
                if len({one.fixed["data.fingerprint"] for one in same}) > 1:
                    name += f" {row.fixed['data.fingerprint'][:6]}"
                self.data[_data_key(row)] = name + " (non-standard)" * is_other + left_out(results, "val", "test")

    def data_of(self, row: Row) -> str:
        return self.data[_data_key(row)]


def _data_key(row: Row) -> str:
    return repr([row.fixed.get(key) for key in DATA])


def _entry(key: str, settings: Keys) -> Any:
    return settings.get(key, ...)

"""The effect of the split, across studies."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from metasplit.analysis.caveats import also_differ, who_kept_the_start
from metasplit.analysis.comparisons import Comparison, has_split, shared_seeds
from metasplit.analysis.grids import Grid, difference_cell
from metasplit.analysis.grouping import TUNABLE, Row, differing_keys, group
from metasplit.analysis.labels import PRETRAINED, batch_norm, training
from metasplit.analysis.paper import OF_THE_SPLIT, Page, with_the_task

WITHOUT_A_SPLIT = ["train-train", "train-train-implicit"]
LENGTH = "model.feature_length"
IN_THE_NAMES = ("data.name", "data.fingerprint", "model.name", "inner.optimizer", PRETRAINED, "steps", "train_tasks")


class Effect(NamedTuple):
    study: str
    data: str
    task: str
    details: list[str]
    comparison: Comparison

    @property
    def conditions(self) -> tuple[str, ...]:
        run = self.comparison.first.fixed
        return self.data, self.task, batch_norm(run, str(self.comparison.key)) * ("way" in run), *training(run)


def split_effect(studies: Sequence[tuple[str, list[Page]]]) -> Grid:
    """train-val less each arm without a split, wherever the two differ in nothing else but their tuning."""
    quantity = min(page.metric for _, own in studies for page in own)  # accuracies and losses cannot share an axis
    found = _without_repeats([effect for study, own in studies for effect in _effects(study, own, quantity)])
    several = len({one.study for one in found}) > 1
    usual = _usual(one.conditions for one in found if one.details or several)
    counts = Counter(value for one in found for value in set(one.conditions))
    varied = {value for value, count in counts.items() if count < len(found)}
    cells, tuned = {}, []
    names: dict[Row, str] = {}
    for same in group(found, lambda one: (one.study, one.conditions, one.details)):
        study, data, task, details, _ = same[0]
        own = [key for one in same for key in _tuned_apart(one.comparison)]
        what = ", ".join(dict.fromkeys([*details, *_departures(same[0], usual, varied)]))
        name = (": ".join(filter(None, [study * several, what])) or f"{data}, {task}") + " (tuned apart)" * bool(own)
        tuned += own
        for *_, one in same:
            cells[name, f"train-val - {one.second.fixed['method.name']}"] = difference_cell(one)
            names |= {row: f"{row.fixed['method.name']} in {name}" for row in one.rows}
    stated = ", ".join(dict.fromkeys([*usual[:2], *(value for value in usual if value in varied)]))
    modes = {one.conditions[2] for one in found}
    subject = ", ".join(filter(None, ["the gain from the split", *modes - varied]))
    subject += f" ({stated} unless shown)" * bool(stated)
    apart = f"Arms that were tuned apart also differ in {', '.join(dict.fromkeys(tuned))}. " * bool(tuned)
    splits = [one.comparison.first for one in found]
    given = (*with_the_task(splits), *OF_THE_SPLIT, *IN_THE_NAMES, "eval.batch_norm")
    remarks = (apart + also_differ("Rows", [splits], given)).strip()
    kept = who_kept_the_start((name, row.chosen) for row, name in names.items())
    columns = sorted({column for _, column in cells})
    return Grid(f"paired difference in test {quantity}", subject, "", cells, columns, remarks, kept, is_difference=True)


def _usual(conditions: Iterable[tuple[str, ...]]) -> list[str]:
    return [Counter(values).most_common(1)[0][0] for values in zip(*conditions, strict=True)]


def _departures(one: Effect, usual: list[str], varied: set[str]) -> list[str]:
    """From the usual conditions or, where the caption gives none, from any other row's."""
    if usual:
        return [value for value in one.conditions if value not in usual]
    return [one.data, one.task, *(value for value in one.conditions[2:] if value in varied)]


def _without_repeats(found: list[Effect]) -> list[Effect]:
    """Studies may share runs, which must not look like a second finding. The one with most seeds keeps them."""
    repeats = group(found, lambda one: [sorted(row.chosen.settings.items()) for row in one.comparison.rows])
    kept = set()
    for same in repeats:
        taken: set[int] = set()
        for one in sorted(same, key=lambda one: -one.comparison.seeds):
            seeds = shared_seeds(*one.comparison.rows, one.comparison.key)
            if not seeds & taken:
                kept.add(id(one))
                taken |= seeds
    return [one for one in found if id(one) in kept]


def _effects(study: str, own: list[Page], quantity: str) -> Iterator[Effect]:
    for number, page in enumerate(own, 1):
        data = page.data + f" (scores{number})" * (sum(other.data == page.data for other in own) > 1)
        for column in page.columns if page.metric == quantity else []:
            for one in page.comparisons():
                if page.column[one.first] == column and _isolates_the_split(one):
                    first, second = page.name[one.first], page.name[one.second]
                    details = list(dict.fromkeys([*first.method.split()[1:], *first.details, *second.details]))
                    yield Effect(study, data, column, details, one)


def _tuned_apart(one: Comparison) -> list[str]:
    return [
        key for key in differing_keys([row.chosen.settings for row in one.rows]) if key.startswith((*TUNABLE, LENGTH))
    ]


def _isolates_the_split(one: Comparison) -> bool:
    first, second = one.first.fixed, one.second.fixed
    # Two lengths are tuning, as two λ are. A fixed length against a free one is another network.
    free = (*OF_THE_SPLIT, "eval.val_", *[LENGTH] * (LENGTH in first and LENGTH in second))
    others = (key for key in differing_keys([first, second]) if not key.startswith(free))
    arms = first["method.name"] == "train-val" and second["method.name"] in WITHOUT_A_SPLIT
    return arms and has_split(one.first) and not has_split(one.second) and not any(others)

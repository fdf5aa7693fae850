"""The effect of the split, across studies."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from metasplit.analysis.caveats import caveats
from metasplit.analysis.comparisons import Comparison, has_split
from metasplit.analysis.grids import Grid
from metasplit.analysis.grouping import TUNABLE, Row, differing_keys, group
from metasplit.analysis.paper import OF_THE_SPLIT, Page, cell_of, dagger

WITHOUT_A_SPLIT = ["train-train", "train-train-implicit"]
LENGTH = "model.feature_length"


class Effect(NamedTuple):
    study: str
    where: str
    """The data and the task."""
    details: list[str]
    comparison: Comparison


def split_effect(studies: Sequence[tuple[str, list[Page]]]) -> Grid:
    """train-val less each arm without a split, wherever the two differ in nothing else but their tuning."""
    quantity = min(page.metric for _, own in studies for page in own)  # accuracies and losses cannot share an axis
    found = _without_repeats([effect for study, own in studies for effect in _effects(study, own, quantity)])
    several = len({one.study for one in found}) > 1
    usual = next(iter(Counter(one.where for one in found if one.details or several).most_common(1)), [""])[0]
    cells, tuned = {}, []
    names: dict[Row, str] = {}
    for same in group(found, lambda one: (one.study, one.where, one.details)):
        study, where, details, _ = same[0]
        own = [key for one in same for key in _tuned_apart(one.comparison)]
        what = ", ".join([where] * (where != usual) + details)
        name = (": ".join(filter(None, [study * several, what])) or where) + " (tuned apart)" * bool(own)
        tuned += own
        for *_, one in same:
            cells[name, f"train-val - {one.second.fixed['method.name']}"] = cell_of(one)
            names |= {row: f"{row.fixed['method.name']} in {name}" for row in one.rows}
    subject = "the gain from the split" + f" ({usual} unless shown)" * bool(usual)
    apart = f"Arms that were tuned apart also differ in {', '.join(dict.fromkeys(tuned))}. " * bool(tuned)
    remarks = (dagger([one.comparison for one in found]) + apart + " ".join(caveats(names))).strip()
    columns = sorted({column for _, column in cells})
    return Grid(f"paired difference in test {quantity}", subject, "", cells, columns, remarks, is_difference=True)


def _without_repeats(found: list[Effect]) -> list[Effect]:
    """Studies may share runs, which must not look like a second finding. The one with most seeds keeps them."""
    repeats = group(found, lambda one: [sorted(row.chosen.settings.items()) for row in one.comparison.rows])
    fullest = {id(max(same, key=lambda one: one.comparison.seeds)) for same in repeats}
    return [one for one in found if id(one) in fullest]


def _effects(study: str, own: list[Page], quantity: str) -> Iterator[Effect]:
    for number, page in enumerate(own, 1):
        data = page.data + f" (scores{number})" * (sum(other.data == page.data for other in own) > 1)
        for column in page.columns if page.metric == quantity else []:
            for one in page.comparisons():
                if page.column[one.first] == column and _isolates_the_split(one):
                    first, second = page.name[one.first], page.name[one.second]
                    details = list(dict.fromkeys([*first.method.split()[1:], *first.details, *second.details]))
                    yield Effect(study, f"{data}, {column}", details, one)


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

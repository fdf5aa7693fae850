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


class Effect(NamedTuple):
    study: str
    where: str
    """The data and the task."""
    details: list[str]
    comparison: Comparison


def split_effect(studies: Sequence[tuple[str, list[Page]]]) -> Grid:
    """train-val less each arm without a split, wherever the two differ in nothing else but their tuning."""
    quantity = min(page.metric for _, own in studies for page in own)  # accuracies and losses cannot share an axis
    found = [effect for study, own in studies for effect in _effects(study, own, quantity)]
    # Studies may share runs, which must not look like a second finding.
    repeats = group(found, lambda one: [sorted(row.chosen.settings.items()) for row in one.comparison.rows])
    fullest = {id(max(same, key=lambda one: one.comparison.seeds)) for same in repeats}
    found = [one for one in found if id(one) in fullest]
    usual = next(iter(Counter(one.where for one in found if one.details).most_common(1)), [""])[0]
    several = len({one.study for one in found}) > 1
    cells = {}
    names: dict[Row, str] = {}
    tuned: dict[str, list[str]] = {}
    for study, where, details, one in found:
        name = f"{study}: " * (several and bool(study)) + ", ".join([where] * (where != usual or not details) + details)
        cells[name, f"train-val - {one.second.fixed['method.name']}"] = cell_of(one)
        names |= {row: f"{row.fixed['method.name']} in {name}" for row in one.rows}
        tuned.setdefault(name, []).extend(_tuned_apart(one))
    keys = dict.fromkeys(key for own in tuned.values() for key in own)
    cells = {(name + " (tuned apart)" * bool(tuned[name]), column): cell for (name, column), cell in cells.items()}
    subject = "the gain from the split" + f" ({usual} unless shown)" * bool(usual)
    apart = f"Arms that were tuned apart also differ in {', '.join(keys)}. " * bool(keys)
    remarks = dagger([one.comparison for one in found]) + apart + " ".join(caveats(names))
    columns = sorted({column for _, column in cells})
    return Grid(
        f"paired difference in test {quantity}", subject, "", cells, columns, remarks.strip(), is_difference=True
    )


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
    return [key for key in differing_keys([row.chosen.settings for row in one.rows]) if key.startswith(TUNABLE)]


def _isolates_the_split(one: Comparison) -> bool:
    first, second = one.first.fixed, one.second.fixed
    others = (key for key in differing_keys([first, second]) if not key.startswith((*OF_THE_SPLIT, "eval.val_")))
    arms = first["method.name"] == "train-val" and second["method.name"] in WITHOUT_A_SPLIT
    return arms and has_split(one.first) and not has_split(one.second) and not any(others)

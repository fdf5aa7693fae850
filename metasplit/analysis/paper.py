"""The compact tables: methods by way and shot, their differences, and the effect of the split across studies."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from metasplit.analysis.comparisons import Comparison, has_split
from metasplit.analysis.evaluations import further_scores
from metasplit.analysis.grids import Cell, Grid
from metasplit.analysis.grouping import PROTOCOL, Row, differing_keys, group
from metasplit.analysis.labels import (
    SPLIT,
    Name,
    data_name,
    labels,
    metric,
    name_order,
    short_name,
    task,
    telling_keys,
)
from metasplit.analysis.studies import Group, Study

IN_A_COLUMN = ("way", "shot", "data.n", "eval.val_way")
OF_THE_SPLIT = ("method.", "n1", "n2", "cv.")
WITHOUT_A_SPLIT = ["train-train", "train-train-implicit"]


class Page:
    """The groups of a study that differ only in their task, and so share a table with a column each."""

    def __init__(self, groups: list[Group]) -> None:
        groups = sorted(groups, key=lambda one: [one.rows[0].fixed.get(key) or 0 for key in IN_A_COLUMN])
        self.groups, self.keys = groups, telling_keys([row.fixed for row in one.rows] for one in groups)
        self.rows = sorted((row for one in groups for row in one.rows), key=lambda r: name_order(r.fixed, self.keys))
        self.name = {row: short_name(row.fixed, self.keys) for row in self.rows}
        tasks = Counter(task(one.rows[0].fixed) for one in groups)
        self.column = {row: self._column(row, tasks) for one in groups for row in one.rows}
        self.columns = [self.column[one.rows[0]] for one in groups]
        first = self.rows[0].fixed
        self.metric, self.data = metric(first), data_name(self.rows[0])
        is_ridge = {row.fixed.get("inner.optimizer") for row in self.rows if row.fixed["steps"]} == {"ridge"}
        how = ["ridge head"] * is_ridge + [first["eval.batch_norm"]] * ("way" in first)
        self.subject = ", ".join([self.data, *how, f"{first['eval.episodes']} test episodes"])

    def scores(self) -> Grid:
        scored = {
            row: Cell.of(score, len(row.chosen.seeds("test")))
            for row in self.rows
            if (score := row.chosen.estimate("test"))
        }
        cells = {(str(self.name[row]), self.column[row]): cell for row, cell in scored.items()}
        grid = Grid(f"test {self.metric}", self.subject, "method", cells, self.columns, self._remarks())
        methods, details = ({self.name[row][part] for row in scored} for part in (0, 1))
        if len(self.groups) > 1 or len(details) < 2 or len(methods) * len(details) > 1.25 * len(scored):
            return grid
        # One task, and methods that were all run along a setting: that setting gets the rows.
        ordered = sorted(scored, key=lambda row: name_order(row.fixed, [k for k in self.keys if k != SPLIT])[2:])
        cells = {(", ".join(self.name[r].details) or "default", self.name[r].method): scored[r] for r in ordered}
        columns = list(dict.fromkeys(self.name[row].method for row in scored))
        return replace(grid, subject=f"{self.subject}, {grid.columns[0]}", corner="", cells=cells, columns=columns)

    def differences(self) -> Grid:
        comparisons = self.comparisons()
        cells = {(_pair(self.name[c.first], self.name[c.second]), self.column[c.first]): _cell(c) for c in comparisons}
        quantity, remarks = f"paired difference in test {self.metric}", _dagger(comparisons) + self._remarks()
        return Grid(quantity, self.subject, "difference", cells, self.columns, remarks.strip(), is_difference=True)

    def comparisons(self) -> list[Comparison]:
        """Those of two methods, by method, and then those within one."""
        place = {row: index for index, row in enumerate(self.rows)}

        def order(one: Comparison) -> tuple[object, ...]:
            first, second = (row.fixed["method.name"] for row in (one.first, one.second))
            return first == second, not has_split(one.first), first, second, place[one.first], place[one.second]

        return sorted((one.as_an_effect() for own in self.groups for one in own.comparisons), key=order)

    def further(self) -> Iterator[Grid]:
        """What `evaluate` added."""
        for own in self.groups:
            name = {label: str(self.name[row]) for row, label in labels(own.rows).items()}
            for same in group(
                further_scores(own.rows), lambda one: (one.data, one.split, one.batch_norm, one.episodes)
            ):
                first, trained = same[0], own.rows[0].fixed
                cells = {
                    (
                        ", ".join(filter(None, [name[one.method], one.changes])),
                        task({"way": one.way, "shot": one.shot} if one.way else trained),
                    ): Cell.of(one.score, one.seeds)
                    for one in same
                }
                subject = f"{first.data}, {first.split} classes, {first.batch_norm}, {first.episodes} episodes"
                columns = list(dict.fromkeys(column for _, column in cells))
                yield Grid(self.metric, subject, "method", cells, columns, f"Trained on {self.data}, {task(trained)}.")

    @staticmethod
    def _column(row: Row, tasks: Counter[str]) -> str:
        name, way = task(row.fixed), row.fixed["eval.val_way"]
        return f"{name}, {way}-way validation" if way and tasks[name] > 1 else name

    def _remarks(self) -> str:
        """Short names must not pass unequal rows off as a matched comparison."""
        trained = ([row.fixed for row in one.rows if row.fixed["steps"]] for one in self.groups)
        named = (*self.keys, *OF_THE_SPLIT, "eval.val_", *["pretrain."] * ("pretrain.epochs" in self.keys))
        unsaid = dict.fromkeys(key for own in trained for key in differing_keys(own) if not key.startswith(named))
        tuned = any(len(row.trials) > 1 for row in self.rows)
        also = f"Rows also differ in {', '.join(unsaid)}." * bool(unsaid)
        return " ".join(filter(None, ["Validation chose each row's settings." * tuned, also]))


def pages(study: Study) -> list[Page]:
    shared = [key for key in PROTOCOL if key not in IN_A_COLUMN]
    return [Page(same) for same in group(study.groups, lambda one: [one.rows[0].fixed.get(key) for key in shared])]


def split_effect(studies: Sequence[tuple[str, list[Page]]]) -> Grid:
    """train-val less each arm without a split, wherever the two differ in nothing else."""
    quantity = min(page.metric for _, own in studies for page in own)  # accuracies and losses cannot share an axis
    found = []
    for study, own in studies:
        for number, page in enumerate(own, 1):
            data = page.data + f" (scores{number})" * (sum(other.data == page.data for other in own) > 1)
            for column in page.columns if page.metric == quantity else []:
                for one in page.comparisons():
                    if page.column[one.first] == column and _isolates_the_split(one):
                        first, second = page.name[one.first], page.name[one.second]
                        details = list(dict.fromkeys([*first.method.split()[1:], *first.details, *second.details]))
                        found.append((study, f"{data}, {column}", details, second.method, one))
    usual = next(iter(Counter(where for _, where, details, *_ in found if details).most_common(1)), [""])[0]
    cells = {}
    for study, where, details, other, one in found:
        row = ", ".join([where] * (where != usual or not details) + details)
        cells[f"{study}: {row}" if study else row, f"train-val - {other}"] = _cell(one)
    subject = "with the split, less without it" + f" ({usual} unless shown)" * bool(usual)
    columns, remarks = sorted({column for _, column in cells}), _dagger([one for *_, one in found]).strip()
    return Grid(f"paired difference in test {quantity}", subject, "", cells, columns, remarks, is_difference=True)


def _dagger(comparisons: list[Comparison]) -> str:
    clear = [one for one in comparisons if one.is_clear]
    both = all(one.difference.over_both is not None for one in clear)
    return f"† excludes zero{' over seeds and episodes together' * both}. " * bool(clear)


def _isolates_the_split(one: Comparison) -> bool:
    first, second = one.first.fixed, one.second.fixed
    others = (key for key in differing_keys([first, second]) if not key.startswith((*OF_THE_SPLIT, "eval.val_")))
    arms = first["method.name"] == "train-val" and second["method.name"] in WITHOUT_A_SPLIT
    return arms and has_split(one.first) and not has_split(one.second) and not any(others)


def _cell(one: Comparison) -> Cell:
    return Cell.of(one.difference, one.seeds, one.is_clear)


def _pair(first: Name, second: Name) -> str:
    if first.method == second.method:
        ours, theirs = (", ".join(name.details) or "default" for name in (first, second))
        return f"{first.method}: {ours} - {theirs}"
    if first.details == second.details:
        return str(Name(f"{first.method} - {second.method}", first.details))
    return f"({first}) - ({second})"

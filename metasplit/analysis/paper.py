"""The compact tables: methods by way and shot, and their differences."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from metasplit.analysis.caveats import caveats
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
    model_name,
    name_order,
    short_name,
    task,
    telling_keys,
)
from metasplit.analysis.studies import Group, Study

IN_A_COLUMN = ("way", "shot", "data.n", "eval.val_way")
OF_THE_SPLIT = ("method.", "n1", "n2", "cv.")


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
        is_pretrained = all(row.fixed.get("pretrain.epochs") for row in self.rows)
        models = {model_name(row.fixed) for row in self.rows}
        how = [*models - {"conv4", "linear"}] * (len(models) == 1) + ["pre-trained"] * is_pretrained
        how += ["ridge head"] * is_ridge + [first["eval.batch_norm"]] * ("way" in first)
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
        cells = {
            (_pair(self.name[c.first], self.name[c.second]), self.column[c.first]): cell_of(c) for c in comparisons
        }
        quantity, remarks = f"paired difference in test {self.metric}", dagger(comparisons) + self._remarks()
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
        trained = ([row.chosen.settings for row in one.rows if row.fixed["steps"]] for one in self.groups)
        named = (*self.keys, *OF_THE_SPLIT, "eval.val_", *["pretrain."] * ("pretrain.epochs" in self.keys))
        unsaid = dict.fromkeys(key for own in trained for key in differing_keys(own) if not key.startswith(named))
        tuned = any(len(row.trials) > 1 for row in self.rows)
        also = f"Rows also differ in {', '.join(unsaid)}." * bool(unsaid)
        warnings = caveats({row: str(name) for row, name in self.name.items()})
        return " ".join(filter(None, ["Validation chose each row's settings." * tuned, also, *warnings]))


def pages(study: Study) -> list[Page]:
    shared = [key for key in PROTOCOL if key not in IN_A_COLUMN]
    return [Page(same) for same in group(study.groups, lambda one: [one.rows[0].fixed.get(key) for key in shared])]


def dagger(comparisons: list[Comparison]) -> str:
    clear = [one for one in comparisons if one.is_clear]
    both = all(one.difference.over_both is not None for one in clear)
    return f"† excludes zero{' over seeds and episodes together' * both}. " * bool(clear)


def cell_of(one: Comparison) -> Cell:
    return Cell.of(one.difference, one.seeds, one.is_clear)


def _pair(first: Name, second: Name) -> str:
    if first.method == second.method:
        ours, theirs = (", ".join(name.details) or "default" for name in (first, second))
        return f"{first.method}: {ours} - {theirs}"
    if first.details == second.details:
        return str(Name(f"{first.method} - {second.method}", first.details))
    return f"({first}) - ({second})"

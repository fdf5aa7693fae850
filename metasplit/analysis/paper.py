"""The compact tables: methods by way and shot, and their differences."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace

from metasplit.analysis.caveats import Caveats, also_differ, tuning
from metasplit.analysis.comparisons import Comparison, has_split
from metasplit.analysis.evaluations import FurtherScore, further_scores, with_own_tests
from metasplit.analysis.grids import Cell, Grid
from metasplit.analysis.grouping import PROTOCOL, Keys, Row, group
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
        caveats = self._caveats(self.rows)
        grid = Grid(f"test {self.metric}", self.subject, "method", cells, self.columns, self._remarks(), caveats)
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
        caption = remarks.strip(), self._caveats(self.rows)
        return Grid(quantity, self.subject, "difference", cells, self.columns, *caption, is_difference=True)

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
            rows, trained = {label: row for row, label in labels(own.rows).items()}, own.rows[0].fixed
            for same in group(further_scores(own.rows), FurtherScore.protocol):
                shown = list(dict.fromkeys(rows[one.method] for one in same))
                scores = sorted(with_own_tests(same, rows), key=lambda one: shown.index(rows[one.method]))
                cells = {
                    (", ".join(filter(None, [str(self.name[rows[one.method]]), one.changes])), _task(one, trained)): (
                        Cell.of(one.score, one.seeds)
                    )
                    for one in scores
                }
                subject = "{}, {} classes, {}, {} episodes".format(*same[0].protocol())
                by_size = sorted(scores, key=lambda one: (one.way or 0, one.shot or 0))
                columns = list(dict.fromkeys(_task(one, trained) for one in by_size))
                remarks = f"Trained on {self.data}, {task(trained)}. {self._rows_also_differ([shown])}".strip()
                yield Grid(self.metric, subject, "method", cells, columns, remarks, self._caveats(shown))

    @staticmethod
    def _column(row: Row, tasks: Counter[str]) -> str:
        name, way = task(row.fixed), row.fixed["eval.val_way"]
        return f"{name}, {way}-way validation" if way and tasks[name] > 1 else name

    def _remarks(self) -> str:
        """Short names must not pass unequal runs off as a matched comparison, of methods or of tasks."""
        in_full = {row: str(self.name[row]) + f", {self.column[row]}" * (len(self.groups) > 1) for row in self.rows}
        across = also_differ("Columns", group(self.rows, self.name.get), with_the_task(self.rows))
        return " ".join(filter(None, [tuning(in_full), self._rows_also_differ(g.rows for g in self.groups), across]))

    def _rows_also_differ(self, columns: Iterable[list[Row]]) -> str:
        return also_differ("Rows", columns, (*self.keys, *OF_THE_SPLIT, "eval.val_"))

    def _caveats(self, rows: list[Row]) -> Caveats:
        return Caveats.of((str(self.name[row]), row.chosen) for row in rows)


def pages(study: Study) -> list[Page]:
    shared = [key for key in PROTOCOL if key not in IN_A_COLUMN]
    return [Page(same) for same in group(study.groups, lambda one: [one.rows[0].fixed.get(key) for key in shared])]


def with_the_task(rows: list[Row]) -> list[str]:
    """The keys that a task's name accounts for."""
    follow = [key for key in ("way", "shot") if all(r.fixed.get(f"train_{key}") == r.fixed.get(key) for r in rows)]
    return [*IN_A_COLUMN, "n1", "n2", "eval.val_", *(f"train_{key}" for key in follow)]


def dagger(comparisons: list[Comparison]) -> str:
    clear = [one for one in comparisons if one.is_clear]
    both = all(one.difference.over_both is not None for one in clear)
    return f"† excludes zero{' over seeds and episodes together' * both}. " * bool(clear)


def cell_of(one: Comparison) -> Cell:
    return Cell.of(one.difference, one.seeds, one.is_clear)


def _task(one: FurtherScore, trained: Keys) -> str:
    return task({"way": one.way, "shot": one.shot} if one.way else trained)


def _pair(first: Name, second: Name) -> str:
    if first.method == second.method:
        ours, theirs = (", ".join(name.details) or "default" for name in (first, second))
        return f"{first.method}: {ours} - {theirs}"
    if first.details == second.details:
        return str(Name(f"{first.method} - {second.method}", first.details))
    return f"({first}) - ({second})"

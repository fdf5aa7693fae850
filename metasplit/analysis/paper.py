"""The compact tables: methods by way and shot, and their differences."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace

from metasplit.analysis.caveats import also_differ, tuning, who_kept_the_start
from metasplit.analysis.comparisons import Comparison, has_split
from metasplit.analysis.evaluations import FurtherScore, further_scores, with_own_tests
from metasplit.analysis.grids import Grid, difference_cell, score_cell
from metasplit.analysis.grouping import PROTOCOL, Row, group
from metasplit.analysis.labels import (
    SPLIT,
    Name,
    batch_norm,
    data_name,
    metric,
    model_name,
    name_order,
    short_name,
    task,
    telling_keys,
)
from metasplit.analysis.scorings import Scoring
from metasplit.analysis.studies import Group, Study

IN_A_COLUMN = ("way", "shot", "data.n", "eval.val_way")
OF_THE_SPLIT = ("method.", "n1", "n2", "cv.")


class Page:
    """The groups of a study that differ only in their task, and so share a table with a column each."""

    def __init__(self, groups: list[Group], score: str = "test") -> None:
        self.score = score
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
        how += ["ridge head"] * is_ridge + [batch_norm(first, score)] * ("way" in first)
        self.subject = ", ".join([self.data, *how, f"{first['eval.episodes']} test episodes"])
        if queries := first.get("eval.test_queries"):
            self.subject += f" of up to {queries} queries a class"

    def scores(self) -> Grid:
        scored = {row: cell for row in self.rows if (cell := score_cell(row.chosen, self.score))}
        cells = {(str(self.name[row]), self.column[row]): cell for row, cell in scored.items()}
        kept = self._kept(scored)
        grid = Grid(f"test {self.metric}", self.subject, "method", cells, self.columns, self._remarks(), kept)
        methods, details = ({self.name[row][part] for row in scored} for part in (0, 1))
        if len(self.groups) > 1 or len(details) < 2 or len(methods) * len(details) > 1.25 * len(scored):
            return grid
        # One task, and methods that were all run along a setting: that setting gets the rows.
        ordered = sorted(scored, key=lambda row: name_order(row.fixed, [k for k in self.keys if k != SPLIT])[2:])
        cells = {(", ".join(self.name[r].details) or "default", self.name[r].method): scored[r] for r in ordered}
        columns = list(dict.fromkeys(self.name[row].method for row in scored))
        return replace(grid, subject=f"{self.subject}, {grid.columns[0]}", corner="", cells=cells, columns=columns)

    def differences(self) -> Grid:
        cells = {(self._pair(one), self.column[one.first]): difference_cell(one) for one in self.comparisons()}
        quantity, caption = f"paired difference in test {self.metric}", (self._remarks(), self._kept(self.rows))
        return Grid(quantity, self.subject, "difference", cells, self.columns, *caption, is_difference=True)

    def comparisons(self) -> list[Comparison]:
        return self._as_effects(one for own in self.groups for one in own.compared_on(self.score))

    def further(self) -> Iterator[tuple[Grid, Grid]]:
        """What `evaluate` added: the scores and their differences, for each protocol."""
        for own in self.groups:
            for same in group(further_scores(own.rows), lambda one: one.scoring.protocol()):
                yield self._further(own, same)

    def _further(self, own: Group, same: list[FurtherScore]) -> tuple[Grid, Grid]:
        trained, shown = own.rows[0].fixed, list(dict.fromkeys(one.row for one in same))
        scores = sorted(with_own_tests(same), key=lambda one: shown.index(one.row))
        scorings = {(row, key): scoring for row, key, scoring in scores}

        def place(name: str, scoring: Scoring) -> tuple[str, str]:
            column = task({"way": scoring.way, "shot": scoring.shot} if scoring.way else trained)
            return ", ".join(filter(None, [name, scoring.changes])), column

        cells = {
            place(str(self.name[row]), scoring): cell
            for row, key, scoring in scores
            if (cell := score_cell(row.chosen, key))
        }
        differences = {
            place(self._pair(one), scorings[one.first, one.key]): difference_cell(one)
            for one in self._as_effects(c for c in own.comparisons if all((row, c.key) in scorings for row in c.rows))
        }
        subject = "{}, {} classes, {}, {} episodes".format(*same[0].scoring.protocol())
        by_size = sorted(scorings.values(), key=lambda one: (one.way or 0, one.shot or 0))
        columns = list(dict.fromkeys(place("", one)[1] for one in by_size))
        remarks = f"Trained on {self.data}, {task(trained)}. {self._rows_also_differ([shown])}".strip()
        grid = Grid(self.metric, subject, "method", cells, columns, remarks, self._kept(shown))
        quantity = f"paired difference in {self.metric}"
        return grid, replace(grid, quantity=quantity, corner="difference", cells=differences, is_difference=True)

    def _as_effects(self, comparisons: Iterable[Comparison]) -> list[Comparison]:
        """Those of two methods, by method, and then those within one."""
        place = {row: index for index, row in enumerate(self.rows)}

        def order(one: Comparison) -> tuple[object, ...]:
            first, second = (row.fixed["method.name"] for row in (one.first, one.second))
            return first == second, not has_split(one.first), first, second, place[one.first], place[one.second]

        return sorted((one.as_an_effect() for one in comparisons), key=order)

    def _pair(self, one: Comparison) -> str:
        return _pair(self.name[one.first], self.name[one.second])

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

    def _kept(self, rows: Iterable[Row]) -> tuple[str, ...]:
        return who_kept_the_start((str(self.name[row]), row.chosen) for row in rows)


def pages(study: Study, score: str) -> list[Page]:
    shared = [key for key in PROTOCOL if key not in IN_A_COLUMN]
    alike = group(study.groups, lambda one: [one.rows[0].fixed.get(key) for key in shared])
    return [Page(same, score) for same in alike]


def with_the_task(rows: list[Row]) -> list[str]:
    """The keys that a task's name accounts for."""
    follow = [key for key in ("way", "shot") if all(r.fixed.get(f"train_{key}") == r.fixed.get(key) for r in rows)]
    return [*IN_A_COLUMN, "n1", "n2", "eval.val_", *(f"train_{key}" for key in follow)]


def _pair(first: Name, second: Name) -> str:
    if first.method == second.method:
        ours, theirs = (", ".join(name.details) or "default" for name in (first, second))
        return f"{first.method}: {ours} - {theirs}"
    if first.details == second.details:
        return str(Name(f"{first.method} - {second.method}", first.details))
    return f"({first}) - ({second})"

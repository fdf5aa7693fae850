"""The compact tables: rows by way and shot, and their paired differences."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from metasplit.analysis.comparisons import Comparison
from metasplit.analysis.grids import Grid, caveats, difference_cell, score_cell
from metasplit.analysis.names import Naming, metric, other_differences, phrase, task_name
from metasplit.analysis.rows import TASK, Row, group
from metasplit.analysis.runs import TRANSDUCTIVE, ScoreKey, Scoring

Places = dict[tuple[Row, ScoreKey], tuple[str, tuple[str, ...]]]
"""The column of each score, and what to add to its row's name."""
SPLITS = {"test": "test", "val": "validation", "all": "all"}


@dataclass(frozen=True)
class Column:
    """Rows with one protocol. Columns that differ only in their task share a table."""

    rows: list[Row]
    comparisons: list[Comparison]
    named: Sequence[str]
    """The keys that the rows' names give."""


def protocol_facts(row: Row, score: str, naming: Naming) -> dict[str, str]:
    run, has_classes = row.fixed, "way" in row.fixed
    episodes = f"{run['eval.episodes']:,}" + f", drawn with seed {run['eval.seed']}" * bool(run["eval.seed"])
    queries = max(run["eval.queries"], run["eval.test_queries"] * has_classes)
    facts = {"Data": naming(naming.data_of(row)), "Batch norm": batch_norm(row, score) * has_classes}
    if score == "val":
        return facts
    facts |= {
        "Test episodes": episodes,
        "Queries a class" if has_classes else "Queries": "up to " * (has_classes and queries > run["eval.queries"])
        + str(queries),
    }
    return facts | {"Queries a class in a batch": str(run["eval.queries"]) * (has_classes and run["eval.queries"] > 1)}


def batch_norm(row: Row, score: str) -> str:
    return "transductive" if score == TRANSDUCTIVE else row.fixed["eval.batch_norm"]


def score_grids(table: list[Column], score: str, naming: Naming) -> tuple[Grid, Grid]:
    """The scores, and their differences."""
    tasks = [task_name(column.rows[0].fixed) for column in table]
    places: Places = {}
    for column, task in zip(table, tasks, strict=True):
        way = column.rows[0].fixed["eval.val_way"]
        heading = f"{task}, {way}-way validation" if way and tasks.count(task) > 1 else task
        places |= {(row, score): (heading, ()) for row in column.rows}
    rows = [row for column in table for row in column.rows]
    follow = [f"train_{key}" for key in TASK if all(r.fixed.get(f"train_{key}") == r.fixed.get(key) for r in rows)]
    across = other_differences(group(rows, lambda row: row.name), (*TASK, *follow))
    facts = protocol_facts(rows[0], score, naming)
    return _grids(f"test {metric(rows[0])}", table, places, facts, across, naming)


def evaluation_grids(column: Column, naming: Naming) -> Iterator[tuple[Grid, Grid]]:
    """The same for what `evaluate` added to the chosen trials, once for each data set, split and batch norm."""
    found = [(row, key) for row in column.rows for key in scorings(row)]
    trained = column.rows[0]
    for same in group(sorted(found, key=lambda one: (one[1].way or 0, one[1].shot or 0)), lambda one: one[1].protocol):
        data, split, mode, episodes = same[0][1].protocol
        data = naming.data_of(trained) if data == trained.fixed["data.name"] else data
        facts = {"Data": naming(data), "Split": SPLITS[split], "Batch norm": mode * ("way" in trained.fixed)}
        facts |= {"Episodes": f"{episodes:,}", "Trained on": naming(naming.data_of(trained), task_name(trained.fixed))}
        places: Places = {
            (row, key): (task_name(trained.fixed | key._asdict()), tuple(phrase(*change) for change in key.changes))
            for row, key in same
        }
        yield _grids(metric(trained), [column], places, facts, [], naming)


def scorings(row: Row) -> list[Scoring]:
    keys = (key for run in row.chosen.runs.values() for key in run.scores if isinstance(key, Scoring))
    return sorted(set(keys), key=lambda key: (key.protocol, key.way or 0, key.shot or 0, len(key.changes), repr(key)))


def _grids(
    quantity: str,
    table: list[Column],
    places: Places,
    facts: dict[str, str],
    differing: list[str],
    naming: Naming,
) -> tuple[Grid, Grid]:
    scores, differences, shown = {}, {}, {}
    for (row, key), (heading, changes) in places.items():
        if cell := score_cell(row.chosen, key):
            scores[", ".join([naming(*row.name), *changes]), heading] = cell
            shown[row] = naming(*row.name) + f", {heading}" * (len(table) > 1)
    headings = [heading for heading, _ in places.values()]
    compared = (one for column in table for one in column.comparisons if (one.first, one.key) in places)
    for one in sorted(compared, key=lambda one: headings.index(places[one.first, one.key][0])):
        heading, changes = places[one.first, one.key]
        differences[", ".join([_pair(one, naming), *changes]), heading] = difference_cell(one)
    within = other_differences(([row for row in column.rows if row in shown] for column in table), table[0].named)
    facts = facts | caveats(shown, within + differing)
    return Grid(quantity, scores, facts), Grid(f"paired difference in {quantity}", differences, facts, True)


def _pair(one: Comparison, naming: Naming) -> str:
    """What the two names share comes last, in brackets."""
    names = one.first.name, one.second.name
    is_renamed = any(", ".join(name) in naming.own for name in names)
    shared = [] if is_renamed else [part for part in names[0][1:] if part in names[1]]
    pair = " - ".join(naming(*(part for part in name if part not in shared)) for name in names)
    return f"{pair} ({naming(*shared)})" if shared else pair

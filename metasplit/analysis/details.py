"""The records for CSV, the wide tables that show them, and the notes."""

import statistics
from collections.abc import Iterator, Mapping
from typing import Any

from metasplit.analysis.comparisons import ALL_PAIRS_UP_TO, peer_groups
from metasplit.analysis.grids import LEAK, leak_fact, listed, pooled_folders
from metasplit.analysis.names import Naming, described, shown, task_facts
from metasplit.analysis.published import published
from metasplit.analysis.rows import PROTOCOL, Row, candidates, differing_keys
from metasplit.analysis.runs import TESTS, Keys, ScoreKey, Scoring
from metasplit.analysis.summaries import Column, batch_norm, protocol_facts, scorings
from metasplit.analysis.tables import Table
from metasplit.intervals import Estimate

DIAGNOSTICS = ("stationarity", "distance_from_first_order", "effective_rank", "backbone_moved", "head_moved")
LEGEND = (
    "± are 95% Student-t intervals. Where a row had several trials, validation chose the one shown. A difference is "
    "paired by episode and seed. With two seeds or more, it gets a verdict when the interval shown excludes zero."
)
FILES = {
    "report": "Scores in detail",
    "differences": "Paired differences",
    "evaluations": "Scores from evaluate",
    "evaluation_differences": "Paired differences from evaluate",
}
INTERVALS = ("ci95", "ci95_episodes", "ci95_seeds")
NOT_PRINTED = ("method", "model", "possible_leaks", *(f"val_{one}" for one in INTERVALS), *Estimate._fields[1:])
LISTED_CLASSES = 10


def records(column: Column, naming: Naming) -> dict[str, list[Keys]]:
    """By the name of their file."""
    found: dict[str, list[Keys]] = {}
    for file, record in _records(column, naming):
        found.setdefault(file, []).append(record)
    return found


def _records(column: Column, naming: Naming) -> Iterator[tuple[str, Keys]]:
    for row in column.rows:
        trial, own = row.chosen, described(row)
        label = {"name": naming(*row.name), "method": " ".join(filter(None, [own["method"], own.get("split")]))}
        record = label | {
            "model": own["model"],
            "trials": len(row.trials),
            "seeds": len(trial.seeds("test") or trial.runs),
        }
        for name in ("val", *TESTS):
            record |= zip((name, *(f"{name}_{one}" for one in INTERVALS)), _figures(row, name), strict=True)
        record |= _diagnostics(row) | {f"published{name[4:]}": published(trial, name) for name in TESTS}
        yield "report", record | {"possible_leaks": "; ".join(trial.leaks("val"))} | trial.settings
        for key in _evaluated(row):
            record = label | _scoring(key) | {"seeds": len(trial.seeds(key))}
            record |= zip(("score", *INTERVALS), _figures(row, key), strict=True)
            leaks = "; ".join(trial.leaks(key))
            yield "evaluations", record | {"published": published(trial, key), "possible_leaks": leaks}
    for one in column.comparisons:
        record = {"first": naming(*one.first.name), "second": naming(*one.second.name), "seeds": one.seeds}
        record |= {"mean": one.difference.mean, "ci95": one.difference.widest} | one.difference._asdict()
        record |= {"verdict": one.verdict, "possible_leaks": "; ".join(one.leaks)}
        if isinstance(one.key, str):
            protocol = {key: one.first.fixed.get(key) for key in PROTOCOL}
            yield (
                "differences",
                protocol | {"eval.batch_norm": batch_norm(one.first, one.key), "score": one.key} | record,
            )
        elif one.key in _evaluated(one.first):
            yield "evaluation_differences", _scoring(one.key) | record


def wide_tables(column: Column, found: Mapping[str, list[Keys]], naming: Naming) -> Iterator[Table]:
    """Its records, without the columns that are empty and the settings that are the same in all."""
    row = column.rows[0]
    varied = differing_keys([trial.settings for row in column.rows for trial in row.trials])
    settings = [key for key in varied if key.startswith("method.args.") or not key.startswith("method.")]
    hidden = {*PROTOCOL, *(key for row in column.rows for key in row.chosen.settings), *NOT_PRINTED}

    def text(record: Keys, key: str) -> str:
        value, style = record.get(key), ".3g" if key in DIAGNOSTICS else "z.2f" if "way" in row.fixed else "z.4g"
        if key in settings or not isinstance(value, float):
            return shown(value) if key in record and (key in settings or value not in (None, "")) else "-"
        mark = LEAK * bool(record["possible_leaks"] and key in ("val", *TESTS, "score", "mean"))
        return "± " * ("ci95" in key) + format(value, "+" * (key == "mean") + style) + mark

    for file, lines in found.items():
        facts, kept = protocol_facts(row, "test", naming) | task_facts(row.fixed, "test"), settings
        if file.startswith("evaluation"):
            facts, kept = {"Trained on": f"{facts['Data']}, {facts['Task']}"}, ["way", "shot"]
        facts |= leak_fact(reason for line in lines for reason in line["possible_leaks"].split("; ") if reason)
        keys = dict.fromkeys(key for line in lines for key in line if key in kept or key not in hidden)
        header = [key for key in keys if any(text(line, key) != "-" for line in lines)]
        yield Table(listed(FILES[file], facts), header, [[text(line, key) for key in header] for line in lines])


def notes(column: Column, methods: set[str], naming: Naming) -> Iterator[tuple[str, str]]:
    """The kind of each, and its text. `methods` are those that any column of the study has trained."""
    rows = column.rows
    trained, tested = [row for row in rows if row.tasks], [row for row in rows if row.chosen.seeds("test")]
    yield from (("missing", method) for method in sorted(methods - {row.fixed["method.name"] for row in trained}))
    seeds = {seed for row in trained for seed in row.chosen.runs}
    compared = {row for one in column.comparisons if one.key == "test" for row in one[:2]}
    for row in rows:
        name, others = naming(*row.name), [trial for trial in row.trials if trial is not row.chosen]
        if row.tasks and (absent := seeds - set(row.chosen.runs)):
            yield "missing", f"seed={_numbers(absent)} of {name}"
        if len({frozenset(trial.runs) for trial in row.trials}) > 1:
            enough, shared = candidates(row.trials)
            on = f"seed={_numbers(shared)}" if shared else "seeds that they do not share"
            yield "uneven seeds", f"{name}: {len(enough)} of {len(row.trials)} trials had enough seeds, and met on {on}"
        if folders := pooled_folders(row):
            yield "pooled", f"{name} has trials from {', '.join(folders)}. studies=true reports subfolders apart"
        if row not in tested and any(trial.seeds("test") for trial in others):
            yield "not scored", f"{name}: validation chose a trial without a test score. Train it with eval.test=true"
        if hidden := sum(len(run.evaluations) for trial in others for run in trial.runs.values()):
            yield "not shown", f"{name}: {hidden} scores from evaluate are of trials that were not chosen. See `by`"
        if len(tested) > 1 and row in tested and row not in compared:
            yield "not compared", f"{name}: no row matches its seeds, budget and settings. See `reference`"
        if len({run.results["precision"] for run in row.chosen.runs.values()}) > 1:
            yield "warning", f"the seeds of {name} ran in different precisions"
        for trial in row.trials:
            yield from (("duplicate", f"{run.path} repeats another run, and is left out") for run in trial.duplicates)
    if any(len(peers) > ALL_PAIRS_UP_TO for peers in peer_groups(rows)):
        yield "many rows", f"without a `reference`, over {ALL_PAIRS_UP_TO} meet only their best on validation"
    runs = [run for row in rows for trial in row.trials for run in trial.runs.values()]
    if bare := sum(run.scores["val"].episodes is None for run in runs):
        yield "no episodes.json", f"{bare} runs are paired by seed alone"
    for run in runs:
        yield from (("warning", f"{run.path.name}: {warning}") for warning in run.results["warnings"])
        for record in (run.results, *run.evaluations.values()):
            for split, names in filter(lambda item: item[1], (record.get("left_out_classes") or {}).items()):
                some = ", ".join(names[:LISTED_CLASSES]) + ", ..." * (len(names) > LISTED_CLASSES)
                yield "left out", f"{run.path.name}: the weights had seen {len(names)} {split} classes ({some})"


def _evaluated(row: Row) -> list[Scoring]:
    return [key for key in scorings(row) if any(key in run.evaluations for run in row.chosen.runs.values())]


def _scoring(key: Scoring) -> Keys:
    changes = " ".join(f"{name}={shown(value)}" for name, value in key.changes)
    return {name: value for name, value in key._asdict().items() if name != "fingerprint"} | {"changes": changes}


def _figures(row: Row, key: ScoreKey) -> tuple[Any, ...]:
    """The mean, and its INTERVALS."""
    score = row.chosen.estimate(key)
    return (score.mean, score.widest, score.over_episodes, score.over_seeds) if score else (None,) * 4


def _diagnostics(row: Row) -> dict[str, float | None]:
    by_seed = {key: [run.results["diagnostics"].get(key) for run in row.chosen.runs.values()] for key in DIAGNOSTICS}
    return {key: None if None in values else statistics.fmean(values) for key, values in by_seed.items()}


def _numbers(seeds: Any) -> str:
    return ",".join(map(str, sorted(seeds)))

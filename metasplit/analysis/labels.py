"""The names of tables and rows."""

from typing import Any

from metasplit.analysis.grouping import Row, differing_keys

IN_THE_NAME = ("method.name", "n1", "n2")


def title(rows: list[Row]) -> str:
    run, results = rows[0].fixed, rows[0].chosen.results
    data = run["data.name"] + " (non-standard)" * (results["data_details"].get("standard") is False)
    task = (
        f"{run['way']}-way {run['shot']}-shot, {run['eval.batch_norm']}, accuracy in %"
        if "way" in run
        else f"loss at n={run['data.n']}"
    )
    task += f", {run['eval.val_way']}-way validation" if run["eval.val_way"] else ""
    episodes = (
        f"{run['eval.episodes']} test episodes (eval.seed={run['eval.seed']}, eval.queries={run['eval.queries']})"
    )
    return f"{data}, {task}; {episodes}; data {run['data.fingerprint']}"


def arm(settings: dict[str, Any]) -> str:
    if not settings["steps"]:
        return "untrained" if settings["init_from"] is None else "init_from, not trained further"
    return settings["method.name"] + f" {settings['n1']}/{settings['n2']}" * (settings["method.split"] != "whole")


def shown(value: Any) -> str:
    return "null" if value is None else f"{value:g}" if isinstance(value, float) else str(value)


def label(row: Row, rows: list[Row]) -> str:
    """Enough to tell a trained row from the other trained ones."""
    keys = differing_keys([other.fixed for other in rows if other.fixed["steps"]])
    return " ".join(
        [
            arm(row.fixed),
            *(f"{key}={shown(row.fixed[key])}" for key in keys if key in row.fixed and key not in IN_THE_NAME),
        ]
    )

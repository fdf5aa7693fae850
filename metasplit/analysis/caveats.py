"""What a caption must say, since a table is often read without the report's notes."""

from collections.abc import Iterable, Mapping

from metasplit.analysis.grouping import Row, Trial
from metasplit.models.pretrained import SEEN_IMAGENET


def kept_the_start(trials: Iterable[Trial]) -> str | None:
    """How many of their runs trained on episodes, and were then scored with the weights from before them."""
    runs = [run for trial in trials if trial.settings["steps"] for run in trial.runs.values()]
    kept = sum(run.results["best_step"] == 0 for run in runs)
    return f"{kept} of {len(runs)} run{'s' * (len(runs) > 1)}" if kept else None


def caveats(names: Mapping[Row, str]) -> list[str]:
    kept = dict.fromkeys(f"{name} ({count})" for row, name in names.items() if (count := kept_the_start([row.chosen])))
    seen = dict.fromkeys(name for row, name in names.items() if SEEN_IMAGENET in str(row.chosen.results["warnings"]))
    return [
        *[f"Validation kept the weights from before the first episode for {'; '.join(kept)}."] * bool(kept),
        *[f"The test classes are not new to the ImageNet weights of {'; '.join(seen)}."] * bool(seen),
    ]

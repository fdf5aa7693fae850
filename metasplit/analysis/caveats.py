"""What a caption must say, since a table is often read without the report's notes."""

from collections.abc import Iterable, Mapping, Sequence

from metasplit.analysis.grouping import Keys, Row, Trial, differing_keys
from metasplit.analysis.labels import PRETRAINED

LEAK = "‡"
WITHOUT_EPISODES = ("model.", "data.", "pretrain.", "init_from")  # what also shapes a network that saw no episode


def leak_sentences(reasons: Iterable[str]) -> list[str]:
    listed = "; ".join(dict.fromkeys(reasons))
    return [f"{LEAK} The weights may have seen the scored classes: {listed}."] * bool(listed)


def kept_sentences(names: Sequence[str]) -> list[str]:
    return [f"Validation kept the weights from before the first episode for {'; '.join(names)}."] * bool(names)


def who_kept_the_start(named: Iterable[tuple[str, Trial]]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(f"{name} ({count})" for name, trial in named if (count := kept_the_start([trial]))))


def kept_the_start(trials: Iterable[Trial]) -> str | None:
    """How many of their runs trained on episodes, and were then scored with the weights from before them."""
    runs = [run for trial in trials if trial.settings["steps"] for run in trial.runs.values()]
    kept = sum(run.results["best_step"] == 0 for run in runs)
    return f"{kept} of {len(runs)} run{'s' * (len(runs) > 1)}" if kept else None


def also_differ(who: str, lines: Iterable[Sequence[Row]], named: Sequence[str]) -> str:
    """The settings that vary within any of the `lines`, other than those that their names give."""
    keys = dict.fromkeys(key for line in lines for key in _varying([row.chosen.settings for row in line]))
    unsaid = [key for key in keys if not key.startswith(tuple(named))]
    return f"{who} also differ in {', '.join(unsaid)}." * bool(unsaid)


def tuning(names: Mapping[Row, str]) -> str:
    counts = {row: len(row.trials) for row in names if row.fixed["steps"] or len(row.trials) > 1}
    if (most := max(counts.values(), default=1)) == 1:
        return ""
    if set(counts.values()) == {most}:
        return f"Validation chose each row's settings among {most} trials."
    tuned = "; ".join(f"{names[row]} ({count})" for row, count in counts.items() if count > 1)
    return f"Validation chose among unequally many trials: {tuned}." + " The rest had one." * (1 in counts.values())


def _varying(settings: list[Keys]) -> list[str]:
    keys = differing_keys([one for one in settings if one["steps"]])
    keys += [key for key in differing_keys(settings) if key.startswith(WITHOUT_EPISODES)]
    # That one run has no pre-training says it all; those that have may still differ in its settings.
    among_pretrained = differing_keys([one for one in settings if one.get(PRETRAINED)])
    return [key for key in keys if key == PRETRAINED or not key.startswith("pretrain.") or key in among_pretrained]

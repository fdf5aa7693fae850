"""The studies by name. Each takes a generator, and of d, n, lam and full those that it uses, and yields panels."""

from collections.abc import Callable, Iterator

from metasplit.theory.panels import Panel, WinnerMap
from metasplit.theory.studies import bias, cross_validation, envelope, rates, separation

STUDIES: dict[str, Callable[..., Iterator[Panel | WinnerMap]]] = {
    "figure1a": rates.best_constants,
    "figure1b": rates.error_by_tasks,
    "figure1c": rates.error_by_dimension,
    "figure2": cross_validation.four_folds,
    "figure3-left": cross_validation.leave_one_out,
    "figure3-right": cross_validation.large_leave_one_out,
    "counterexample": bias.counterexample,
    "envelope": envelope.envelope_and_bayes,
    "winner-map": bias.winner_map,
    "risk-by-n": separation.risk_by_examples,
    "risk-by-d": separation.risk_by_dimension,
    "scale-growth": separation.scale_growth,
}

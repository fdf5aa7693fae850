"""The settings of a method, its inner loop, its solver and its folds."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic.dataclasses import dataclass as checked_dataclass

from metasplit.schema import WEIGHTS, Count, PositiveCount, Range, Rate, RateOrZero, Section, limit, setting

SplitKind = Literal["whole", "holdout", "folds"]
MOST_FOLDS = 10**4


@dataclass(frozen=True)
class MethodSettings(Section):
    prefix = "method."
    name: str = setting("train-train", WEIGHTS)
    split: SplitKind = setting("whole", WEIGHTS)
    rule: str = setting("envelope", WEIGHTS)  # a built-in rule, or the dotted path of a function or a Method
    adapt: Literal["all", "head"] = setting("all", WEIGHTS)
    args: dict[str, Any] = setting(dict, WEIGHTS)


@checked_dataclass(frozen=True)  # users also make these two themselves
class InnerSettings(Section):
    prefix = "inner."
    steps: Annotated[PositiveCount, limit(10**6)] = setting(4, WEIGHTS)
    lr: Rate = setting(0.1, WEIGHTS)
    optimizer: Literal["sgd", "adam", "adam-carried", "ridge"] = setting("sgd", WEIGHTS)  # ridge takes no steps
    batch: PositiveCount | Literal["one-pass"] | None = setting(None, WEIGHTS)  # one-pass shares out the examples
    safeguard: bool = setting(True, WEIGHTS)


@checked_dataclass(frozen=True)
class SolverSettings(Section):
    prefix = "cg."
    steps: Annotated[Count, limit(10**6)] = setting(2, WEIGHTS)
    damping: RateOrZero = setting(50.0, WEIGHTS)
    curvature: Literal["hessian", "gauss-newton"] = setting("hessian", WEIGHTS)


@dataclass(frozen=True)
class FoldSettings(Section):
    prefix = "cv."
    folds: Annotated[int, Range(2), limit(MOST_FOLDS)] | None = setting(None, WEIGHTS)  # None is leave-one-out
    train_on: Literal["fold", "rest"] = setting("rest", WEIGHTS)

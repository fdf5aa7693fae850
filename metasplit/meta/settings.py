"""The settings of a method, its inner loop, its solver and its folds."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

from metasplit.schema import WEIGHTS, Count, NonNegative, Positive, PositiveCount, Range, Section, setting

SplitKind = Literal["whole", "holdout", "folds"]


@dataclass(frozen=True)
class MethodSettings(Section):
    prefix = "method."
    name: str = setting("train-train", WEIGHTS)
    split: SplitKind = setting("whole", WEIGHTS)
    rule: str = setting("envelope", WEIGHTS)  # a built-in rule, or the dotted path of a function or a Method
    adapt: Literal["all", "head"] = setting("all", WEIGHTS)
    args: dict[str, Any] = setting(dict, WEIGHTS, added=True)


@dataclass(frozen=True)
class InnerSettings(Section):
    prefix = "inner."
    steps: PositiveCount = setting(4, WEIGHTS)
    lr: Positive = setting(0.1, WEIGHTS)
    optimizer: Literal["sgd", "adam", "adam-carried", "ridge"] = setting("sgd", WEIGHTS)  # ridge takes no steps
    batch: PositiveCount | Literal["one-pass"] | None = setting(None, WEIGHTS)  # one-pass shares out the examples
    safeguard: bool = setting(True, WEIGHTS)


@dataclass(frozen=True)
class SolverSettings(Section):
    prefix = "cg."
    steps: Count = setting(2, WEIGHTS)
    damping: NonNegative = setting(50.0, WEIGHTS)
    curvature: Literal["hessian", "gauss-newton"] = setting("hessian", WEIGHTS)


@dataclass(frozen=True)
class FoldSettings(Section):
    prefix = "cv."
    folds: Annotated[int, Range(2)] | None = setting(None, WEIGHTS)  # None is leave-one-out
    train_on: Literal["fold", "rest"] = setting("rest", WEIGHTS)

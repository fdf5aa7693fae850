"""Every setting of a run, with its default. The files in `configs/` hold only what differs from these."""

import re
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from metasplit.errors import MetasplitError
from metasplit.schema import Count, Fraction, NonNegative, Positive, PositiveCount, Range, Section, Seed

Way = Annotated[int, Range(2)]
DataName = Literal["glyphs", "mini-imagenet", "tiered-imagenet", "omniglot", "cifar-fs", "folder", "linear", "taskset"]
Precision = Literal["auto", "float32", "bfloat16", "float64"]


@dataclass(frozen=True)
class MethodSettings(Section):
    prefix = "method."
    name: str = "train-train"
    split: Literal["whole", "holdout", "folds"] = "whole"
    rule: str = "envelope"  # a built-in rule, or the dotted path of a function
    adapt: Literal["all", "head"] = "all"


@dataclass(frozen=True)
class ModelSettings(Section):
    prefix = "model."
    name: str = "conv4"
    filters: PositiveCount = 32
    # The rest describe a user's own module.
    _target_: str | None = None
    args: dict[str, Any] = field(default_factory=dict)
    head: str | None = None
    adapt: tuple[str, ...] | None = None
    shared: tuple[str, ...] = ()
    batch_norm: Literal["batch", "frozen"] = "batch"
    mean: tuple[float, ...] = (0.0,)
    std: tuple[Positive, ...] = (1.0,)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self._target_ is not None and self.name == "conv4":
            object.__setattr__(self, "name", self._target_)


@dataclass(frozen=True)
class DataSettings(Section):
    prefix = "data."
    name: DataName = "glyphs"
    root: str | None = None
    lists: str | None = None  # a folder of split lists, where they are not under the root
    cache: str = "data/cache"
    size: PositiveCount = 28
    channels: Literal[1, 3] = 1
    augment: bool = False
    rotations: bool = False
    seed: Seed = 0  # of the glyphs, of the linear centroid, and of splits that are dealt here
    holdout: Annotated[float, Range(0, 0.45)] = 0.2  # share of one folder's classes for val, and again for test
    dim: PositiveCount = 20
    n: PositiveCount = 20
    noise: NonNegative = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.name in ("glyphs", "linear") and self.root is not None:
            raise MetasplitError(
                f"data={self.name} is generated and would ignore data.root. Add data=folder, or the data set's name."
            )


@dataclass(frozen=True)
class InnerSettings(Section):
    prefix = "inner."
    steps: PositiveCount = 4
    lr: Positive = 0.1
    optimizer: Literal["sgd", "adam"] = "sgd"
    batch: PositiveCount | Literal["one-pass"] | None = None  # one-pass divides the examples among the steps
    safeguard: bool = True


@dataclass(frozen=True)
class OuterSettings(Section):
    prefix = "outer."
    lr: Positive = 0.002
    optimizer: Literal["adam", "sgd"] = "adam"
    schedule: Literal["linear", "cosine", "constant"] = "linear"
    clip: Positive | None = 10.0
    learn_head: bool = True


@dataclass(frozen=True)
class SolverSettings(Section):
    prefix = "cg."
    steps: Count = 2
    damping: NonNegative = 50.0
    curvature: Literal["hessian", "gauss-newton"] = "hessian"


@dataclass(frozen=True)
class FoldSettings(Section):
    prefix = "cv."
    folds: Annotated[int, Range(2)] | None = None  # None is leave-one-out
    train_on: Literal["fold", "rest"] = "rest"


@dataclass(frozen=True)
class EvalSettings(Section):
    prefix = "eval."
    episodes: PositiveCount = 2000
    val_episodes: PositiveCount = 200
    val_way: Way | None = None  # for where the validation split has fewer than `way` classes
    val_batches: PositiveCount = 4
    every: PositiveCount = 500
    queries: PositiveCount = 1
    inner_steps: PositiveCount = 10
    batch_norm: Literal["transductive", "inductive"] = "transductive"
    seed: Seed = 0
    test: bool = True


@dataclass(frozen=True)
class ComputeSettings(Section):
    prefix = "compute."
    chunk: PositiveCount | None = None
    workers: PositiveCount | None = None
    kernels: Literal["auto", "native", "portable"] = "auto"
    cuda_graph: bool = True
    tf32: bool = False
    deterministic: bool = False


@dataclass(frozen=True)
class Settings(Section):
    method: MethodSettings = field(default_factory=MethodSettings)
    model: ModelSettings = field(default_factory=ModelSettings)
    data: DataSettings = field(default_factory=DataSettings)
    way: Way = 5
    shot: PositiveCount = 5
    train_way: Way | None = None
    train_shot: PositiveCount | None = None
    split_ratio: Fraction = 0.5
    lam: NonNegative = 0.5
    train_tasks: PositiveCount | None = None
    steps: Count = 1000
    meta_batch: PositiveCount = 4
    seed: Seed = 0
    inner: InnerSettings = field(default_factory=InnerSettings)
    outer: OuterSettings = field(default_factory=OuterSettings)
    cg: SolverSettings = field(default_factory=SolverSettings)
    cv: FoldSettings = field(default_factory=FoldSettings)
    eval: EvalSettings = field(default_factory=EvalSettings)
    device: str = "auto"
    precision: Precision = "auto"
    compute: ComputeSettings = field(default_factory=ComputeSettings)
    out: str = "runs"
    checkpoint_every: PositiveCount = 50
    log_every: PositiveCount = 10
    init_from: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", self.device):
            raise MetasplitError(f"device must be auto, cpu, cuda or cuda:N, not {self.device!r}.")
        if (self.data.name == "linear") != (self.model.name == "linear" and self.model._target_ is None):
            raise MetasplitError("data=linear and model=linear only work together. Change data or model.")

    @property
    def train_shape(self) -> tuple[int, int]:
        """Classes, and examples of each, in a training task. A linear task counts as one class."""
        if self.data.name == "linear":
            return 1, self.data.n
        return self.train_way or self.way, (self.train_shot or self.shot) + 1

    def support_shape(self, split: str) -> tuple[int, int]:
        """The same, for the examples that a validation or test task adapts on."""
        if self.data.name == "linear":
            return 1, self.data.n
        return (self.eval.val_way or self.way) if split == "val" else self.way, self.shot

"""Every setting of a run, with its default. The files in `configs/` hold only what differs from these."""

import re
from dataclasses import dataclass, field
from typing import Annotated, Literal

from metasplit.data.settings import DataSettings
from metasplit.errors import MetasplitError
from metasplit.meta.settings import FoldSettings, InnerSettings, MethodSettings, SolverSettings
from metasplit.models.settings import ModelSettings
from metasplit.runtime.settings import ComputeSettings, Precision
from metasplit.schema import Count, Fraction, NonNegative, Positive, PositiveCount, Range, Section, Seed

Way = Annotated[int, Range(2)]


@dataclass(frozen=True)
class OuterSettings(Section):
    prefix = "outer."
    lr: Positive = 0.002
    optimizer: Literal["adam", "sgd"] = "adam"
    schedule: Literal["linear", "cosine", "constant"] = "linear"
    clip: Positive | None = 10.0
    learn_head: bool = True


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

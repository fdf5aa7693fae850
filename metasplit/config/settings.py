"""Every setting of a run, with its default and what it affects. The files in `configs/` hold only what differs."""

import re
from dataclasses import dataclass, field
from typing import Annotated, Literal

from metasplit.data.settings import DataSettings
from metasplit.errors import MetasplitError
from metasplit.meta.settings import FoldSettings, InnerSettings, MethodSettings, SolverSettings
from metasplit.models.settings import ModelSettings
from metasplit.runtime.settings import ComputeSettings, Precision
from metasplit.schema import (
    CHECKPOINT,
    NOTHING,
    TEST_SCORE,
    WEIGHTS,
    Count,
    Fraction,
    NonNegative,
    Positive,
    PositiveCount,
    Range,
    Section,
    Seed,
    setting,
)

Way = Annotated[int, Range(2)]


@dataclass(frozen=True)
class OuterSettings(Section):
    prefix = "outer."
    lr: Positive = setting(0.002, WEIGHTS)
    optimizer: Literal["adam", "sgd", "muon"] = setting("adam", WEIGHTS)
    schedule: Literal["linear", "cosine", "constant"] = setting("linear", WEIGHTS)
    clip: Positive | None = setting(10.0, WEIGHTS)
    learn_head: bool = setting(True, WEIGHTS)
    weight_decay: NonNegative = setting(0.0, WEIGHTS, added=True)


@dataclass(frozen=True)
class PretrainSettings(Section):
    prefix = "pretrain."
    epochs: Annotated[float, Range(0, 10**6)] = setting(0.0, WEIGHTS)
    most_images: PositiveCount | None = setting(None, WEIGHTS)
    lr: Annotated[float, Range(0, 1000, strict=True)] = setting(0.005, WEIGHTS)
    batch: Annotated[int, Range(2, 2**16)] = setting(64, WEIGHTS)
    group: Annotated[int, Range(2, 2**10)] = setting(32, WEIGHTS)
    weight_decay: NonNegative = setting(0.05, WEIGHTS)
    optimizer: Literal["adam", "muon"] = setting("adam", WEIGHTS)
    cosine_scale: Positive | None = setting(None, WEIGHTS)
    augment: Literal["shift", "crop"] | None = setting("shift", WEIGHTS)


@dataclass(frozen=True)
class EvalSettings(Section):
    prefix = "eval."
    episodes: PositiveCount = setting(2000, TEST_SCORE)
    val_episodes: PositiveCount = setting(200, CHECKPOINT)
    val_way: Way | None = setting(None, CHECKPOINT)  # for where the validation split has fewer than `way` classes
    val_batches: PositiveCount = setting(4, CHECKPOINT)
    every: PositiveCount = setting(500, CHECKPOINT)
    queries: PositiveCount = setting(1, CHECKPOINT)
    test_queries: PositiveCount = setting(1, TEST_SCORE, added=True)
    inner_steps: PositiveCount = setting(10, CHECKPOINT)
    batch_norm: Literal["transductive", "inductive"] = setting("inductive", CHECKPOINT)
    seed: Seed = setting(0, CHECKPOINT)
    test: bool = setting(True, TEST_SCORE)


@dataclass(frozen=True)
class Settings(Section):
    method: MethodSettings = field(default_factory=MethodSettings)
    model: ModelSettings = field(default_factory=ModelSettings)
    data: DataSettings = field(default_factory=DataSettings)
    way: Way = setting(5, WEIGHTS)
    shot: PositiveCount = setting(5, WEIGHTS)
    train_way: Way | None = setting(None, WEIGHTS)
    train_shot: PositiveCount | None = setting(None, WEIGHTS)
    train_queries: PositiveCount = setting(1, WEIGHTS, added=True)
    split_ratio: Fraction | Literal["shot"] = setting(0.5, WEIGHTS, through="n1")
    lam: NonNegative = setting(0.5, WEIGHTS)
    train_tasks: PositiveCount | None = setting(None, WEIGHTS)
    steps: Count = setting(1000, WEIGHTS)
    most_epochs: Positive | None = setting(None, WEIGHTS, through="steps")
    meta_batch: PositiveCount = setting(4, WEIGHTS)
    seed: Seed = setting(0, WEIGHTS)
    pretrain: PretrainSettings = field(default_factory=PretrainSettings)
    inner: InnerSettings = field(default_factory=InnerSettings)
    outer: OuterSettings = field(default_factory=OuterSettings)
    cg: SolverSettings = field(default_factory=SolverSettings)
    cv: FoldSettings = field(default_factory=FoldSettings)
    eval: EvalSettings = field(default_factory=EvalSettings)
    device: str = setting("auto", NOTHING)
    precision: Precision = setting("auto", WEIGHTS)
    compute: ComputeSettings = field(default_factory=ComputeSettings)
    out: str = setting("runs", NOTHING)
    checkpoint_every: PositiveCount = setting(50, NOTHING)
    log_every: PositiveCount = setting(10, NOTHING)
    init_from: str | None = setting(None, WEIGHTS)
    extend: str | None = setting(None, WEIGHTS, through="extended_from")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.device.startswith("mps"):
            raise MetasplitError("device=mps is not supported. On a Mac, set device=cpu.")
        if not re.fullmatch(r"auto|cpu|cuda(:[0-9]{1,4})?", self.device):
            raise MetasplitError(f"device must be auto, cpu, cuda or cuda:N, not {self.device!r}.")
        if self.data.has_classes == (self.model.name == "linear" and self.model._target_ is None):
            raise MetasplitError("data=linear and model=linear only work together. Change data or model.")
        if self.split_ratio == "shot" and not self.data.has_classes:
            raise MetasplitError(f"data={self.data.name} has no classes, and so no shots. Give split_ratio as n1/n.")

    @property
    def train_shape(self) -> tuple[int, int]:
        """Classes, and examples of each, in a training task."""
        return self.data.task_shape(self.train_way or self.way, (self.train_shot or self.shot) + self.train_queries)

    @property
    def inner_share(self) -> float:
        """What `split_ratio` comes to."""
        return (self.train_shot or self.shot) / self.train_shape[1] if self.split_ratio == "shot" else self.split_ratio

    def support_shape(self, split: str) -> tuple[int, int]:
        """The same, for the examples that a validation or test task adapts on."""
        return self.data.task_shape((self.eval.val_way or self.way) if split == "val" else self.way, self.shot)

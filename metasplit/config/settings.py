"""Every setting of a run, with its default and what it affects. The files in `configs/` hold only what differs."""

import re
from dataclasses import dataclass, field
from typing import Annotated, Literal

from metasplit.data.episodes import Sampling, Shape
from metasplit.data.settings import DataSettings
from metasplit.errors import MetasplitError
from metasplit.meta.settings import MOST_FOLDS, FoldSettings, InnerSettings, MethodSettings, SolverSettings
from metasplit.models.settings import EncoderSettings, ModelSettings
from metasplit.runtime.settings import ComputeSettings, Precision
from metasplit.schema import (
    CHECKPOINT,
    NOTHING,
    TEST_SCORE,
    WEIGHTS,
    Count,
    Fraction,
    Positive,
    PositiveCount,
    Range,
    Rate,
    RateOrZero,
    Section,
    Seed,
    limit,
    setting,
)

Way = Annotated[int, Range(2), limit(10**5)]
Few = Annotated[PositiveCount, limit(10**5)]
Many = Annotated[PositiveCount, limit(10**6)]
Episodes = Annotated[PositiveCount, limit(10**7)]


@dataclass(frozen=True)
class OuterSettings(Section):
    prefix = "outer."
    lr: Rate = setting(0.002, WEIGHTS)
    optimizer: Literal["adam", "sgd", "muon"] = setting("adam", WEIGHTS)
    schedule: Literal["linear", "cosine", "constant"] = setting("linear", WEIGHTS)
    clip: Positive | None = setting(10.0, WEIGHTS)
    learn_head: bool = setting(True, WEIGHTS)
    weight_decay: RateOrZero = setting(0.0, WEIGHTS)


@dataclass(frozen=True)
class PretrainSettings(Section):
    prefix = "pretrain."
    epochs: Annotated[float, Range(0, 10**6)] = setting(0.0, WEIGHTS)
    most_images: PositiveCount | None = setting(None, WEIGHTS)
    lr: Annotated[float, Range(0, 1000, strict=True)] = setting(0.005, WEIGHTS)
    batch: Annotated[int, Range(2, 2**16)] = setting(64, WEIGHTS)
    group: Annotated[int, Range(2, 2**10)] = setting(32, WEIGHTS)
    weight_decay: RateOrZero = setting(0.05, WEIGHTS)
    optimizer: Literal["adam", "muon"] = setting("adam", WEIGHTS)
    cosine_scale: Rate | None = setting(None, WEIGHTS)
    augment: Literal["shift", "crop"] | None = setting("shift", WEIGHTS)


@dataclass(frozen=True)
class EvalSettings(Section):
    prefix = "eval."
    episodes: Episodes = setting(2000, TEST_SCORE)
    val_episodes: Episodes = setting(200, CHECKPOINT)
    val_way: Way | None = setting(None, CHECKPOINT)  # for where the validation split has fewer than `way` classes
    val_batches: Many = setting(4, CHECKPOINT)
    every: PositiveCount = setting(500, CHECKPOINT)
    queries: Many = setting(1, CHECKPOINT)
    test_queries: Episodes = setting(1, TEST_SCORE)
    inner_steps: Many = setting(10, CHECKPOINT)
    inner_way: Way | None = setting(None, CHECKPOINT)  # a task with fewer classes lowers inner.lr in proportion
    batch_norm: Literal["transductive", "inductive"] = setting("inductive", CHECKPOINT)
    seed: Seed = setting(0, CHECKPOINT)
    test: bool = setting(True, TEST_SCORE)


@dataclass(frozen=True)
class Settings(Section):
    method: MethodSettings = field(default_factory=MethodSettings)
    model: ModelSettings = field(default_factory=ModelSettings)
    encoder: EncoderSettings = field(default_factory=EncoderSettings)
    data: DataSettings = field(default_factory=DataSettings)
    way: Way = setting(5, WEIGHTS)
    shot: Few = setting(5, WEIGHTS)
    train_way: Way | None = setting(None, WEIGHTS)
    train_shot: Few | None = setting(None, WEIGHTS)
    train_queries: Few = setting(1, WEIGHTS)
    split_ratio: Fraction | Literal["shot"] = setting(0.5, WEIGHTS, through="n1")
    lam: RateOrZero = setting(0.5, WEIGHTS)
    train_tasks: PositiveCount | None = setting(None, WEIGHTS)
    steps: Annotated[Count, limit(10**15)] = setting(1000, WEIGHTS)
    most_epochs: Annotated[Positive, limit(10**7)] | None = setting(None, WEIGHTS, through="steps")
    meta_batch: Few = setting(4, WEIGHTS)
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
        if self.device.startswith("mps"):
            raise MetasplitError("device=mps is not supported. On a Mac, set device=cpu.")
        if not re.fullmatch(r"auto|cpu|cuda(:[0-9]{1,4})?", self.device):
            raise MetasplitError(f"device must be auto, cpu, cuda or cuda:N, not {self.device!r}.")
        if (self.data.name == "linear") != self.model.is_built_in("linear"):
            raise MetasplitError("data=linear and model=linear only work together. Change data or model.")
        if self.split_ratio == "shot" and self.data.task_size:
            raise MetasplitError(f"data={self.data.name} has data.n examples, and no shots. Give split_ratio as n1/n.")
        if self.method.split == "folds" and not self.cv.folds and (count := self.train_shape[1]) > MOST_FOLDS:
            key = "data.n" if self.data.task_size else "train_shot" if self.train_shot else "shot"
            raise MetasplitError(
                f"Leaving one out makes {count:,} folds, above the limit of {MOST_FOLDS:,}. Lower {key}, or set "
                "cv.folds."
            )

    @property
    def train_shape(self) -> tuple[int, int]:
        """Classes, and examples of each, in a training task."""
        return self.data.task_shape(self.train_way or self.way, (self.train_shot or self.shot) + self.train_queries)

    @property
    def sampling(self) -> Sampling:
        return Sampling(Shape(*self.train_shape), self.seed, self.meta_batch, self.train_tasks)

    @property
    def inner_share(self) -> float:
        """What `split_ratio` comes to."""
        return (self.train_shot or self.shot) / self.train_shape[1] if self.split_ratio == "shot" else self.split_ratio

    def support_shape(self, split: str) -> tuple[int, int]:
        """The same, for the examples that a validation or test task adapts on."""
        return self.data.task_shape((self.eval.val_way or self.way) if split == "val" else self.way, self.shot)

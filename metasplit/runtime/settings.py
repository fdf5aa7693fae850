"""The settings of where and how the work runs."""

from dataclasses import dataclass
from typing import Annotated, Literal

from metasplit.schema import NOTHING, WEIGHTS, PositiveCount, Section, limit, setting

Precision = Literal["auto", "float32", "bfloat16", "float64"]


@dataclass(frozen=True)
class ComputeSettings(Section):
    prefix = "compute."
    chunk: Annotated[PositiveCount, limit(10**5)] | None = setting(None, NOTHING)
    workers: Annotated[PositiveCount, limit(4096)] | None = setting(None, NOTHING)
    kernels: Literal["auto", "native", "portable", "triton"] = setting("auto", NOTHING)
    cuda_graph: bool = setting(True, NOTHING)
    tf32: bool = setting(False, WEIGHTS)
    deterministic: bool = setting(False, NOTHING)

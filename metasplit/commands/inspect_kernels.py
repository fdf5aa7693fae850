"""usage: metasplit inspect_kernels [key=value ...]

Compiles every Triton kernel for these compute capabilities, and prints its registers and shared memory. It also
counts the launches of a gradient and of a step. It needs no GPU, and fails if a kernel spills."""

import itertools
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Literal

from metasplit.analysis.tables import Table
from metasplit.commands.arguments import parse_into
from metasplit.errors import MetasplitError
from metasplit.models.conv4 import Conv4Shape
from metasplit.schema import Listed, PositiveCount, Range, Section


@dataclass(frozen=True)
class InspectionSettings(Section):
    capabilities: Listed[Annotated[int, Range(80, 129)]] = (80, 86, 89, 90)
    filters: Listed[Literal[32, 64]] = (32, 64)
    channels: Literal[1, 3] = 3
    size: Annotated[int, Range(16, 1024)] = 84
    images: PositiveCount = 30


def main(arguments: Sequence[str]) -> None:
    options, spilling = parse_into(InspectionSettings, arguments, __doc__), []
    os.environ.pop("TRITON_INTERPRET", None)  # with it, importing the kernels would give ones that cannot be compiled
    try:
        from metasplit.benchmark import counts
    except ImportError as error:
        raise MetasplitError(f"This needs Triton 3.6 or later ({error}). Install it.") from error
    shapes = [Conv4Shape(filters, options.channels, options.size) for filters in options.filters]
    for shape, capability in itertools.product(shapes, options.capabilities):
        compiled = list(counts.compile_all(counts.every_launch(shape), capability))
        rows = [[kernel, str(variants), *map(str, most)] for kernel, variants, most in compiled]
        header = ["kernel", "variants", "registers", "shared bytes", "spilled bytes"]
        print(Table(f"{shape.filters} filters, compute capability {capability}", header, rows).text(), end="\n\n")
        spilling += [f"{one.kernel} ({shape.filters}, {capability})" for one in compiled if one.most.spilled_bytes]
    for shape in shapes:
        launches = counts.gradient_launches(shape, options.images)
        print(
            f"One gradient of {options.images} images at {shape.size}×{shape.size} with {shape.filters} filters: "
            f"{len(launches)} launches, {sum(launch.bytes for launch in launches) / 1e6:.0f} MB (counted)."
        )
    for method in ("train-train", "train-val"):
        print(f"One step of {method} at the default recipe: {counts.step_launches(method)} launches (counted).")
    if spilling:
        raise MetasplitError(f"These kernels spill registers: {', '.join(spilling)}. Give them smaller tiles.")

"""What can be said of the Triton kernels without running them."""

import re
import subprocess
import sys

import pytest

from metasplit.models.conv4 import Conv4Shape
from tests.helpers import ENVIRONMENT, REPOSITORY
from tests.runtime.test_numerics import Operations

counts = pytest.importorskip("metasplit.benchmark.counts", exc_type=ImportError)
SHAPE = Conv4Shape(32, 3, 84)


def test_a_gradient_of_thirty_images_is_at_most_40_launches_and_130_mb():
    launches = counts.gradient_launches(SHAPE, 30)
    assert 20 < len(launches) <= 40
    assert 60e6 < sum(launch.bytes for launch in launches) <= 130e6


def test_a_default_step_of_train_val_is_at_most_700_launches():
    assert 100 < counts.step_launches("train-train") < counts.step_launches("train-val") <= 700


def test_nothing_but_those_launches_touches_the_data():
    objective, weights = counts.objective_of(SHAPE, 30)
    counts.launches_of(lambda: objective.backbone.prepared)
    with Operations() as operations:
        counts.launches_of(lambda: objective.loss_and_gradient(weights))
    assert set(operations.largest) <= {"empty", "new_empty", "empty_like", "slice", "select", "unbind"}


def test_the_inspection_meets_every_kernel():
    folder = REPOSITORY / "metasplit/models/kernels/triton"
    sources = "".join(path.read_text(encoding="utf-8") for path in folder.glob("*.py"))
    launched = set(re.findall(r"(?:launch|_per_[a-z]+)\(\s*(?:\w+\.)?(\w+),", sources)) - {"kernel", "self"}
    assert {launch.kernel.__name__ for launch in counts.every_launch(SHAPE)} == launched


def test_a_gradients_kernels_compile_for_a_gpu_without_spills():
    """One form of each. scripts/inspect_kernels.py compiles them all, which takes minutes."""
    program = """
from metasplit.benchmark.counts import *
launches = {launch.kernel: launch for launch in gradient_launches(Conv4Shape(32, 3, 84), 2)}
for kernel, _, most in compile_all(list(launches.values()), 90): print(kernel, most.registers, most.spilled_bytes)
"""
    environment = ENVIRONMENT | {"TRITON_INTERPRET": "0"}
    lines = subprocess.check_output([sys.executable, "-c", program], env=environment, text=True).splitlines()
    assert len(lines) > 10
    assert all(0 < int(registers) <= 255 and spilled == "0" for _, registers, spilled in map(str.split, lines))

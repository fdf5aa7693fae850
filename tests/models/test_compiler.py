import os
import platform
import subprocess

import pytest
import torch

from metasplit.meta.solver import hessian_product
from metasplit.models.conv4 import Conv4, conv4_kernels
from metasplit.models.kernels import native
from metasplit.models.kernels.compiler import SHARED, TILED, as_one_file, build
from metasplit.models.layout import Layout
from metasplit.models.objective import ModelObjective, Network
from tests.helpers import relative_error


def test_the_amx_kernels_compile_on_any_machine_whose_compiler_knows_amx():
    """A build that fails is taken for a CPU without AMX, so nothing else would show it."""
    command = ["cc", "-march=sapphirerapids", "-fsyntax-only", "-DREAL=float", "-DFILTERS=32", "-DCHANNELS=3"]
    if subprocess.run([*command, "-x", "c", "-"], input=b"", capture_output=True).returncode:
        pytest.skip("this compiler has no AMX")
    subprocess.run([*command, *as_one_file(TILED + SHARED)], check=True)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the flags are x86's")
@pytest.mark.parametrize("vector_bytes", [16, 64])
def test_the_kernels_agree_at_the_vector_widths_of_other_cpus(vector_bytes, monkeypatch):
    monkeypatch.setenv("CC", f"{os.environ['CC']} -mno-avx2 -DVECTOR_BYTES={vector_bytes}")
    monkeypatch.setattr(native, "build", build.__wrapped__)
    images, labels = torch.randint(256, (1, 4, 52, 52, 3), dtype=torch.uint8), torch.randint(3, (1, 4))
    layout = Layout(Conv4(32, 3, 52, torch.float32).initial_weights(3, 0))
    drawn = 0.3 * torch.randn(2, 1, layout.size)

    def results(kernels, dtype):
        model, (weights, direction) = Conv4(32, 3, 52, dtype, conv4_kernels(kernels, 32, 3, dtype)), drawn.to(dtype)
        objective = ModelObjective(Network(model, layout), images, labels)
        inductive = objective.window(3, 1).outputs(weights, objective.window(0, 3))
        return objective.gradient(weights), hessian_product(objective, weights)(direction), inductive

    assert max(map(relative_error, results("native", torch.float32), results("portable", torch.float64))) < 1e-4

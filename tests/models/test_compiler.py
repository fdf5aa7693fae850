import subprocess

import pytest

from metasplit.models.kernels.compiler import SHARED, TILED, as_one_file


def test_the_amx_kernels_compile_on_any_machine_whose_compiler_knows_amx():
    """A build that fails is taken for a CPU without AMX, so nothing else would show it."""
    command = ["cc", "-march=sapphirerapids", "-fsyntax-only", "-DREAL=float", "-DFILTERS=32", "-DCHANNELS=3"]
    if subprocess.run([*command, "-x", "c", "-"], input=b"", capture_output=True).returncode:
        pytest.skip("this compiler has no AMX")
    subprocess.run([*command, *as_one_file(TILED + SHARED)], check=True)

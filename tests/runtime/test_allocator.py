import platform
import subprocess
import sys

import pytest

from tests.helpers import ENVIRONMENT


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc is told to keep memory")
def test_a_large_tensors_memory_is_kept_inside_and_given_back_afterwards():
    program = """
import resource, torch
from metasplit.runtime.allocator import all_memory_kept
def resident(): return int(open("/proc/self/statm").read().split()[1]) * resource.getpagesize()
size, start = 200 << 20, resident()
with all_memory_kept(torch.device("cpu")):
    torch.ones(size, dtype=torch.uint8)
    assert resident() > start + size / 2
assert resident() < start + size / 2
torch.ones(3 * size, dtype=torch.uint8)  # more than the heap has free
assert resident() < start + size / 2
"""
    subprocess.run([sys.executable, "-c", program], env=ENVIRONMENT, check=True)

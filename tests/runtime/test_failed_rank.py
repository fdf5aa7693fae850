"""A process that fails must end without NCCL's shutdown, for which a stand-in waits here."""

import subprocess
import sys

import pytest

from tests.helpers import ENVIRONMENT

PROGRAM = """
import torch, torch.distributed as dist
from metasplit.commands.main import main
from metasplit.runtime.processes import Processes
state = []
dist.is_initialized, dist.init_process_group = lambda: bool(state), lambda *_, **__: state.append(1)
dist.get_rank, dist.get_world_size = lambda: 1, lambda: 2
dist.destroy_process_group = lambda: print("waiting for the others")
Processes(torch.device("cpu"))
"""


@pytest.mark.parametrize(
    ("ending", "status", "said"),
    [("", 0, ""), ("1 / 0", 1, "ZeroDivisionError"), ("main(['export', 'run=none', 'output=x'])", 1, "is not a run")],
)
def test_only_a_process_that_succeeded_waits_for_the_others(ending, status, said):
    environment = ENVIRONMENT | {"RANK": "1", "WORLD_SIZE": "2"}
    ended = subprocess.run([sys.executable, "-c", PROGRAM + ending], env=environment, capture_output=True, text=True)
    assert (ended.returncode, "waiting" in ended.stdout) == (status, not status)
    assert said in ended.stderr

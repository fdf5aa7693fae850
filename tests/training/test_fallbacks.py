"""What happens when a CUDA graph or GPU memory fails. The failures are staged, so these run on any machine."""

import pytest
import torch

from metasplit.data.episodes import Batch
from metasplit.errors import MetasplitError
from metasplit.runtime.executor import Executor
from metasplit.runtime.graphs import CheckedReplay
from metasplit.runtime.settings import ComputeSettings


def faithful(function, inputs):
    return function


def stale(function, inputs):
    return lambda *fresh: function(*inputs)


def broken(function, inputs):
    raise RuntimeError("operation not permitted when stream is capturing")


@pytest.mark.parametrize(
    ("capture", "state", "said"),
    [(faithful, "trusted", ""), (stale, "eager", "differs"), (broken, "eager", "capture failed")],
)
def test_a_replay_is_trusted_only_after_it_matched_on_fresh_inputs(capture, state, said, caplog):
    replay = CheckedReplay(lambda x: {"gradient": 2 * x}, capture)
    for x in torch.randn(4, 3):
        assert torch.equal(replay(x)["gradient"], 2 * x)
    assert replay.state == state
    assert said in caplog.text and bool(said) == bool(caplog.text)


def results_with_room_for(tasks):
    def function(w0, inputs, targets):
        if len(inputs) > tasks:
            raise torch.OutOfMemoryError
        return {"seen": inputs}

    executor = Executor(ComputeSettings(chunk=8, workers=1), torch.device("cpu"))
    chunks = executor.map(function, None, lambda indices: Batch(torch.tensor(indices), None), range(7))
    return [chunk["seen"].tolist() for chunk in chunks]


def test_running_out_of_memory_halves_the_chunk_and_loses_no_task(caplog):
    assert results_with_room_for(3) == [[0, 1], [2, 3], [4, 5], [6]]
    assert "compute.chunk=2" in caplog.text
    with pytest.raises(MetasplitError, match="Lower train_way"):
        results_with_room_for(0)

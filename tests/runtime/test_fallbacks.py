"""What happens when a CUDA graph or GPU memory fails. The failures are staged, so these run on any machine."""

import contextlib
import re
from unittest.mock import MagicMock

import pytest
import torch

from metasplit.data.episodes import Batch
from metasplit.errors import MetasplitError
from metasplit.runtime.executor import Executor
from metasplit.runtime.graphs import Graphs
from metasplit.runtime.settings import ComputeSettings


def faithful(function, inputs):
    return function


def stale(function, inputs):
    return lambda *fresh: function(*inputs)


def stale_weights(function, inputs):
    return lambda weights, images: function(inputs[0], images)


def broken(function, inputs):
    raise RuntimeError("operation not permitted when stream is capturing")


@pytest.mark.parametrize(
    ("capture", "noise", "state", "said"),
    [
        (faithful, 0, "trusted", ""),
        (faithful, 0.06, "trusted", ""),  # as far as rounding moves a float32 meta-gradient
        (stale, 0, "eager", "differs"),
        (stale, 0.06, "eager", "differs"),
        (stale, 1, "eager", "differs"),
        (stale_weights, 0, "eager", "differs"),
        (broken, 0, "eager", "capture failed"),
    ],
)
def test_a_replay_is_trusted_only_after_it_matched_on_fresh_inputs(capture, noise, state, said, caplog):
    graphs = Graphs(lambda: capture)

    def function(weights, images):
        return {"gradient": weights * images + noise * torch.randn_like(images)}

    for step, images in enumerate(torch.randn(6, 500)):
        weights = torch.tensor(1 + step / 1000)
        assert (graphs.run(function, weights, images)["gradient"] - weights * images).norm() <= 30 * noise
    assert graphs.states() == [state]
    assert said in caplog.text and len(caplog.records) == bool(said)


@pytest.mark.parametrize(("capture", "state"), [(faithful, "trusted"), (stale_weights, "eager")])
def test_an_updates_replay_must_have_its_bits_since_a_stale_rate_is_within_any_tolerance(capture, state, caplog):
    graphs, weights = Graphs(lambda: capture, exact=True), torch.ones(4).double()

    def update(rate, weights):
        return {"w0": weights - rate}

    for rate in torch.linspace(1e-6, 0, 6):
        assert torch.equal(graphs.run(update, rate, weights)["w0"], weights - rate)
    assert graphs.states() == [state]
    assert ("for the outer update" in caplog.text) == (state == "eager")


def test_one_unlucky_comparison_does_not_reject_a_graph():
    errors = iter([0.05, 0, 0])
    graphs = Graphs(lambda: lambda function, inputs: lambda x: {"gradient": x * (1 + next(errors))})
    for x in torch.randn(3, 4):
        graphs.run(faithful_copy, x)
    assert graphs.states() == ["trusted"]


def faithful_copy(x):
    return {"gradient": x}


def test_graphs_share_one_capture_skip_remainders_and_all_end_with_one_failure():
    made, captured, replays = [], [], []

    def capture(function, inputs):
        captured.append(len(inputs[0]))
        return broken(function, inputs) if len(captured) == 3 else lambda x: replays.append(1) or function(x)

    graphs = Graphs(lambda: made.append(1) or capture)
    first, second, third, fourth = (lambda x: {"loss": x} for _ in range(4))
    for function in (first, second):
        for tasks in (4, 3, 4, 3, 4):
            graphs.run(function, torch.ones(tasks))
    assert (made, captured, len(replays), graphs.states()) == ([1], [4, 4], 4, ["trusted"])
    for function in (third, first, fourth):
        assert graphs.run(function, torch.ones(4))["loss"].sum() == 4
    assert (len(captured), len(replays), graphs.states()) == (3, 4, ["eager"])


@pytest.fixture
def cuda(monkeypatch):
    cuda = MagicMock()
    cuda.stream.return_value = cuda.graph.return_value = contextlib.nullcontext()
    monkeypatch.setattr("metasplit.runtime.graphs.torch", MagicMock(cuda=cuda, OutOfMemoryError=torch.OutOfMemoryError))
    return cuda


def test_a_function_that_reads_back_is_found_before_any_capture_begins(cuda, caplog):
    modes = [0]
    cuda.get_sync_debug_mode, cuda.set_sync_debug_mode = lambda: modes[-1], modes.append

    def reads_back(x):
        if modes[-1] == "error":
            raise RuntimeError("called a synchronizing CUDA operation")
        return {"loss": x}

    assert Graphs().run(reads_back, torch.ones(2))["loss"].sum() == 2
    assert "synchronizing" in caplog.text
    assert (modes[-1], cuda.graph.called) == (0, False)


def test_a_failed_capture_gives_back_the_stream_and_a_generator_that_draws(cuda):
    cuda.graph.side_effect = RuntimeError("operation failed due to a previous error during capture")
    graphs, generator = Graphs(), cuda.default_generators[0]
    graphs.run(faithful_copy, torch.ones(2))
    assert graphs.states() == ["eager"]
    cuda.set_stream.assert_called_once_with(cuda.current_stream())
    generator.graphsafe_set_state.assert_called_once_with(generator.clone_state())


def results_with_room_for(tasks, error):
    def function(w0, inputs, targets):
        if len(inputs) > tasks:
            raise error
        return {"seen": inputs}

    executor = Executor(ComputeSettings(chunk=8, workers=1), torch.device("cpu"))
    chunks = executor.map(function, None, lambda indices: Batch(torch.tensor(indices), None), range(7))
    return [chunk["seen"].tolist() for chunk in chunks]


@pytest.mark.parametrize(
    "error",
    [
        torch.OutOfMemoryError("CUDA out of memory"),
        RuntimeError("FIND was unable to find an engine to execute this computation after trying 3 plans"),
        RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
        RuntimeError("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED"),
        RuntimeError("Triton Error [CUDA]: out of memory"),
    ],
)
def test_running_out_of_memory_halves_the_chunk_and_loses_no_task(caplog, error):
    assert results_with_room_for(3, error) == [[0, 1], [2, 3], [4, 5], [6]]
    assert "compute.chunk=2" in caplog.text
    with pytest.raises(MetasplitError, match=f"{re.escape(str(error)[:18])}.*Lower train_way"):
        results_with_room_for(0, error)


def test_any_other_error_is_not_taken_for_a_lack_of_memory():
    with pytest.raises(RuntimeError, match="shapes"):
        results_with_room_for(3, RuntimeError("mat1 and mat2 shapes cannot be multiplied"))

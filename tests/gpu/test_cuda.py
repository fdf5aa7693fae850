"""These need neither Hydra nor any data."""

import pytest
import torch

import metasplit
from metasplit.benchmark.contenders import disagreement, generic_weights
from metasplit.data import store_episodes
from metasplit.runtime.graphs import Graphs
from tests.helpers import relative_error, weights_of, workload_of

pytestmark = pytest.mark.cuda
GPU = {"device": "cuda", "meta_batch": 5, "inner.batch": None}
METHODS = ["train-train", "train-val", "cross-val", "maml", "anil"]


@pytest.mark.parametrize("method", ["train-train", "train-val"])
@pytest.mark.parametrize("chunk", [1, 2, 8])
def test_meta_gradients_equal_the_plain_loops(tiny, method, chunk):
    workload = workload_of(
        tiny | GPU | {"method": method, "precision": "float64", "compute.chunk": chunk, "data.size": 19}
    )
    with workload.running():
        assert max(disagreement(workload).values()) < 1e-8


@pytest.mark.parametrize("method", METHODS)
def test_the_graph_is_trusted_and_follows_the_cpu(tiny, method):
    settings = tiny | GPU | {"method": method, "precision": "float64"}
    gpu, cpu = workload_of(settings), workload_of(settings | {"device": "cpu"})
    with gpu.running():
        for step in range(4):
            w0 = generic_weights(cpu) * (1 + step / 10)
            assert relative_error(gpu.step.gradient(w0.cuda(), step)[0], cpu.step.gradient(w0, step)[0]) < 1e-8
        assert gpu.executor.graph_states() == ["trusted"]


def test_the_graph_follows_a_carried_moment(tiny):
    settings = tiny | GPU | {"inner.optimizer": "adam-carried", "inner.lr": 1e-3, "precision": "float64"}
    gpu, cpu = workload_of(settings), workload_of(settings | {"device": "cpu"})
    with gpu.running():
        found, expected = gpu.step.initial_state(), cpu.step.initial_state()
        for step in range(4):
            (found, _), (expected, _) = gpu.step(found, step), cpu.step(expected, step)
        assert relative_error(found.w0, expected.w0) < 1e-6 and gpu.executor.graph_states() == ["trusted"]


@pytest.mark.parametrize("optimizer", ["sgd", "adam", "muon"])
def test_a_replayed_outer_update_has_the_eager_bits_at_each_rate_and_drops_a_nan(tiny, optimizer):
    settings = tiny | GPU | {"outer.optimizer": optimizer, "outer.weight_decay": 0.1}
    replayed, eager = workload_of(settings), workload_of(settings | {"compute.cuda_graph": False})
    with replayed.running():
        found = expected = eager.step.initial_state()
        for step in range(6):
            gradient, rate = torch.randn_like(found.w0) * (torch.nan if step == 4 else 1), 0.1 / (1 + step)
            found, _ = replayed.step._optimizer(found, gradient, rate)
            expected, _ = eager.step._optimizer(expected, gradient, rate)
        assert replayed.executor.graph_states() == ["trusted"]
    assert found.updates == 5 and all(map(torch.equal, found, expected))


def test_pretraining_follows_the_cpu(tiny):
    settings = tiny | GPU | {"precision": "float64", "steps": 0, "eval.test": False}
    settings |= {"pretrain": {"epochs": 2, "batch": 12, "group": 6, "optimizer": "muon", "cosine_scale": 10.0}}
    gpu, cpu = metasplit.train(**settings), metasplit.train(**settings | {"device": "cpu"}, out="cpu")
    assert relative_error(weights_of(gpu), weights_of(cpu)) < 1e-6


def test_a_step_never_waits_for_the_gpu(tiny):
    workload = workload_of(tiny | GPU | {"method": "train-val", "steps": 10})
    with workload.running():
        state = workload.step.initial_state()
        for step in range(3):
            state, _ = workload.step(state, step)
        torch.cuda.set_sync_debug_mode("error")
        try:
            state, _ = workload.step(state, 3)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert state.updates == 4


@pytest.mark.parametrize("share", [0.0, 0.3])
def test_resident_and_streamed_stores_give_the_cpus_episodes(tiny, monkeypatch, share):
    monkeypatch.setattr(store_episodes, "RESIDENT_SHARE", share)
    workload = workload_of(tiny | GPU | {"data.augment": True, "data.rotations": True})
    expected = workload.step.tasks(range(4)).inputs
    with workload.running():
        assert (workload.episodes._resident is not None) == bool(share)
        assert torch.equal(workload.step.tasks(range(4)).inputs.cpu(), expected)


@pytest.mark.parametrize(
    "change", [{}, {"precision": "bfloat16"}, {"compute.tf32": True}, {"compute.deterministic": True}], ids=str
)
def test_a_whole_run_is_scored_again_on_the_cpu(tiny, change):
    run = metasplit.train(**tiny | {"device": "auto", "method": "train-val"} | change)
    assert run.results["device"] == "cuda:0"
    again = metasplit.evaluate(run, device="cpu", precision="float32")
    assert again["test"]["loss"] == pytest.approx(run.results["test"]["loss"], rel=0.1)


@pytest.mark.parametrize("kernels", ["portable", "triton"])
@pytest.mark.parametrize("method", ["train-train", "train-val", "maml"])
def test_in_float32_the_graphs_are_trusted_and_a_deterministic_run_repeats_itself(tiny, kernels, method):
    settings = tiny | GPU | {"method": method, "model.filters": 32, "steps": 8, "log_every": 2, "eval.every": 2}
    settings |= {"compute.kernels": kernels, "compute.chunk": 2}
    usual = metasplit.train(**settings, out="usual").results
    first, second = (metasplit.train(**settings | {"compute.deterministic": True}, out=out) for out in "ab")
    assert usual["cuda_graphs"] == first.results["cuda_graphs"] == ["trusted"]
    assert torch.equal(weights_of(first), weights_of(second))


def test_an_own_module_is_captured_and_follows_the_cpu(tiny):
    settings = tiny | GPU | {"method": "train-val", "precision": "float64", "steps": 6}
    settings |= {"model._target_": "tests.own_code.Net", "model.head": "fc"}
    gpu, cpu = metasplit.train(**settings), metasplit.train(**settings | {"device": "cpu"}, out="cpu")
    assert "trusted" in gpu.results["cuda_graphs"]
    assert relative_error(weights_of(gpu), weights_of(cpu)) < 1e-6


def test_running_out_of_gpu_memory_halves_the_chunk(tiny, caplog):
    settings = tiny | GPU | {"meta_batch": 32, "data.size": 84, "steps": 4, "compute.kernels": "portable"}
    torch.cuda.empty_cache()
    allowed = torch.cuda.memory_reserved() + 600 * 2**20
    torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.get_device_properties(0).total_memory)
    try:
        results = metasplit.train(**settings).results
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert "Going on with compute.chunk=16" in caplog.text
    assert results["skipped_steps"] == 0


def test_a_function_that_cannot_be_captured_runs_eagerly():
    def reads_back(x):
        return {"loss": x * x.sum().item()}

    graphs = Graphs()
    for x in torch.randn(3, 4, device="cuda"):
        torch.testing.assert_close(graphs.run(reads_back, x)["loss"], x * x.sum())
    assert graphs.states() == ["eager"]
    assert torch.randn(3, device="cuda").isfinite().all()

"""The solved heads and the fixed feature length in a CUDA graph. These need no data."""

import numpy as np
import pytest
import torch

import metasplit
from tests.helpers import relative_error, workload_of

pytestmark = pytest.mark.cuda
RIDGE = {"inner.optimizer": "ridge", "model.feature_length": 1}
CASES = [
    *(RIDGE | {"method": arm} for arm in ("train-train", "train-val", "train-train-implicit")),
    {"method": "train-val", "model.feature_length": 4},
    RIDGE | {"model.feature_blur": True, "data.size": 48},
    RIDGE | {"model.prior_images": 10},
    *({"method": method} for method in ("protonet", "r2d2", "meta-sgd")),
]


def measure_prior(workload, w0):
    workload.components.model.complete_fixed_state(
        workload.step.unpack(w0).weights,
        lambda index, count: workload.episodes.draw_examples(0, [index], count, None)[0],
    )


@pytest.mark.parametrize("change", CASES, ids=str)
@pytest.mark.parametrize("tasks", [1, 4])  # cuSOLVER has one routine for a single system, and another for a batch
@pytest.mark.parametrize("kernels", ["portable", "triton"])  # by name, since `auto` would hide a failure
def test_the_graph_is_trusted_and_follows_the_cpu(tiny, change, tasks, kernels):
    settings = tiny | change | {"model.filters": 32, "meta_batch": tasks, "inner.batch": None}
    gpu = workload_of(settings | {"device": "cuda", "compute.kernels": kernels})
    cpu = workload_of(settings | {"precision": "float64"})
    w0 = cpu.step.initial_state().w0
    measure_prior(cpu, w0)
    with gpu.running():
        measure_prior(gpu, w0.float().cuda())
        errors = [
            relative_error(gpu.step.gradient(w0.float().cuda(), step)[0], cpu.step.gradient(w0, step)[0])
            for step in range(5)
        ]
        assert gpu.executor.graph_states() == ["trusted"]
        found = gpu.test.score(w0.float().cuda(), range(4))["loss"]
    assert min(errors[-2:]) < 1e-2  # rounding can flip a ReLU in either replay
    torch.testing.assert_close(found, cpu.test.score(w0, range(4))["loss"], rtol=0.05, atol=1e-3)


@pytest.mark.parametrize("method", ["train-train", "train-val", "maml"])
def test_a_run_on_vectors_is_captured_and_follows_the_cpu(method):
    labels = np.arange(30).repeat(20)
    np.savez(
        "all.npz", features=np.random.default_rng(0).normal(size=(600, 16)) + np.eye(30, 16)[labels], labels=labels
    )
    settings = {"data": "arrays", "data.root": "all.npz", "method": method, "steps": 8, "precision": "float64"}
    settings |= {"eval.episodes": 64, "eval.val_episodes": 32, "compute.chunk": 8}
    gpu, cpu = (metasplit.train(**settings, device=device, out=device).results for device in ("cuda", "cpu"))
    assert gpu["cuda_graphs"] == ["trusted"] and gpu["test"]["loss"] == pytest.approx(cpu["test"]["loss"], rel=1e-6)

"""Which settings the benchmark times on a GPU. The GPU is staged, and nothing is computed."""

from types import SimpleNamespace

import pytest
import torch

from metasplit.benchmark import suite
from metasplit.config.components import hardware_of
from metasplit.runtime import hardware, kernel_choice

ALL = {(kernels, graphs) for kernels in ("triton", "portable") for graphs in (True, False)}


@pytest.mark.parametrize(
    ("refused", "used", "timed"),
    [
        ((), "triton", ALL),
        (("auto",), "portable", ALL),
        (("auto", "triton"), "portable", {("portable", True), ("portable", False)}),
    ],
    ids=["faster", "slower", "wrong"],
)
def test_the_triton_kernels_are_timed_wherever_they_are_right(monkeypatch, tmp_path, refused, used, timed):
    def try_triton(compute, *others):
        if compute.kernels in refused:
            raise kernel_choice.Failed("are refused")
        return "They agree."

    def build_components(settings, given=None):
        return SimpleNamespace(settings=settings, hardware=given or hardware_of(settings))

    settings = suite._settings(suite.BenchmarkSettings(size=16, device="cpu"), "2w1s", "train-train")
    monkeypatch.setattr(hardware, "resolve_device", lambda name: torch.device("cuda", 0))
    monkeypatch.setattr(hardware, "allow_deterministic_cublas", lambda: None)
    monkeypatch.setattr(kernel_choice, "_try_triton", try_triton)
    monkeypatch.setattr(suite, "build_components", build_components)
    monkeypatch.setattr(suite, "Workload", lambda components, episodes: components)
    all_components = suite._workloads(settings, tmp_path / "store")
    assert all_components[suite.OURS].hardware.kernels == used
    assert sorted((one.hardware.kernels, one.settings.compute.cuda_graph) for one in all_components.values()) == sorted(
        timed
    )

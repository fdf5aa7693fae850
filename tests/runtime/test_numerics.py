"""What differs between the versions of torch that we allow, staged where this one or this machine lacks it."""

import contextlib
import os
import subprocess
import sys

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import metasplit
from metasplit import MetaLearner
from metasplit.benchmark.contenders import generic_weights
from metasplit.commands import sweeps
from metasplit.errors import MetasplitError
from metasplit.models.kernels import portable
from metasplit.runtime import hardware, numerics
from metasplit.runtime.settings import ComputeSettings
from tests.helpers import ENVIRONMENT, relative_error, workload_of


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.largest = {}

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        name, sizes = function.overloadpacket.__name__, [a.numel() for a in args if isinstance(a, torch.Tensor)]
        self.largest[name] = max([self.largest.get(name, 0), *sizes])
        return function(*args, **(kwargs or {}))


def step_of(tiny, **change):
    compute = {"chunk": 2, "workers": 1, "kernels": "portable"}
    workload = workload_of(tiny | {"compute": compute, "precision": "float64"} | change)
    with Operations() as operations:
        gradient, _ = workload.step.gradient(generic_weights(workload), 0, diagnose=True)
    return gradient, operations.largest


@pytest.mark.parametrize("change", [{"method": "train-val"}, {"method": "maml"}, {"method": "anil"}], ids=str)
def test_a_step_has_no_operation_whose_deterministic_form_cannot_be_captured(tiny, change):
    _, operations = step_of(tiny, **change)
    assert "convolution" in operations
    assert [name for name in operations if "scatter" in name or name.startswith(("index_put", "index_add"))] == []


def test_max_pooling_is_given_no_more_numbers_than_it_can_index(tiny, monkeypatch):
    limit = 2 * 32 * 16 * 16  # two images of the first block, and eight of the second
    expected, whole = step_of(tiny, method="train-val")
    monkeypatch.setattr(portable, "LARGEST_POOLED", limit)
    found, divided = step_of(tiny, method="train-val")
    for name in ("max_pool2d_with_indices", "max_pool2d_with_indices_backward"):
        assert divided[name] <= limit < whole[name]
    assert relative_error(found, expected) < 1e-12


@pytest.mark.skipif(not hasattr(torch.backends.cudnn, "conv"), reason="fp32_precision came with torch 2.9")
def test_a_program_may_have_set_either_kind_of_tf32_flag():
    program = """
import torch
from torch import backends as b
from metasplit.runtime.numerics import numerics
from metasplit.runtime.settings import ComputeSettings
def state(): return [one.fp32_precision for one in (b.cudnn.conv, b.cuda.matmul, b.mkldnn.matmul, b.mkldnn.conv)]
device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
for choice in (
    "", "torch.set_float32_matmul_precision('medium')", "b.cuda.matmul.fp32_precision = 'tf32'",
    "b.cudnn.conv.fp32_precision = 'ieee'", "b.fp32_precision = 'tf32'",
):
    exec(choice)
    before, x = state(), torch.randn(8, 64, 32, 32, device=device)
    for tf32 in (True, False):
        with numerics(ComputeSettings(tf32=tf32), device):
            assert state()[0] == ("tf32" if tf32 else "ieee") and set(state()[1:]) <= {"ieee", "none"}, choice
            for f in [lambda x: x @ x] + [lambda x: torch.conv2d(x, x[..., :3, :3])] * (not tf32):
                assert (f(x) - f(x.double())).norm() < 1e-5 * f(x).norm(), choice
            with b.cudnn.flags(enabled=False):  # as a module may, for the second derivative of an LSTM
                assert not b.cudnn.enabled
        assert state() == before, choice
"""
    subprocess.run([sys.executable, "-c", program], env=ENVIRONMENT, check=True)


@pytest.mark.skipif(not hasattr(torch.backends.cudnn, "conv"), reason="fp32_precision came with torch 2.9")
def test_a_recurrent_module_learns_in_a_program_that_has_set_fp32_precision():
    seen = []

    class Reader(torch.nn.RNN):
        def forward(self, x):
            seen.append(torch.backends.cudnn.enabled)
            return super().forward(x)[0]

    module = Reader(2, 3)
    with numerics.float32_products(tf32_convolutions=False):
        MetaLearner(module, "reptile").backward(torch.randn(1, 4, 2), torch.randint(3, (1, 4)))
    assert module.weight_ih_l0.grad.any()
    assert not seen[-1] and torch.backends.cudnn.enabled


def test_before_torch_2_9_the_older_flags_are_set_and_put_back(monkeypatch):
    older = type("cudnn", (), {"allow_tf32": True})
    monkeypatch.setattr(numerics, "cudnn", older)
    with numerics.float32_products(False):
        assert (older.allow_tf32, torch.get_float32_matmul_precision()) == (False, "highest")
    assert older.allow_tf32


def test_cublas_is_configured_before_the_gpu_computes_anything(monkeypatch):
    seen = []
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(torch.cuda, "get_arch_list", list)
    monkeypatch.setattr(hardware, "usable_gpus", lambda: 1)
    monkeypatch.setattr(
        hardware, "choose_kernels", lambda *arguments: seen.append(dict(os.environ)) or ("portable", "")
    )
    hardware.resolve_hardware("cuda", "auto", ComputeSettings(), None)
    assert seen == [{"CUBLAS_WORKSPACE_CONFIG": ":4096:8"}]


def test_where_that_is_too_late_the_run_says_what_to_set(monkeypatch):
    def refuse(*arguments):
        raise RuntimeError("you must set an environment variable: CUBLAS_WORKSPACE_CONFIG=:4096:8")

    monkeypatch.setattr(torch.Tensor, "mm", refuse)
    with pytest.raises(MetasplitError, match="start Python again"), numerics.gpu_algorithms(True, torch.device("cpu")):
        pass
    assert not torch.are_deterministic_algorithms_enabled()


@pytest.mark.parametrize(("usable", "jobs"), [(False, torch.get_num_threads()), (True, 7)])
def test_a_sweep_counts_only_gpus_that_torch_can_use(monkeypatch, usable, jobs):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 7)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: usable)
    assert sweeps.parallel_jobs() == jobs
    assert sweeps.parallel_jobs("cpu") == torch.get_num_threads()


@pytest.mark.parametrize(
    ("card", "built", "runs"),
    [
        ((7, 0), "sm_75 sm_80 sm_90 sm_120 compute_120", False),
        ((6, 1), "sm_75 sm_80 sm_90 sm_120 compute_120", False),
        ((8, 9), "sm_75 sm_80 sm_86 sm_90", True),
        ((12, 0), "sm_75 sm_80 sm_90", False),
        ((12, 0), "sm_80 sm_90 compute_90", True),
        ((10, 3), "sm_100", True),
        ((9, 4), "gfx90a gfx942", True),
    ],
)
def test_a_card_that_torch_has_no_code_for_is_refused_with_the_remedy(monkeypatch, card, built, runs):
    monkeypatch.setattr(hardware, "usable_gpus", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_arch_list", built.split)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: card)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda index: "a card")
    with contextlib.nullcontext() if runs else pytest.raises(MetasplitError, match=r"Install a build.*device=cpu"):
        assert hardware.resolve_device("auto") == torch.device("cuda", 0)


def test_device_cpu_keeps_a_stored_run_away_from_the_cards(tiny, monkeypatch):
    monkeypatch.setattr(hardware, "usable_gpus", lambda: 0)
    run = metasplit.train(**tiny | {"steps": 0, "device": "auto"})
    monkeypatch.setattr(hardware, "usable_gpus", lambda: pytest.fail("The GPUs were asked for."))
    assert metasplit.evaluate(run, device="cpu")["test"] == run.results["test"]
    assert run.adapt(torch.rand(2, 3, 16, 16), [0, 1], device="cpu")(torch.rand(1, 3, 16, 16)).shape == (1, 2)

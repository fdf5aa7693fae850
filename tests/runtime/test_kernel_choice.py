"""The choice of kernels on a GPU, with the CPU and portable kernels standing in for it and for Triton's."""

import logging
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from metasplit.errors import MetasplitError
from metasplit.meta.update import update
from metasplit.models.conv4 import Conv4Shape
from metasplit.models.kernels.portable import PortableKernels
from metasplit.runtime import kernel_choice
from metasplit.runtime.settings import ComputeSettings
from metasplit.runtime.trial import Trial
from tests.helpers import ENVIRONMENT

SHAPE, CPU, GPU = Conv4Shape(32, 3, 16), torch.device("cpu"), torch.device("cuda", 0)


class Right(PortableKernels):
    pass


class WrongLayer(PortableKernels):
    def conv_weight_grad(self, x, grad, tasks):
        return super().conv_weight_grad(x, grad, tasks) * (1.01 if x.shape[2] == 4 else 1)


class WrongLastTask(PortableKernels):
    def conv_input_grad(self, grad, weight):
        result = super().conv_input_grad(grad, weight)
        result[:, -32:] = 0
        return result


class WrongCurvature(PortableKernels):
    def unpool_adjoint(self, grad, choice, z):
        picked, shift, scale = super().unpool_adjoint(grad, choice, z)
        return picked, shift, -scale


class WrongWideHead(PortableKernels):
    def loss_and_gradient(self, weights, x, mean, covariance, labels, way):
        return (weights[:, 0], weights) if 16 < way <= 32 else None


class WrongOnFloats(PortableKernels):
    def prepare(self, inputs, dtype):
        return super().prepare(inputs.byte(), dtype)


class WrongOnMinibatches(PortableKernels):
    @staticmethod
    def update(descent, w0, loss, gradient, step):
        return update(descent, w0, loss, gradient, step._replace(lam=0) if loss is None else step)


class NotANumber(PortableKernels):
    def conv(self, x, weight):
        return super().conv(x, weight) * torch.nan


class Crashing(PortableKernels):
    def pool(self, z):
        raise RuntimeError("at 3:12\nout of resource: shared memory")


@pytest.fixture
def choose(monkeypatch):
    pytest.importorskip("triton")

    def choose(kernels, speed=2.0, capability=(9, 0), shape=SHAPE, **compute):
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
        monkeypatch.setattr(kernel_choice, "_is_interpreted", lambda: False)
        monkeypatch.setattr(kernel_choice, "conv4_kernels", lambda *arguments: kernels())
        monkeypatch.setattr(kernel_choice, "_verdict_once", lambda *given: kernel_choice.verdict(*given[:2], CPU))
        monkeypatch.setattr(Trial, "seconds", lambda self, timed, graphed: 1 if type(timed) is kernels else speed)
        return kernel_choice.choose_kernels(ComputeSettings(**compute), shape, GPU, torch.float32)

    return choose


def test_auto_takes_kernels_that_agree_and_win(choose, caplog):
    assert choose(Right) == ("triton", "They agree with the portable kernels, and a gradient was 2.0 times as fast.")
    assert all(record.levelno < logging.WARNING for record in caplog.records)


@pytest.mark.parametrize(
    ("kernels", "said"),
    [
        (WrongLayer, "their gradient is 0.01 from"),
        (WrongLastTask, "their gradient is 1 from"),
        (WrongCurvature, "their Hessian-vector product"),
        (WrongWideHead, "their loss"),
        (WrongOnFloats, "are wrong on this device"),
        (WrongOnMinibatches, "their inner update"),
        (NotANumber, "is nan from"),
        (Crashing, "RuntimeError: out of resource: shared memory"),
    ],
)
def test_auto_falls_back_from_a_wrong_kernel_and_says_so(choose, caplog, kernels, said):
    choice = choose(kernels)
    assert choice.kernels == "portable"
    assert said in choice.reason and choice.reason in caplog.text
    with pytest.raises(MetasplitError, match=said):
        kernel_choice.choose_kernels(ComputeSettings(kernels="triton"), SHAPE, GPU, torch.float32)


def test_slower_kernels_are_used_only_by_name(choose, caplog):
    assert choose(Right, speed=0.8).kernels == "portable"
    assert "only 0.80 of" in caplog.text
    assert (
        kernel_choice.choose_kernels(ComputeSettings(kernels="triton"), SHAPE, GPU, torch.float32).kernels == "triton"
    )


def test_one_slow_timing_does_not_lose_the_kernels(monkeypatch):
    times = iter([2.0, 9.0, 3.0, 1.0])  # of the portable kernels and the others, in turn
    trial = SimpleNamespace(seconds=lambda kernels, graphed: next(times))
    assert kernel_choice._speed(trial, Right(), False) == 2


@pytest.mark.parametrize(("cause", "count"), [(None, 1), (torch.OutOfMemoryError(), 2)])
def test_a_failed_check_is_repeated_only_after_lack_of_memory(monkeypatch, cause, count):
    def fail(*given):
        checks.append(given)
        raise kernel_choice.Failed("are wrong") from cause

    checks = []
    monkeypatch.setattr(kernel_choice, "verdict", fail)
    for _ in range(2):
        with pytest.raises(kernel_choice.Failed, match="are wrong"):
            kernel_choice._verdict_once(ComputeSettings(), SHAPE, CPU)
    kernel_choice._outcome.cache_clear()
    assert len(checks) == count


@pytest.mark.parametrize(
    ("change", "said"), [({"capability": (7, 5)}, "8.0"), ({"shape": Conv4Shape(48, 3, 84)}, "32 or 64 filters")]
)
def test_what_the_kernels_are_not_made_for_is_named(choose, change, said):
    choice = choose(Right, **change)
    assert choice.kernels == "portable" and said in choice.reason


def test_the_package_imports_without_triton_and_names_it():
    program = """
import sys; sys.modules["triton"] = None
import metasplit, metasplit.benchmark.suite
try: metasplit.train(compute={"kernels": "triton"}, device="cpu")
except metasplit.MetasplitError as error: print(error)
"""
    printed = subprocess.run([sys.executable, "-c", program], env=ENVIRONMENT, capture_output=True, text=True)
    assert "need the package triton" in printed.stdout, printed.stderr

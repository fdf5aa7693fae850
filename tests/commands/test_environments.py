"""The commands under other terminals, locales, disks and Pythons than the developer's."""

import argparse
import ctypes
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

import metasplit
from metasplit import locks
from metasplit.models.kernels import native
from metasplit.models.objective import ModelObjective
from metasplit.runtime import signals
from metasplit.training.step import MetaStep
from tests.helpers import ENVIRONMENT, arguments, make_pictures, results_in, write_split_folders

PROGRAM = """
import os, sys
from metasplit.commands.main import main
main(["train", *sys.argv[1:]])
os.dup2(os.open("printed", os.O_WRONLY | os.O_CREAT), 1)
run = os.path.join("runs", *os.listdir("runs"))
main(["predict", f"run={run}", "support=root/val", "query=root/val"])
main(["report"])
"""


def test_a_run_outlives_its_pipes_and_text_is_utf_8_in_an_ascii_locale(tiny):
    pictures = make_pictures()
    pictures["val"] = {f"λ{name}": images for name, images in pictures["val"].items()}
    write_split_folders(Path("root"), pictures)
    reader, writer = os.pipe()
    os.close(reader)
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    line = arguments(tiny | {"data.root": "root", "data.cache": "cache", "compute.kernels": "portable"})
    command = [sys.executable, "-c", PROGRAM, *line]
    code = subprocess.call(command, env=ENVIRONMENT | ascii_only, stdout=writer, stderr=writer)
    os.close(writer)
    assert code == 0 and len(results_in("runs")) == 1
    printed = Path("printed").read_text(encoding="utf-8")
    assert "root/val/λn00000006/00.png,λn" in printed and "±" in printed


@pytest.mark.parametrize(("value", "shown"), [("1", False), ("0", True)])
def test_tqdm_disable_turns_the_bars_off(tiny, monkeypatch, capsys, value, shown):
    monkeypatch.setenv("TQDM_DISABLE", value)
    metasplit.train(**tiny)
    assert ("%|" in capsys.readouterr().err) == shown


@pytest.mark.parametrize("workers", [1, 2])
def test_a_second_ctrl_c_stops_a_long_step_and_the_run_can_go_on(tiny, monkeypatch, workers):
    settings, first, outlasted = tiny | {"compute.workers": workers}, threading.Lock(), []

    def endless(*_):
        deadline = time.monotonic() + 20
        for _ in range(2 * first.acquire(blocking=False)):
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            time.sleep(5 * signals.ECHO)
        while time.monotonic() < deadline:
            time.sleep(0.01)
        outlasted.append(True)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(ModelObjective, "loss_and_gradient", endless)
        metasplit.train(**settings)
    assert not outlasted
    assert metasplit.train(**settings).results["steps"] == tiny["steps"]


def test_one_ctrl_c_that_arrives_twice_still_saves(tiny, monkeypatch):
    step = MetaStep.__call__

    def echoed(*arguments):
        signal.raise_signal(signal.SIGINT)
        signal.raise_signal(signal.SIGINT)
        return step(*arguments)

    monkeypatch.setattr(signals, "ECHO", 60)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(MetaStep, "__call__", echoed)
        metasplit.train(**tiny)
    assert metasplit.train(**tiny).results["resumed_from_step"] == 1


def test_a_lock_is_waited_for_and_named(caplog):
    order, held = [], threading.Event()

    def holder():
        with locks.locked(Path("x.lock")):
            held.set()
            while "x.lock" not in caplog.text:
                time.sleep(0.01)
            order.append("first")

    with caplog.at_level("INFO", "metasplit"):
        threading.Thread(target=holder, daemon=True).start()
        held.wait()
        with locks.locked(Path("x.lock")):
            assert order == ["first"]


def test_a_noexec_temporary_folder_is_not_blamed_on_the_compiler(tiny, monkeypatch, caplog):
    def load(path, *_):
        raise OSError(f"{path}: failed to map segment from shared object")

    monkeypatch.setenv("CC", "true")
    monkeypatch.setattr(native, "build", native.build.__wrapped__)
    monkeypatch.setattr(native, "ctypes", type("ctypes", (), vars(ctypes) | {"CDLL": load}))
    assert metasplit.train(**tiny).results["kernels"] == "portable"
    assert "noexec, set TMPDIR" in caplog.text and "Install gcc" not in caplog.text


def test_hydra_gets_past_the_help_check_of_python_3_14(cli, monkeypatch):
    if sys.version_info < (3, 14):
        base, add = argparse._ActionsContainer, argparse._ActionsContainer.add_argument
        monkeypatch.setattr(base, "_check_help", lambda _, action: "%" in (action.help or ""), raising=False)
        monkeypatch.setattr(base, "add_argument", lambda self, *a, **k: self._check_help(add(self, *a, **k)))
    assert "meta_batch: 4" in cli("train", "--cfg", "job")

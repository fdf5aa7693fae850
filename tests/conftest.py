import logging
import os
import shlex
import sys

import pytest
import torch

from metasplit.commands.main import main
from tests.helpers import ENVIRONMENT, make_pictures, write_split_folders

torch.set_num_threads(1)  # tensors this small only lose by threads; the tests of workers ask for them

REMEMBERING_COMPILER = """
for output; do :; done
kept='{folder}'/$(echo "$@" | sed 's/ -o .*//' | cksum | tr ' ' -)
if [ -f "$kept" ]; then exec cp "$kept" "$output"; fi
{compiler} "$@" && cp "$output" "$kept.$$" && mv "$kept.$$" "$kept"
"""


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(scope="session", autouse=True)
def remembering_compiler(tmp_path_factory):
    """Each process builds the C kernels for itself, which the workers and their subprocesses need not repeat."""
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "compiled"
    folder.mkdir(exist_ok=True)
    (base / "cc").write_text(REMEMBERING_COMPILER.format(compiler=os.environ.get("CC", "cc"), folder=folder))
    with pytest.MonkeyPatch.context() as patch:
        ENVIRONMENT["CC"] = shlex.join(["sh", str(base / "cc")])
        patch.setenv("CC", ENVIRONMENT["CC"])
        yield


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """Each test has its own working folder, seed and logging."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["metasplit"])
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(logging.getLogger("metasplit"), "handlers", [])
    monkeypatch.setattr(logging.getLogger("metasplit"), "propagate", True)
    monkeypatch.setattr(logging.getLogger("metasplit"), "disabled", False)
    torch.manual_seed(0)


@pytest.fixture(scope="session", autouse=True)
def own_state_folder(tmp_path_factory):
    """For the records of what the commands wrote."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        yield


@pytest.fixture(scope="session")
def pictures():
    return make_pictures()


@pytest.fixture(scope="session")
def tiny(tmp_path_factory, pictures):
    """Settings for a run of a fraction of a second, on small class folders."""
    folder = tmp_path_factory.mktemp("tiny")
    write_split_folders(folder / "root", pictures)
    return {
        "data": "folder",
        "data.root": str(folder / "root"),
        "data.cache": str(folder / "cache"),
        "data.size": 16,
        "model.filters": 16,
        "way": 3,
        "steps": 4,
        "meta_batch": 2,
        "device": "cpu",
        "inner.steps": 2,
        "eval.inner_steps": 2,
        "eval.episodes": 8,
        "eval.val_episodes": 4,
    }


@pytest.fixture
def cli(capsys):
    """Runs a command in this process. Returns what it printed or, with `fails`, its error."""

    def run(*arguments, fails=False):
        capsys.readouterr()
        if not fails:
            main([str(argument) for argument in arguments])
            return capsys.readouterr().out
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        assert stop.value.code.startswith("error: ")
        return stop.value.code

    return run

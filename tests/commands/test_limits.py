"""Absurd values and paths that lead nowhere are refused by their keys, before any work."""

import collections
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import metasplit
from metasplit import MetasplitError
from metasplit.training.step import MetaStep
from tests.helpers import ENVIRONMENT, REPOSITORY, arguments


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"data.size": 50_000}, "data.size must be at most 2,048"),
        ({"model.filters": 300_000}, "model.filters must be at most 4,096"),
        ({"meta_batch": 4_000_000_000}, "meta_batch must be at most 100,000"),
        ({"data": "linear", "data.dim": 2_000_000_000}, "data.dim must be at most 1,000,000"),
        ({"lam": 1e305}, r"lam must be from 1e-38"),
        ({"outer.lr": 1e-305}, "outer.lr must be from"),
        ({"method": "cross-val", "shot": 10**9}, "shot must be at most"),
        ({"method": "cross-val", "shot": 50_000}, "50,001 folds.*Lower shot, or set cv.folds"),
        ({"method": "cross-val", "data": "linear", "data.n": 10**6}, "Lower data.n"),
        ({"steps": 10**400}, "steps"),
        ({"data.size": 2000, "model.filters": 4000}, "GB.*data.size=2000, model.filters=4000, way=5"),
        ({"train_way": 10**5, "train_shot": 10**5}, "GB.*train_way=100000, train_shot=100000"),
        ({"data": "linear", "data.dim": 10**6, "data.n": 10**6}, "GB.*data.dim=1000000, data.n=1000000"),
        ({"device": "mps"}, "On a Mac, set device=cpu"),
    ],
    ids=lambda value: "" if isinstance(value, str) else ",".join(value),
)
def test_an_absurd_value_is_refused_and_nothing_is_written(changes, message):
    with pytest.raises(MetasplitError, match=message):
        metasplit.train(**{"device": "cpu"} | changes)
    assert not list(Path().iterdir())


def test_the_other_commands_have_limits_too(cli, tiny):
    run = metasplit.train(**tiny | {"steps": 0}).path
    assert "data.size must be at most" in cli("prepare_data", "data.size=50000", fails=True)
    assert "eval.episodes must be at most" in cli("evaluate", f"run={run}", "eval.episodes=4e9", fails=True)
    assert "d=50000 is above" in cli("simulate", "d=50000", fails=True)
    assert "size must be at most" in cli("benchmark", "size=50000", fails=True)


def test_a_store_larger_than_its_disk_is_refused_before_it_is_written(cli, monkeypatch):
    usage = collections.namedtuple("Usage", ["total", "free"])
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage(10**9, 10**8))
    assert "need 7,200 MB" in cli("prepare_data", "data.size=1000", fails=True)
    assert not list(Path().rglob("images.u8"))


def test_memory_that_runs_out_all_the_same_gives_a_short_error(cli, tiny, monkeypatch):
    monkeypatch.setattr(MetaStep, "__call__", lambda *_: torch.empty(2**60, dtype=torch.uint8))
    assert "Memory ran out" in cli("train", *arguments(tiny), fails=True)


@pytest.mark.parametrize(("path", "cause"), [("~nouser/x", "unknown user"), ("loop/x", "loop of links")])
def test_every_path_that_leads_nowhere_is_named_by_its_key(cli, tiny, path, cause):
    Path("loop").symlink_to("loop")
    for command, keys in {
        "train": ("out", "init_from", "extend"),
        "train -m": ("out",),
        "evaluate": ("run", "output"),
        "predict": ("support", "query"),
        "report": ("runs", "output"),
        "simulate": ("out",),
    }.items():
        for key in keys:
            error = cli(*command.split(), f"{key}={path}", fails=True)
            assert f"{key}={path}" in error and cause in error
    for function in (metasplit.load_run, metasplit.evaluate, metasplit.report, lambda out: metasplit.train(out=out)):
        with pytest.raises(MetasplitError, match=cause):
            function(path)


def test_odd_arguments_give_only_results_and_short_errors():
    """In a process of its own, because it caps its memory."""
    command = [sys.executable, "-m", "tests.commands.fuzz", "8"]
    finished = subprocess.run(command, env=ENVIRONMENT, cwd=REPOSITORY, capture_output=True, text=True, check=False)
    assert finished.returncode == 0, finished.stderr
    assert {outcome.split()[1] for outcome in json.loads(finished.stdout)} == {"done", "refused"}

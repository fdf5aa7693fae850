import json
from pathlib import Path

import pytest

from metasplit.benchmark import learning, suite, vectors
from metasplit.benchmark.contenders import PLAIN, generic_weights, peers
from metasplit.benchmark.plain import PlainLoop
from tests.helpers import ENVIRONMENT, arguments, workload_of

QUICK = ("shapes=[2w1s]", "size=16", "repeats=1", "meta_batch=1", "inner_steps=2", "device=cpu")


def test_it_checks_agreement_and_writes_what_it_prints(cli, monkeypatch):
    for name, value in {"EXAMPLES": 20, "FEATURES": 8, "STEPS": 1, "EPISODES": 20}.items():
        monkeypatch.setattr(vectors, name, value)
    monkeypatch.setattr(suite, "peak_multiply_adds", lambda *_: 1e9)
    Path("runs").mkdir()
    Path("runs/benchmark.json").write_text("mine")
    printed = cli("benchmark", *QUICK)
    assert Path("runs/benchmark.backup1.json").read_text() == "mine"
    rows = json.loads(Path("runs/benchmark.json").read_text())["rows"]
    assert rows[0]["workload"] == "default train-train"
    assert {(row["workload"], row["contender"]) for row in rows} >= {
        (workload, contender)
        for workload in ("default train-val", "default test episodes", "train-train", "test episodes", "ridge")
        for contender in ("metasplit", "plain loop", "convolutions alone")
    } | {("pre-training", "plain loop"), ("vectors: test episodes", "hand-batched loop")}
    assert all(f"{row['tasks_per_second']:.2f}" in printed and len(row["seconds"]) == 1 for row in rows)


def test_it_refuses_to_time_a_loop_that_computes_something_else(cli, monkeypatch):
    envelope = PlainLoop.envelope
    monkeypatch.setattr(PlainLoop, "envelope", lambda *arguments: 1.001 * envelope(*arguments))
    assert "would mean nothing" in cli("benchmark", *QUICK, "parts=plain-head", fails=True)


def test_the_plain_loop_gives_both_scores_of_a_test_episode(tiny):
    workload = workload_of(tiny | {"precision": "float64"})
    w0 = generic_weights(workload)
    ours = workload.test.score(w0, [0])
    theirs = peers(workload, w0)[PLAIN].test_losses(workload.episodes.draw("test", 0, [0], workload.test.shape))
    assert theirs == pytest.approx(ours["loss"] + ours["loss_transductive"], abs=1e-8)


def test_the_gpu_check_runs_a_users_command_to_its_test_score(tiny, tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", ENVIRONMENT["PYTHONPATH"])
    assert not learning.learns("train-train", arguments(tiny | {"steps": 0}), tmp_path)
    printed = capsys.readouterr().out
    assert "test: accuracy" in printed and "start-up" in printed

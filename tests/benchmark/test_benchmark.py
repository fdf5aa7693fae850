import json
from pathlib import Path

import pytest

from metasplit.benchmark.plain import PlainLoop

QUICK = ("shapes=[2w1s]", "size=16", "repeats=2", "meta_batch=2", "inner_steps=2", "device=cpu")


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_it_checks_agreement_and_writes_what_it_prints(cli, precision):
    Path("runs").mkdir()
    Path("runs/benchmark.json").write_text("mine")
    printed = cli("benchmark", *QUICK, f"precision={precision}")
    assert Path("runs/benchmark.backup1.json").read_text() == "mine"
    rows = json.loads(Path("runs/benchmark.json").read_text())["rows"]
    assert {(row["workload"], row["contender"]) for row in rows} >= {
        (workload, contender)
        for workload in ("train-train", "train-val", "test episodes", "ridge")
        for contender in ("metasplit", "plain loop", "convolutions alone")
    } | {("pre-training", "metasplit"), ("pre-training", "plain loop")}
    assert all(f"{row['tasks_per_second']:.2f}" in printed and len(row["seconds"]) == 2 for row in rows)


def test_it_refuses_to_time_a_loop_that_computes_something_else(cli, monkeypatch):
    envelope = PlainLoop.envelope
    monkeypatch.setattr(PlainLoop, "envelope", lambda *arguments: 1.001 * envelope(*arguments))
    assert "would mean nothing" in cli("benchmark", *QUICK, fails=True)

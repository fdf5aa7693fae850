"""Real processes: signals, torchrun, and Hydra's launchers."""

import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

import metasplit
from metasplit.commands import train
from metasplit.commands.main import main
from metasplit.commands.sweeps import claim
from metasplit.errors import command_failed
from metasplit.scoring import rescoring
from metasplit.training.step import MetaStep
from tests.helpers import ENVIRONMENT, REPOSITORY, arguments, results_in, scores_in

TRAIN = [sys.executable, str(REPOSITORY / "scripts" / "train.py")]


def start(*command):
    return subprocess.Popen(command, env=ENVIRONMENT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def finish(process):
    printed, _ = process.communicate(timeout=300)
    assert process.returncode == 0, printed
    return printed


def wait_for(pattern, process):
    while not list(Path("runs").glob(pattern)):
        assert process.poll() is None, process.communicate()[0]
        time.sleep(0.01)


def test_after_kill_9_a_waiting_job_takes_over_and_ends_the_same(tiny):
    settings = tiny | {"steps": 80, "checkpoint_every": 5}
    process = start(*TRAIN, *arguments(settings))
    wait_for("*/last.pt", process)
    while not torch.load(*Path("runs").glob("*/last.pt"))["step"]:  # the first is of step 0
        time.sleep(0.01)
    process.send_signal(signal.SIGSTOP)
    killer = subprocess.Popen(["sh", "-c", f"sleep 1; kill -9 {process.pid}"])
    resumed = metasplit.train(**settings).results  # waits for the lock
    process.communicate()
    assert (killer.wait(), process.returncode) == (0, -9)
    assert 0 < resumed["resumed_from_step"] < 80
    assert resumed["test"] == metasplit.train(**settings, out="whole").results["test"]


@pytest.mark.parametrize(("meta_batch", "optimizer"), [(3, "sgd"), (1, "adam-carried")])
def test_two_torchrun_processes_end_where_one_does(tiny, meta_batch, optimizer):
    settings = tiny | {"method": "train-val", "precision": "float64", "meta_batch": meta_batch, "eval.episodes": 9}
    settings |= {} if optimizer == "sgd" else {"inner.optimizer": optimizer, "inner.lr": 0.001}
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    printed = finish(
        start(
            sys.executable,
            "-m",
            "torch.distributed.run",
            "--nproc-per-node=2",
            *rendezvous,
            TRAIN[1],
            *["-m"] * (meta_batch == 1),
            *arguments(settings),
        )
    )
    (two,), one = results_in("runs").values(), metasplit.train(**settings, out="alone").results
    assert two["processes"] == 2 and printed.count("test: accuracy") == 2
    assert two["test"] == pytest.approx(one["test"], abs=1e-9)
    assert two["diagnostics"] == pytest.approx(one["diagnostics"], abs=1e-9)
    assert len(list(Path("runs").glob("*/events*"))) == 1


def test_one_of_several_processes_starts_no_other_run_after_a_failure(tiny, monkeypatch):
    def fail(*given):
        tried.append(given)
        raise metasplit.MetasplitError("Only this process failed.")

    for seed in (0, 1):
        metasplit.train(**tiny | {"steps": 0, "seed": seed})
    tried = []
    monkeypatch.setattr(train, "_mean_over_seeds", fail)
    monkeypatch.setattr(rescoring, "_evaluate", fail)
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    for count, command in enumerate([["train", "-m", *arguments(tiny), "seed=0,1"], ["evaluate", "run=runs"]], 1):
        command_failed.clear()
        with pytest.raises(SystemExit):
            main(command)
        assert len(tried) == count and command_failed.is_set()


def test_a_parallel_sweep_equals_a_serial_one(tiny, cli):
    sweep = ["-m", *arguments(tiny | {"steps": 1}), "method=train-val", "seed=0,1"]
    finish(start(*TRAIN, *sweep, "hydra/launcher=parallel", "hydra.launcher.n_jobs=2"))
    cli("train", *sweep, "out=serial")
    assert len(scores_in("runs")) == 2
    assert scores_in("runs") == scores_in("serial")


def test_a_pre_empted_job_has_saved_before_submitits_handler_requeues_it(tiny, monkeypatch):
    saved, step = [], MetaStep.__call__

    def requeue(number, frame):
        saved.append(torch.load(next(Path("runs").glob("*/last.pt")), weights_only=True)["step"])
        if number == signal.SIGUSR2:  # submitit ignores the SIGTERM that Slurm sends first
            sys.exit(-1)

    def announce(self, state, number, diagnose):
        if number in (0, 2):
            signal.raise_signal(signal.SIGUSR2 if number else signal.SIGTERM)
        return step(self, state, number, diagnose)

    earlier = {number: signal.signal(number, requeue) for number in (signal.SIGTERM, signal.SIGUSR2)}
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(MetaStep, "__call__", announce)
        metasplit.train(**tiny)
    for number, handler in earlier.items():
        signal.signal(number, handler)
    assert saved == [1, 3]
    assert metasplit.train(**tiny).results["resumed_from_step"] == 3


def test_jobs_claim_different_gpus_and_free_them(tmp_path):
    with claim(tmp_path, 2) as first:
        with claim(tmp_path, 2) as second:
            assert (first, second) == (0, 1)
        with claim(tmp_path, 2) as third:
            assert third == 1


# A cluster of one node, whose time limit strikes as soon as the job has a checkpoint.
SLURM = {
    "sbatch": 'cp "$1" submitted\nSLURM_JOB_ID=7 node >node.log 2>&1 &\necho Submitted batch job 7',
    "node": """bash submitted &
until ls runs/*/last.pt >/dev/null 2>&1 || ! kill -0 $!; do sleep 0.01; done
kill -USR2 "$(cat pid)"
wait
[ -e requeued ] && bash submitted
touch ended""",
    "srun": 'echo $$ >pid\nshift 5\nexec "$@" >>job.log 2>&1',
    "scontrol": '[ "$1" = requeue ] && touch requeued; echo localhost',
    "sacct": 'echo "JobID|State"\n[ -e ended ] && echo "7|COMPLETED" || echo "7|RUNNING"',
}


def test_a_slurm_job_that_runs_out_of_time_is_queued_again_and_ends_the_same(tiny, cli, monkeypatch):
    Path("bin").mkdir()
    for name, script in SLURM.items():
        Path("bin", name).write_text(f"#!/bin/sh\n{script}\n")
        Path("bin", name).chmod(0o755)
    for key, value in (ENVIRONMENT | {"PATH": f"{Path('bin').resolve()}:{ENVIRONMENT['PATH']}"}).items():
        monkeypatch.setenv(key, value)
    settings = tiny | {"steps": 60, "checkpoint_every": 5}
    cli("train", "-m", *arguments(settings), "hydra/launcher=slurm", "hydra.launcher.timeout_min=1")
    assert "#SBATCH --gpus-per-node=1" in Path("submitted").read_text()
    (results,) = results_in("runs").values()
    assert 0 < results["resumed_from_step"] < 60
    assert results["test"] == metasplit.train(**settings, out="whole").results["test"]

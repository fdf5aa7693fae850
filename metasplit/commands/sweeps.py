"""What the jobs of a sweep share: the GPUs of one machine, their trainings, and a folder of failures."""

import contextlib
import time
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout

from metasplit.config.identity import before_the_test, short_hash
from metasplit.config.settings import Settings
from metasplit.files import refuse_inside
from metasplit.locks import locked
from metasplit.paths import user_path
from metasplit.runtime.hardware import usable_gpus
from metasplit.runtime.processes import is_first_process
from metasplit.schema import flatten


class JobFailed(Exception):
    """The job has logged its cause. Hydra raises this once the other jobs are done."""


def failure_log(out: Path, command: str) -> Path:
    return out.expanduser() / "failed" / f"{short_hash(command)}.txt"


def parallel_jobs(device: str = "auto") -> int:
    return (device != "cpu" and usable_gpus()) or torch.get_num_threads()


def one_training_at_a_time(settings: Settings) -> contextlib.AbstractContextManager[None]:
    """Jobs that differ only in their test take turns, so that the later ones find the weights of the first."""
    training = before_the_test(flatten(asdict(settings)) | {"train_way": settings.train_shape[0]})
    refuse_inside("out", settings.out, settings.data.root and user_path("data.root", settings.data.root))
    if not is_first_process():  # which holds the lock for all of a job's processes
        return contextlib.nullcontext()
    return locked(user_path("out", settings.out) / ".sweeps" / "locks" / short_hash(repr(training)))


@contextlib.contextmanager
def on_free_gpu(settings: Settings, context: Any) -> Iterator[Settings]:
    """Under joblib, holds a GPU that no other job of the sweep has. Slurm hands out GPUs itself."""
    may_choose = "joblib" in context.launcher._target_ and settings.device in ("auto", "cuda")
    if not (may_choose and (gpus := usable_gpus())):
        yield settings
        return
    with claim(Path(context.sweep.dir), gpus) as index:
        try:
            yield replace(settings, device=f"cuda:{index}")
        finally:
            torch.cuda.empty_cache()  # this process's next job may get another GPU


@contextlib.contextmanager
def claim(folder: Path, count: int) -> Iterator[int]:
    """Waits for one of `count` numbers that no one else holds."""
    while True:
        for index in range(count):
            try:
                held = FileLock(folder / f"gpu{index}.lock").acquire(timeout=0)
            except Timeout:
                continue
            with held:
                yield index
            return
        time.sleep(0.5)

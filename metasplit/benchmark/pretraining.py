"""The pre-training workload, done in several ways."""

import itertools
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from metasplit.benchmark.contenders import OURS, PLAIN, Contender
from metasplit.benchmark.floor import Passes
from metasplit.benchmark.workload import Workload
from metasplit.data.episodes import Batch
from metasplit.models.plain_conv4 import plain_conv4
from metasplit.runtime.executor import Executor

ONE_CORE = "metasplit on one core"


def pretraining_passes(workload: Workload) -> list[Passes]:
    return [Passes(workload.settings.pretrain.group, 1, 1)]


def pretraining_contenders(workloads: dict[str, Workload], threads: int) -> dict[str, Contender]:
    """A group of images counts as a task."""
    workload, numbers = workloads[OURS], itertools.count()
    settings, device = workload.settings, workload.hardware.device

    def ours(own: Workload, executor: Executor) -> Contender:
        step = own.pretraining_step(executor)
        state = step.initial_state()
        return Contender(lambda: step(state, next(numbers)), workload=own)

    ways = {name: ours(own, own.executor) for name, own in workloads.items()}
    if workload.executor.workers > 1:
        ways[ONE_CORE] = ours(workload, Executor(replace(settings.compute, workers=1), device))
    step, data = workload.pretraining_step(), settings.data
    classes = workload.episodes.capacity("train")[0].way
    network = plain_conv4(classes, settings.model.filters, data.channels, data.size).to(step.initial_state().w0)
    optimizer = torch.optim.AdamW(network.parameters(), settings.pretrain.lr)

    def plain() -> None:
        first = next(numbers) * settings.meta_batch
        optimizer.zero_grad()
        _loss(network, step.groups(range(first, first + settings.meta_batch))).backward()
        optimizer.step()

    return ways | {PLAIN: Contender(plain, threads)}


def _loss(network: torch.nn.Module, groups: Batch) -> Tensor:
    """Of the batch as a whole, since a plain loop has no groups."""
    images = groups.inputs.flatten(0, 1).permute(0, 3, 1, 2).contiguous().to(next(network.parameters())) / 255
    return F.cross_entropy(network(images), groups.targets.flatten())

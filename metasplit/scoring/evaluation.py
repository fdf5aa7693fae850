"""Scores weights on the episodes of a split."""

import functools
import hashlib
import math
import statistics
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from metasplit.config.setup import Setup
from metasplit.data.episodes import EpisodeSource, Shape
from metasplit.errors import MetasplitError
from metasplit.intervals import normal_half_width
from metasplit.models.problem import Learned
from metasplit.progress_bars import progress_bar
from metasplit.runtime.executor import Executor
from metasplit.runtime.processes import Processes


class Scores(NamedTuple):
    summary: dict[str, Any]
    episodes: dict[str, list[float]]


class Scorer:
    def __init__(self, setup: Setup, episodes: EpisodeSource, executor: Executor, split: str) -> None:
        self._settings, self._split, self._episodes, self._executor = setup.settings.eval, split, episodes, executor
        self._processes = Processes(setup.hardware.device)
        self._count = self._settings.val_episodes if split == "val" else self._settings.episodes
        self._way, self._shot = setup.settings.support_shape(split)
        self._problem = setup.problem(self._way)
        # Adapting costs far more than predicting, so a validation task predicts several batches where it can.
        room = (episodes.capacity(split)[0].per_class - self._shot) // self._settings.queries
        batches = max(1, min(self._settings.val_batches, room)) if split == "val" else 1
        self.shape = Shape(self._way, self._shot + batches * self._settings.queries)
        self._draw = functools.partial(episodes.draw, split, self._settings.seed, shape=self.shape)

    def __call__(self, learned: Learned, between_blocks: Callable[[], None] = lambda: None) -> Scores:
        parameters, count = self._problem.pack(learned), self._count
        # The same in every process, whatever chunk each has shrunk to.
        block = 4 * sum(self._processes.gather(self._executor.tasks_at_once))
        values: dict[str, list[float]] = {}
        quiet = not self._processes.is_rank_zero
        with progress_bar(total=count, desc=self._split, unit="episode", leave=False, quiet=quiet) as progress:
            for start in range(0, count, block):
                between_blocks()
                indices = range(start, min(start + block, count))
                for name, scores in self.score(parameters, indices).items():
                    if not all(map(math.isfinite, scores)):
                        raise MetasplitError(
                            f"The inner loop diverged on a {self._split} episode. Lower inner.lr, or else outer.lr."
                        )
                    values.setdefault(name, []).extend(scores)
                progress.update(len(indices))
        return Scores(self._summary(values), values)

    def score(self, parameters: Tensor, indices: Sequence[int]) -> dict[str, list[float]]:
        """The loss and accuracy of each of these episodes."""
        chunks = list(self._executor.map(self.score_tasks, parameters, self._draw, self._processes.share(indices)))
        own = [{name: value.tolist() for name, value in chunk.items()} for chunk in chunks]
        parts = [part for parts in self._processes.gather(own) for part in parts]
        return {name: [value for part in parts for value in part[name]] for name in parts[0]}

    def score_tasks(self, parameters: Tensor, inputs: Tensor, targets: Tensor) -> dict[str, Tensor]:
        """Each task adapts on its first examples and predicts the rest, a batch at a time. It reads no value back."""
        examples, queries = self._problem.objective(inputs, targets), self._way * self._settings.queries
        support = examples.window(0, self._way * self._shot)
        weights = self._problem.adapt(parameters, support)
        if self._settings.batch_norm == "inductive":
            return examples.window(support.size, examples.size - support.size).score(weights, support)
        starts = range(support.size, examples.size, queries)
        scores = [examples.window(start, queries).as_queries_of(support).score(weights) for start in starts]
        return {name: torch.stack([score[name] for score in scores]).mean(0) for name in scores[0]}

    def _summary(self, values: dict[str, list[float]]) -> dict[str, Any]:
        accuracies = values.get("accuracy")
        return {
            "accuracy": statistics.fmean(accuracies) if accuracies else None,
            "ci95": normal_half_width(accuracies) if accuracies else None,
            "episodes": self._count,
            "loss": statistics.fmean(values["loss"]),
            "loss_ci95": normal_half_width(values["loss"]),
            "fingerprint": self._fingerprint(),
        }

    def _fingerprint(self) -> str:
        """Equal for two runs that were scored on the same episodes. The first one's content vouches for the sampler."""
        first = self._draw([0]).inputs.cpu().numpy().tobytes()
        chosen = (self._episodes.fingerprint, self._split, self._settings.seed, self._count)
        described = (*chosen, tuple(self.shape), (self._way, self._shot))
        return hashlib.sha256(repr(described).encode() + first).hexdigest()[:16]


def format_score(summary: dict[str, Any]) -> str:
    accuracy, loss, episodes = summary["accuracy"], summary["loss"], summary["episodes"]
    if accuracy is None:
        spread = "" if summary["loss_ci95"] is None else f" ± {summary['loss_ci95']:.2g}"
        return f"loss {loss:.4g}{spread} over {episodes} episodes"
    spread = "" if summary["ci95"] is None else f" ± {100 * summary['ci95']:.2f}"
    return f"accuracy {100 * accuracy:.2f}%{spread} over {episodes} episodes, loss {loss:.3f}"

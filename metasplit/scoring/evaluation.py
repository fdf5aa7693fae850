"""Scores weights on the episodes of a split."""

import functools
import hashlib
import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from metasplit.config.settings import EvalSettings
from metasplit.data.episodes import EpisodeSource, Shape
from metasplit.errors import MetasplitError
from metasplit.intervals import normal_half_width
from metasplit.models.meta_model import Learned, MetaModel
from metasplit.models.objective import ModelObjective
from metasplit.progress_bars import progress_bar
from metasplit.runtime.executor import Executor
from metasplit.runtime.processes import Processes

TRANSDUCTIVE = "_transductive"  # ends the name of a score under the paper's protocol
MOST_FEATURES = 2**27  # numbers that are kept of a split


class Scores(NamedTuple):
    summary: dict[str, Any]
    episodes: dict[str, list[float]]
    transductive: "Scores | None" = None
    """The same adapted weights and queries under the paper's protocol, where that was asked for."""


class Scorer:
    def __init__(
        self,
        meta_model: MetaModel,
        episodes: EpisodeSource,
        executor: Executor,
        split: str,
        support: tuple[int, int],
        settings: EvalSettings,
        also_transductive: bool = False,
    ) -> None:
        """The scores follow `eval.batch_norm`. A model without batch statistics has no transductive ones."""
        self._settings, self._split, self._episodes, self._executor = settings, split, episodes, executor
        self.meta_model, self._processes = meta_model, Processes(meta_model.device)
        self._count = settings.val_episodes if split == "val" else settings.episodes
        self._way, self._shot = support
        self._also_transductive = also_transductive and meta_model.model.uses_batch_statistics
        # Adapting costs far more than predicting, so a task predicts several batches where its classes have them.
        room = (episodes.capacity(split)[0].per_class - self._shot) // self._settings.queries
        wanted = self._settings.val_batches if split == "val" else self._settings.test_queries // self._settings.queries
        batches = max(1, min(wanted, room))
        self.shape = Shape(self._way, self._shot + batches * self._settings.queries)
        self._draw = functools.partial(episodes.draw, split, self._settings.seed, shape=self.shape)
        head = None if meta_model.model.is_frozen else meta_model.head_alone()
        self._of_head = Scorer(head, episodes, executor, split, support, settings) if head else None

    def __call__(self, learned: Learned, between_blocks: Callable[[], None] = lambda: None) -> Scores:
        score, count = self._scoring_function(learned), self._count
        block = 4 * self.tasks_at_once()
        values: dict[str, list[float]] = {}
        quiet = not self._processes.is_rank_zero
        with progress_bar(total=count, desc=self._split, unit="episode", leave=False, quiet=quiet) as progress:
            for start in range(0, count, block):
                between_blocks()
                indices = range(start, min(start + block, count))
                for name, scores in score(indices).items():
                    if not all(map(math.isfinite, scores)):
                        raise MetasplitError(
                            f"The inner loop diverged on a {self._split} episode. Lower inner.lr, or else outer.lr."
                        )
                    values.setdefault(name, []).extend(scores)
                progress.update(len(indices))
        other = {name: values.pop(name + TRANSDUCTIVE) for name in list(values) if name + TRANSDUCTIVE in values}
        return Scores(self._summary(values), values, Scores(self._summary(other), other) if other else None)

    def _scoring_function(self, learned: Learned) -> Callable[[Sequence[int]], dict[str, list[float]]]:
        """Where only the head adapts, an example that comes up in many episodes passes the backbone once."""
        parameters = self.meta_model.pack(learned)
        if (alone := self._of_head) is not None:
            head = {name: learned.weights[name] for name in alone.meta_model.model.head}
            drawn = self._count * math.prod(self.shape) // self._processes.count
            most = min(drawn // 2, MOST_FEATURES // next(iter(head.values())).shape[-1])
            features = functools.partial(self.meta_model.features, parameters)
            if episodes := self._episodes.through(features, self._split, most):
                alone._draw = functools.partial(episodes.draw, self._split, self._settings.seed, shape=self.shape)
                return functools.partial(alone.score, alone.meta_model.pack(Learned(head, learned.state)))
        return functools.partial(self.score, parameters)

    def tasks_at_once(self) -> int:
        """In all processes together, so it is the same in each, whatever chunk that has shrunk to."""
        return sum(self._processes.gather(self._executor.tasks_at_once))

    def score(self, parameters: Tensor, indices: Sequence[int]) -> dict[str, list[float]]:
        """The loss and accuracy of each of these episodes."""
        chunks = list(self._executor.map(self.score_tasks, parameters, self._draw, self._processes.share(indices)))
        own = [{name: value.tolist() for name, value in chunk.items()} for chunk in chunks]
        parts = [part for parts in self._processes.gather(own) for part in parts]
        return {name: [value for part in parts for value in part[name]] for name in parts[0]}

    def score_tasks(self, parameters: Tensor, inputs: Tensor, targets: Tensor) -> dict[str, Tensor]:
        """Each task adapts on its first examples and predicts the rest, a batch at a time. It reads no value back."""
        examples = self.meta_model.objective(inputs, targets)
        support = self.meta_model.as_support(parameters, examples.window(0, self._way * self._shot))
        weights = self.meta_model.adapt(parameters, support)
        centre = support.centre(weights)
        if self._settings.batch_norm == "inductive":
            scores = examples.window(support.size, examples.size - support.size).score(weights, support, centre)
            other = self._transductive(examples, weights, centre) if self._also_transductive else {}
        else:
            scores = self._transductive(examples, weights, centre)
            other = scores if self._also_transductive else {}
        return scores | {name + TRANSDUCTIVE: value for name, value in other.items()}

    def _transductive(self, examples: ModelObjective, weights: Tensor, centre: Tensor | None) -> dict[str, Tensor]:
        queries = self._way * self._settings.queries
        starts = range(self._way * self._shot, examples.size, queries)
        scores = [examples.window(start, queries).score(weights, centre=centre) for start in starts]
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
        first = self._episodes.first_episode(self._split, self._settings.seed, self.shape)
        chosen = (self._episodes.fingerprint, self._split, self._settings.seed, self._count)
        described = (*chosen, tuple(self.shape), (self._way, self._shot))
        return hashlib.sha256(repr(described).encode() + first).hexdigest()[:16]


def score_lines(record: Mapping[str, Any], split: str, remarks: Sequence[str] = ()) -> list[str]:
    """What a command prints of a run's results or of an evaluation: one line for each protocol."""
    summaries = {record["batch_norm"]: record[split]}
    if other := record.get(split + TRANSDUCTIVE):
        summaries["transductive"] = other
    return [
        f"{split}: {format_score(summary)} ({', '.join([*remarks, protocol, '95% interval'])})"
        for protocol, summary in summaries.items()
    ]


def format_score(summary: dict[str, Any]) -> str:
    accuracy, loss, episodes = summary["accuracy"], summary["loss"], summary["episodes"]
    if accuracy is None:
        spread = "" if summary["loss_ci95"] is None else f" ± {summary['loss_ci95']:.2g}"
        return f"loss {loss:.4g}{spread} over {episodes} episodes"
    spread = "" if summary["ci95"] is None else f" ± {100 * summary['ci95']:.2f}"
    return f"accuracy {100 * accuracy:.2f}%{spread} over {episodes} episodes, loss {loss:.3f}"

"""Scores weights on the validation or test episodes."""

import hashlib
import math
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tqdm import tqdm

from metasplit.errors import MetasplitError
from metasplit.models.base import Weights
from metasplit.training.engine import Engine


@dataclass(frozen=True)
class Scores:
    summary: dict[str, Any]
    episodes: dict[str, list[float]]


def evaluate_split(
    engine: Engine, weights: Weights, split: str, between_blocks: Callable[[], None] = lambda: None
) -> Scores:
    count = engine.settings.eval.val_episodes if split == "val" else engine.settings.eval.episodes
    w0 = engine.examinees[split].vector(weights)
    # The same in every process, whatever chunk each has shrunk to.
    block = 4 * sum(engine.processes.gather(engine.executor.chunk * engine.executor.workers))
    values: dict[str, list[float]] = {}
    with tqdm(total=count, desc=split, unit="episode", leave=False, disable=not engine.processes.writes) as progress:
        for start in range(0, count, block):
            between_blocks()
            indices = range(start, min(start + block, count))
            for name, scores in engine.score(w0, split, indices).items():
                if not all(map(math.isfinite, scores)):
                    raise MetasplitError(
                        f"The inner loop diverged on a {split} episode. Lower inner.lr, or else outer.lr."
                    )
                values.setdefault(name, []).extend(scores)
            progress.update(len(indices))
    accuracies = values.get("accuracy")
    summary = {
        "accuracy": statistics.fmean(accuracies) if accuracies else None,
        "ci95": _interval(accuracies) if accuracies else None,
        "episodes": count,
        "loss": statistics.fmean(values["loss"]),
        "loss_ci95": _interval(values["loss"]),
        "fingerprint": _episodes_fingerprint(engine, split, count),
    }
    return Scores(summary, values)


def format_score(summary: dict[str, Any]) -> str:
    accuracy, loss, episodes = summary["accuracy"], summary["loss"], summary["episodes"]
    if accuracy is None:
        spread = "" if summary["loss_ci95"] is None else f" ± {summary['loss_ci95']:.2g}"
        return f"loss {loss:.4g}{spread} over {episodes} episodes"
    spread = "" if summary["ci95"] is None else f" ± {100 * summary['ci95']:.2f}"
    return f"accuracy {100 * accuracy:.2f}%{spread} over {episodes} episodes, loss {loss:.3f}"


def _interval(values: list[float]) -> float | None:
    """Half the width of the 95% interval of the mean, as the literature reports it. One episode has none."""
    return 1.96 * statistics.stdev(values) / math.sqrt(len(values)) if len(values) > 1 else None


def _episodes_fingerprint(engine: Engine, split: str, count: int) -> str:
    """Equal for two runs that were scored on the same episodes. The first one's content vouches for the sampler."""
    shape, seed = engine.evaluation_shape(split), engine.settings.eval.seed
    first = engine.episodes.draw(split, seed, [0], shape).inputs.cpu().numpy().tobytes()
    described = (engine.episodes.fingerprint, split, seed, count, tuple(shape), engine.settings.support_shape(split))
    return hashlib.sha256(repr(described).encode() + first).hexdigest()[:16]

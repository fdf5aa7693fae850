"""Tells a user on a CPU, before the first step, that a run will be long."""

import logging
import time
from collections.abc import Callable, Mapping

from torch import Tensor

from metasplit.config.settings import EvalSettings
from metasplit.scoring.evaluation import Scorer
from metasplit.training.step import MetaStep

FEWEST_STEPS = 400  # of a run beside which the trials cost nothing
LONG = 600  # seconds
SHORT_TASKS = 4000  # what recipe=short trains on

logger = logging.getLogger(__name__)


def announce_duration(
    step: MetaStep, scorers: Mapping[str, Scorer], w0: Tensor, done: int, settings: EvalSettings, meta_batch: int
) -> None:
    """Times a step and a few episodes, and drops what they give. `done` steps are behind the run."""
    left = step.steps - done
    if w0.device.type != "cpu" or left < FEWEST_STEPS:
        return

    def episodes(split: str, count: int) -> float:
        scorer = scorers[split]
        parameters, some = scorer.meta_model.pack(step.unpack(w0)), range(scorer.tasks_at_once())
        return count * _seconds(lambda: scorer.score(parameters, some)) / len(some)

    seconds = left * _seconds(lambda: step.gradient(w0, done))
    seconds += episodes("val", (1 + left // settings.every) * settings.val_episodes)
    seconds += episodes("test", settings.episodes) if settings.test else 0
    if seconds > LONG:
        span = f"{seconds / 60:.0f} minutes" if seconds < 2 * 3600 else f"{seconds / 3600:,.1f} hours"
        can_be_shorter = step.steps * meta_batch > SHORT_TASKS
        shorter = f" For a first try, recipe=short trains on at most {SHORT_TASKS:,} tasks." * can_be_shorter
        logger.info("On this CPU the run will take about %s. It can be stopped and resumed.%s", span, shorter)


def _seconds(work: Callable[[], object]) -> float:
    work()  # the first time also allocates memory
    began = time.monotonic()
    work()
    return time.monotonic() - began

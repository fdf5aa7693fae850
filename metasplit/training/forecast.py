"""Tells a user on a CPU, before the first step, that a run will be long."""

import logging
import time
from collections.abc import Callable, Mapping

from metasplit.config.settings import EvalSettings
from metasplit.scoring.evaluation import Scorer
from metasplit.training.loop import Step
from metasplit.training.optimizer import OuterState
from metasplit.training.step import MetaStep

FEWEST_STEPS = 400  # of a run beside which the trials cost nothing
LONG = 600  # seconds
SHORT_TASKS = 4000  # what recipe=short trains on

logger = logging.getLogger(__name__)


def announce_duration(
    step: MetaStep, scorers: Mapping[str, Scorer], state: OuterState, done: int, settings: EvalSettings, meta_batch: int
) -> None:
    """Times a step and a few episodes, and drops what they give. `done` steps are behind the run."""
    left = step.steps - done
    if not state.w0.is_cpu or left < FEWEST_STEPS:
        return

    def episodes(split: str, count: int) -> float:
        scorer = scorers[split]
        parameters, some = scorer.meta_model.pack(step.unpack(state.w0)), range(scorer.tasks_at_once())
        return count * _seconds(lambda: scorer.score(parameters, some)) / len(some)

    seconds = left * _seconds(lambda: step(state, done))
    seconds += episodes("val", (1 + left // settings.every) * settings.val_episodes)
    seconds += episodes("test", settings.episodes) if settings.test else 0
    if seconds > LONG:
        can_be_shorter = step.steps * meta_batch > SHORT_TASKS
        shorter = f" For a first try, recipe=short trains on at most {SHORT_TASKS:,} tasks." * can_be_shorter
        _announce("the run", seconds, shorter)


def announce_pretraining(step: Step, state: OuterState, done: int) -> None:
    left = step.steps - done
    if state.w0.is_cpu and left >= FEWEST_STEPS:
        seconds = left * _seconds(lambda: step(state, done, False))
        if seconds > LONG:
            _announce("pre-training", seconds, " pretrain.most_images limits its length.")


def _announce(subject: str, seconds: float, advice: str) -> None:
    span = f"{seconds / 60:.0f} minutes" if seconds < 2 * 3600 else f"{seconds / 3600:,.1f} hours"
    logger.info("On this CPU %s will take about %s. It can be stopped and resumed.%s", subject, span, advice)


def _seconds(work: Callable[[], object]) -> float:
    work()  # the first time also allocates memory
    began = time.monotonic()
    work()
    return time.monotonic() - began

"""usage: metasplit evaluate run=RUN_DIR [split=test|val] [key=value ...]

Scores a finished run's best weights again, into RUN_DIR/evaluations/. You can set way, shot, lam, inner.lr, eval.*,
data.root, data.lists, data.cache, device, precision and compute.*."""

import logging
from collections.abc import Sequence
from pathlib import Path

from metasplit.commands.arguments import parse, required
from metasplit.runs.folder import RunFolder
from metasplit.scoring.evaluation import format_score
from metasplit.scoring.rescoring import rescore

logger = logging.getLogger(__name__)


def main(arguments: Sequence[str]) -> None:
    values = parse(arguments, __doc__)
    run, split = Path(required(values, "run", "the folder of a finished run")), values.pop("split", "test")
    scored = rescore(RunFolder(run), split, values)
    shape = f"{scored['way']}-way {scored['shot']}-shot, " if scored["way"] else ""
    logger.info(f"{split}: {format_score(scored[split])} ({shape}{scored['batch_norm']}, 95% interval)")
    logger.info(f"file: {scored['path']}")

"""usage: metasplit evaluate run=DIR [split=test|val|all] [output=FILE.json] [key=value ...]

Scores the best weights of a run, or of each run under a folder, into its evaluations/ or into `output`. way and shot
take lists, such as shot=1,5. data=NAME data.root=DIR scores another data set: its test classes, or with split=all
every class. You can also set lam, inner.lr, eval.*, data.lists, data.cache, device, precision and compute.*."""

import logging
from collections.abc import Sequence
from pathlib import Path

from metasplit.commands.arguments import listed, parse, required
from metasplit.runs.folder import RunFolder
from metasplit.scoring.evaluation import score_lines
from metasplit.scoring.rescoring import Evaluation, rescore

logger = logging.getLogger(__name__)


def main(arguments: Sequence[str]) -> None:
    values = parse(arguments, __doc__)
    run = Path(required(values, "run", "the folder of a run, or a folder of runs")).expanduser()
    split, output = values.pop("split", "test"), values.pop("output", None)
    values |= {key: listed(key, values[key]) for key in ("way", "shot") if key in values}

    def show(scored: Evaluation) -> None:
        remarks = [f"{scored['way']}-way {scored['shot']}-shot"] * bool(scored["way"])
        remarks += [scored["data"]] * ("data.fingerprint" in scored["protocol"])
        remarks += [f"unfinished, step {scored['best_step']}"] * (not scored["finished"])
        if Path(scored["run"]) != RunFolder(run).path:
            logger.info(f"run:  {scored['run']}")
        logger.info("\n".join(score_lines(scored, split, remarks)))
        if scored["path"] and not output:
            logger.info(f"file: {scored['path']}")

    rescore(run, split, values, output=Path(output).expanduser() if output else None, show=show)
    if output:
        logger.info(f"file: {output}")

"""usage: metasplit predict run=RUN_DIR support=DIR query=FILE_OR_DIR [output=FILE.csv] [key=value ...]

Adapts a run on `support`, which has a folder of images for each class, and labels each query image.
Without `output`, prints the CSV. A query that cannot be read is named, the rest are labelled, and the exit status is 1.
You can also set lam, inner.lr, eval.inner_steps, device and precision."""

from collections.abc import Sequence
from pathlib import Path

from metasplit.commands.arguments import parse, required
from metasplit.errors import MetasplitError
from metasplit.files import csv_text, refuse_inside
from metasplit.outputs import check_output, write_output
from metasplit.paths import user_path
from metasplit.runs.folder import RunFolder
from metasplit.scoring.prediction import Prediction, UnreadQueries, classify


def main(arguments: Sequence[str]) -> None:
    values = parse(arguments, __doc__)
    run = required(values, "run", "the folder of a run")
    support = Path(required(values, "support", "a folder with a subfolder of images for each class")).expanduser()
    query = Path(required(values, "query", "an image or a folder of images")).expanduser()
    output = values.pop("output", None)
    if output is not None:
        if not output.lower().endswith(".csv"):
            raise MetasplitError(f"output={output} must name a .csv file.")
        for folder in (support, query):
            refuse_inside("output", output, folder)
        check_output(user_path("output", output))
    try:
        predictions = classify(RunFolder(run), support, query, values)
    except UnreadQueries as error:
        if error.predictions:
            _deliver(error.predictions, output)
        raise
    _deliver(predictions, output)


def _deliver(predictions: list[Prediction], output: str | None) -> None:
    text = csv_text(
        [Prediction._fields, *((path, label, round(confidence, 4)) for path, label, confidence in predictions)]
    )
    if output is None:
        print(text.replace("\r\n", "\n"), end="")
    else:
        write_output(Path(output).expanduser(), text.encode(errors="surrogateescape"))
        print(f"Wrote {len(predictions)} predictions to {output}")

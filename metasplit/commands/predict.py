"""usage: metasplit predict support=DIR query=FILE_OR_DIR [output=FILE.csv] [save=FILE.pt] [key=value ...]
       metasplit predict classifier=FILE.pt query=FILE_OR_DIR [output=FILE.csv]

Fits a classifier on `support`, which has a folder of images for each class, prints its cross-validated accuracy, and
labels each query image. Without `output`, the CSV goes to standard output and the accuracy to standard error.
A query that cannot be read is named, the rest are labelled, and the exit status is 1.
`save` keeps the classifier for `classifier=`, and then `query` may be left out.

The pictures go through encoder=dinov2. You can set encoder to any timm model, encoder.size and device.
With run=RUN_DIR they go through that run, and you can set lam, inner.lr, eval.inner_steps, device and precision."""

import mmap
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from metasplit.commands.arguments import parse, required
from metasplit.errors import MetasplitError
from metasplit.files import csv_text, refuse_inside
from metasplit.outputs import check_output, write_output
from metasplit.paths import user_path
from metasplit.runs.folder import RunFolder
from metasplit.scoring.classifier import fit_classifier, load_classifier
from metasplit.scoring.examples import query_files
from metasplit.scoring.prediction import Prediction, UnreadQueries

FAMILIAR = {True: "true", False: "false", None: ""}


def main(arguments: Sequence[str]) -> None:
    values = parse(arguments, __doc__)
    saved = _path(values, "classifier", "a file that save= wrote", needed=False)
    if saved and (fitting := [key for key in ("support", "run", "save") if key in values]):
        raise MetasplitError(f"classifier={saved} is already fitted. Drop {fitting[0]}=, or drop classifier=.")
    support = _path(values, "support", "a folder with a subfolder of images for each class", needed=not saved)
    run, save = (_path(values, key, "a path", needed=False) for key in ("run", "save"))
    query = _path(values, "query", "an image or a folder of images", needed=not save or "output" in values)
    output = _path(values, "output", "a .csv file", needed=False)
    for key, path, suffix in (("output", output, ".csv"), ("save", save, ".pt")):
        if path:
            if path.suffix.lower() != suffix:
                raise MetasplitError(f"{key}={path} must name a {suffix} file.")
            for folder in (support, query):
                refuse_inside(key, path, folder)
            check_output(path)
    files = query_files(query) if query else []

    classifier = (
        fit_classifier(support, run and RunFolder(run), values) if support else load_classifier(saved, **values)
    )
    messages = sys.stderr if query and not output else sys.stdout
    print(classifier, file=messages, flush=True)
    if save:
        classifier.save(save)
        print(f"Saved the classifier as {save}", file=messages)
    unread: dict[str, str] = {}
    totals = dict.fromkeys(("rows", "confidence", "unfamiliar"), 0.0)
    lines = _lines(classifier.label(files, unread), totals)
    if not output:
        for line in lines:
            sys.stdout.write(line.removesuffix("\r\n") + "\n")
    elif _write(output, lines):
        print(f"Wrote {totals['rows']:.0f} predictions to {output}")
    if totals["rows"] and classifier.accuracy is not None:
        # Where the queries differ from the examples, this falls, and the cross-validated accuracy cannot.
        mean = totals["confidence"] / totals["rows"]
        print(
            f"The labels' mean confidence is {mean:.1%}. Unfamiliar pictures: {totals['unfamiliar']:.0f}", file=messages
        )
    if unread:
        raise UnreadQueries([], unread, len(files))


def _path(values: dict[str, Any], key: str, what: str, needed: bool) -> Any:
    if not needed and values.get(key) is None:
        return values.pop(key, None)
    return user_path(key, required(values, key, what))


def _lines(predictions: Iterator[Prediction], totals: dict[str, float]) -> Iterator[str]:
    """Of the CSV, which has none without predictions. `totals` adds them up."""
    for one in predictions:
        if not totals["rows"]:
            yield csv_text([(*Prediction._fields, "familiar")])
        for key, value in (("rows", 1), ("confidence", one.confidence), ("unfamiliar", one.familiar is False)):
            totals[key] += value
        yield csv_text([(one.path, one.label, round(one.confidence, 4), FAMILIAR[one.familiar])])


def _write(output: Path, lines: Iterator[str]) -> bool:
    """The lines gather on disk, and replace `output` only once they are whole. False if there are none."""
    output.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryFile(dir=output.parent) as spool:
        spool.writelines(line.encode(errors="surrogateescape") for line in lines)
        spool.flush()
        if not spool.tell():
            return False
        with mmap.mmap(spool.fileno(), 0) as content:
            write_output(output, content)  # type: ignore[arg-type]
    return True

"""usage: metasplit export run=RUN_DIR output=DIR
       metasplit export classifier=FILE.pt output=FILE.pt2

Writes a finished run's best weights as a plain state dict, which loads without metasplit, and a card with its command,
data and scores. DIR must be new, empty, or an export of the same run, whose edited files are kept as backups. It then
serves as `run=` in `predict` and `evaluate`.

A classifier that `predict save=FILE.pt` wrote becomes a program for `torch.export.load`, with its preprocessing."""

from collections.abc import Sequence

from metasplit.commands.arguments import parse, required
from metasplit.errors import MetasplitError
from metasplit.paths import user_path
from metasplit.runs.export import export_run
from metasplit.runs.folder import RunFolder
from metasplit.scoring.classifier import load_classifier


def main(arguments: Sequence[str]) -> None:
    values = parse(arguments, __doc__)
    if "classifier" in values:
        saved = required(values, "classifier", "a file that `predict save=` wrote")
        output = user_path("output", required(values, "output", "a .pt2 file"))
        if output.suffix != ".pt2":
            raise MetasplitError(f"output={output} must name a .pt2 file.")
        load_classifier(saved, **values).export(output)
        print(f"Wrote the classifier to {output}")
        return
    run = RunFolder(required(values, "run", "the folder of a finished run"))
    output = user_path("output", required(values, "output", "a new folder"))
    if values:
        raise MetasplitError(f"export takes only run= and output=. Drop {next(iter(values))}=.")
    export_run(run, output)
    print(f"Wrote weights.pt and its card, README.md, to {output}")

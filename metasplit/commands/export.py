"""usage: metasplit export run=RUN_DIR output=DIR

Writes a finished run's best weights as a plain state dict, which loads without metasplit, and a card with its command,
data and scores. DIR must be new, empty, or an export of the same run, whose edited files are kept as backups. It then
serves as `run=` in `predict` and `evaluate`."""

from collections.abc import Sequence

from metasplit.commands.arguments import parse, required
from metasplit.errors import MetasplitError
from metasplit.paths import user_path
from metasplit.runs.export import export_run
from metasplit.runs.folder import RunFolder


def main(arguments: Sequence[str]) -> None:
    values = parse(arguments, __doc__)
    run = RunFolder(required(values, "run", "the folder of a finished run"))
    output = user_path("output", required(values, "output", "a new folder"))
    if values:
        raise MetasplitError(f"export takes only run= and output=. Drop {next(iter(values))}=.")
    export_run(run, output)
    print(f"Wrote weights.pt and its card, README.md, to {output}")

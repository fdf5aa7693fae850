"""usage: metasplit report [runs=DIR] [by=[KEY,...]] [output=DIR]

Compares the runs under a folder. λ and the inner, outer and cg settings are chosen on validation, unless `by`
gives them rows of their own. Subfolders that hold studies of their own are reported apart; studies=true or false
settles that. Markdown, LaTeX, CSV and plots go to `output`, by default DIR/report."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from metasplit.analysis.report import FORMATS, make_report
from metasplit.commands.arguments import parse_into
from metasplit.schema import Listed, Section


@dataclass(frozen=True)
class ReportSettings(Section):
    runs: str = "runs"
    by: Listed[str] = ()
    output: str | None = None
    studies: bool | None = None
    formats: Listed[str] = FORMATS


def main(arguments: Sequence[str]) -> None:
    settings = parse_into(ReportSettings, arguments, __doc__)
    runs = Path(settings.runs).expanduser()
    by, formats = (
        [word for words in listed for word in words.split(",")] for listed in (settings.by, settings.formats)
    )
    report = make_report(runs, by, settings.studies)
    print(report.text())  # first, since the folder may be read-only
    folder = Path(settings.output).expanduser() if settings.output else runs / "report"
    report.write(folder, formats)
    print(f"\nfiles: {folder}")

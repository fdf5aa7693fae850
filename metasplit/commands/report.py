"""usage: metasplit report [runs=DIR] [by=[KEY,...]] [output=DIR]

Compares the runs under a folder. λ and the inner, outer and cg settings are chosen on validation, unless `by`
gives them rows of their own. Markdown, LaTeX, CSV and plots go to `output`, by default DIR/report."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from metasplit.analysis.report import make_report
from metasplit.commands.arguments import parse_into


@dataclass(frozen=True)
class ReportSettings:
    runs: str = "runs"
    by: tuple[str, ...] = ()
    output: str | None = None


def main(arguments: Sequence[str]) -> None:
    settings = parse_into(ReportSettings, arguments, __doc__)
    runs = Path(settings.runs).expanduser()
    report = make_report(runs, [key for keys in settings.by for key in keys.split(",")])
    folder = Path(settings.output).expanduser() if settings.output else runs / "report"
    report.write(folder)
    print(f"{report.text()}\n\nfiles: {folder}")

"""usage: metasplit report [runs=DIR] [reference=ROW] [names.OLD=NEW ...] [by=[KEY,...]] [studies=true] [output=DIR]

Compares the runs under a folder. λ and the inner, outer and cg settings are chosen on validation, unless `by` gives
them rows of their own. `reference` names the row that all others are compared with, and names.train-val=iMAML renames
a row or a part of its name. studies=true reports each subfolder apart, and a list does so for those named. Markdown,
LaTeX, CSV and plots go to `output`, by default DIR/report."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from metasplit.analysis.report import FORMATS, make_report
from metasplit.commands.arguments import is_quoted, parse_into
from metasplit.schema import Listed, Section


@dataclass(frozen=True)
class ReportSettings(Section):
    runs: str = "runs"
    reference: str | None = None
    names: dict[str, Any] = field(default_factory=dict)
    by: Listed[str] = ()
    studies: bool | Listed[str | int] | None = False
    output: str | None = None
    formats: Listed[str] = FORMATS


def main(arguments: Sequence[str]) -> None:
    # A name is text as it stands, even where YAML would read a number or a flag.
    pairs = (one.lstrip("+").partition("=") for one in arguments)
    texts = {key: text for key, _, text in pairs if text and (key == "reference" or key.startswith("names."))}
    rest = [one for one in arguments if one.lstrip("+").partition("=")[0] not in texts]
    settings = parse_into(ReportSettings, rest, __doc__)
    texts = {key: text[1:-1] if is_quoted(text) else text for key, text in texts.items()}
    reference = None if (text := texts.pop("reference", "null")) == "null" else text
    names = settings.names | {key.removeprefix("names."): text for key, text in texts.items()}
    studies = _words(settings.studies) if isinstance(settings.studies, tuple) else settings.studies
    runs = Path(settings.runs).expanduser()
    report = make_report(runs, _words(settings.by), studies, reference, names)
    print(report)  # first, since the folder may be read-only
    folder = Path(settings.output).expanduser() if settings.output else runs / "report"
    report.write(folder, _words(settings.formats))
    print(f"\nfiles: {folder}")


def _words(listed: Sequence[object]) -> list[str]:
    return [word for words in listed for word in str(words).split(",")]

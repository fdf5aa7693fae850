"""usage: metasplit simulate [study=NAME] [key=value ...]

Plots the linear theory beside its simulation, and writes each panel as a CSV file too."""

from collections.abc import Sequence

from metasplit.commands.arguments import parse_into
from metasplit.theory.simulate import SimulateSettings, simulate
from metasplit.theory.studies import STUDIES


def main(arguments: Sequence[str]) -> None:
    simulate(parse_into(SimulateSettings, arguments, f"{__doc__}\nStudies: all, {', '.join(STUDIES)}"))

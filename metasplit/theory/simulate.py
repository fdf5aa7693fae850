"""Run the studies of the linear theory, and write each panel as a plot and a table."""

import inspect
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from metasplit.errors import MetasplitError
from metasplit.paths import user_path
from metasplit.schema import Section
from metasplit.theory.checks import require_integer
from metasplit.theory.output import write_panel
from metasplit.theory.studies import STUDIES

# Outside this range float64 loses the difference between a Gram matrix and its shifted copy, or the shift itself.
MIN_LAM, MAX_LAM = 1e-6, 1e6
MAX_SIZE = 5000  # of d and n. Studies keep several matrices with a side of d, or of 3n


@dataclass(frozen=True)
class SimulateSettings(Section):
    study: str = "all"
    out: str = "runs"  # files go to <out>/theory/
    seed: int = 0
    full: bool = False  # the paper's grid, where the default is smaller
    d: int | None = None  # None keeps each study's own value, as for n and lam
    n: int | None = None
    lam: float | None = None

    def __post_init__(self) -> None:
        if self.study != "all" and self.study not in STUDIES:
            raise MetasplitError(f"study={self.study} is unknown: use all or one of {', '.join(STUDIES)}.")
        require_integer("seed", self.seed, minimum=0)
        if self.d is not None:
            require_integer("d", self.d, minimum=1)
        if self.n is not None:
            require_integer("n", self.n, minimum=3)
        for key, size in (("d", self.d), ("n", self.n)):
            if size is not None and size > MAX_SIZE:
                raise MetasplitError(f"{key}={size} is above its limit of {MAX_SIZE:,}. Lower it.")
        if self.lam is not None and not MIN_LAM <= self.lam <= MAX_LAM:
            raise MetasplitError(f"lam={self.lam} is out of range: use a number from {MIN_LAM:g} to {MAX_LAM:g}.")


def simulate(settings: SimulateSettings) -> list[Path]:
    """Run one study or all of them, print what was run, and return the files written."""
    folder = user_path("out", settings.out) / "theory"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        names = list(STUDIES) if settings.study == "all" else [settings.study]
        return [path for name in names for path in _run_study(name, settings, folder)]
    except OSError as error:
        raise MetasplitError(f"Cannot write to {folder} ({error.strerror}): set out to a writable folder.") from error
    except MemoryError as error:
        raise MetasplitError("The study does not fit in memory: lower d or n.") from error


def _run_study(name: str, settings: SimulateSettings, folder: Path) -> list[Path]:
    study = STUDIES[name]
    given = {key: getattr(settings, key) for key in ("d", "n", "lam", "full") if getattr(settings, key)}
    used = {key: value for key, value in given.items() if key in inspect.signature(study).parameters}
    unused = [key for key in given if key not in used]
    print(f"{name} (does not use {', '.join(unused)})" if unused else name, flush=True)
    files = []
    # A fresh generator, so that a study gives the same numbers alone as under study=all.
    for panel in study(np.random.default_rng(settings.seed), **used):
        picture, table = write_panel(panel, folder)
        print(f"  {panel.setting}\n  wrote {picture} and {table.name}", flush=True)
        files += [picture, table]
    return files

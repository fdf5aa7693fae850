"""The settings that validation chose, as an experiment that `train` takes."""

import re
import shlex
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from metasplit.analysis.rows import TUNABLE
from metasplit.config.composition import choices_of, departures
from metasplit.config.identity import short_hash
from metasplit.config.settings import Settings
from metasplit.outputs import write_output
from metasplit.schema import NOTHING, flatten, merge, roles

LEFT_TO_THE_COMMAND = ("seed", "eval.test", "extend")


class Winner(NamedTuple):
    name: str
    text: str

    @property
    def path(self) -> str:
        return f"experiment/{self.name}.yaml"

    def write(self, folder: Path) -> str:
        """Returns the command that trains it."""
        write_output(folder / self.path, self.text.encode())
        return f"metasplit train -m --config-dir {shlex.quote(str(folder))} experiment={self.name} seed=0,1,2"


def winner(settings: Settings) -> Winner:
    """It has every tuned key in full, and any other that differs from the defaults of its data, model and method."""
    chosen = choices_of(settings)
    changed = departures(settings, chosen)
    kept = {key for key, role in roles(Settings).items() if role.affects > NOTHING}
    values = {
        key: _literal(value)
        for key, value in flatten(asdict(settings)).items()
        if (key in kept or key == "data.cache" or ".args." in key) and key not in LEFT_TO_THE_COMMAND
        if (key.startswith(TUNABLE) and not key.startswith("pretrain.")) or key in changed
    }
    content = {"defaults": [{f"override /{group}": name} for group, name in chosen.items()], **merge({}, values)}
    text = "# @package _global_\n# Chosen on the validation classes.\n" + yaml.safe_dump(content, sort_keys=False)
    words = [
        settings.method.name,
        settings.data.name,
        *[f"{settings.way}w{settings.shot}s"] * settings.data.has_classes,
    ]
    return Winner(re.sub(r"[^\w-]", "-", "_".join(["best", *words, short_hash(text)[:6]]), flags=re.ASCII), text)


def _literal(value: Any) -> Any:
    """Hydra would read ${...} in a path as a reference."""
    return value.replace("${", r"\${") if isinstance(value, str) else value

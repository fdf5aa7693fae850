"""Builds settings from the files in `configs/` as the command line does, but without Hydra."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from metasplit.config.settings import Settings
from metasplit.errors import MetasplitError
from metasplit.schema import build, merge

_PACKAGE = Path(__file__).parent.parent
CONFIGS = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"  # wheel or clone


def compose(overrides: Mapping[str, Any]) -> Settings:
    """`method`, `data` and `model` name config files, alone or as the `name` in a mapping. Keys may be dotted."""
    changes: dict[str, Any] = {}
    chosen = {"model": "conv4", "data": "glyphs", "method": "train-train"}
    for key, value in overrides.items():
        changes = merge(changes, {key: {"name": value} if key in chosen and isinstance(value, str) else value})
    values: dict[str, Any] = {}
    for group in chosen:
        section = changes.get(group, {})
        if not isinstance(section, dict):
            raise MetasplitError(f"{group} must be a name or a mapping, not {section!r}.")
        if section.get("_target_") and "name" not in section:
            continue
        if "rule" in section and "name" not in section:
            raise MetasplitError("A method with a rule of its own needs a method.name, under which it is recorded.")
        chosen[group] = section.get("name", chosen[group])
        is_own = "rule" in section or "_target_" in section
        if not is_own or (CONFIGS / group / f"{chosen[group]}.yaml").is_file():
            values = merge(values, _read(group, chosen[group]))
    if (CONFIGS / "tuned" / chosen["data"] / f"{chosen['method']}.yaml").is_file():
        values = merge(values, _read(f"tuned/{chosen['data']}", chosen["method"]))
    return build(Settings, merge(values, changes))


def _read(group: str, name: str) -> dict[str, Any]:
    options = sorted(path.stem for path in (CONFIGS / group).glob("*.yaml"))
    if name not in options:
        raise MetasplitError(f"There is no {group}={name}. Choose from {', '.join(options)}.")
    return yaml.safe_load((CONFIGS / group / f"{name}.yaml").read_text(encoding="utf-8"))

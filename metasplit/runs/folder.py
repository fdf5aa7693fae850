"""The files of one run."""

import io
import pickle
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
import yaml

from metasplit.config.settings import Settings
from metasplit.errors import MetasplitError
from metasplit.files import RUN_FORMAT_VERSION, check_version, read_versioned_json, write_atomically, write_json
from metasplit.schema import build


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        self.results = self.path / "results.json"
        self.episodes = self.path / "episodes.json"
        self.description = self.path / "run.json"
        self.last, self.best = self.path / "last.pt", self.path / "best.pt"
        self.error = self.path / "error.txt"
        self.lock = self.path / ".lock"

    def write(self, path: Path, content: dict[str, Any]) -> dict[str, Any]:
        content = {"format_version": RUN_FORMAT_VERSION, **content}
        write_json(path, content)
        return content

    def read(self, path: Path) -> dict[str, Any]:
        return read_versioned_json(path, RUN_FORMAT_VERSION)

    def write_config(self, settings: Settings) -> None:
        """For people to read. Programs read the copy in `run.json` or in a checkpoint."""
        text = yaml.safe_dump(asdict(settings), sort_keys=False, allow_unicode=True)
        write_atomically(self.path / "config.yaml", text.encode())

    def save(self, path: Path, checkpoint: dict[str, Any]) -> None:
        buffer = io.BytesIO()
        torch.save({"format_version": RUN_FORMAT_VERSION, **_on_cpu(checkpoint)}, buffer)
        write_atomically(path, buffer.getvalue())

    def load(self, path: Path) -> dict[str, Any]:
        try:
            checkpoint = torch.load(path, map_location="cpu", weights_only=True)
        except (OSError, RuntimeError, EOFError, pickle.UnpicklingError, KeyError, IndexError, ValueError) as error:
            raise MetasplitError(
                f"The checkpoint {path} is damaged or missing. Restore it, or delete {self.path} and train again."
            ) from error
        check_version(path, checkpoint, RUN_FORMAT_VERSION)
        return checkpoint

    def load_best(self, key: str) -> tuple[Settings, dict[str, Any]]:
        """The settings and the best checkpoint of a finished run. `key` is how the user named the folder."""
        if not self.results.is_file():
            if self.description.is_file():
                raise MetasplitError(f"{key}={self.path} has not finished. Run its train command again to finish it.")
            runs = sorted(self.path.glob("*/results.json"))
            hint = f"such as {runs[0].parent}" if runs else "which `train` prints last"
            raise MetasplitError(f"{key}={self.path} is not a run. Give the folder that holds results.json, {hint}.")
        checkpoint = self.load(self.best)
        return build(Settings, checkpoint["settings"]), checkpoint


def _on_cpu(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _on_cpu(item) for key, item in value.items()}
    return value.detach().cpu() if isinstance(value, torch.Tensor) else value

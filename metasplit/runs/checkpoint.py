"""`best.pt` and `last.pt`, as types. On disk they are plain dicts, for `torch.load(..., weights_only=True)`."""

import io
import pickle
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from metasplit.config.settings import Settings
from metasplit.errors import MetasplitError
from metasplit.files import RUN_FORMAT_VERSION, check_version, write_atomically
from metasplit.models.base import Weights
from metasplit.models.problem import Learned
from metasplit.runs.progress import Progress
from metasplit.schema import build

UNREADABLE = (OSError, RuntimeError, EOFError, pickle.UnpicklingError, KeyError, IndexError, ValueError, TypeError)


@dataclass(frozen=True)
class Checkpoint:
    settings: Settings
    precision: str
    data_fingerprint: str
    step: int
    learned: Learned
    fixed: Weights
    """The model's frozen weights and buffers."""

    def save(self, path: Path) -> None:
        buffer = io.BytesIO()
        torch.save(_on_cpu(self._stored()), buffer)
        write_atomically(path, buffer.getvalue())

    @classmethod
    def load(cls, path: Path) -> Self:
        try:
            stored = torch.load(path, map_location="cpu", weights_only=True)
            check_version(path, stored, RUN_FORMAT_VERSION)
            return cls(**cls._fields(stored))
        except UNREADABLE as error:
            raise MetasplitError(
                f"The checkpoint {path} is damaged or missing. Restore it, or delete {path.parent} and train again."
            ) from error

    def _stored(self) -> dict[str, Any]:
        return {
            "format_version": RUN_FORMAT_VERSION,
            "settings": asdict(self.settings),
            "precision": self.precision,
            "data_fingerprint": self.data_fingerprint,
            "step": self.step,
            "weights": self.learned.weights,
            "method_state": self.learned.state,
            "fixed": self.fixed,
        }

    @classmethod
    def _fields(cls, stored: dict[str, Any]) -> dict[str, Any]:
        return {
            **{key: stored[key] for key in ("precision", "data_fingerprint", "step", "fixed")},
            "settings": build(Settings, stored["settings"]),
            "learned": Learned(stored["weights"], stored.get("method_state", {})),
        }


@dataclass(frozen=True)
class Resumable(Checkpoint):
    """All that training needs to go on as if it had never stopped."""

    optimizer: dict[str, Tensor]
    progress: Progress

    def _stored(self) -> dict[str, Any]:
        return super()._stored() | {"optimizer": self.optimizer, "progress": self.progress.stored()}

    @classmethod
    def _fields(cls, stored: dict[str, Any]) -> dict[str, Any]:
        progress = Progress.from_stored(stored["progress"])
        return super()._fields(stored) | {"optimizer": stored["optimizer"], "progress": progress}


def _on_cpu(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _on_cpu(item) for key, item in value.items()}
    return value.detach().cpu() if isinstance(value, Tensor) else value

"""`best.pt` and `last.pt`, as types. On disk they are plain dicts, for `torch.load(..., weights_only=True)`."""

import io
import zipfile
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from metasplit.config.identity import weights_fingerprint
from metasplit.config.settings import Settings
from metasplit.errors import MetasplitError
from metasplit.files import RUN_FORMAT_VERSION, check_version, write_atomically
from metasplit.models.base import Weights
from metasplit.models.meta_model import Learned
from metasplit.runs.migration import completed
from metasplit.runs.progress import Progress
from metasplit.runs.seen_classes import Seen
from metasplit.schema import build

EXPORTED_WEIGHTS, EXPORTED_STATE, EXPORTED_CLASSES = "weights.pt", "method_state.pt", "seen_classes.json"
FIXED, FIXED_APART_VERSION = "fixed.pt", 2  # an earlier release would load such a checkpoint without those weights
FROM_THE_LAST = (
    "Restore it, or delete the results.json beside it and run its train command again, which goes on from last.pt."
)


@dataclass(frozen=True)
class Checkpoint:
    settings: Settings
    precision: str
    data_fingerprint: str
    step: int
    learned: Learned
    fixed: Weights
    """The model's frozen weights and buffers."""
    seen: Seen | None = field(default=None, kw_only=True)
    """None in those of earlier releases, and of a pre-training, whose classes are in the record of each of its runs."""

    @staticmethod
    def of(run: "Checkpoint", step: int, learned: Learned) -> "Checkpoint":
        """That of the same run at another step."""
        return Checkpoint(run.settings, run.precision, run.data_fingerprint, step, learned, run.fixed, seen=run.seen)

    def save(self, path: Path, fixed_apart: str | None = None) -> None:
        """With what `save_fixed` returned for this folder, the frozen weights are not written again."""
        apart = {"format_version": FIXED_APART_VERSION, "fixed": {}, "fixed_apart": fixed_apart} if fixed_apart else {}
        _save(self._stored() | apart, path)

    def save_fixed(self, folder: Path) -> str:
        fingerprint = weights_fingerprint(self.fixed)
        _save({"fixed": self.fixed, "fingerprint": fingerprint}, folder / FIXED)
        return fingerprint

    def export(self, folder: Path) -> None:
        # They are views of one vector, all of which each file would hold.
        weights, state = ({name: value.clone() for name, value in part.items()} for part in self.learned)
        _save(self.fixed | weights, folder / EXPORTED_WEIGHTS)
        if state:
            _save(state, folder / EXPORTED_STATE)
        if self.seen is not None:
            self.seen.write(folder / EXPORTED_CLASSES)

    @staticmethod
    def exported(folder: Path, card: dict[str, Any]) -> "Checkpoint":
        """What `export` wrote, with the card that describes it."""
        try:
            weights = load_checked(folder / EXPORTED_WEIGHTS)
            fixed = {name: weights.pop(name) for name in card["fixed"]}
            state = load_checked(folder / EXPORTED_STATE) if card["has_method_state"] else {}
            if weights_fingerprint(weights | fixed | state) != card["weights_fingerprint"]:
                raise ValueError("other weights")
            described = (
                build(Settings, card["settings"], stored=True),
                card["precision"],
                card["data_fingerprint"],
                card["best_step"],
            )
        except (MetasplitError, MemoryError):
            raise
        except Exception as error:
            raise MetasplitError(
                f"The weights in {folder} are missing, damaged, or not those of its card. Export the run again."
            ) from error
        seen = Seen.read(path) if (path := folder / EXPORTED_CLASSES).exists() else None
        return Checkpoint(*described, Learned(weights, state), fixed, seen=seen)

    @property
    def fingerprint(self) -> str:
        return weights_fingerprint(self.learned.weights | self.fixed | self.learned.state)

    @classmethod
    def load(cls, path: Path) -> Self:
        try:
            stored = load_checked(path)
            check_version(path, {"format_version": int(stored["format_version"])}, FIXED_APART_VERSION)
            if "fixed_apart" in stored:
                stored["fixed"] = _load_fixed(path, stored["fixed_apart"])
            return cls(**cls._fields(stored))
        except (MetasplitError, MemoryError):
            raise
        except PermissionError as error:
            raise MetasplitError(f"Cannot read {path}: {error.strerror}. Check its permissions.") from error
        except Exception as error:  # zipfile, pickle and PyTorch each raise many kinds
            problem = "is damaged, or is not a checkpoint of metasplit" if path.exists() else "is missing"
            remedy = f"Restore it, or delete {path.parent} and train again."
            if path.name == "best.pt" and path.with_name("last.pt").is_file():
                remedy = FROM_THE_LAST
            raise MetasplitError(f"{path} {problem}. {remedy}") from error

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
            "seen": self.seen and self.seen.stored(),
        }

    @classmethod
    def _fields(cls, stored: dict[str, Any]) -> dict[str, Any]:
        return {
            **{key: stored[key] for key in ("precision", "data_fingerprint", "step", "fixed")},
            "settings": build(Settings, completed(stored)["settings"], stored=True),
            "learned": Learned(_tensors(stored["weights"]), _tensors(stored.get("method_state", {}))),
            "seen": Seen.from_stored(stored["seen"]) if stored.get("seen") else None,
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


def _save(content: dict[str, Any], path: Path) -> None:
    write_atomically(path, checked_bytes(content))


def checked_bytes(content: dict[str, Any]) -> bytes:
    """What `torch.save` writes, always with checksums."""
    buffer, with_checksums = io.BytesIO(), torch.serialization.get_crc32_options()
    torch.serialization.set_crc32_options(True)
    try:
        torch.save(_on_cpu(content), buffer)
    finally:
        torch.serialization.set_crc32_options(with_checksums)
    return buffer.getvalue()


def load_checked(path: Path) -> dict[str, Any]:
    return torch.load(_verified(path), map_location="cpu", weights_only=True)


def _load_fixed(checkpoint: Path, fingerprint: str) -> Weights:
    path = checkpoint.with_name(FIXED)
    stored = load_checked(path) if path.is_file() else {}
    if stored.get("fingerprint") != fingerprint:
        raise MetasplitError(
            f"{checkpoint} has its frozen weights in {FIXED}, which is missing or another run's. Restore it."
        )
    return stored["fixed"]


def _verified(path: Path) -> io.BytesIO:
    """`torch.save` has always written a checksum for each part, which `torch.load` does not read."""
    content = io.BytesIO(path.read_bytes())
    with zipfile.ZipFile(content) as archive:
        for part in archive.infolist():
            if part.CRC:  # the first release left them out where a program had told PyTorch to
                archive.read(part)
    content.seek(0)
    return content


def _tensors(stored: dict[str, Any]) -> Weights:
    if not all(isinstance(value, Tensor) for value in stored.values()):
        raise TypeError("weights are tensors")
    return stored


def _on_cpu(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _on_cpu(item) for key, item in value.items()}
    return value.detach().cpu() if isinstance(value, Tensor) else value

"""The files of one run, or of its export."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, TypeVar

import yaml
from pydantic import BaseModel, ValidationError, field_validator
from pydantic_core import PydanticCustomError

from metasplit.config.settings import Settings
from metasplit.errors import MetasplitError
from metasplit.files import RUN_FORMAT_VERSION, read_versioned_json, write_atomically, write_json
from metasplit.locks import locked
from metasplit.runs.checkpoint import FROM_THE_LAST, Checkpoint
from metasplit.runs.migration import completed, kept_its_copies
from metasplit.runs.shipped import CARD, SHIPPED, shipped_folder

Loaded = TypeVar("Loaded", bound=Checkpoint)
# What every release has written, and readers rely on.
IDENTITY = ("method.name", "method.split", "data.name", "model.name", "n1", "n2", "seed", "steps", "meta_batch")


class _Identified(BaseModel, strict=True, defer_build=True):
    identity: dict[str, Any]

    @field_validator("identity")
    @classmethod
    def _is_whole(cls, identity: dict[str, Any]) -> dict[str, Any]:
        if lacking := [key for key in (*IDENTITY, "init_from") if key not in identity]:
            raise PydanticCustomError("lacking", lacking[0])
        return identity


class _Description(_Identified):
    settings: dict[str, Any]


class _Results(_Identified):
    val: dict[str, Any]
    test: dict[str, Any] | None
    diagnostics: dict[str, Any]
    data_details: dict[str, Any]
    warnings: list[str]
    val_history: list[Any]
    best_step: int
    precision: str
    batch_norm: str


class _Card(_Results, _Description):
    evaluations: list[dict[str, Any]]


class _Episodes(BaseModel, strict=True, defer_build=True):
    val: dict[str, Any]


FORMS: dict[str, type[BaseModel]] = {
    "results.json": _Results,
    "run.json": _Description,
    "episodes.json": _Episodes,
    CARD: _Card,
}


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = shipped_folder(path) or Path(path).expanduser()
        self.is_export = os.path.isfile(self.path / CARD)
        self.results = self.path / (CARD if self.is_export else "results.json")
        self.episodes = self.path / "episodes.json"
        self.description = self.path / "run.json"
        self.last, self.best = self.path / "last.pt", self.path / "best.pt"
        self.evaluations = self.path / "evaluations"
        self.error = self.path / "error.txt"
        self.lock = self.path / ".lock"

    @property
    def is_shipped(self) -> bool:
        return self.path.resolve().is_relative_to(SHIPPED.resolve())

    @property
    def is_finished(self) -> bool:
        return self.results.is_file()

    @property
    def is_run(self) -> bool:
        return self.is_finished or self.description.is_file()

    @property
    def has_weights(self) -> bool:
        return self.best.is_file() or self.last.is_file()

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        """For the one job that may write here. A finished run needs no claim, so it may be read-only."""
        if self.is_finished:
            yield
            return
        with locked(self.lock):
            for partial in self.path.glob(".*.partial"):  # of a job that was killed as it wrote
                partial.unlink(missing_ok=True)
            yield

    def write(self, path: Path, content: dict[str, Any]) -> None:
        write_json(path, {"format_version": RUN_FORMAT_VERSION, **content})

    def read(self, path: Path) -> dict[str, Any]:
        remedy = {
            "results.json": "Restore it, or delete it and run its train command again, which goes on from last.pt.",
            "run.json": "Restore it, or run its train command again.",
            "episodes.json": FROM_THE_LAST,
            CARD: "Export the run again.",
        }.get(path.name, "Restore it, or delete it.")
        content = read_versioned_json(path, RUN_FORMAT_VERSION, remedy)
        try:
            if path.name in FORMS:
                FORMS[path.name].model_validate(content)
            return completed(content)
        except ValidationError as error:
            fault = error.errors()[0]
            key = f"{fault['loc'][0]}" + f".{fault['msg']}" * (fault["type"] == "lacking")
            raise MetasplitError(f"{path} is damaged: it has no usable {key}. {remedy}") from None
        except (AttributeError, KeyError, TypeError) as error:
            raise MetasplitError(f"{path} is damaged ({error!r}). {remedy}") from error

    def describe(self, settings: Settings, description: dict[str, Any]) -> None:
        """`config.yaml` is for people. Programs read `run.json`, or the copy in a checkpoint."""
        text = yaml.safe_dump(asdict(settings), sort_keys=False, allow_unicode=True)
        write_atomically(self.path / "config.yaml", text.encode())
        self.write(self.description, description | {"settings": asdict(settings)})

    def record(self) -> dict[str, Any]:
        """The results or, until there are any, the description. Both have the "identity"."""
        return self.read(self.results if self.is_finished else self.description)

    def require_run(self, key: str) -> None:
        """`key` is how the user named the folder."""
        if not self.is_run:
            runs = sorted(self.path.glob("*/results.json"))
            hint = f"such as {runs[0].parent}" if runs else "which `train` prints last"
            raise MetasplitError(f"{key}={self.path} is not a run. Give the folder that holds results.json, {hint}.")
        if not (self.is_finished or self.has_weights):
            raise MetasplitError(f"{key}={self.path} has not finished, and has no checkpoint yet. Let it train first.")

    def require_finished(self, key: str) -> None:
        if self.is_run and not self.is_finished:
            raise MetasplitError(f"{key}={self.path} has not finished. Run its train command again to finish it.")
        self.require_run(key)

    def load_best(self, key: str, unfinished: bool = False) -> Checkpoint:
        """An `unfinished` run that has not been validated yet gives its latest weights."""
        if not unfinished:
            self.require_finished(key)
        self.require_run(key)
        if self.is_export:
            return self.as_trained(Checkpoint.exported(self.path, self.record()))
        best = Checkpoint.load(self.best if self.is_finished or self.best.is_file() else self.last)
        if self.is_finished:
            self._require_own(best)
        return self.as_trained(best)

    def as_trained(self, checkpoint: Loaded) -> Loaded:
        """With the settings that give its own episodes again."""
        if not kept_its_copies(self.record()):
            return checkpoint
        settings = checkpoint.settings
        return replace(checkpoint, settings=replace(settings, data=replace(settings.data, legacy=True)))

    def _require_own(self, best: Checkpoint) -> None:
        """Another run's weights, or last.pt under this name, would give a wrong score that looks right."""
        results, settings = self.record(), best.settings
        stated = {key: getattr(settings, key) for key in ("lam", "seed", "steps", "meta_batch")}
        stated |= {"method.name": settings.method.name, "data.fingerprint": best.data_fingerprint}
        differs = any(results["identity"].get(key, value) != value for key, value in stated.items())
        if best.step != results["best_step"] or differs:
            raise MetasplitError(
                f"{self.best} is not the checkpoint that {self.results.name} describes. {FROM_THE_LAST}"
            )


def folders_under(root: Path, each_run_once: bool = True) -> Iterator[tuple[Path, list[str]]]:
    """Each folder once, with its files. Links are followed, since they are how people gather runs."""
    seen = set()
    for folder, children, files in os.walk(root, followlinks=True):
        if (real := Path(folder).resolve()) in seen:
            children.clear()
            if each_run_once or "results.json" not in files:
                continue
        seen.add(real)
        children.sort()
        yield Path(folder), sorted(files)

"""Writing that a crash or a full disk cannot leave half done."""

import contextlib
import csv
import glob
import io
import json
import os
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from metasplit.errors import MetasplitError

RUN_FORMAT_VERSION = 1  # of a run's JSON files and checkpoints
ABANDONED_AFTER = 3600  # seconds. A younger partial file may be another process's, and still in use


def write_atomically(path: Path, content: bytes) -> None:
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise unwritable(path, error) from error
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()
    for other in path.parent.glob(f".{glob.escape(path.name)}.[0-9]*.partial"):
        with contextlib.suppress(OSError):
            if time.time() - other.stat().st_mtime > ABANDONED_AFTER:
                other.unlink()


def write_json(path: Path, content: Any) -> None:
    write_atomically(path, json_bytes(content))


def json_bytes(content: Any) -> bytes:
    return (json.dumps(content, indent=2, allow_nan=False) + "\n").encode()


def csv_text(rows: Iterable[Iterable[object]]) -> str:
    """Text that a spreadsheet would take for a formula gets a leading apostrophe."""
    text = io.StringIO()
    csv.writer(text).writerows(
        [f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(tuple("=+-@")) else cell for cell in row]
        for row in rows
    )
    return text.getvalue()


def read_versioned_json(
    path: Path, newest: int, remedy: str = "Restore it, or delete it to have it made again."
) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise MetasplitError(f"Cannot read {path} ({getattr(error, 'strerror', None) or error}). {remedy}") from error
    if not content:
        raise MetasplitError(f"{path} is empty. {remedy}")
    check_version(path, content, newest)
    return content


def check_version(path: Path, content: Any, newest: int) -> None:
    version = content.get("format_version") if isinstance(content, dict) else None
    if not isinstance(version, int):
        raise MetasplitError(f"{path} has no format_version, so metasplit did not write it. Check the path.")
    if version > newest:
        raise MetasplitError(
            f"{path} has format version {version}, and this release reads up to {newest}. Upgrade metasplit."
        )


def unwritable(path: Path, error: OSError) -> MetasplitError:
    return MetasplitError(f"Cannot write {path}: {error.strerror or error}. Free some space, or choose another folder.")


def refuse_inside(key: str, path: str | Path, folder: str | Path | None) -> None:
    if folder is not None and Path(path).expanduser().resolve().is_relative_to(Path(folder).expanduser().resolve()):
        raise MetasplitError(
            f"{key}={path} lies inside your data at {folder}, which is never written to. Set {key} elsewhere."
        )

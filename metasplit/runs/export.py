"""`export`: a run's best weights as a plain state dict, with a card for people and one for programs."""

import tempfile
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from metasplit.config.settings import Settings
from metasplit.data.settings import DataSettings
from metasplit.errors import MetasplitError
from metasplit.files import RUN_FORMAT_VERSION, json_bytes, refuse_inside
from metasplit.outputs import write_output
from metasplit.runs.card import card_text
from metasplit.runs.folder import RunFolder
from metasplit.runs.shipped import CARD

SCORED = ("data", "split", "way", "shot", "batch_norm", "protocol", "warnings", "possible_leaks", "left_out_classes")


def export_run(run: RunFolder, output: Path) -> None:
    """The same run may be exported over its own export. What was edited there is kept as a backup."""
    best, results, target = run.load_best("run"), run.read(run.results), RunFolder(output)
    refuse_inside("output", output, best.settings.data.root)
    if output.exists() and not _is_export_of(results, target) and (not output.is_dir() or any(output.iterdir())):
        raise MetasplitError(f"output={output} is already in use. Name a new or an empty folder.")
    settings = without_paths(best.settings)
    card = results | {
        "settings": asdict(settings),
        "weights_fingerprint": best.fingerprint,
        "fixed": list(best.fixed),
        "has_method_state": bool(best.learned.state),
        "evaluations": results.get("evaluations", []) + _evaluations(run),
    }
    with tempfile.TemporaryDirectory() as staging:
        best.export(Path(staging))
        files = {path.name: path.read_bytes() for path in Path(staging).iterdir()}
    files["README.md"] = card_text(output.resolve().name, settings, card).encode()
    files[CARD] = json_bytes(card | {"format_version": RUN_FORMAT_VERSION})  # last: it makes the folder an export
    for name, content in files.items():
        write_output(output / name, content)


def _is_export_of(results: dict[str, Any], folder: RunFolder) -> bool:
    try:
        return folder.is_export and not folder.is_shipped and folder.record()["identity"] == results["identity"]
    except MetasplitError:  # a card that cannot be read may be anyone's
        return False


def without_paths(settings: Settings) -> Settings:
    """An export travels, and should not tell how its author's disk is laid out."""
    data = replace(settings.data, root=None, lists=None, cache=DataSettings().cache)
    earlier = {key: Path(path).name for key in ("init_from", "extend") if (path := getattr(settings, key))}
    return replace(settings, data=data, out=Settings().out, **earlier)  # type: ignore[arg-type]


def _evaluations(run: RunFolder) -> list[dict[str, Any]]:
    stored = [run.read(path) for path in sorted(run.evaluations.glob("*.json"))]
    return [
        {key: value for key, value in one.items() if key in SCORED or key.partition("_")[0] == one["split"]}
        for one in stored
        if one.get("finished", True)
    ]

"""Damaged files, full disks and folders that cannot be written to."""

import errno
import io
import json
import os
import shutil
import threading
from pathlib import Path

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import metasplit
from metasplit import MetasplitError
from tests.helpers import FREE, weights_of

STORED = Path(__file__).parent.parent / "stored" / "format1"
SETTINGS = FREE | json.loads((STORED / "settings.json").read_text()) | {"out": "finished"}
DATA = "data.root=store", "data.cache=cache"


@pytest.fixture
def run():
    """As the first release wrote it."""
    shutil.copytree(STORED, ".", dirs_exist_ok=True)
    return next(Path("finished").iterdir())


def refuse(monkeypatch, is_refused, number):
    """Root may write anywhere, so permissions cannot show this."""

    def wrapped(original, writes):
        def opener(file, mode="r", *rest, **keywords):
            if writes(mode) and is_refused(str(file)):
                raise OSError(number, os.strerror(number), str(file))
            return original(file, mode, *rest, **keywords)

        return opener

    monkeypatch.setattr(io, "open", wrapped(io.open, lambda mode: set(mode) & set("wa")))
    monkeypatch.setattr(os, "open", wrapped(os.open, lambda flags: flags & (os.O_WRONLY | os.O_RDWR)))


def test_a_read_only_run_gives_its_score_and_is_found(run, cli, monkeypatch, caplog):
    refuse(monkeypatch, lambda path: "finished" in path, errno.EROFS)
    scored = metasplit.evaluate(run, data={"root": "store", "cache": "cache"})
    assert scored["test"] == pytest.approx(metasplit.load_run(run).results["test"]) and scored["path"] is None
    assert "Read-only file system" in caplog.text and "output=FILE.json" in caplog.text
    assert "test: accuracy 50.00%" in cli("evaluate", f"run={run}", *DATA)
    assert metasplit.train(**SETTINGS).path == run


@pytest.mark.parametrize("content", [None, "{}", '{"format_version": 1}', '{"format_version": 1, "val": {}}'])
def test_a_report_does_without_episodes_json(run, content):
    (run / "episodes.json").unlink() if content is None else (run / "episodes.json").write_text(content)
    printed = str(metasplit.report("finished"))
    assert "50.00" in printed and "no episodes.json" in printed
    assert ("unreadable" in printed) == (content is not None)


@pytest.mark.parametrize("content", ["{}", "[]", '{"format_version": 1}', "no identity"])
def test_empty_results_are_named_with_a_remedy_that_works(run, cli, content):
    before = json.loads((run / "results.json").read_text())
    (run / "results.json").write_text(json.dumps(before | {"identity": {}}) if content == "no identity" else content)
    train = [f"{key}={json.dumps(value)}" for key, value in SETTINGS.items() if key not in ("method", "data")]
    for command in (
        ["evaluate", f"run={run}", *DATA],
        ["report", "runs=finished"],
        ["train", "method=train-val", "data=folder", *train],
    ):
        message = cli(*command, fails=True)
        assert str(run / "results.json") in message and "delete it and run its train command again" in message
    (run / "results.json").unlink()
    assert metasplit.train(**SETTINGS).results["test"] == pytest.approx(before["test"])


@pytest.mark.parametrize(
    "spoil",
    [
        lambda path, stored: path.unlink(),
        lambda path, stored: path.write_text("hello"),
        lambda path, stored: torch.save({"format_version": 1}, path),
        lambda path, stored: torch.save(stored["weights"], path),
        lambda path, stored: torch.save(stored | {"weights": {"head.weight": 1}}, path),
        lambda path, stored: torch.save(stored | {"step": 2}, path),
        lambda path, stored: torch.save(stored | {"settings": stored["settings"] | {"seed": 1}}, path),
    ],
    ids=["missing", "text", "empty", "state dict", "no tensors", "another step", "another run"],
)
def test_a_bad_best_pt_is_named_with_a_remedy_that_loses_nothing(run, cli, spoil):
    weights = weights_of(run, "best.pt")
    spoil(run / "best.pt", torch.load(run / "best.pt", weights_only=True))
    message = cli("evaluate", f"run={run}", *DATA, fails=True)
    assert str(run / "best.pt") in message and "delete the results.json beside it" in message
    (run / "results.json").unlink()
    assert metasplit.train(**SETTINGS).results["resumed_from_step"] == 4
    assert torch.equal(weights_of(run, "best.pt"), weights)


def test_zeroed_bytes_anywhere_in_a_checkpoint_are_caught_or_change_nothing(run):
    whole, stored, caught = (run / "best.pt").read_bytes(), torch.load(run / "best.pt", weights_only=True), 0
    for start in range(0, len(whole) - 32, 32):
        (run / "best.pt").write_bytes(whole[:start] + bytes(32) + whole[start + 32 :])
        try:
            metasplit.load_run(run)
        except MetasplitError as error:
            assert "best.pt is damaged" in str(error)
            caught += 1
        else:
            opened = torch.load(run / "best.pt", weights_only=True)
            assert opened["settings"] == stored["settings"]
            torch.testing.assert_close(opened["weights"], stored["weights"], rtol=0, atol=0)
    assert caught > 100


def test_a_run_does_not_resume_from_zeroed_weights(run):
    last = next(Path("stopped").glob("*/last.pt"))
    moment = torch.load(last, weights_only=True)["optimizer"]["w0"].numpy().tobytes()
    last.write_bytes(last.read_bytes().replace(moment, bytes(len(moment))))
    with pytest.raises(MetasplitError, match=r"last\.pt is damaged"):
        metasplit.train(**SETTINGS | {"out": "stopped"})


def test_what_a_killed_write_left_goes_with_the_next_attempt(run, cli):
    stopped = next(Path("stopped").iterdir())
    Path("report").mkdir()
    left, abandoned, in_use = stopped / ".best.pt.7.partial", *(Path(f"report/.report.md.{n}.partial") for n in (7, 8))
    for path in (left, abandoned, in_use):
        path.write_text("half")
    os.utime(abandoned, (0, 0))
    metasplit.train(**SETTINGS | {"out": "stopped"})
    cli("report", "runs=stopped", "output=report", "formats=[]")
    assert list(Path().rglob("*.partial")) == [in_use]


def test_a_disk_without_room_for_events_gives_one_warning_and_later_the_points(run, monkeypatch, caplog):
    attempts, crashes = [], []
    monkeypatch.setattr(threading, "excepthook", crashes.append)
    refuse(monkeypatch, lambda path: "tfevents" in path and len(attempts.append(1) or attempts) in (2, 3), errno.ENOSPC)
    trained = metasplit.train(**SETTINGS | {"out": "new", "log_every": 1})
    assert caplog.text.count("No space left on device") == 1 and not crashes
    assert [point.step for point in EventAccumulator(str(trained.path)).Reload().Scalars("train/loss")] == [1, 2, 3, 4]


def test_a_folder_whose_name_is_not_utf8_gets_its_events(run):
    assert next(metasplit.train(**SETTINGS | {"out": "\udcff"}).path.glob("events.*")).stat().st_size > 1000

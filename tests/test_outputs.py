"""What metasplit did not write, or what was edited since, is never lost."""

import json
import shutil
from pathlib import Path

import pytest

import metasplit
from metasplit import outputs
from metasplit.analysis.winners import winner
from metasplit.config.composition import compose
from metasplit.errors import MetasplitError
from metasplit.outputs import write_output, write_output_folder


def texts(folder="."):
    return {path.name: path.read_text() for path in Path(folder).iterdir() if path.name != outputs.RECORD}


def backups(folder="."):
    return {path.name: path.read_bytes() for path in Path(folder).rglob("*.backup*")}


@pytest.fixture(params=["file", "folder"])
def write(request):
    if request.param == "file":
        return lambda text: write_output(Path("a.csv"), text.encode())
    return lambda text: write_output_folder(Path(), {"a.csv": text.encode()})


@pytest.fixture(scope="module")
def run(tiny, tmp_path_factory):
    return metasplit.train(**tiny | {"steps": 0}, out=tmp_path_factory.mktemp("runs"))


def test_unknown_and_edited_files_are_kept_and_untouched_ones_replaced(write, caplog):
    Path("a.csv").write_text("mine")
    write("one")
    write("two")
    Path("a.csv").write_text("TWO")
    write("three")
    write("four")
    assert texts() == {"a.csv": "four", "a.backup1.csv": "mine", "a.backup2.csv": "TWO"}
    assert [message.split()[-1] for message in caplog.messages] == ["a.backup1.csv.", "a.backup2.csv."]


def test_a_link_is_kept_and_so_is_its_target(write):
    write("one")
    Path("a.csv").rename("b.csv")
    Path("a.csv").symlink_to("b.csv")
    write("two")
    assert texts() == {"a.csv": "two", "b.csv": "one", "a.backup1.csv": "one"}


def test_a_folder_in_the_way_is_refused(write):
    Path("a.csv").mkdir()
    with pytest.raises(MetasplitError, match="is a folder"):
        write("one")


def test_a_failed_write_leaves_the_file_under_its_name(write, monkeypatch):
    def full(path, content):
        raise MetasplitError("No space left")

    Path("a.csv").write_text("mine")
    monkeypatch.setattr(outputs, "write_atomically", full)
    with pytest.raises(MetasplitError, match="No space"):
        write("one")
    assert texts() == {"a.csv": "mine"}


def test_one_file_leaves_nothing_beside_it_and_needs_no_state_folder(monkeypatch):
    write_output(Path("out/a.csv"), b"one")
    Path("state").touch()
    monkeypatch.setenv("XDG_STATE_HOME", str(Path("state").resolve()))
    write_output(Path("out/a.csv"), b"one")
    assert [path.name for path in Path("out").iterdir()] == ["a.csv"]
    write_output(Path("out/a.csv"), b"two")
    assert backups() == {"a.backup1.csv": b"one"}


def test_a_moved_folder_loses_only_its_untouched_earlier_files():
    write_output_folder(Path("first"), {"a.csv": b"a", "b.csv": b"b", "c.csv": b"c"})
    shutil.move("first", "moved")
    Path("moved/b.csv").write_text("edited")
    Path("moved/d.csv").write_text("mine")
    write_output_folder(Path("moved"), {"a.csv": b"new"})
    assert texts("moved") == {"a.csv": "new", "b.backup1.csv": "edited", "d.csv": "mine"}


@pytest.mark.parametrize("record", ["", "[]", '{"files": 3}', '{"files": [3]}', '{"files": {"../b.csv": null}}'])
def test_a_damaged_record_costs_a_backup(record):
    write_output_folder(Path("out"), {"a.csv": b"one"})
    Path("out", outputs.RECORD).write_text(record)
    Path("b.csv").touch()
    write_output_folder(Path("out"), {"a.csv": b"two"})
    assert backups() == {"a.backup1.csv": b"one"}


def test_a_report_keeps_the_users_files_and_those_of_a_release_without_digests(run, cli):
    Path("paper").mkdir()
    Path("paper/report.tex").write_text("mine")
    Path("paper/scores7.tex").write_text("perhaps edited")
    Path("paper/.written.json").write_text(json.dumps({"format_version": 1, "files": ["scores7.tex"]}))
    for _ in range(2):
        cli("report", f"runs={run.path}", "output=paper", "formats=[]")
    assert backups() == {"report.backup1.tex": b"mine", "scores7.backup1.tex": b"perhaps edited"}
    assert not Path("paper/scores7.tex").exists()


def test_an_export_keeps_an_edited_card_wherever_it_has_moved(run, cli):
    cli("export", f"run={run.path}", "output=name")
    shutil.move("name", "elsewhere/name")
    Path("elsewhere/name/README.md").write_text("mine")
    for _ in range(2):
        cli("export", f"run={run.path}", "output=elsewhere/name")
    assert backups() == {"README.backup1.md": b"mine"}
    assert metasplit.load_run("elsewhere/name").results["test"] == run.results["test"]


def test_an_export_refuses_a_folder_with_a_card_that_it_cannot_read(run, cli):
    Path("card.json").write_text("mine")
    assert "already in use" in cli("export", f"run={run.path}", "output=.", fails=True)
    assert texts() == {"card.json": "mine"}


def test_a_report_is_never_written_among_the_pictures(run, tiny, cli):
    inside = Path(tiny["data.root"], "train/report")
    assert "never written to" in cli("report", f"runs={run.path}", f"output={inside}", fails=True)
    assert not inside.exists()


def test_an_edited_winner_is_kept():
    best = winner(compose({}))
    best.write(Path())
    Path(best.path).write_text("mine")
    best.write(Path())
    assert list(backups().values()) == [b"mine"]


def test_simulate_keeps_an_edited_table(cli, monkeypatch):
    monkeypatch.setattr("metasplit.theory.studies.sweeps.draws_for", lambda d, n: 20)
    Path("runs/theory").mkdir(parents=True)
    Path("runs/theory/figure3-right.csv").write_text("mine")
    cli("simulate", "study=figure3-right", "n=3")
    assert backups() == {"figure3-right.backup1.csv": b"mine"}

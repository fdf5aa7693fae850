import csv

import pytest
from matplotlib.figure import Figure
from PIL import Image

from metasplit.errors import MetasplitError
from metasplit.theory.simulate import SimulateSettings, simulate
from metasplit.theory.studies import STUDIES


@pytest.fixture(autouse=True)
def rough_theory(monkeypatch):
    monkeypatch.setattr("metasplit.theory.studies.sweeps.draws_for", lambda d, n: 20)


@pytest.fixture
def blank_plots(monkeypatch):
    """Drawing takes longer than these small studies do."""
    monkeypatch.setattr("metasplit.theory.output.draw", lambda panel: Figure(figsize=(1, 1)))


def run(out, **settings):
    return simulate(SimulateSettings(out=str(out), **settings))


def test_a_study_writes_a_plot_and_a_table_and_names_unused_keys(tmp_path, capsys):
    picture, table = run(tmp_path, study="figure3-right", n=3, lam=2.0, d=7)
    assert (picture, table) == (tmp_path / "theory/figure3-right.png", tmp_path / "theory/figure3-right.csv")
    with Image.open(picture) as image:
        assert image.width > 500
    rows = list(csv.DictReader(table.read_text(encoding="utf-8").splitlines()))
    assert {row["lam"] for row in rows if row["series"] == "cross-validation 1/2"} == {"2.0"}
    printed = capsys.readouterr().out
    assert "(does not use d)" in printed
    assert "smaller than the paper's" in printed


def test_full_runs_the_papers_grid(tmp_path, capsys, blank_plots):
    run(tmp_path, study="figure3-right", n=3, full=True)
    printed = capsys.readouterr().out
    assert "T = 1000," in printed
    assert "smaller" not in printed


def test_the_seed_alone_fixes_a_study_also_under_all(tmp_path, monkeypatch, blank_plots):
    few = {name: STUDIES[name] for name in ("winner-map", "figure3-right")}
    monkeypatch.setattr("metasplit.theory.simulate.STUDIES", few)
    together = run(tmp_path / "all", n=3, d=2)
    assert len(together) == 6
    assert run(tmp_path / "same", study="figure3-right", n=3)[1].read_bytes() == together[-1].read_bytes()
    assert run(tmp_path / "other", study="figure3-right", n=3, seed=1)[1].read_bytes() != together[-1].read_bytes()


@pytest.mark.parametrize(
    ("key", "value"),
    [("study", "figure9"), ("seed", -1), ("d", 0), ("d", 2.5), ("n", 2), ("lam", 0), ("lam", float("nan"))],
)
def test_bad_settings_name_their_key(key, value):
    with pytest.raises(MetasplitError, match=f"{key}={value} .*: use "):
        SimulateSettings(**{key: value})


def test_an_unwritable_out_is_refused(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(MetasplitError, match="set out to"):
        run(tmp_path / "file")

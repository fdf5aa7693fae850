"""Every study at a small size: the simulated points must land on the lines of theory."""

import numpy as np
import pytest

from metasplit.theory.studies import STUDIES, bias, cross_validation, separation, sweeps


@pytest.fixture(autouse=True)
def fewer_tasks(monkeypatch):
    monkeypatch.setattr(sweeps, "draws_for", lambda d, n: 500)
    monkeypatch.setattr(cross_validation, "PAPER_TASKS", 300)
    monkeypatch.setattr(bias, "COUNTEREXAMPLE_TASK_COUNTS", (10, 3000))
    monkeypatch.setattr(separation, "TRAINING_TASKS", 100)
    monkeypatch.setattr(separation, "GROWTH_TASK_COUNTS", (1000, 5000))


def run(name, **options):
    return list(STUDIES[name](np.random.default_rng(0), **options))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("figure1a", {"n": 30}),
        ("figure1b", {"d": 5, "n": 6, "lam": 2.0}),
        ("figure1c", {"n": 4}),
        ("figure2", {"n": 3, "lam": 2.0}),
        ("figure3-left", {"n": 3}),
        ("figure3-right", {"n": 4}),
        ("envelope", {"d": 5, "n": 3}),
        ("risk-by-n", {"d": 3, "lam": 0.1}),
        ("risk-by-d", {"n": 3}),
    ],
)
def test_points_follow_the_theory(name, options):
    for panel in run(name, **options):
        compared = [curve for curve in panel.curves if curve.samples is not None]
        assert len(compared) >= 3
        for curve in compared:
            assert np.median(np.abs(curve.mean / curve.theory - 1)) < 0.1, (panel.name, curve.label)
        if "lam" in options:
            assert any(curve.lam is not None and set(curve.lam) == {options["lam"]} for curve in compared)


def test_more_tasks_help_only_the_split_in_the_counterexample():
    _, losses = run("counterexample", n=3)
    train_train, envelope, train_val = (curve.mean[-1] for curve in losses.curves)
    assert [train_train, envelope] == pytest.approx([curve.theory[-1] for curve in losses.curves[:2]], rel=0.02)
    assert train_val < envelope / 100


def test_a_split_wins_only_once_the_model_is_wrong():
    for panel in run("winner-map", d=4, n=6):
        winner, _ = panel.winners()
        assert panel.labels[winner[0, 0]] in ("train-train", "envelope")
        assert panel.labels[winner[-1, 0]] == panel.labels[-1]


def test_scales_grow_at_their_rates():
    (panel,) = run("scale-growth")
    replearn, reptile = (np.polyfit(np.log(panel.x), np.log(c.mean), 1)[0] for c in panel.curves[:2])
    assert replearn == pytest.approx(1 / 4, abs=1e-3)
    assert reptile == pytest.approx(1 / 6, abs=0.02)


def test_task_counts_stretch_until_the_centroid_is_determined():
    assert sweeps.enough_tasks([20, 40], d=60, scored=15) == [20, 40]
    assert sweeps.enough_tasks([20, 40], d=60, scored=2) == [60, 120]

import numpy as np
import pytest

from metasplit.theory.output import draw
from metasplit.theory.panels import Curve, Panel, WinnerMap


def test_rows_hold_the_mean_and_students_interval():
    curves = [Curve("both", [5.0], np.array([[1.0], [2.0], [3.0]]), [0.5]), Curve("line", [7.0])]
    both, line = Panel("name", "title", "setting", "x", "y", [10], curves).rows()
    interval = pytest.approx(4.3027 / np.sqrt(3), rel=1e-4)
    assert both == {"series": "both", "x": 10, "lam": 0.5, "theory": 5, "simulated": 2, "ci95": interval}
    assert line == {"series": "line", "x": 10, "lam": None, "theory": 7, "simulated": None, "ci95": None}


def test_a_win_is_clear_only_if_the_paired_lead_is():
    shared = np.array([0.0, 10, 20])[:, None, None, None]
    steady = [[1, 2], [1, 2.01], [1, 1.99]]
    erratic = [[2, 1], [1, 2], [3, 1]]
    losses = shared + np.stack([steady, erratic], axis=-1)[:, :, None, :]
    panel = WinnerMap("name", "title", "setting", ["a", "b"], np.array([0.1, 1]), np.array([0.5]), losses)
    wins = [(row["series"], row["noise"], row["win"]) for row in panel.rows() if row["win"]]
    assert wins == [("a", 0.1, "clear"), ("b", 1, "unclear")]
    drawn = [(line.get_marker(), line.get_mfc() == "none", *line.get_xdata()) for line in draw(panel).axes[0].lines]
    assert drawn == [("o", False, 0.1), ("o", True), ("s", False), ("s", True, 1)]


def test_series_differ_without_colour():
    curves = [Curve(str(index), [1, 2], np.ones((2, 2))) for index in range(7)]
    figure = draw(Panel("name", "title", "setting", "across", "up", [1, 2], curves))
    assert (figure.axes[0].get_xlabel(), figure.axes[0].get_ylabel()) == ("across", "up")
    assert len({handle.get_marker() for handle in figure.legends[0].legend_handles}) == len(curves)

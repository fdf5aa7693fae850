import pytest

from metasplit.errors import MetasplitError
from metasplit.meta import splits


def rows(window, total):
    return {(window.start + offset) % total for offset in range(window.size)}


@pytest.mark.parametrize(("ratio", "n1"), [(0.17, 5), (0.25, 10), (0.5, 15), (0.75, 25), (0.83, 25)])
def test_a_holdout_is_balanced_and_rounds_half_up(ratio, n1):
    assert splits.holdout(5, 6, ratio) == [((0, n1), (n1, 30 - n1))]


def test_an_empty_side_is_refused_with_the_ratios_that_work():
    with pytest.raises(MetasplitError, match=r"These work: 0.50 \(5/5\)\.$"):
        splits.holdout(5, 2, 0.17)
    assert splits.holdout(1, 20, 0.0) == [((0, 0), (0, 20))]


@pytest.mark.parametrize(("count", "size"), [(2, 15), (3, 10), (None, 5)])
def test_folds_partition_the_task_in_either_direction(count, size):
    forward, backward = splits.folds(5, 6, count, True), splits.folds(5, 6, count, False)
    assert sorted(row for split in forward for row in rows(split.inner, 30)) == list(range(30))
    for split, reverse in zip(forward, backward, strict=True):
        assert split.inner.size == size
        assert rows(split.outer, 30) == set(range(30)) - rows(split.inner, 30)
        assert reverse == (split.outer, split.inner)
    with pytest.raises(MetasplitError, match=r"cv.folds=4.*2, 3, 6"):
        splits.folds(5, 6, 4, True)

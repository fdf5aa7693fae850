import numpy as np
import pytest
from scipy import stats

from metasplit.intervals import estimate


def test_both_intervals_agree_with_scipys_paired_test():
    first, second = np.random.default_rng(0).normal(size=(2, 4, 30))
    found = estimate(first - second)
    for axis, half in ((0, found.over_episodes), (1, found.over_seeds)):
        expected = stats.ttest_rel(first.mean(axis), second.mean(axis)).confidence_interval()
        assert (found.mean - half, found.mean + half) == pytest.approx(expected)
    assert estimate(first[:1] + 100).excludes_zero is None


@pytest.mark.parametrize("seeds", [3, 10])
@pytest.mark.parametrize(("seed_spread", "episode_spread"), [(0, 0), (0.3, 0), (0, 3), (0.3, 1)])
def test_without_a_true_difference_zero_is_excluded_at_most_one_time_in_twenty(seeds, seed_spread, episode_spread):
    rng = np.random.default_rng(0)
    effects = seed_spread * rng.normal(size=(1500, seeds, 1)) + episode_spread * rng.normal(size=(1500, 1, 50))
    nulls = [estimate(scores) for scores in effects + rng.normal(size=effects.shape)]
    if not episode_spread:
        assert np.mean([abs(null.mean) > null.over_seeds for null in nulls]) == pytest.approx(0.05, abs=0.015)
    if not seed_spread:
        assert np.mean([abs(null.mean) > null.over_episodes for null in nulls]) == pytest.approx(0.05, abs=0.015)
    assert 0.005 < np.mean([null.excludes_zero for null in nulls]) < 0.065


def test_seeds_that_agree_by_luck_do_not_narrow_the_verdicts_interval():
    noise = np.random.default_rng(0).normal(size=(5, 200))
    found = estimate(noise - noise.mean(1, keepdims=True))
    assert found.over_both >= found.over_episodes > 0.05 > found.over_seeds

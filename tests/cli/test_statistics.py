"""The statistics of `lit-rl compare`."""

import numpy as np
import pytest

from lit_rl.cli.experiments.statistics import chance_to_beat, clearly_better, interquartile_mean, mean_interval


def runs(*scores):
    """Each run has the same return in each of two episodes."""
    return np.array([scores, scores], float).T


def test_values_worked_out_by_hand():
    half = 4.303 * 7**0.5 / 3**0.5  # Student's quantile for 2 degrees of freedom, and a variance of (4 + 1 + 9) / 2
    assert mean_interval(runs(1, 2, 6)) == pytest.approx((3 - half, 3 + half), abs=1e-3)
    assert mean_interval(runs(1, 2, 6).T) == pytest.approx((3 - half, 3 + half), abs=1e-3)  # Only episodes differ.
    assert (mean_interval(runs(5, 5)), mean_interval(runs(5))) == ((5, 5), None)
    assert interquartile_mean(runs(100, 1, 3, -9)) == 2
    assert chance_to_beat(runs(1, 3), runs(0, 3)) == (1 + 0 + 1 + 0.5) / 4


def test_a_difference_is_clear_only_with_enough_runs():
    assert clearly_better(runs(10, 11, 12), runs(1, 2, 3))
    assert not clearly_better(runs(1, 2, 3), runs(10, 11, 12))
    assert not clearly_better(runs(4, 5, 30), runs(1, 2, 3))
    assert not clearly_better(runs(10, 10), runs(1, 1, 1))


@pytest.mark.parametrize("seeds", [3, 5, 10])
@pytest.mark.parametrize("between_episodes", [0, 4, 30])
def test_the_interval_covers_the_true_mean(seeds, between_episodes):
    """Returns vary with the run, with the episode that all runs share, and with both. Their true mean is 0."""
    normal, studies = np.random.default_rng(0).standard_normal, 2_000
    returns = normal((studies, seeds, 1)) + between_episodes * normal((studies, 1, 40)) + normal((studies, seeds, 40))
    assert 0.93 <= np.mean([low <= 0 <= high for low, high in map(mean_interval, returns)]) <= 0.97

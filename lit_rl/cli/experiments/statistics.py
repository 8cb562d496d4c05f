"""Statistics of returns over runs and episodes.

A group's returns are an array [runs, episodes], and all runs play the same episodes. Its mean is uncertain both for the
draw of the seeds and for that of the episodes, so they are treated as two crossed random effects.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

FEWEST_RUNS = 3  # Below this, no difference is called clear.


class Variance(NamedTuple):
    """One independent part of an estimate's variance."""

    value: float
    degrees_of_freedom: int


def _stats() -> Any:
    from scipy import stats  # Imported here, because it takes half a second.

    return stats


def t_quantile(degrees_of_freedom: float) -> float:
    """The half-width of Student's 95% interval, in standard errors."""
    from scipy.special import stdtrit

    return float(stdtrit(degrees_of_freedom, 0.975))


def interquartile_mean(returns: np.ndarray) -> float:
    """The mean of the runs' scores, without the best and the worst quarter, rounded down."""
    return float(_stats().trim_mean(returns.mean(1), 0.25))


def chance_to_beat(first: np.ndarray, second: np.ndarray) -> float:
    """How often a run of the first group scores above one of the second. A tie counts half."""
    wins = _stats().mannwhitneyu(first.mean(1), second.mean(1), method="asymptotic").statistic
    return float(wins / (len(first) * len(second)))


def mean_interval(returns: np.ndarray) -> tuple[float, float] | None:
    """The 95% confidence interval of the mean return, over new seeds and new episodes. One run gives none."""
    if len(returns) < 2:
        return None
    half = _half_width([_between_runs(returns), _between_episodes(returns.mean(0), [returns])])
    return float(returns.mean() - half), float(returns.mean() + half)


def clearly_better(first: np.ndarray, second: np.ndarray) -> bool:
    """Whether the 95% interval of the difference of the means lies above 0."""
    if min(len(first), len(second)) < FEWEST_RUNS:
        return False
    gains = first.mean(0) - second.mean(0)
    parts = [_between_runs(first), _between_runs(second), _between_episodes(gains, [first, second])]
    return bool(gains.mean() > _half_width(parts))


def _between_runs(returns: np.ndarray) -> Variance:
    return Variance(returns.mean(1).var(ddof=1) / len(returns), len(returns) - 1)


def _between_episodes(means: np.ndarray, groups: Sequence[np.ndarray]) -> Variance:
    """The part that the runs share. The rest of the episodes' noise already shows in the spread between runs."""
    if (episodes := len(means)) < 2:
        return Variance(0.0, 1)
    unshared = sum((each - each.mean(0)).var(1, ddof=1).sum() / (len(each) - 1) / len(each) for each in groups)
    return Variance(max(0.0, means.var(ddof=1) - unshared) / episodes, episodes - 1)


def _half_width(parts: Sequence[Variance]) -> float:
    """With one part, this is Student's interval. With more, it is midway between two approximations.

    On three runs, Satterthwaite's (1946) covers the mean as little as 93% of the time, and Banerjee's (1961) up to 98%.
    """
    if not (total := sum(part.value for part in parts)):
        return 0.0
    freedom = 1 / sum((part.value / total) ** 2 / part.degrees_of_freedom for part in parts)
    satterthwaite = t_quantile(freedom) * total**0.5
    banerjee = sum(t_quantile(part.degrees_of_freedom) ** 2 * part.value for part in parts) ** 0.5
    return float(satterthwaite + banerjee) / 2

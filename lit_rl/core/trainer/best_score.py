"""Which evaluation of a run counts as its best."""

import math
from typing import NamedTuple


class BestScore(NamedTuple):
    """The latest evaluation whose error bar overlaps those of all earlier ones.

    The highest of several noisy scores is often a lucky one, and training tends to improve a policy. So an earlier
    policy is kept only if it was clearly better. With errors of 0, this is the highest score, the latest of equals.

    Attributes:
        bar: The highest lower end of any evaluation's error bar.
    """

    score: float
    env_steps: int
    bar: float

    def after(self, score: float, error: float, env_steps: int) -> BestScore:
        # Bars that only touch do not count. Those of a flawless policy and of one that fails once always do.
        if score + 0.999 * error < self.bar:
            return self
        return BestScore(score, env_steps, max(self.bar, score - error))


NO_SCORE = BestScore(-math.inf, 0, -math.inf)


def standard_error(std: float, episodes: int) -> float:
    """The standard error of the mean of returns, whose standard deviation `std` has no Bessel's correction."""
    return std / math.sqrt(max(episodes - 1, 1))

"""Statistics of finished episodes, from the environments' unscaled rewards."""

from collections import deque
from itertools import chain
from statistics import fmean
from typing import Any

from lit_rl.data.episode_tracker import AGENT_STEPS, WAS_CUT, Episode, agent_steps

RECENT = 100


def means(episodes: list[Episode]) -> dict[str, float]:
    """The mean of each number, over the episodes that have it."""
    names = [name for name in dict.fromkeys(chain.from_iterable(episodes)) if name not in (AGENT_STEPS, WAS_CUT)]
    columns = {name: [value for each in episodes if type(value := each.get(name, "")) is not str] for name in names}
    return {name: _mean(column) for name, column in columns.items() if column}


def _mean(values: list[float]) -> float:
    try:
        return fmean(values)
    except OverflowError:  # The sum overflows where an environment uses the largest float for "never".
        return sum(value / len(values) for value in values)


class EpisodeStats:
    """Counts episodes, and remembers the latest hundred returns and the episodes since the last report.

    Attributes:
        longest: The most steps that an episode has taken.
    """

    def __init__(self) -> None:
        self.count = self.longest = 0
        self.recent_returns: deque[float] = deque(maxlen=RECENT)
        self._unreported: list[Episode] = []

    def add(self, episodes: list[Episode]) -> None:
        self.count += len(episodes)
        self.recent_returns.extend([episode["return"] for episode in episodes])
        self.longest = max([self.longest, *map(agent_steps, episodes)])
        self._unreported += episodes

    @property
    def return_mean(self) -> float | None:
        """The mean of the latest hundred returns, or of as many as there are."""
        return fmean(self.recent_returns) if self.recent_returns else None

    def forget_returns(self) -> None:
        self.recent_returns.clear()
        self._unreported = []

    def reached(self, goal: float) -> bool:
        return len(self.recent_returns) == RECENT and fmean(self.recent_returns) >= goal

    def report(self) -> dict[str, float]:
        """Means over the episodes that ended since the last report. Empty if none did."""
        episodes, self._unreported = self._unreported, []
        if not episodes:
            return {}
        values = means(episodes) | {"return_mean_100": fmean(self.recent_returns)}
        return {f"episode/{name}": value for name, value in values.items()}

    def get_state(self) -> dict[str, Any]:
        return {
            "count": self.count,
            "longest": self.longest,
            "recent_returns": list(self.recent_returns),
            "unreported": list(self._unreported),
        }

    def set_state(self, state: dict[str, Any]) -> None:
        self.count, self._unreported = state["count"], list(state["unreported"])
        self.longest = state["longest"]
        self.recent_returns = deque(state["recent_returns"], maxlen=RECENT)

"""Returns and lengths of episodes, as the environments gave them."""

from collections import deque
from statistics import fmean
from typing import Any

RECENT = 100


class EpisodeStats:
    """Counts finished episodes, and remembers the latest hundred returns and the sums since the last report."""

    def __init__(self) -> None:
        self.count = 0
        self.recent_returns: deque[float] = deque(maxlen=RECENT)
        self._unreported = (0, 0.0, 0)  # episodes, and their summed returns and lengths

    def add(self, episode_return: float, length: int) -> None:
        self.count += 1
        self.recent_returns.append(episode_return)
        episodes, returns, lengths = self._unreported
        self._unreported = (episodes + 1, returns + episode_return, lengths + length)

    @property
    def return_mean(self) -> float | None:
        """The mean of the latest hundred returns, or of as many as there are."""
        return fmean(self.recent_returns) if self.recent_returns else None

    def reached(self, goal: float) -> bool:
        return len(self.recent_returns) == RECENT and fmean(self.recent_returns) >= goal

    def report(self) -> dict[str, float]:
        """Means over the episodes that ended since the last report. Empty if none did."""
        (episodes, returns, lengths), self._unreported = self._unreported, (0, 0.0, 0)
        if not episodes:
            return {}
        return {
            "episode/return": returns / episodes,
            "episode/length": lengths / episodes,
            "episode/return_mean_100": fmean(self.recent_returns),
        }

    def state_dict(self) -> dict[str, Any]:
        return {"count": self.count, "recent_returns": list(self.recent_returns), "unreported": self._unreported}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.count, self._unreported = state["count"], state["unreported"]
        self.recent_returns = deque(state["recent_returns"], maxlen=RECENT)

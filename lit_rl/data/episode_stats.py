"""Statistics of finished episodes, as the environments gave them."""

from collections import deque
from statistics import fmean
from typing import Any

from lit_rl.data.collector import Episode

RECENT = 100


def means(episodes: list[Episode]) -> dict[str, float]:
    """The mean of each number, over the episodes that have it."""
    names = {name: None for episode in episodes for name, value in episode.items() if not isinstance(value, str)}
    return {name: fmean([episode[name] for episode in episodes if name in episode]) for name in names}


class EpisodeStats:
    """Counts episodes, and remembers the latest hundred returns and the episodes since the last report."""

    def __init__(self) -> None:
        self.count = 0
        self.recent_returns: deque[float] = deque(maxlen=RECENT)
        self._unreported: list[Episode] = []

    def add(self, episodes: list[Episode]) -> None:
        self.count += len(episodes)
        self.recent_returns.extend([episode["return"] for episode in episodes])
        self._unreported += episodes

    @property
    def return_mean(self) -> float | None:
        """The mean of the latest hundred returns, or of as many as there are."""
        return fmean(self.recent_returns) if self.recent_returns else None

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
        return {"count": self.count, "recent_returns": list(self.recent_returns), "unreported": list(self._unreported)}

    def set_state(self, state: dict[str, Any]) -> None:
        self.count, self._unreported = state["count"], list(state["unreported"])
        self.recent_returns = deque(state["recent_returns"], maxlen=RECENT)

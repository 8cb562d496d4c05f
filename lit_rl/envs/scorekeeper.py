"""The score of a game, where wrappers change its rewards or end an episode at each lost life."""

from typing import Any

import gymnasium as gym
from gymnasium.wrappers import RecordEpisodeStatistics

from lit_rl.envs.carryover import layers
from lit_rl.envs.episode_info import Score, as_score

GOES_ON = "game_goes_on"  # in the `info` of a reset that did not start a new game


class Scorekeeper:
    """Reads an environment's innermost RecordEpisodeStatistics, or Stable-Baselines3's Monitor, if it has one.

    Their reports in `info` are not enough: there is none for a game that an outer wrapper cuts short, and nothing
    tells that from a lost life but whether the next reset reaches them.
    """

    def __init__(self, env: gym.Env) -> None:
        self._unsearched = list(layers(env))
        self.recorder: Any = None
        self._start: object = None

    def score(self) -> Score | None:
        """Of the game so far."""
        if isinstance(recorder := self.recorder, RecordEpisodeStatistics):
            return as_score(recorder.episode_returns, recorder.episode_lengths)
        return None if recorder is None else as_score(sum(recorder.rewards), len(recorder.rewards))

    def after_reset(self) -> dict[str, bool]:
        """What to add to the `info` of a reset. Call it after each one."""
        if self._unsearched:  # A Monitor may make its list of rewards at its first reset.
            self.recorder, self._unsearched = next(filter(_is_recorder, self._unsearched[::-1]), None), []
        if self.recorder is None:
            return {}
        before, self._start = self._start, self._game_start()
        return {GOES_ON: True} if self._start is before else {}

    def _game_start(self) -> object:
        """An object that the recorder replaces between two games."""
        recorder = self.recorder
        return recorder.episode_start_time if isinstance(recorder, RecordEpisodeStatistics) else recorder.rewards


def _is_recorder(layer: gym.Env) -> bool:
    monitor = any(kind.__name__ == "Monitor" for kind in type(layer).__mro__)
    return isinstance(layer, RecordEpisodeStatistics) or (monitor and type(getattr(layer, "rewards", None)) is list)

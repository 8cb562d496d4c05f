"""The score of a game, where wrappers change its rewards or end an episode at each lost life."""

from collections.abc import Callable
from typing import Any

import gymnasium as gym
from gymnasium.wrappers import RecordEpisodeStatistics

from lit_rl.envs.episode_info import ENDING, Score, as_score, read_ending
from lit_rl.envs.persistent_state import layers

GOES_ON = "game_goes_on"  # in the `info` of a reset that did not start a new game


class Scorekeeper:
    """Reads a game's score, and tells a lost life from the end of the game by whether the next reset reaches the game.

    Attributes:
        recorder: The innermost RecordEpisodeStatistics or Stable-Baselines3 Monitor, if there is one. It is read
            directly, because it puts nothing in `info` for a game that an outer wrapper cuts short.
    """

    def __init__(self, env: gym.Env) -> None:
        self._unsearched = list(layers(env))
        self.recorder: Any = None
        self._game: object = None  # changes whenever a new game starts
        self._resets: _CallCounter | None = None
        if not all(type(layer).__module__.startswith(("gymnasium.", "lit_rl.")) for layer in self._unsearched[:-1]):
            self._resets = vars(env.unwrapped)["reset"] = _CallCounter(env.unwrapped.reset)

    def score(self) -> Score | None:
        """The recorder's score of the game so far."""
        if isinstance(recorder := self.recorder, RecordEpisodeStatistics):
            return as_score(recorder.episode_returns, recorder.episode_lengths)
        return None if recorder is None else as_score(sum(recorder.rewards), len(recorder.rewards))

    def after_episode(self, info: dict[str, Any]) -> dict[str, Any]:
        """What to pass on of the `info` of an episode's last step."""
        if not (score := self.score()) and not info:
            return {}
        ending = read_ending(info, score)
        if ending.score and not score:  # Any other monitor reports only when its game is over.
            self._game = None
        return {ENDING: ending}

    def after_reset(self) -> dict[str, bool]:
        """What to add to the `info` of a reset. Call it after each one."""
        if self._unsearched:  # A Monitor may make its list of rewards at its first reset.
            self.recorder, self._unsearched = next(filter(_is_recorder, self._unsearched[::-1]), None), []
        if (recorder := self.recorder) is not None:
            game = recorder.episode_start_time if isinstance(recorder, RecordEpisodeStatistics) else recorder.rewards
        elif self._resets is not None and self._resets.calls:
            game = self._resets.calls
        else:
            return {}
        before, self._game = self._game, game
        return {GOES_ON: True} if game is before else {}


class _CallCounter:
    def __init__(self, function: Callable[..., Any]) -> None:
        self.__wrapped__, self.calls = function, 0

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self.calls += 1
        return self.__wrapped__(*args, **kwargs)


def _is_recorder(layer: gym.Env) -> bool:
    monitor = any(kind.__name__ == "Monitor" for kind in type(layer).__mro__)
    return isinstance(layer, RecordEpisodeStatistics) or (monitor and type(getattr(layer, "rewards", None)) is list)

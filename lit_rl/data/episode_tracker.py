"""Turning the episodes that the agent finishes into the episodes that are reported."""

from functools import lru_cache
from typing import Any
from urllib.parse import quote

import numpy as np

from lit_rl.envs.episode_info import Ending, endings, plain_summary
from lit_rl.envs.scorekeeper import GOES_ON

# A finished episode's "return" and "length", and any other values that its environment reports.
Episode = dict[str, Any]

# An episode has these two only where they apply. They are not metrics.
AGENT_STEPS = "agent_steps"  # the actions taken, if the environment counts its length otherwise, such as in frames
WAS_CUT = "was_cut"  # Evaluation's step limit ended the episode.

# The names that lit_rl itself uses in an episode, under `episode/` and `eval/`, and in the result of an evaluation.
_OWN_NAMES = {"return", "length", AGENT_STEPS, WAS_CUT, "return_mean_100", "video"}
_OWN_NAMES |= {"episodes", "episodes_cut", "return_mean", "return_std", "length_mean"}
_INFO = "info/"
MAX_INFO_NAMES = 32  # besides those of `episode_summary`, and `success_rate`


def agent_steps(episode: Episode) -> int:
    return episode.get(AGENT_STEPS) or episode["length"]


@lru_cache(maxsize=1_024)
def metric_name(name: str) -> str:
    """A name from an environment, moved under `info/` if it is taken or unsafe in a file. No two names collide."""
    plain = name.isprintable() and name[:1] not in "=+-@" and ";" not in name  # Spreadsheets may split at a semicolon.
    return name if plain and name not in _OWN_NAMES and not name.startswith(_INFO) else _under_info(name)


def _under_info(name: str) -> str:
    return _INFO + quote(name, errors="surrogatepass")


class EpisodeTracker:
    """Where an environment keeps a game's score, the whole game is reported as one episode, however many lives it has.

    An episode counts as a lost life only if the reset that followed it did not start a new game.

    Attributes:
        lives: For each environment whose game has gone on after a reset, the return and the steps until then.
        has_lives: Whether that has ever happened.
        infers_lives: Whether the score comes only in the `info` of a game's last life. That is known once the first
            game has ended, so until then lives are reported as episodes.
    """

    def __init__(self) -> None:
        self.lives: dict[int, tuple[float, int]] = {}
        self.has_lives = self.infers_lives = self._saw_life_without_score = False
        self._info_names = {"success_rate"}

    def finish(
        self, ended: np.ndarray, returns: np.ndarray, lengths: np.ndarray, info: dict[str, Any]
    ) -> tuple[list[int], list[Episode]]:
        """The environments among those `ended` that have an episode to report, and those episodes."""
        if GOES_ON not in info and not self.lives and (summary := plain_summary(info, ended)) is not None:
            names, rows = ("return", "length", *map(metric_name, summary)), (returns.tolist(), lengths.tolist())
            return ended.tolist(), [dict(zip(names, row)) for row in zip(*rows, *summary.values())]  # noqa: B905
        finished, episodes = [], []
        columns = (ended.tolist(), returns.tolist(), lengths.tolist(), endings(info, ended))
        for env, total, steps, ending in zip(*columns, strict=True):
            goes_on, scored = GOES_ON in info and bool(info[GOES_ON][env]), ending.score is not None
            self._saw_life_without_score |= goes_on and not scored
            self.infers_lives |= scored and self._saw_life_without_score
            lost_life = goes_on and (scored or self.infers_lives)
            self.has_lives |= lost_life
            if lost_life and not ending.cut:
                self.lives[env] = self._with_earlier_lives(env, total, steps)
            else:
                finished.append(env)
                episodes.append(self.describe(env, total, steps, ending))
        return finished, episodes

    def describe(self, env: int, total: float, steps: int, ending: Ending) -> Episode:
        """The episode to report for a game, given the return and the steps of its last life."""
        if env in self.lives:
            total, steps = self._with_earlier_lives(env, total, steps)
        total, length = ending.score or (total, steps)
        episode: Episode = {"return": total, "length": length}
        if length != steps:
            episode[AGENT_STEPS] = steps
        if ending.cut:
            episode[WAS_CUT] = True
        for name, value in ending.summary + self._limit_names(ending.numbers) if ending.numbers else ending.summary:
            name = metric_name(name)
            while name in episode:
                name = _under_info(name)
            episode[name] = value
        return episode

    def _with_earlier_lives(self, env: int, total: float, steps: int) -> tuple[float, int]:
        total_before, steps_before = self.lives.pop(env, (0.0, 0))
        return total_before + total, steps_before + steps

    def _limit_names(self, numbers: list[tuple[str, float]]) -> list[tuple[str, float]]:
        """Keep only the first `MAX_INFO_NAMES` names, so that an environment cannot add columns without end."""
        for name, _ in numbers:
            if len(self._info_names) <= MAX_INFO_NAMES:
                self._info_names.add(name)
        return [(name, value) for name, value in numbers if name in self._info_names]

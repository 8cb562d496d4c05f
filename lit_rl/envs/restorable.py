"""A training environment that can be brought back to where it was, by playing its episode again."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium.vector.utils import batch_space, iterate

from lit_rl.envs.carryover import Carryover
from lit_rl.envs.member import Member

START = "episode_start"  # its key in the `info` of a reset


@dataclass
class Start:
    """How an episode began. Unlike a dict, a vector environment passes it on whole."""

    seed: int  # the latest that the environment was given
    first: bool  # whether it was given for this very episode
    carryover: dict[str, Any]


class Restorable(Member):
    """Puts a `Start` in the `info` of each reset."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.carryover = Carryover(self.env)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        if seed is not None:
            self._seed = seed
        start = Start(self._seed, seed is not None, self.carryover.get(seed is not None))
        obs, info = super().reset(seed=seed, options=options)
        if seed is not None:
            self.carryover.find_generators()
        return obs, info | {START: start}

    def replay(self, plans: list[tuple[Start, np.ndarray | None]]) -> tuple[Any, float] | None:
        """Start an episode over and repeat its actions. Gives the observation and the return, unless it has ended."""
        start, actions = plans[self.index]
        if not start.first:
            self.reset(seed=start.seed)  # for whatever the environment builds from its seed
        self.carryover.set(start.carryover)
        obs, total = self.reset(seed=start.seed if start.first else None)[0], 0.0
        if actions is None:
            return obs, total
        for action in iterate(batch_space(self.action_space, len(actions)), self.actions.to_env(actions)):
            obs, reward, terminated, truncated, _ = self.step(action)
            total += reward
            if terminated or truncated:
                return None
        return obs, total
